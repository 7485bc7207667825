"""The summary, warnings and next steps of a membership audit, in plain words."""

import math
from collections.abc import Iterator

from leakmeter.core.metrics import HEADLINE_FPR, RocMetrics
from leakmeter.core.result import ValidityCheckId, ValidityCheckStatus, VerdictReason
from leakmeter.errors import format_count_with_noun
from leakmeter.membership.evaluation.controls import MAX_NONE_FOUND_TPR
from leakmeter.membership.evaluation.slices import SliceAnalysis, SliceResult
from leakmeter.membership.result import CandidateSetResult, MembershipResult
from leakmeter.report.text import (
    format_nominal_percent,
    format_p_value,
    format_percent,
    format_percent_range,
)
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL

NO_GENERALIZATION_GAP_WARNING = (
    "The model fits the members no better than the non-members, as a well-protected one does. So "
    "would one that never saw them: the result holds if they are its training records, prepared as "
    "in training."
)
# Without a leak, this many records in each set put the TPR's upper bound below
# `MAX_NONE_FOUND_TPR` in 95% of audits.
_RECOMMENDED_RECORD_COUNT = 1500
_INCONCLUSIVE_SENTENCES = {
    VerdictReason.SHIFTED: (
        "No attack does better than that difference allows, so a leak can be neither shown nor "
        "ruled out."
    ),
    VerdictReason.TOO_FEW_RECORDS: (
        "No attack did clearly better than guessing, but there are too few records to rule out a "
        "leak."
    ),
    VerdictReason.WEAK_CONTROLS: (
        "Some attacks tell the two sets apart. That may be a leak, or a difference such as topics "
        "or wrong labels: the controls are too weak to tell."
    ),
    VerdictReason.NO_NON_MEMBERS: (
        "Without records that the model never saw, its own leak cannot be measured."
    ),
}
_DISCLOSURES_BY_FAMILY = {
    "classifier": "who was in its training data",
    "language": "which texts were in its training data",
    "rag": "which documents are in its store",
    "multimodal": "which images were in its training data",
}
_DEFAULT_MITIGATION = (
    "Retrain so that single records matter less: try stronger regularization, less training or "
    "differential privacy."
)
_FINE_TUNING_MITIGATION = (
    "Retrain so that single records matter less: try fewer epochs, a lower learning rate, a small "
    "LoRA or DP-SGD."
)
_MITIGATIONS_BY_FAMILY = {
    "language": (
        f"{_FINE_TUNING_MITIGATION} 'leakmeter defend' compares such settings, given your training "
        "code."
    ),
    "multimodal": _FINE_TUNING_MITIGATION,
    "rag": (
        "Retrieve only documents that the person asking may read. A filter on questions stops only "
        "the forms that it knows."
    ),
}
_REGULARIZERS_BY_ESTIMATOR_KEYWORDS = {
    ("forest", "tree", "bagging"): "larger leaves (min_samples_leaf) or less depth",
    ("boost", "xgb", "lgbm", "gbm"): "fewer or shallower trees, or early stopping",
    ("neighbors",): "many more neighbors, with equal weights",
    ("mlp", "torch"): "more weight decay, early stopping or DP-SGD",
    ("logistic",): "a larger alpha",
    ("svc", "svr"): "a smaller C",
}


def add_membership_summary(result: MembershipResult) -> MembershipResult:
    """Return a copy of `result` with its summary, warnings and next steps."""
    return result.add_summary(
        _describe_findings(result), _iter_warnings(result), _suggest_next_steps(result)
    )


def describe_slices(slices: SliceAnalysis) -> Iterator[str]:
    """Yield a sentence on the unit-level slice, and one on the worst slice if that is another."""
    worst, unit_slice = slices.worst_slice, slices.unit_level_slice
    if unit_slice and (tpr_text := _describe_slice_tpr(unit_slice, "people")):
        yield f"Pooling each person's records, an attacker finds {tpr_text}."
    if worst and worst is not unit_slice and (tpr_text := _describe_slice_tpr(worst, "members")):
        caveat = "" if worst.is_leaking else ", which chance could explain"
        yield f"The worst slice is {worst.title}, where an attacker finds {tpr_text}{caveat}."


