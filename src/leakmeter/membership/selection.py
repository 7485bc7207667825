"""Selecting the family that audits a model, without importing any other family."""

import inspect
import re
import sys
from typing import Any

from leakmeter.data.files import TextDecoder, get_source_path
from leakmeter.data.normalization import normalize_name
from leakmeter.errors import InputError
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.family import MembershipFamily
from leakmeter.models.registry import LANGUAGE, find_adapter
from leakmeter.models.serving.endpoint import is_prediction_url
from leakmeter.models.sources import (
    has_image_encoder,
    is_language_model,
    is_url,
    unpack_model_and_tokenizer,
)
from leakmeter.runtime.plugins import (
    FAMILY_GROUP,
    MEMBERSHIP_FAMILIES,
    import_builtin,
    load_plugins,
)

_DOCUMENT_METADATA_FIELDS = {"id", "docid", "title", "source", "url", "path", "metadata", "member"}
_DELIMITED_ROW = re.compile(r"([^,;\t|]{0,30}[,;\t|])+[^,;\t|]{0,30}")


def find_family(config: AuditConfig) -> type[MembershipFamily[Any]]:
    """Return the family of `config.model`. Plug-ins take precedence over the built-in families.

    Raises:
        InputError: If two plug-ins support the model.
    """
    matches = [
        (origin, family)
        for origin, family in load_plugins(FAMILY_GROUP)
        if family.supports_model(config)
    ]
    if len(matches) > 1:
        raise InputError(
            f"Both {matches[0][0]} and {matches[1][0]} support this model. Uninstall one.",
            code="ambiguous-family",
        )
    if matches:
        return matches[0][1]
    return import_builtin(
        next(
            entry.family_class
            for entry in MEMBERSHIP_FAMILIES.values()
            if entry.predicate is None or import_builtin(entry.predicate)(config)
        )
    )


def is_rag_audit(config: AuditConfig) -> bool:
    """Return whether the model is declared a RAG system, or is a function of plain documents."""
    model = config.model
    if config.rag or _is_rag_instance(model) or "$question" in str(config.request):
        return True
    return inspect.isroutine(model) and not find_adapter(model) and _has_unlabeled_documents(config)


def is_multimodal_audit(config: AuditConfig) -> bool:
    """Return whether the model is from Hugging Face or a chat URL, and the records have images."""
    model = config.model
    if not (is_language_model(model) or hasattr(unpack_model_and_tokenizer(model)[0], "config")):
        return False
    if find_adapter(model) or _is_prediction_endpoint(config):
        return False
    from leakmeter.data.images import is_image_text_source

    records = config.candidates if config.members is None else config.members
    return is_image_text_source(records, expected=has_image_encoder(model))


def is_language_audit(config: AuditConfig) -> bool:
    """Return whether the model is a language model, to its adapter or else by its source."""
    if adapter := find_adapter(config.model):
        return adapter.kind == LANGUAGE
    return is_language_model(config.model) and not _is_prediction_endpoint(config)


def _is_prediction_endpoint(config: AuditConfig) -> bool:
    return is_url(config.model) and (config.request is not None or is_prediction_url(config.model))


def _is_rag_instance(model: object) -> bool:
    """Return whether `model` is a `Rag`. None can exist unless its module is already imported."""
    module = sys.modules.get("leakmeter.models.chat.rag")
    return module is not None and isinstance(model, module.Rag)


def _has_unlabeled_documents(config: AuditConfig) -> bool:
    """Return whether the members are texts with no other fields than document metadata."""
    if path := get_source_path(config.members):
        may_be_texts = path.is_dir() or path.suffix in (".txt", ".jsonl")
    else:
        may_be_texts = type(config.members) is list
    if config.label is not None or not may_be_texts:
        return False
    from leakmeter.data.texts.loading import read_text_records

    try:
        _, entries, text_fields = read_text_records(
            config.members, "members", (), config.text_column, decoder=TextDecoder(config.encoding)
        )
    except InputError:
        return False
    named_fields = {name for name in (config.unit, config.group_by) if isinstance(name, str)}
    other_fields = set(map(normalize_name, entries[0].keys() - text_fields - named_fields))
    # A .txt file may also hold a classifier's delimited columns.
    is_table_row = _DELIMITED_ROW.fullmatch(str(entries[0].get("text")))
    return other_fields <= _DOCUMENT_METADATA_FIELDS and not is_table_row
