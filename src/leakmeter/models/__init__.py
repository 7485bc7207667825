"""Model protocols, the adapters that implement them, and the training of reference models."""