def _describe_slice_tpr(slice_result: SliceResult, noun: str) -> str | None:
    """Describe a slice's TPR at the lowest FPR that it resolves, if it resolves any."""
    rate = slice_result.lowest_fpr_rate
    if rate is None or rate.found is None:
        return None
    return (
        f"{format_percent(rate.found.value)} of {slice_result.members:,} {noun} at "
        f"{format_nominal_percent(rate.fpr)} false alarms"
    )


def _describe_findings(result: MembershipResult) -> Iterator[str]:
    metrics = result.headline.figures
    if result.controls.shifted:
        yield (
            "The members and the non-members differ in ways that have nothing to do with the model."
        )
    if result.reason is VerdictReason.TOO_FEW_RECORDS and result.gate:
        yield "No attack did clearly better than guessing. A small leak is not ruled out."
    elif result.reason in _INCONCLUSIVE_SENTENCES:
        yield _INCONCLUSIVE_SENTENCES[result.reason]
    elif metrics and result.verdict == "leak":
        yield from _describe_leak(result, metrics)
    elif metrics and result.verdict == "none-found" and (tpr := metrics.get_tpr()):
        yield (
            f"No attack could tell the {_get_member_noun(result)} from the others. Accepting 1 "
            f"false alarm in 100, an attacker finds at most {format_percent(tpr.high)} of them; "
            "guessing finds 1%."
        )
    elif metrics:
        yield "No attack showed a leak."
    if result.verdict == "leak" or result.is_passing:
        yield from describe_slices(result.slices)
    if group := next(iter(result.slices.suspected), None):
        yield (
            f"In {group.name}, the attack flags {format_percent(group.found.value)} of "
            f"{format_count_with_noun(group.members, 'member')}, but there are too few records to "
            "test that group."
        )
    if result.is_passing:
        yield _describe_coverage(result)
    if (quoted := result.verbatim) and quoted.members.hits > quoted.non_members.hits:
        yield f"It quoted {quoted.members.hits:,.0f} of the {quoted.members.of:,} word for word."
    if (estimate := result.references.estimate) and (tpr := estimate.get_tpr()):
        yield (
            f"Models trained the same way on {result.references.trained_on:,} of these records "
            f"give away {format_percent(tpr.value)} ({format_percent_range(tpr)}) of their members "
            "at 1% false alarms."
        )
    elif estimate:
        yield f"On models trained the same way, the AUC is {estimate.auc.value:.2f}."
    if result.candidates:
        yield from _describe_candidates(result.candidates)


def _get_member_noun(result: MembershipResult) -> str:
    return "stored documents" if result.family == "rag" else "training records"


def _describe_leak(result: MembershipResult, metrics: RocMetrics) -> Iterator[str]:
    opening = "Beyond that, the" if result.controls.shifted else "The"
    answers = f"{opening} {'system' if result.family == 'rag' else 'model'}'s answers"
    if result.is_slight_leak:
        yield f"{answers} carry a real but slight trace of its {_get_member_noun(result)}."
    else:
        disclosure = _DISCLOSURES_BY_FAMILY.get(
            result.family, "which records were in its training data"
        )
        extent = "many" if result.is_large_leak else "some"
        yield f"{answers} show {disclosure}, for {extent} records."
    if tpr := metrics.get_tpr():
        yield (
            f"Accepting 1 false alarm in 100, an attacker finds {format_percent(tpr.value)} of the "
            f"{_get_member_noun(result)}; guessing finds 1%."
        )
    is_significant_overall = any(
        (attack.p_value or 0) < SIGNIFICANCE_LEVEL for attack in result.get_attacks_by_status("ran")
    )
    if is_significant_overall and (not tpr or tpr.low <= HEADLINE_FPR):
        yield _describe_auc_evidence(result, metrics)
    if result.controls.shifted:
        yield "These figures include the difference between the sets."


