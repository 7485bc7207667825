"""Adapters for image-text models: dual encoders, captioners and vision-language chat models."""
