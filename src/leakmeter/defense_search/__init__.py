"""`leakmeter defend`: train models with defenses, attack each, and recommend the best."""