def _describe_auc_evidence(result: MembershipResult, headline: RocMetrics) -> str:
    """Describe the AUC, of the headline or another attack, that shows a leak the TPR does not."""
    best = min(result.get_attacks_by_status("ran"), key=lambda attack: attack.p_value or 0)
    assert best.figures is not None
    if headline.auc.low > 0.5 and headline.auc.high >= best.figures.auc.value:
        return f"The attack has an AUC of {headline.auc.value:.3f}, where guessing has 0.5."
    qualifier = "" if best.id in result.headline.attacks else "not the headline but "
    return (
        f"The clearest sign is {qualifier}the {best.id} attack, with an AUC of "
        f"{best.figures.auc.value:.3f} where guessing has 0.5."
    )


def _describe_coverage(result: MembershipResult) -> str:
    data, slices = result.data, result.slices
    text = (
        f"The audit covered {data.members:,} members and {data.non_members:,} non-members, with "
        f"{format_count_with_noun(len(result.get_attacks_by_status('ran')), 'attack')}"
    )
    if slices.tested_count:
        text += f", overall and in {format_count_with_noun(slices.tested_count, 'slice')}"
    if slices.too_small_count:
        groups = format_count_with_noun(slices.too_small_count, "group")
        text += f"; it had too few records to judge {groups}"
    return f"{text}."


def _describe_candidates(candidates: CandidateSetResult) -> Iterator[str]:
    if candidates.shifted:
        yield "The candidates differ from the non-members apart from membership."
    finding = (
        "show signs of having been trained on"
        if candidates.trained_on
        else "show no clear sign of having been trained on, which does not prove that none was"
    )
    if candidates.trained_on or candidates.p_value >= SIGNIFICANCE_LEVEL:
        p_text = format_p_value(candidates.p_value)
        finding += f" (p {p_text})" if p_text.startswith("<") else f" (p = {p_text})"
    yield f"As a set, the {candidates.count:,} candidates {finding}."
    if candidates.trained_on:
        yield (
            f"{candidates.below_one_percent:,} of them stand out on their own, where chance would "
            f"give about {candidates.count / 100:.0f}."
        )


def _iter_warnings(result: MembershipResult) -> Iterator[str]:
    data, model = result.data, result.model
    is_training_set_confirmed = any(
        check.id is ValidityCheckId.TRAINING_SET and check.status is ValidityCheckStatus.PASSED
        for check in result.checks
    )
    if (
        model.fits_members_better is False
        and result.verdict != "leak"
        and not is_training_set_confirmed
    ):
        yield NO_GENERALIZATION_GAP_WARNING
    if model.gives == "labels":
        yield (
            "The model gave only labels, and the figures hold only for that. Its probabilities, or "
            "its file, usually give away much more."
        )
    if any(attack.inverted and attack.id in ("loss", "reference") for attack in result.attacks):
        yield (
            "The model finds the members less likely than the others, as after unlearning. That "
            "gives them away just as well, unless the two files are swapped."
        )
    if failed_ids := [attack.id for attack in result.get_attacks_by_status("failed")]:
        yield f"These attacks failed and prove nothing: {', '.join(failed_ids)}."
    if data.members_in_both:
        counts = (
            f"{format_count_with_noun(data.members_in_both, 'member')} and "
            f"{format_count_with_noun(data.non_members_in_both, 'non-member')}"
        )
        if data.overlap_dropped:
            yield f"{counts} were in both sets, and were dropped from both."
        elif data.members_in_both > 0.01 * data.members:
            yield f"{counts} are in both sets. They are kept: a random split would share as many."
    if data.repeats_are_units:
        yield "Many records are repeated within a set, so identical ones count as one unit."
    if result.candidates and result.candidates.shifted:
        yield "As the candidates are unlike the non-members, their own p-values cannot be trusted."
    elif result.candidates and not result.candidates.fully_controlled:
        yield (
            "There are too few candidates to check well that they are like the non-members. Their "
            "p-values hold only if they are."
        )
    for check in result.failed_checks:
        if check is not result.main_failed_check:
            yield f"The {check.id} check failed too: {check.measured}."
    yield from data.notices


