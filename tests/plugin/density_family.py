"""A membership family for kernel density estimates that were fitted on a DataFrame."""

import hashlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.neighbors import KernelDensity

from leakmeter.core.attacks import Need, attack
from leakmeter.core.result import SourceFingerprint, ValidityCheck, ValidityCheckId, VerdictReason
from leakmeter.data.files import TextDecoder
from leakmeter.data.texts.loading import Corpus, load_corpus
from leakmeter.data.texts.reader import read_entries
from leakmeter.errors import wrap_errors
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.controls import AttackScores, MembershipSplit
from leakmeter.membership.family import MembershipFamily, MembershipRunner
from leakmeter.membership.inputs import (
    InputSummary,
    build_data_config,
    get_record_sources,
    summarize_corpus_inputs,
)
from leakmeter.membership.result import TargetModelSummary
from leakmeter.membership.signals import BaseSignals
from leakmeter.membership.text_controls import compute_blind_baseline_scores
from leakmeter.membership.validity import select_repeat_indices
from leakmeter.runtime.context import RunContext


@dataclass(frozen=True)
class Point:
    """A record. It is hashable, so that the audit can detect duplicates."""

    coordinates: tuple[float, ...]


@dataclass(kw_only=True)
class DensitySignals(BaseSignals):
    """The argument of this family's attacks: each record's coordinates and log-density."""

    points: np.ndarray
    log_densities: np.ndarray

    def __len__(self) -> int:
        return len(self.points)


@attack(
    "log-density",
    family="density",
    paper="Hayes et al. 2019",
    assumes="a record and the model's density at it",
    reads_labels=False,
)
def score_log_density(signals: DensitySignals) -> np.ndarray:
    """The log-density, which peaks at the training records if the bandwidth is small."""
    return signals.log_densities


@dataclass
class DensityFamily(MembershipFamily[DensitySignals]):
    """The audit of a `KernelDensity`. Its `RecordDataset` holds a `Point` per record."""

    name = "density"

    corpus: Corpus
    is_usable: np.ndarray
    query_count: int = 0

    @classmethod
    def supports_model(cls, config: AuditConfig) -> bool:
        return isinstance(config.model, KernelDensity)

    @classmethod
    def load(cls, config: AuditConfig, context: RunContext) -> Self:
        advice = "Fit the model on a DataFrame, and give records with the same numeric columns."

        def read_points(source: Any, role: str, _hints: Any, *, decoder: TextDecoder):
            with wrap_errors(f"Cannot read the {role}", advice, code="invalid-points", redact=True):
                columns = list(config.model.feature_names_in_)
                entries = read_entries(source, columns, decoder)
                points = [Point(tuple(float(row[name]) for name in columns)) for row in entries]
            return points, entries, set(columns)

        corpus = load_corpus(get_record_sources(config), build_data_config(config), read_points)
        is_usable = np.isfinite([point.coordinates for point in corpus.texts]).all(axis=1)
        return cls(config, context, corpus.build_dataset(is_usable, config.seed), corpus, is_usable)

    def query_model(self, points: np.ndarray) -> np.ndarray:
        self.query_count += len(points)
        model = self.config.model
        log_densities = model.score_samples(pd.DataFrame(points, columns=model.feature_names_in_))
        return log_densities.clip(min=-1e30)  # A bounded kernel gives -inf outside its support.

    def get_capabilities(self) -> dict[Need, bool]:
        return {Need.SCORES: True}

    def build_signals(self, runner: MembershipRunner) -> DensitySignals:
        points = np.array([point.coordinates for point in self.dataset.records])
        return DensitySignals(
            points=points, log_densities=self.query_model(points), **self.get_signal_arguments()
        )

    def compute_control_scores(self, split: MembershipSplit) -> dict[str, AttackScores]:
        """Return scores that detect a difference in location or in spread, without the model."""
        points = self.signals.points
        centrality = AttackScores(-np.linalg.norm(points - points.mean(axis=0), axis=1))
        return compute_blind_baseline_scores(points, split) | {"centrality": centrality}

    def run_validity_checks(self, runner: MembershipRunner) -> list[ValidityCheck]:
        points, training_points = self.signals.points, np.asarray(self.config.model.tree_.data)
        mean_gaps = np.abs(points.mean(axis=0) - training_points.mean(axis=0))
        shifted_count = np.sum(mean_gaps > training_points.std(axis=0))
        indices = select_repeat_indices(len(points), self.config.seed)
        repeated = self.query_model(points[indices])
        changed_count = np.sum(~np.isclose(repeated, self.signals.log_densities[indices]))
        distances, _ = self.config.model.tree_.query(points[self.dataset.is_member])
        absent_count = np.sum(distances > 1e-6)
        return [
            create_check(
                ValidityCheckId.MODEL_FIT,
                VerdictReason.MISREAD if shifted_count else None,
                f"{shifted_count} columns have a mean far from that of the training records",
                "Scale the records as in training.",
            ),
            create_check(
                ValidityCheckId.STABLE_OUTPUTS,
                VerdictReason.UNSTABLE_OUTPUTS if changed_count else None,
                f"{changed_count} of {len(indices)} repeated queries got another density",
                "Audit the model without its output noise.",
            ),
            create_check(
                ValidityCheckId.TRAINING_SET,
                VerdictReason.TRAINING_SET_MISMATCH if absent_count else None,
                f"{absent_count:,} members are not among the model's training records",
                "Give the records that the model was fitted on as members.",
            ),
            ValidityCheck.create_passed(
                ValidityCheckId.CONTENT_COVERAGE, "every column of the model was scored"
            ),
        ]

    def describe_model(self) -> TargetModelSummary:
        return TargetModelSummary(
            description="KernelDensity", gives="scores", queries=self.query_count
        )

    def summarize_inputs(self) -> InputSummary:
        digest = hashlib.sha256(self.signals.log_densities.tobytes()).hexdigest()
        sources = {"model": SourceFingerprint(name="its outputs", sha256=digest)}
        return summarize_corpus_inputs(self.corpus, self.is_usable, sources)

    def format_record(self, index: int) -> str:
        return str(self.signals.points[index])


def create_check(
    check_id: ValidityCheckId, failure_reason: VerdictReason | None, measured: str, remedy: str
) -> ValidityCheck:
    """Return a failed check if there is a `failure_reason`, and otherwise a passed one."""
    if failure_reason:
        return ValidityCheck.create_failed(check_id, failure_reason, measured, remedy)
    return ValidityCheck.create_passed(check_id, measured)
