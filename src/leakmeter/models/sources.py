"""Recognizing and resolving model sources: paths, URLs, import names and objects.

This module does not import torch, so a base install can tell language models from classifiers.
"""

import importlib
import os
import re
import sys
from operator import attrgetter
from pathlib import Path
from typing import Any

from leakmeter.data.files import TABLE_SUFFIXES
from leakmeter.errors import InputError, wrap_errors

PICKLE_SUFFIXES = (".joblib", ".pkl", ".pickle", ".sav", ".gz", ".pt", ".pth")
_IMPORT_NAME_PATTERN = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")

_HUB_NAME_PATTERN = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (
    *PICKLE_SUFFIXES,
    *TABLE_SUFFIXES,
    ".skops",
    ".onnx",
    ".npz",
    ".py",
    ".h5",
    ".keras",
)


def resolve_model_path(source: Any) -> Path | None:
    """Return `source` as a path, or None if it is an object or has the form `module:object`."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    return path if path.exists() or not _IMPORT_NAME_PATTERN.fullmatch(str(source)) else None


def is_import_name(source: Any) -> bool:
    """Return whether `source` has the form `module:object`."""
    return isinstance(source, str) and resolve_model_path(source) is None and "://" not in source


def import_object(name: str) -> Any:
    """Import an object by name, after adding its directory to `sys.path`.

    Args:
        name: `package.module:object` or `path/to/file.py:object`.

    Returns:
        The object.

    Raises:
        InputError: If `name` has another form, or the import fails.
    """
    if not (match := _IMPORT_NAME_PATTERN.fullmatch(name)):
        raise InputError(
            f"{name!r} is not of the form module:object, such as training:fit.",
            code="invalid-import-name",
        )
    module_name, attribute = match.groups()
    is_file = module_name.endswith(".py")
    prepend_import_path(Path(module_name).parent.resolve() if is_file else Path.cwd())
    with wrap_errors(
        f"{name} cannot be imported",
        "Check the name and the working directory.",
        code="import-failed",
    ):
        module = importlib.import_module(Path(module_name).stem if is_file else module_name)
        return attrgetter(attribute)(module)


def prepend_import_path(directory: Path) -> None:
    """Insert `directory` at the start of `sys.path`, unless it is already listed."""
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))


def is_url(source: Any) -> bool:
    """Return whether `source` is an HTTP or HTTPS URL."""
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def is_hub_name(source: Any) -> bool:
    """Return whether `source` can only be the name of a model on the Hugging Face Hub."""
    return (
        isinstance(source, str)
        and _HUB_NAME_PATTERN.fullmatch(source) is not None
        and not source.lower().endswith(_FILE_SUFFIXES)
        and not Path(source).exists()
    )


def is_language_model(model: Any) -> bool:
    """Return whether `model` is a URL, a directory, a Hub name or a text-generating object."""
    if isinstance(model, str | os.PathLike):
        return is_url(model) or is_hub_name(model) or Path(model).expanduser().is_dir()
    network, _ = unpack_model_and_tokenizer(model)
    return callable(getattr(network, "can_generate", None)) and bool(network.can_generate())


def has_image_encoder(model: Any) -> bool:
    """Return whether the config of a model directory or object declares an image encoder."""
    if not isinstance(model, str | os.PathLike):
        config_text = str(getattr(unpack_model_and_tokenizer(model)[0], "config", ""))
    else:
        config_path = Path(model).expanduser() / "config.json"
        config_text = config_path.read_text(errors="replace") if config_path.is_file() else ""
    return re.search("vision[_-](config|encoder)", config_text) is not None


def unpack_model_and_tokenizer(model: Any) -> tuple[Any, Any]:
    """Return `(network, tokenizer)` of a pair or a pipeline, and otherwise `(model, None)`."""
    if isinstance(model, tuple) and len(model) == 2:
        return model
    if hasattr(model, "task") and hasattr(model, "tokenizer"):
        return model.model, model.tokenizer
    return model, None
