"""The `extract` command: run the extraction attacks, score the surrogate and build the report."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from leakmeter.core.command import define_command
from leakmeter.data.dataset import DatasetSplit, select_rows
from leakmeter.data.tables.sample import load_sample
from leakmeter.errors import MIN_SHARED_RECORD_COUNT
from leakmeter.model_extraction.config import ExtractionConfig
from leakmeter.model_extraction.evaluation import (
    AGREEMENT_RELATIVE_TOLERANCE,
    AgreementCheckpoint,
    AgreementMetrics,
    FidelityMetrics,
    RowRecoveryMetrics,
    classify_extraction_finding,
    compute_agreement,
    compute_agreement_costs,
    compute_row_recovery,
)
from leakmeter.model_extraction.inputs import QueryAuditInputs, open_query_audit_inputs
from leakmeter.model_extraction.queries.oracle import query_target_predictions
from leakmeter.model_extraction.queries.output_spec import OutputSpec
from leakmeter.model_extraction.result import (
    ExtractionAttackResult,
    ExtractionResult,
    RecoveredParameters,
    add_extraction_summary,
)
from leakmeter.model_extraction.scheduler import AttackScheduler
from leakmeter.model_extraction.validity import (
    check_extraction_result,
    check_repeated_rows,
    run_validity_checks,
)
from leakmeter.models.classifier.estimator import (
    EstimatorTarget,
    LabelOnlyEstimatorTarget,
    PartialTree,
)
from leakmeter.models.surrogate.description import (
    SurrogateFormatter,
    describe_surrogate_architecture,
)
from leakmeter.models.surrogate.predictors import Kernel, SurrogateModel
from leakmeter.models.surrogate.surrogate import ReconstructedRows, Surrogate
from leakmeter.report.report import Report, finalize_report
from leakmeter.runtime.context import RunContext

MAX_DISPLAYED_TERMS = 12
MAX_DISPLAYED_OUTPUTS = 6
MAX_DISPLAYED_TREE_DEPTH = 3
MAX_EXACT_KERNEL_DISTANCE = 1e-6
"""A kernel surrogate within this distance is assumed to have the target's functional form."""

MAX_SCORING_CELLS = 30_000_000


@define_command(ExtractionConfig)
def extract(config: ExtractionConfig, context: RunContext) -> Report[ExtractionResult]:
    """Copy a model through its predictions alone, and measure the queries that this takes.

    Args:
        {options}

    Returns:
        A report, whose `surrogate` is the copy.

    Raises:
        InputError: If the model, the data or an option cannot be used.

    Example:
        >>> import leakmeter
        >>> from sklearn.datasets import make_classification
        >>> from sklearn.linear_model import LogisticRegression
        >>> X, y = make_classification(500, random_state=0)
        >>> leakmeter.extract(LogisticRegression().fit(X, y), data=X, budget=30).result.finding
        'exact'
    """
    with open_query_audit_inputs(config, context) as inputs:
        members = None
        if config.members is not None:
            members = load_sample(
                config.members,
                inputs.target.schema,
                config.label,
                "members",
                encoding=config.encoding,
            )
            # Reject incompatible columns before any query is paid for.
            inputs.domain.features_to_points(select_rows(members.features, slice(1)))
        scorer = FidelityScorer.from_inputs(inputs)
        prober = inputs.build_prober(
            inputs.points[scorer.held_out_count :],
            accepts_incomplete_rows=isinstance(inputs.model, PartialTree),
        )
        scheduler = AttackScheduler(prober, inputs.runner)
        with prober.oracle.track_progress(context.progress):
            curve = _run_attacks(scheduler, scorer, config.query_budget)
        report = _build_report(inputs, scorer, scheduler, curve, members)
        return finalize_report(report, add_extraction_summary, config, context)


