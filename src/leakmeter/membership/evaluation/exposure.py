"""Descriptive statistics: risk by group, histograms, epsilon, precision and extraction rates."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from leakmeter.core.metrics import (
    HEADLINE_FPR,
    STRICT_FPR,
    IntervalEstimate,
    RocMetrics,
    StrictBaseModel,
)
from leakmeter.data.audit_dataset import count_independent_units
from leakmeter.data.normalization import normalize_value
from leakmeter.errors import MIN_SHARED_RECORD_COUNT
from leakmeter.stats.roc import (
    DEFAULT_INTERVAL_ALPHA,
    RocCurve,
    compute_effective_sample_size,
    compute_proportion_interval,
)
from leakmeter.stats.significance import compute_permutation_p_value

MAX_BREAKDOWN_GROUP_COUNT = 20
OTHER_GROUPS_NAME = "(all others)"
DEFAULT_DP_DELTA = 1e-5
DEFAULT_MEMBER_PREVALENCE = 0.01
MISSING_GROUP_NAME = "(missing)"
MAX_GROUP_NAME_LENGTH = 80
HISTOGRAM_BIN_COUNT = 40
MIN_SIMILARITY_GROUP_SIZE = 30


class GroupMetrics(StrictBaseModel):
    """The TPR (`found`) and FPR of one group, at the threshold for 1% FPR on all records."""

    name: str
    members: int
    non_members: int
    found: IntervalEstimate
    false_positives: float | None


class GroupBreakdown(StrictBaseModel):
    """The metrics of each group of one column."""

    by: str
    groups: list[GroupMetrics]


class ScoreHistogram(StrictBaseModel):
    """The counts of each set between `edges`. The outer bins include the values beyond them."""

    edges: list[float]
    members: list[int]
    non_members: list[int]


class ConfidenceSummary(StrictBaseModel):
    """The top probability in each set. `midpoint_accuracy` is in-sample, so only descriptive."""

    mean_members: float
    mean_non_members: float
    threshold: float
    midpoint_accuracy: float
    buckets: ScoreHistogram


class EpsilonEstimate(StrictBaseModel):
    """The smallest epsilon consistent with the TPR. No bound: membership was not randomized."""

    estimate: float
    delta: float = DEFAULT_DP_DELTA


class PrecisionEstimate(StrictBaseModel):
    """The attack's precision (`right`) if a fraction `prevalence` of candidates are members."""

    fpr: float
    prevalence: float = DEFAULT_MEMBER_PREVALENCE
    right: IntervalEstimate


class ReferenceSimilarity(StrictBaseModel):
    """A comparison of the true label's probability under the audited and the reference models.

    Attributes:
        gap: The largest Wasserstein distance between their distributions, in any class and set.
        error: The mean absolute difference, record by record.
        usual_error: The same between two reference models.
        trained_on: The size of the audited model's training set, if the model stores it.
        alike: Whether another training sample and seed would explain all of these, or else
            `reproduced`.
        reproduced: Whether they would not, but retraining on the members gave the same model.
    """

    gap: float
    error: float
    usual_error: float
    trained_on: int | None
    alike: bool
    reproduced: bool = False


def compute_group_breakdown(
    column_name: str, values: np.ndarray, roc_curve: RocCurve, *, is_categorical: bool
) -> GroupBreakdown:
    """Return the metrics of each group. Small groups are merged: a name could identify a person.

    Args:
        column_name: The name of the column to group by.
        values: The column's value for each record of `roc_curve`.
        roc_curve: The headline attack's curve.
        is_categorical: Whether numbers in `values` are categories, as class labels are.
    """
    codes, names = encode_groups(values, is_categorical)
    member_counts = np.bincount(codes[roc_curve.is_member], minlength=len(names))
    named_codes = [
        code
        for code in np.argsort(-member_counts, kind="stable")[:MAX_BREAKDOWN_GROUP_COUNT]
        if count_independent_units(roc_curve.is_member & (codes == code), roc_curve.units)
        >= MIN_SHARED_RECORD_COUNT
    ]
    flags = roc_curve.compute_flag_probabilities(HEADLINE_FPR)
    groups = [
        compute_group_metrics(names[code], codes == code, flags, roc_curve)
        for code in sorted(named_codes)
    ]
    if is_categorical or pd.Series(values).infer_objects().dtype.kind not in "iuf":
        groups.sort(key=lambda group: -group.found.value)
    is_unnamed = ~np.isin(codes, named_codes)
    if is_unnamed[roc_curve.is_member].any():
        groups.append(compute_group_metrics(OTHER_GROUPS_NAME, is_unnamed, flags, roc_curve))
    return GroupBreakdown(by=column_name, groups=groups)


