"""The membership audit of dual encoders and vision-language models, on image-text pairs."""