def recover_stored_rows(
    inputs: QueryAuditInputs,
    scheduler: AttackScheduler,
    fidelity: FidelityMetrics | None,
    members: DatasetSplit | None,
) -> tuple[ReconstructedRows | None, RowRecoveryMetrics | None]:
    """Match the centers of the kernel attack's surrogate with real rows.

    Args:
        inputs: The sample and its domain.
        scheduler: The scheduler, after the attacks have run.
        fidelity: The best surrogate's metrics.
        members: The training rows to match. Without them, the sample is used.

    Returns:
        The centers and their match, or two Nones if they are unlikely to be training rows.
    """
    domain = inputs.domain
    checkpoint = scheduler.runner.outputs.get("kernel")
    kernel = checkpoint.output if checkpoint else None
    if not isinstance(kernel, Kernel) or fidelity is None or fidelity.uniform.distance is None:
        return None, None
    known_points = domain.features_to_points(members.features) if members else inputs.points
    recovery = compute_row_recovery(
        kernel.centers, domain.encode_points(known_points), "members" if members else "sample"
    )
    if not members:
        recovery.rows = sorted(inputs.sample_indices[recovery.rows].tolist())
    is_solved = (
        scheduler.best_attack_id == "kernel"
        and fidelity.uniform.distance.value < MAX_EXACT_KERNEL_DISTANCE
        # Very wide Gaussians far outside the domain can approximate any smooth function.
        and np.abs(kernel.centers).max() < 2
        and kernel.gammas.sum() > 0.1
    )
    # With few columns, some centers match a row by chance.
    if not is_solved and len(recovery.rows) < max(3, recovery.centers / 4):
        return None, None
    points = domain.decode_unprojected(kernel.centers)
    points = np.where(domain.whole, domain.project_points(points), points)
    return ReconstructedRows(domain.coding, points), recovery


def summarize_recovered_parameters(surrogate: Surrogate, points: np.ndarray) -> RecoveredParameters:
    """Return the leading parameters of `surrogate`. Categories rare in `points` are redacted."""
    formatter = SurrogateFormatter(
        surrogate,
        lambda column, level: bool(np.sum(points[:, column] == level) >= MIN_SHARED_RECORD_COUNT),
    )
    parameters = RecoveredParameters(
        form=describe_surrogate_architecture(surrogate.surrogate_model),
        tree=[*formatter.iter_tree_lines(MAX_DISPLAYED_TREE_DEPTH)],
        edges=formatter.find_bin_edges(),
    )
    if linear_terms := formatter.compute_linear_weights():
        weights, _, order = linear_terms
        parameters.outputs = formatter.get_output_names()[:MAX_DISPLAYED_OUTPUTS]
        parameters.weights = [
            (formatter.get_term_name(index), weights[index, :MAX_DISPLAYED_OUTPUTS].tolist())
            for index in order[:MAX_DISPLAYED_TERMS]
        ]
    return parameters