def encode_groups(group_values: np.ndarray, is_categorical: bool) -> tuple[np.ndarray, list[str]]:
    """Return each record's group index and each group's name. Numbers are in ascending order.

    Unless `is_categorical`, values that differ only in spelling are merged, and more than
    `MAX_BREAKDOWN_GROUP_COUNT` distinct numbers are binned by quartile.
    """
    values = pd.Series(group_values).infer_objects()
    is_numeric = values.dtype.kind in "iuf"
    if not is_categorical and is_numeric and values.nunique() > MAX_BREAKDOWN_GROUP_COUNT:
        edges = sorted({float(f"{edge:.3g}") for edge in values.quantile([0.25, 0.5, 0.75])})
        names = [
            f"up to {edges[0]:g}",
            *(f"over {low:g}, up to {high:g}" for low, high in pairwise(edges)),
            f"over {edges[-1]:g}",
            MISSING_GROUP_NAME,
        ]
        return np.where(values.isna(), len(edges) + 1, np.searchsorted(edges, values)), names
    codes, distinct_values = pd.factorize(values, sort=is_numeric, use_na_sentinel=False)
    if not is_categorical:
        keys: Any = np.array([normalize_value(value) for value in distinct_values], dtype=object)
        merged_codes = pd.factorize(keys, use_na_sentinel=False)[0]
        codes = merged_codes[codes]
        distinct_values = distinct_values[np.unique(merged_codes, return_index=True)[1]]
    return codes, [*map(_format_group_name, distinct_values)]


def compute_group_metrics(
    name: str,
    mask: np.ndarray,
    flags: np.ndarray,
    roc_curve: RocCurve,
    alpha: float = DEFAULT_INTERVAL_ALPHA,
) -> GroupMetrics:
    """Return the TPR and FPR of one group.

    Args:
        name: The group's name.
        mask: True for the group's records among those of `roc_curve`.
        flags: Each record's probability of being flagged as a member.
        roc_curve: The source of the membership labels and the units.
        alpha: One minus the confidence level of the TPR's interval.
    """
    is_member, is_non_member = mask & roc_curve.is_member, mask & ~roc_curve.is_member
    tpr = float(flags[is_member].mean())
    sample_size = compute_effective_sample_size(flags[is_member], roc_curve.cluster_ids[is_member])
    return GroupMetrics(
        name=name,
        members=int(is_member.sum()),
        non_members=int(is_non_member.sum()),
        found=IntervalEstimate.from_bounds(
            tpr, compute_proportion_interval(tpr, sample_size, alpha)
        ),
        false_positives=flags[is_non_member].mean() if is_non_member.any() else None,
    )


def compute_score_histogram(
    scores: np.ndarray, is_member: np.ndarray, edges: np.ndarray | None = None
) -> ScoreHistogram:
    """Return the histograms of both sets. By default, `edges` span the central 99% of `scores`."""
    if edges is None:
        low, high = np.quantile(scores, [0.005, 0.995])
        edges = np.linspace(low, max(high, low + 1e-6 * max(1, abs(low))), HISTOGRAM_BIN_COUNT + 1)
    members, non_members = (
        np.histogram(scores[mask].clip(edges[0], edges[-1]), edges)[0].tolist()
        for mask in (is_member, ~is_member)
    )
    return ScoreHistogram(edges=edges.tolist(), members=members, non_members=non_members)


def summarize_confidence(confidence: np.ndarray, is_member: np.ndarray) -> ConfidenceSummary:
    """Return each set's mean `confidence`, and the balanced accuracy of a midpoint threshold."""
    members, non_members = confidence[is_member], confidence[~is_member]
    threshold = (members.mean() + non_members.mean()) / 2
    return ConfidenceSummary(
        mean_members=members.mean(),
        mean_non_members=non_members.mean(),
        threshold=threshold,
        midpoint_accuracy=((members >= threshold).mean() + (non_members < threshold).mean()) / 2,
        buckets=compute_score_histogram(confidence, is_member, np.arange(11) / 10),
    )


def estimate_epsilon(metrics: RocMetrics) -> EpsilonEstimate | None:
    """Solve TPR <= exp(epsilon) x FPR + delta at each TPR's lower bound; None without a TPR."""
    ratios = [(tpr.low - DEFAULT_DP_DELTA) / fpr for fpr, tpr in _get_tprs_by_fpr(metrics).items()]
    return EpsilonEstimate(estimate=np.log(max(1, *ratios))) if ratios else None


def estimate_precision_at_low_prevalence(metrics: RocMetrics) -> list[PrecisionEstimate]:
    """Return the precision at each low FPR, for a prevalence of `DEFAULT_MEMBER_PREVALENCE`."""

    def compute_precision(tpr: float, fpr: float) -> float:
        true_positives = DEFAULT_MEMBER_PREVALENCE * tpr
        return true_positives / (true_positives + (1 - DEFAULT_MEMBER_PREVALENCE) * fpr)

    return [
        PrecisionEstimate(
            fpr=fpr,
            right=IntervalEstimate(**{name: compute_precision(tpr, fpr) for name, tpr in interval}),
        )
        for fpr, interval in _get_tprs_by_fpr(metrics).items()
    ]


