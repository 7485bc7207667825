"""Saving a defended estimator, torch module or language model."""

import io
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import joblib

from leakmeter.core.result import SourceFingerprint
from leakmeter.models.base import is_torch_module
from leakmeter.models.sources import PICKLE_SUFFIXES, resolve_model_path, unpack_model_and_tokenizer
from leakmeter.runtime.output_directory import DEFENDED_MODEL_STEM
from leakmeter.runtime.storage import hash_file, hash_path, write_atomically


def save_defended_model(model: Any, model_source: Any, directory: Path) -> SourceFingerprint | None:
    """Save `model` in the format of the original.

    Args:
        model: The defended model.
        model_source: The original model or its path. Unless that is a pickle file, an estimator is
            saved with skops, which loads without pickle.
        directory: The destination.

    Returns:
        The file's name and digest, or None if `model` is a path that the user's `train` wrote.
    """
    network, tokenizer = unpack_model_and_tokenizer(model)
    if hasattr(network, "save_pretrained"):
        return _save_pretrained(filter(None, (network, tokenizer)), directory / DEFENDED_MODEL_STEM)
    if resolve_model_path(model) is not None:
        return None
    buffer = io.BytesIO()
    if is_torch_module(model):
        suffix = "pt"
        sys.modules["torch"].save(model, buffer)
    elif (source := resolve_model_path(model_source)) and source.suffix.lower() in PICKLE_SUFFIXES:
        suffix = "joblib"
        joblib.dump(model, buffer)
    else:
        import skops.io

        suffix = "skops"
        skops.io.dump(model, buffer)
        # Check the round trip: skops writes a lambda without an error, but cannot load it.
        skops.io.loads(buffer.getvalue(), skops.io.get_untrusted_types(data=buffer.getvalue()))
    with write_atomically(path := directory / f"{DEFENDED_MODEL_STEM}.{suffix}") as file:
        file.write(buffer.getvalue())
    return SourceFingerprint(name=path.name, sha256=hash_file(path))


def _save_pretrained(components: Iterable[Any], directory: Path) -> SourceFingerprint:
    try:
        for component in components:
            component.save_pretrained(directory)
    except Exception as error:
        shutil.rmtree(directory, ignore_errors=True)
        # The Rust code of safetensors and tokenizers reports an errno only in its message.
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise
    directory.chmod(0o700)
    return SourceFingerprint(name=directory.name, sha256=hash_path(directory))