@dataclass(frozen=True)
class FidelityScorer:
    """Compares surrogates with the target on the first sample rows and on uniform points.

    Attributes:
        held_out_count: The number of sample rows that are reserved for scoring.
        designs: The design matrices of the sample rows and of the uniform points.
        target_outputs: The target's output matrix for each of `designs`.
        has_label_mismatch: Whether the model's `predict` differs from its most probable class.
    """

    output_spec: OutputSpec
    held_out_count: int
    designs: list[np.ndarray]
    target_outputs: list[np.ndarray]
    has_label_mismatch: bool

    @classmethod
    def from_inputs(cls, inputs: QueryAuditInputs) -> FidelityScorer:
        """Select the scoring rows and query the target for them."""
        domain = inputs.domain
        max_row_count = max(200, MAX_SCORING_CELLS // len(domain.source_column_indices))
        row_count = min(max(2, inputs.remaining_scoring_queries), max_row_count)
        labels = _query_predicted_labels(inputs, max_row_count=row_count // 20)
        row_count -= len(labels)
        # Attacks keep at least half of the sample, and at least half of the rows are uniform.
        held_out_count = min(len(inputs.points), row_count) // 2
        uniform_points = domain.sample_uniform(
            row_count - held_out_count, np.random.default_rng([inputs.config.seed, 2])
        )
        outputs = inputs.query_scoring_rows(held_out_count, uniform_points)
        designs = [domain.encode_points(batch.points) for batch in inputs.scoring_batches]
        classes = inputs.output_spec.classes
        top_indices = outputs[0].argmax(axis=1)[: len(labels)]
        top_classes = [classes[index] for index in top_indices] if classes else []
        has_mismatch = set(labels) <= set(classes) and top_classes != labels[: len(top_classes)]
        return cls(inputs.output_spec, held_out_count, designs, outputs, has_mismatch)

    @property
    def has_varying_outputs(self) -> bool:
        """Whether the target's outputs differ between any two scoring rows."""
        return bool(np.ptp(np.vstack(self.target_outputs), axis=0).max() > 1e-12)

    def score_surrogate(self, surrogate: SurrogateModel) -> FidelityMetrics:
        """Return the agreement of `surrogate` with the target on both sets of rows."""
        test, uniform = (
            self._compare_outputs(expected, surrogate.predict_outputs(design))
            for design, expected in zip(self.designs, self.target_outputs, strict=True)
        )
        return FidelityMetrics(test=test, uniform=uniform)

    def _compare_outputs(self, expected: np.ndarray, predicted: np.ndarray) -> AgreementMetrics:
        spec = self.output_spec
        # A prediction that rounds to the target's output agrees with it.
        tolerance = max(AGREEMENT_RELATIVE_TOLERANCE * spec.scale, spec.value_resolution / 2)
        return compute_agreement(
            expected,
            predicted,
            distances=None if spec.is_label_only else spec.compute_distances(expected, predicted),
            tolerance=tolerance if spec.output_kind == "values" else None,
        )


def _run_attacks(
    scheduler: AttackScheduler, scorer: FidelityScorer, budget: int
) -> list[AgreementCheckpoint]:
    """Run the attacks, and return the agreement of the best surrogate by query count."""
    curve: dict[int, AgreementCheckpoint] = {}
    for attack_id, surrogate in scheduler.run_attacks():
        fidelity = scorer.score_surrogate(surrogate)
        query_count = budget - scheduler.prober.oracle.remaining_queries
        curve[query_count] = AgreementCheckpoint(
            queries=query_count,
            attack=attack_id,
            test=fidelity.test.share.value,
            uniform=fidelity.uniform.share.value,
        )
    return list(curve.values())


def _build_attack_result(
    scheduler: AttackScheduler, scorer: FidelityScorer, attack_id: str
) -> ExtractionAttackResult:
    checkpoint = scheduler.runner.outputs.get(attack_id)
    return ExtractionAttackResult(
        **dict(scheduler.runner.build_attack_result(attack_id)),
        queries=checkpoint.query_count if checkpoint else None,
        fidelity=scorer.score_surrogate(checkpoint.output) if checkpoint else None,
    )


def _build_report(
    inputs: QueryAuditInputs,
    scorer: FidelityScorer,
    scheduler: AttackScheduler,
    curve: list[AgreementCheckpoint],
    members: DatasetSplit | None,
) -> Report[ExtractionResult]:
    """Score each attack's last surrogate, and decide the finding and the validity checks."""
    spec = inputs.output_spec
    attacks = {
        attack_id: _build_attack_result(scheduler, scorer, attack_id)
        for attack_id in inputs.runner.attacks
    }
    fidelity = attacks[scheduler.best_attack_id].fidelity if scheduler.best_attack_id else None
    finding = classify_extraction_finding(
        fidelity,
        is_claimed_exact=scheduler.is_exact,
        has_varying_predictions=scorer.has_varying_outputs,
        rounding_step=spec.rounding_step,
    )
    model = scheduler.best_surrogate
    surrogate = (
        Surrogate(inputs.domain, model, spec.output_kind, list(spec.classes)) if model else None
    )
    rows, recovery = recover_stored_rows(inputs, scheduler, fidelity, members)
    has_leak = finding in ("exact", "close") or (recovery and recovery.rows)
    # This queries the target, so it comes before the query counts are summarized.
    stability = check_repeated_rows(inputs, scheduler.prober.oracle, model)
    result = ExtractionResult(
        verdict="leak" if has_leak else "inconclusive",
        attack=scheduler.best_attack_id,
        finding=finding,
        other_labels=scorer.has_label_mismatch,
        stopped_early=scheduler.is_exact,
        fidelity=fidelity,
        curve=curve,
        costs=compute_agreement_costs(curve, fidelity, inputs.config.price) if fidelity else [],
        recovered=summarize_recovered_parameters(surrogate, inputs.points) if surrogate else None,
        stored_rows=recovery,
        attacks=sorted(attacks.values(), key=lambda entry: (entry.queries is None, entry.queries)),
        **inputs.build_common_result_fields(scheduler.prober.oracle, members),
    )
    result.checks = run_validity_checks(inputs, result, stability, *check_extraction_result(result))
    return Report(result, surrogate=surrogate, reconstructed_rows=rows)


def _query_predicted_labels(inputs: QueryAuditInputs, max_row_count: int) -> list[Any]:
    """Return the result of `predict` for the first rows, if the attacks get scores instead."""
    target = inputs.target
    row_count = min(max_row_count, len(inputs.points) // 2)
    if type(target) is not EstimatorTarget or not target.has_separate_predict or not row_count:
        return []
    inputs.check_query_count += row_count
    labels = query_target_predictions(
        LabelOnlyEstimatorTarget(target.model), select_rows(inputs.features, slice(row_count))
    ).values
    return labels.tolist() if labels.ndim == 1 else [None] * row_count