def _suggest_next_steps(result: MembershipResult) -> Iterator[str]:
    """Yield the steps that follow from the verdict, most urgent first.

    Failed validity checks have their own remedies.
    """
    has_measured_leak = result.verdict == "leak" and result.headline.figures is not None
    is_classifier = result.family == "classifier"
    if result.reason is VerdictReason.UNANSWERED and result.family == "rag":
        yield "Add --attacks all and --helper questions=MODEL, whose questions pass filters."
    if result.reason is VerdictReason.WEAK_CONTROLS:
        yield "Give all of the training records, or as --reference a model as good that saw none."
    if result.controls.suggests_units:
        yield (
            "The records seem to come in groups, such as several for one person. Name the column "
            "that identifies a group with --unit."
        )
    if result.slices.suspected:
        yield f"Audit more records of {result.slices.suspected[0].name}, so that it can be tested."
    if has_measured_leak:
        yield from _suggest_leak_responses(result)
    if result.controls.shifted and result.family == "rag":
        yield "Leave random documents out of the store, and give them as --non-members."
    elif result.controls.shifted or result.reason is VerdictReason.NO_NON_MEMBERS:
        yield "Hold out whole people at random before training, and give them as --non-members."
    if is_classifier and result.get_attacks_by_status("failed"):
        yield "If the reference models fail to train, pass your own --train module:function."
    if result.reason is VerdictReason.TOO_FEW_RECORDS and not result.slices.suspected:
        yield _suggest_sample_size(result)
    if result.reason is VerdictReason.NO_MEMBERS:
        yield (
            "Start from the candidates with the smallest p-values, in candidate-scores.csv."
            if result.verdict == "leak"
            else "More candidates or more non-members make the test sharper."
        )
    if has_measured_leak and result.family == "language":
        yield "Run 'leakmeter memorization' to see whether the texts themselves come out."
    has_trainer = result.references.recipe is not None
    if is_classifier and result.model.queries and not has_trainer and not result.failed_checks:
        yield "Pass --train module:function, so that the strongest attacks can retrain the model."
    if is_classifier and not result.model.queries and result.data.has_features:
        yield "Audit the model itself if you can: that allows much stronger attacks."
    if result.verdict == "none-found":
        yield "Audit again whenever the model or its data changes; --fail-above does that in CI."


def _suggest_leak_responses(result: MembershipResult) -> Iterator[str]:
    if result.gate:
        yield "The leak is within your limits. Audit again whenever the model or its data changes."
        return
    if result.is_gate_undecided and not result.unreliability_reason and not result.is_large_leak:
        noun = "people" if result.slices.unit_level_slice else "records"
        yield f"Audit more {noun}, so that the gate can tell whether the leak exceeds the limit."
    elif result.gate is None and result.leak_size == "slight":
        yield "Decide whether so small a leak matters here, and set --fail-above to suit."
    yield _suggest_mitigation(result)
    if not result.is_slight_leak:
        publication = "" if result.family == "rag" else ", and do not publish it"
        yield f"Until then, limit who may query it{publication}."


def _suggest_mitigation(result: MembershipResult) -> str:
    if result.family != "classifier":
        return _MITIGATIONS_BY_FAMILY.get(result.family, _DEFAULT_MITIGATION)
    estimator_name = result.model.description.rpartition(" > ")[2].lower()
    matches = (
        regularizer
        for keywords, regularizer in _REGULARIZERS_BY_ESTIMATOR_KEYWORDS.items()
        if any(keyword in estimator_name for keyword in keywords)
    )
    advice = next(matches, "stronger regularization or early stopping")
    if result.references.recipe is None:
        return f"Retrain it: try {advice}. Given a way to train, 'leakmeter defend' tests that."
    return f"Run 'leakmeter defend' to find a safer model. What usually helps here is {advice}."


def _suggest_sample_size(result: MembershipResult) -> str:
    assert result.headline.figures is not None
    required_count: float = _RECOMMENDED_RECORD_COUNT
    if (rate := result.headline.figures.get_rate(HEADLINE_FPR)) and rate.needed:
        required_count *= rate.needed * HEADLINE_FPR  # The design effect of related records.
    current_count = min(result.data.members, result.data.non_members)
    suggested_count = max(math.ceil(required_count / 100) * 100, 2 * current_count)
    return (
        f"Audit about {suggested_count:,} records on each side. That can show whether fewer than "
        f"{MAX_NONE_FOUND_TPR:.0%} of members are found."
    )
