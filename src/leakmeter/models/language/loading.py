"""Loading a language model from a Hub name, a directory, an object or a URL."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from leakmeter.errors import InputError
from leakmeter.models.config import ModelConfig
from leakmeter.models.language.base import LanguageModel
from leakmeter.models.registry import LANGUAGE, load_model
from leakmeter.models.sources import is_url
from leakmeter.runtime.extras import require_extra


def require_language_extra() -> None:
    """Raise `InputError`, with the install command, unless the [language] extra is installed."""
    require_extra("language", "local language models")


def load_language_model(
    source: Any, config: ModelConfig, tokenizer_sources: Sequence[Any] = ()
) -> LanguageModel:
    """Load a local model, or connect to an endpoint and detect its capabilities.

    Args:
        source: A URL, a source that a language adapter accepts, or a `LanguageModel`, which is
            returned unchanged.
        config: The user's options.
        tokenizer_sources: Where to look for a local model's tokenizer. The default is `source`.

    Returns:
        The model.

    Raises:
        InputError: If the model cannot be loaded or reached.
    """
    if isinstance(source, LanguageModel):
        return source
    if is_url(source):
        from leakmeter.models.language.endpoint import RemoteLanguageModel

        return RemoteLanguageModel(
            source, config.served_model, config.request_limits, config.window
        )
    return load_model(source, replace(config, tokenizer_sources=tokenizer_sources), LANGUAGE).target


def load_tokenizer(source: Any) -> Any:
    """Return the tokenizer that `source` is or names, or None if `source` is None.

    Raises:
        InputError: If `source` has no tokenizer.
    """
    if source is None:
        return None
    require_language_extra()
    from leakmeter.models.language.pretrained import resolve_tokenizer

    if (tokenizer := resolve_tokenizer(source)) is None:
        raise InputError(f"There is no tokenizer in {source}.", code="missing-tokenizer")
    return tokenizer
