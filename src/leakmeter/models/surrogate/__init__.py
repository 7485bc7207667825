"""The surrogate models that extraction attacks produce, and their file format."""
