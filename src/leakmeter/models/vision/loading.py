"""Loading an image-text model from a Hub name, a directory or an object, without remote code."""

import os
from pathlib import Path
from typing import Any

import transformers

from leakmeter.errors import InputError, wrap_errors
from leakmeter.models.config import ModelConfig
from leakmeter.models.networks.loading import (
    apply_requested_device_and_dtype,
    get_adapter_base_name,
    load_pretrained_network,
    resolve_pretrained_source,
    suppress_transformers_logging,
)
from leakmeter.models.sources import is_hub_name
from leakmeter.models.vision.base import DualEncoder
from leakmeter.models.vision.generative import VisionLanguageModel


def load_vision_model(
    source: Any, config: ModelConfig, processor: Any = None
) -> DualEncoder | VisionLanguageModel:
    """Load a dual encoder or a vision-language model with its processor.

    Args:
        source: A Hub name, a directory, a model, or a `(model, processor)` pair.
        config: The device, dtype and `trust_pickle`.
        processor: A processor or its name, for a model that comes without one.

    Returns:
        A `VisionLanguageModel` if the model generates text, and otherwise a `DualEncoder`.

    Raises:
        InputError: If the model cannot be loaded, takes no images, or has no processor.
    """
    if isinstance(source, str | os.PathLike):
        name = resolve_pretrained_source(source)
        network = load_pretrained_network(name, config, _select_auto_class)
        description = str(source) if is_hub_name(source) else Path(name).name
        processor_sources: list[Any] = [name, get_adapter_base_name(name)]
    else:
        network, paired_processor = source if isinstance(source, tuple) else (source, None)
        description = type(network).__name__
        processor_sources = [paired_processor, getattr(network, "name_or_path", None)]
        if not hasattr(network, "config"):
            raise InputError(
                f"This {description} is not a Hugging Face model. Give (model, processor).",
                code="not-a-hugging-face-model",
            )
        _select_auto_class(network.config, description)
        apply_requested_device_and_dtype(network, config)
    network = network.get_base_model() if hasattr(network, "get_base_model") else network
    processor = next(filter(None, map(_load_processor, (*processor_sources, processor))), None)
    if processor is None:
        raise InputError(
            f"{description} comes without a processor. Save one beside it, give (model, "
            "processor), or name the base model with --tokenizer.",
            code="missing-processor",
        )
    is_generative = network.can_generate() or hasattr(network, "generate")
    return (VisionLanguageModel if is_generative else DualEncoder)(network, processor, description)


def _select_auto_class(config: Any, name: str) -> str:
    """Return the name of the Auto class for `config`, which must be of an image-text model."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return "AutoModelForImageTextToText"
    if hasattr(config, "vision_config") and hasattr(config, "text_config"):
        return "AutoModel"
    raise InputError(
        f"{name} is a {config.model_type}, which is not an image-text model.",
        code="not-an-image-text-model",
    )


def _load_processor(source: Any) -> Any:
    """Return the processor that `source` is or names, or None if it has none."""
    if not isinstance(source, str | os.PathLike):
        return source
    if not source or (
        Path(source).is_dir() and not any(Path(source).glob("*processor_config.json"))
    ):
        return None
    with (
        wrap_errors(
            f"The processor of {source} cannot be loaded",
            "Save it again, and install any library that this message names.",
            code="unreadable-processor",
        ),
        suppress_transformers_logging(),
    ):
        processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
        if hasattr(processor, "image_processor"):
            return processor
        # A VisionEncoderDecoder has two parts, and no class that joins them.
        return transformers.VisionTextDualEncoderProcessor(
            transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False),
            transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False),
        )
