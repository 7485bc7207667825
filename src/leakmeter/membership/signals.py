"""The base class of every family's signals, and the score formulas that the families share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import rankdata

from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.models.training import ReferenceModelOutputs
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import CachedJobRunner, ProgressReporter
from leakmeter.runtime.executors import Executor, limit_native_threads
from leakmeter.stats.crossfit import cross_fit_linear_probe, sample_stratified_half

MIN_MULTITHREAD_ROWS = 30_000
MIN_USABLE_RESPONSE_FRACTION = 0.5
MAX_IDENTICAL_RESPONSE_FRACTION = 0.95
POOLED_VARIANCE_WEIGHT = 4
"""The weight of the pooled variance, as a number of observations of one record."""


@dataclass(frozen=True)
class MembershipLabels:
    """The true membership, for attacks that are fitted on it. They must declare `cross_fitted`.

    Attributes:
        member: True for members.
        non_member: True for non-members.
        held_out: True for one of the two cross-fitting folds. No unit spans both.
    """

    member: np.ndarray
    non_member: np.ndarray
    held_out: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: AuditDataset, seed: int) -> MembershipLabels:
        """Return the labels of `dataset`. Without known members, the candidates count as such."""
        is_member = dataset.is_member if dataset.is_member.any() else ~dataset.is_non_member
        strata = dataset.is_member + 2 * dataset.is_non_member
        held_out = sample_stratified_half(strata, dataset.units, np.random.default_rng([seed, 1]))
        return cls(is_member, dataset.is_non_member, held_out)

    @property
    def either(self) -> np.ndarray:
        """True for members and for non-members."""
        return self.member | self.non_member

    def probe(self, features: np.ndarray) -> np.ndarray:
        """Return the scores of a cross-fitted linear probe of membership.

        Args:
            features: A matrix with a row for each record, or several views of the records, of
                which the best is used.
        """
        return cross_fit_linear_probe(features, self.member, self.held_out, self.either)


@dataclass(kw_only=True)
class BaseSignals(ABC):
    """The input of an attack. Every array has one entry per record, in the dataset's order.

    Attributes:
        units: The unit of each record. Records of one unit are trained on together.
        known: The true membership.
        cache: The cache of costly outputs, keyed by the audited model.
        previous_scores: The scores of the completed attacks, except the cross-fitted ones.
        inconclusive_reason: Why low scores from the running attack would prove nothing.
    """

    units: np.ndarray | None
    known: MembershipLabels
    seed: int
    executor: Executor = field(default_factory=Executor)
    progress: ProgressReporter = field(default_factory=ProgressReporter)
    cache: OutputCache = field(default_factory=OutputCache)
    previous_scores: dict[str, np.ndarray] = field(default_factory=dict)
    inconclusive_reason: str | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    def __getstate__(self) -> dict[str, Any]:
        """Omit the terminal and the disk cache, which a remote worker cannot access."""
        return vars(self) | {"progress": ProgressReporter(quiet=True), "cache": OutputCache()}

    def create_job_runner(self, cache: OutputCache) -> CachedJobRunner:
        """Return a runner of costly jobs that stores their results in `cache`."""
        return CachedJobRunner(self.executor, cache, self.progress)

    def review(
        self, replies: Sequence[Any] | np.ndarray, usable: Sequence[bool] | np.ndarray
    ) -> None:
        """Mark the running attack as inconclusive if its responses are unusable or identical.

        Args:
            replies: The responses, or the values that were parsed from them.
            usable: For each response, False if it was refused or could not be parsed.
        """
        top_count = max(Counter(map(str, replies)).values(), default=0)
        if (usable_fraction := np.mean(usable)) < MIN_USABLE_RESPONSE_FRACTION:
            self.inconclusive_reason = (
                f"{1 - usable_fraction:.0%} of its responses were refused, or could not be parsed"
            )
        elif not top_count or top_count > MAX_IDENTICAL_RESPONSE_FRACTION * len(replies):
            self.inconclusive_reason = "nearly all of its responses were the same"

    def limit_threads(self) -> AbstractContextManager[Any]:
        """Limit native libraries to one thread on a small dataset, where more only busy-wait."""
        return limit_native_threads(1 if len(self) < MIN_MULTITHREAD_ROWS else None)


def fuse_previous_scores(signals: BaseSignals) -> np.ndarray:
    """Return a cross-fitted ridge regression on each completed attack's scores and ranks."""
    scores = np.column_stack(list(signals.previous_scores.values()))
    return signals.known.probe(np.hstack([scores, rankdata(scores, axis=0)]))


def estimate_shrunk_std(phi: np.ndarray) -> np.ndarray:
    """Return each record's standard deviation over models, shrunk toward the pooled one.

    Without shrinkage it is near zero for few models, or for a forest that always outputs 1.

    Args:
        phi: A row for each model and a column for each record.
    """
    if len(phi) < 2:
        return np.ones(phi.shape[1])
    variances = phi.var(axis=0, ddof=1)
    degrees_of_freedom = len(phi) - 1
    weighted_sums = degrees_of_freedom * variances + POOLED_VARIANCE_WEIGHT * variances.mean()
    return np.sqrt(weighted_sums / (degrees_of_freedom + POOLED_VARIANCE_WEIGHT) + 1e-9)


def compute_normal_log_density(phi: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return the normal log-density of `phi`, without its constant term."""
    return -0.5 * ((phi - mean) / std) ** 2 - np.log(std)


def compute_log_likelihood_ratio(
    phi: np.ndarray, references: ReferenceModelOutputs, *, use_shared_std: bool = False
) -> np.ndarray:
    """Return LiRA's log-likelihood ratio of each record's `phi`: member against non-member.

    Args:
        phi: The audited model's phi.
        references: The outputs of models that were trained with and without each record.
        use_shared_std: Whether both distributions get one standard deviation. The ratio then
            keeps rising with `phi` far beyond the range of the reference models.
    """
    std_in, std_out = map(estimate_shrunk_std, (references.inside, references.outside))
    if use_shared_std:
        std_in = std_out = np.hypot(std_in, std_out) / np.sqrt(2)
    log_density_in = compute_normal_log_density(phi, references.inside.mean(axis=0), std_in)
    log_density_out = compute_normal_log_density(phi, references.outside.mean(axis=0), std_out)
    return log_density_in - log_density_out
