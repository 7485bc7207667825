"""Model inversion: reconstructing a typical input of each class from a classifier."""
