"""Model extraction: measuring how many queries it takes to train a surrogate of a model."""
