"""Adapters for models behind HTTP APIs: KServe V2, MLflow, OpenAI and request templates."""