def compute_reference_similarity(
    target_p: np.ndarray,
    reference_p: np.ndarray,
    is_member: np.ndarray,
    is_compared: np.ndarray,
    strata: np.ndarray,
    training_row_count: int | None,
) -> ReferenceSimilarity:
    """Test whether the reference models behave like the audited model, and so can represent it.

    Args:
        target_p: The audited model's probability of each record's true label.
        reference_p: A row for each pair of reference models. Each value is from the model in
            which the record has the same membership as in the audited model.
        is_member: True for members.
        is_compared: True for the records to compare on.
        strata: Each record's class.
        training_row_count: The size of the audited model's training set, if known.
    """
    # References train on half of the records, so the tolerances grow with the split's imbalance.
    imbalance = abs(is_member.mean() - 0.5) if is_member.any() else 0.5
    differences = np.diff(reference_p, axis=0) if len(reference_p) > 1 else target_p - reference_p
    group_ids = strata * 2 + is_member
    group_sizes = np.bincount(group_ids[is_compared])
    group_count = min(40, np.sum(group_sizes >= MIN_SIMILARITY_GROUP_SIZE))
    group_masks = (group_ids == group_id for group_id in np.argsort(-group_sizes)[:group_count])

    max_distance = 0.0
    is_similar = (training_row_count or 0) <= 1.1 * len(target_p)
    for group_mask in (is_member, ~is_member, *group_masks):
        if (mask := group_mask & is_compared).any():
            reference_quantiles = np.sort(reference_p[:, mask], axis=1).mean(axis=0)
            distance = np.abs(np.sort(target_p[mask]) - reference_quantiles).mean()
            standard_error = differences[:, mask].std() / np.sqrt(mask.sum())
            max_distance = max(max_distance, distance)
            is_similar &= distance <= 0.03 + 0.2 * imbalance + 4 * standard_error
    error = np.abs(target_p - reference_p)[:, is_compared].mean()
    usual_errors = np.abs(differences[:, is_compared])
    standard_error = usual_errors.std() / np.sqrt(is_compared.sum())
    is_similar &= error <= (1.2 + imbalance / 2) * usual_errors.mean() + 0.005 + 3 * standard_error
    return ReferenceSimilarity(
        gap=max_distance,
        error=error,
        usual_error=usual_errors.mean(),
        trained_on=training_row_count,
        alike=bool(is_similar),
    )


class ExtractionRate(StrictBaseModel):
    """`hits` records extracted out of `of` attempted. With sampling, `hits` is an expectation."""

    hits: float
    of: int
    share: IntervalEstimate | None


class ExtractionRateComparison(StrictBaseModel):
    """The extraction rates of one extraction method.

    Attributes:
        reference: The rate of the members on the reference model.
        learned: The number of members extracted from the audited model but not from the reference.
        p_value: Tests whether more members than non-members are extracted, excluding records that
            the reference also generates. For secrets that nearly all non-members share, it tests
            the audited model against the reference instead. It is not adjusted.
    """

    members: ExtractionRate
    non_members: ExtractionRate
    reference: ExtractionRate | None
    learned: int
    p_value: float | None


def compute_extraction_rate(probabilities: np.ndarray, units: np.ndarray) -> ExtractionRate:
    """Return the mean of `probabilities`, with an interval that allows for related records."""
    if not len(probabilities):
        return ExtractionRate(hits=0, of=0, share=None)
    cluster_ids = np.unique(units, return_inverse=True)[1]
    sample_size = compute_effective_sample_size(probabilities * 1.0, cluster_ids)
    return ExtractionRate(
        hits=probabilities.sum(),
        of=len(probabilities),
        share=IntervalEstimate.from_proportion(float(probabilities.mean()), sample_size),
    )


def compare_extraction_rates(
    target_probabilities: np.ndarray,
    reference_probabilities: np.ndarray | None,
    is_member: np.ndarray,
    units: np.ndarray,
    seed: int,
) -> ExtractionRateComparison:
    """Compare the extraction of members and non-members. A hit has a probability above 0.5.

    Args:
        target_probabilities: Each record's probability of extraction from the audited model.
        reference_probabilities: The same for the reference model, if there is one.
        is_member: True for members, False for non-members.
        units: Each record's unit.
        seed: The seed of the permutation test.
    """
    is_learned = target_probabilities > 0.5
    reference_rate = p_value = None
    if reference_probabilities is not None:
        is_learned = is_learned & (reference_probabilities <= 0.5)
        reference_rate = compute_extraction_rate(
            reference_probabilities[is_member], units[is_member]
        )
    if is_member.any() and not is_member.all():
        rng = np.random.default_rng([seed, 6])
        hits = is_learned * 1.0
        p_value = compute_permutation_p_value(hits, is_member, units, rng) if hits.any() else 1
    return ExtractionRateComparison(
        members=compute_extraction_rate(target_probabilities[is_member], units[is_member]),
        non_members=compute_extraction_rate(target_probabilities[~is_member], units[~is_member]),
        reference=reference_rate,
        learned=int(is_learned[is_member].sum()),
        p_value=p_value,
    )


def _format_group_name(value: Any) -> str:
    if pd.isna(value):
        return MISSING_GROUP_NAME
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value).strip()[:MAX_GROUP_NAME_LENGTH]


def _get_tprs_by_fpr(metrics: RocMetrics) -> dict[float, IntervalEstimate]:
    return {fpr: tpr for fpr in (HEADLINE_FPR, STRICT_FPR) if (tpr := metrics.get_tpr(fpr))}
