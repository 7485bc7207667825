"""The interface between the audit pipeline and each family of model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.core.metrics import RocMetrics
from leakmeter.core.result import ValidityCheck
from leakmeter.core.runner import AttackRunner
from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.controls import (
    AttackScores,
    MembershipSplit,
    ShiftAnalysis,
    detect_distribution_shift,
)
from leakmeter.membership.evaluation.exposure import ConfidenceSummary, ExtractionRateComparison
from leakmeter.membership.evaluation.slices import SliceColumn
from leakmeter.membership.inputs import InputSummary
from leakmeter.membership.result import ReferenceModelSummary, TargetModelSummary
from leakmeter.membership.signals import BaseSignals, MembershipLabels
from leakmeter.models.config import TOO_LARGE_TO_FINE_TUNE_MESSAGE
from leakmeter.runtime.context import RunContext

if TYPE_CHECKING:
    from leakmeter.models.chat.session import ResponseCollector


MembershipRunner = AttackRunner[AttackScores]


@dataclass
class MembershipFamily[FamilySignals: BaseSignals](ABC):
    """One audit of one family of model. A plug-in uses the entry point `leakmeter.families`.

    The pipeline calls `load`, `get_capabilities`, `build_signals`, the controls, the attacks and
    then the validity checks. Methods that are not abstract add optional parts to the report.

    Attributes:
        name: The `family` of its attacks and of its reports, and the name of its entry point.
        attack_priority: Attack ids, strongest first. They determine the headline if there are too
            few records to select one.
        is_two_sided: Whether members that score far below non-members are a leak too.
        supports_cluster: Whether it runs jobs on `context.executor`, so that `scheduler` applies.
        config: The user's options.
        context: The run's seed, output directory, progress and executor.
        dataset: The members, non-members and candidates in random order.
        signals: What `build_signals` returned.
        chat_session: The connection that attacks send requests through, if there is one.
    """

    name: ClassVar[str]
    attack_priority: ClassVar[tuple[str, ...]] = ()
    is_two_sided: ClassVar[bool] = False
    supports_cluster: ClassVar[bool] = False

    config: AuditConfig
    context: RunContext
    dataset: AuditDataset
    signals: FamilySignals = field(init=False)
    chat_session: ResponseCollector | None = field(default=None, init=False)

    @classmethod
    def supports_model(cls, config: AuditConfig) -> bool:
        """Return whether a plug-in family audits `config.model`. It must be fast, and not raise.

        A built-in family names a predicate in `MEMBERSHIP_FAMILIES` instead, so that it is imported
        only if it is selected.
        """
        raise NotImplementedError(f"{cls.__name__} must override supports_model.")

    @classmethod
    @abstractmethod
    def load(cls, config: AuditConfig, context: RunContext) -> Self:
        """Read the records and load the model.

        Args:
            config: The user's options, with the model and the sources of the records.
            context: The run's resources.

        Raises:
            InputError: If the model, the records or an option cannot be used.
        """

    @abstractmethod
    def get_capabilities(self) -> dict[Need, bool]:
        """Return which needs the model meets. Attacks with an absent or false need are skipped."""

    @abstractmethod
    def build_signals(self, runner: MembershipRunner) -> FamilySignals:
        """Query the models for what the pending attacks need.

        Args:
            runner: The attacks. Those that turn out to be too costly are skipped here.

        Returns:
            The argument of every attack.
        """

    @abstractmethod
    def compute_control_scores(self, split: MembershipSplit) -> dict[str, AttackScores]:
        """Return scores that never see the target. If they separate `split`, it is shifted."""

    @abstractmethod
    def run_validity_checks(self, runner: MembershipRunner) -> list[ValidityCheck]:
        """Return this family's parts of the validity checks, after the attacks have run.

        There must be at least one each for `model-fit`, `stable-outputs`, `training-set` and
        `content-coverage`. The pipeline adds the other two checks.
        """

    @abstractmethod
    def describe_model(self) -> TargetModelSummary:
        """Return the model's type, and how well it fits the members and the non-members."""

    @abstractmethod
    def summarize_inputs(self) -> InputSummary:
        """Return the fingerprints of the inputs, and the warnings from reading them."""

    @abstractmethod
    def format_record(self, index: int) -> str:
        """Return the record at `index` as text, for `show_records`."""

    def get_signal_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that all subclasses of `BaseSignals` share."""
        return {
            "units": self.dataset.units,
            "known": MembershipLabels.from_dataset(self.dataset, self.context.seed),
            "seed": self.context.seed,
            "executor": self.context.executor,
            "progress": self.context.progress,
        }

    def detect_distribution_shift(self, split: MembershipSplit | None = None) -> ShiftAnalysis:
        """Test whether the controls separate `split`; by default, members from non-members."""
        labels, units = self.signals.known, self.signals.units
        split = split or MembershipSplit(labels.member, labels.non_member, units, labels.held_out)
        with self.signals.limit_threads():
            return detect_distribution_shift(self.compute_control_scores(split), split)

    def prepare_attacks(self, runner: MembershipRunner, shift: ShiftAnalysis | None) -> None:  # noqa: B027
        """Adjust the pending attacks once `shift` is known. It is None without non-members."""

    def clear_resume_caches(self, runner: MembershipRunner) -> None:  # noqa: B027
        """Delete the cache entries that serve only to resume this run. The report is saved."""

    def get_slice_columns(self) -> list[SliceColumn]:
        """Return the family's own columns to slice the records by, such as the class."""
        return []

    def find_nearest_neighbors(self) -> np.ndarray | None:
        """Return the indices of each record's most similar records, closest first."""
        return None

    def get_outlier_scores(self, shift: ShiftAnalysis) -> list[np.ndarray]:
        """Return scores that are high for records that any model would single out."""
        controls = [scores for scores in shift.control_scores.values() if not scores.cross_fitted]
        return [sign * control.values for control in controls for sign in (1, -1)]

    def describe_references(self, runner: MembershipRunner) -> ReferenceModelSummary:
        """Return the other models that the attacks used."""
        return ReferenceModelSummary()

    def get_token_highlights(self, index: int) -> list[tuple[str, float]]:
        """Return the pieces of `format_record`, each with its membership evidence from 0 to 1."""
        return []

    def outperforms_controls(self) -> bool:
        """Return whether the model may detect label noise that the weaker controls miss."""
        return False

    def is_learned_attack_trusted(self) -> bool:
        """Return whether `learned`, if it ran, may be the headline without being selected."""
        return True

    def estimate_shadow_target_metrics(self, fprs: list[float]) -> RocMetrics | None:
        """Return the leakage of models that were trained like the target, at `fprs`."""
        return None

    def compute_verbatim_rates(self) -> ExtractionRateComparison | None:
        """Return the fractions of members and of non-members that responses quoted."""
        return None

    def summarize_confidence(self) -> ConfidenceSummary | None:
        """Return the distribution of the largest predicted probability in each set."""
        return None


def get_shared_capabilities(dataset: AuditDataset, config: AuditConfig) -> dict[Need, bool]:
    """Return which of the needs that do not depend on the model are met."""
    labels = MembershipLabels.from_dataset(dataset, config.seed)
    split = MembershipSplit(labels.member, labels.non_member, dataset.units, labels.held_out)
    return {
        Need.REFERENCES: config.references >= 2,
        Need.FOUR_REFERENCES: config.references >= 4,
        Need.NON_MEMBERS: bool(dataset.is_non_member.any()),
        Need.BOTH_SIDES: split.has_enough_records,
    }


def skip_fine_tuning_attacks(runner: MembershipRunner, config: AuditConfig) -> None:
    """Skip the attacks that would fine-tune the reference, which does not fit in GPU memory."""
    # A `train` function trains the shadow models without the reference.
    steps = {"tuning"} if config.train else {"tuning", "shadow"}
    for attack in runner.get_pending_attacks():
        if steps.intersection(attack.wants):
            runner.skip_attack(attack, TOO_LARGE_TO_FINE_TUNE_MESSAGE)
