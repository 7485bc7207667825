"""The input handling that all families share, and the report's summary of the inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from leakmeter.core.result import SourceFingerprint
from leakmeter.data.audit_dataset import index_sources_by_role
from leakmeter.data.dataset import DataConfig, DatasetSplit, InputMismatch
from leakmeter.membership.config import AuditConfig
from leakmeter.models.sources import import_object

if TYPE_CHECKING:
    from leakmeter.data.texts.loading import Corpus

REFERENCE_IS_TARGET_WARNING = "The --reference is the audited model itself, so it was not used."


class FingerprintedModel(Protocol):
    """A model with a name and a SHA-256 for the report."""

    @property
    def description(self) -> str: ...

    @property
    def fingerprint(self) -> str: ...


@dataclass(frozen=True)
class InputSummary:
    """The report's description of the inputs.

    Attributes:
        sources: The name and digest of each input, by role.
        warnings: The warnings from reading the records and loading the models.
        ignored_columns: The columns that were not given to the model.
        has_features: False for saved predictions without feature columns.
        too_short_count: The number of texts that have no token to score.
        mismatches: Evidence that the records were not read as in training.
    """

    sources: dict[str, SourceFingerprint]
    warnings: list[str]
    ignored_columns: list[str]
    has_features: bool = True
    too_short_count: int = 0
    mismatches: Sequence[InputMismatch] = ()


def get_record_sources(config: AuditConfig) -> dict[str, Any]:
    """Return the members, non-members and candidates that the user gave, by role."""
    return index_sources_by_role(config.members, config.non_members, config.candidates)


def build_data_config(config: AuditConfig) -> DataConfig:
    """Return the options of `config` that the readers take."""
    return DataConfig(config.label, config.unit, config.group_by, config.encoding)


def resolve_train_function(config: AuditConfig) -> Any:
    """Return the user's `train` function, imported if it was named, or None."""
    return import_object(config.train) if isinstance(config.train, str) else config.train


def build_model_sources(
    model: FingerprintedModel | None, reference: FingerprintedModel | None
) -> dict[str, SourceFingerprint]:
    """Return the name and fingerprint of `model` and of `reference`, omitting one that is None."""
    return {
        role: SourceFingerprint(name=source.description, sha256=source.fingerprint)
        for role, source in {"model": model, "reference": reference}.items()
        if source
    }


def build_split_sources(splits: Mapping[str, DatasetSplit]) -> dict[str, SourceFingerprint]:
    """Return the name and digest of each of `splits`, by role."""
    return {
        role: SourceFingerprint(name=split.name, sha256=split.compute_digest())
        for role, split in splits.items()
    }


def list_unused_columns(splits: Mapping[str, DatasetSplit]) -> list[str]:
    """Return the distinct names of the columns that any of `splits` does not use."""
    return list(dict.fromkeys(name for split in splits.values() for name in split.unused_columns))


def summarize_corpus_inputs(
    corpus: Corpus,
    is_usable: np.ndarray,
    model_sources: dict[str, SourceFingerprint],
    warnings: Sequence[str] = (),
    mismatches: Sequence[InputMismatch] = (),
) -> InputSummary:
    """Return the input summary of an audit of texts or image-text pairs.

    Args:
        corpus: The records. The warnings of each split are passed on.
        is_usable: For each of `corpus.texts`, whether it can be scored.
        model_sources: The fingerprints of the models, by role.
        warnings: Further warnings, such as those from loading the models.
        mismatches: Further evidence of a misread input, which fails `content-coverage`.
    """
    excluded_counts = corpus.count_excluded_records(is_usable)
    messages = [message for split in corpus.splits.values() for message in split.warnings]
    if excluded := [f"{count:,} of the {role}" for role, count in excluded_counts.items() if count]:
        messages.append(
            f"{' and '.join(excluded)} were skipped: they are empty, or too short to score."
        )
    return InputSummary(
        sources=model_sources | build_split_sources(corpus.splits),
        warnings=[*messages, *warnings],
        ignored_columns=list_unused_columns(corpus.splits),
        too_short_count=sum(excluded_counts.values()),
        mismatches=[
            *(mismatch for split in corpus.splits.values() for mismatch in split.mismatches),
            *mismatches,
        ],
    )
