"""Loading a local causal language model with its tokenizer."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from leakmeter.errors import InputError, wrap_errors
from leakmeter.models.config import ModelConfig
from leakmeter.models.language.local import LocalLanguageModel
from leakmeter.models.networks.loading import (
    CAUSAL_LM_AUTO_CLASS,
    PRETRAINED_SOURCE_HINT,
    apply_requested_device_and_dtype,
    get_adapter_base_name,
    load_pretrained_network,
    resolve_pretrained_source,
    suppress_transformers_logging,
)
from leakmeter.models.sources import (
    is_hub_name,
    is_language_model,
    is_url,
    unpack_model_and_tokenizer,
)


def load_local_language_model(
    source: Any, config: ModelConfig, tokenizer_sources: Sequence[Any]
) -> LocalLanguageModel:
    """Load a causal language model.

    Args:
        source: A Hub name, a directory, a model, a pipeline or a `(model, tokenizer)` pair.
        config: The loading and batching options. A model object keeps its device and dtype unless
            `config` sets them.
        tokenizer_sources: Where to look for the tokenizer, in order.

    Returns:
        The model with the first tokenizer found.

    Raises:
        InputError: If `source` is not a causal language model, or no fast tokenizer is found.
    """
    is_path = isinstance(source, str | os.PathLike)
    if not is_language_model(source):
        name = source if is_path else f"This {type(source).__name__}"
        raise InputError(
            f"{name} is not a language model. {PRETRAINED_SOURCE_HINT}", code="not-a-language-model"
        )
    if is_path:
        network = load_pretrained_network(
            resolve_pretrained_source(source), config, _select_causal_auto_class
        )
        description = source if is_hub_name(source) else Path(source).resolve().name
    else:
        network = unpack_model_and_tokenizer(source)[0]
        description = type(network).__name__
        _select_causal_auto_class(network.config, description)
        apply_requested_device_and_dtype(network, config)
    candidates = map(resolve_tokenizer, tokenizer_sources)
    if (tokenizer := next((item for item in candidates if item is not None), None)) is None:
        raise InputError(
            f"{description} comes without a tokenizer. Name one with --tokenizer.",
            code="missing-tokenizer",
        )
    if not tokenizer.is_fast:
        raise InputError(
            f"The tokenizer of {description} must be a fast tokenizer, with a tokenizer.json.",
            code="slow-tokenizer",
        )
    config.executor.share_object(tokenizer)
    return LocalLanguageModel(network, tokenizer, description, config.window, config.batch_tokens)


def resolve_tokenizer(source: Any) -> Any:
    """Return the tokenizer that `source` is or has, or that its base model has, or else None."""
    if source is None or is_url(source):
        return None
    if isinstance(source, transformers.PreTrainedTokenizerBase):
        return source
    if not isinstance(source, str | os.PathLike):
        network, tokenizer = unpack_model_and_tokenizer(source)
        return resolve_tokenizer(tokenizer or getattr(network, "name_or_path", None) or None)
    name = resolve_pretrained_source(source)
    with (
        wrap_errors(
            f"The tokenizer of {name} cannot be loaded",
            PRETRAINED_SOURCE_HINT,
            code="unreadable-tokenizer",
        ),
        suppress_transformers_logging(),
    ):
        # Without any of these files, transformers would make an empty tokenizer.
        if any(
            cached_file(name, file_name, _raise_exceptions_for_missing_entries=False)
            for file_name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
        ):
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return resolve_tokenizer(get_adapter_base_name(name))


def _select_causal_auto_class(config: Any, name: str) -> str:
    architectures = config.architectures or []
    if config.is_encoder_decoder or any(
        architecture.endswith(("Classification", "ForMaskedLM", "ForQuestionAnswering"))
        for architecture in architectures
    ):
        raise InputError(
            f"{name} is a {(architectures or [config.model_type])[0]}, not a causal language "
            "model. To audit a text classifier, give a function from texts to probabilities.",
            code="not-a-causal-model",
        )
    return CAUSAL_LM_AUTO_CLASS
