"""The validity checks and the report entries of a target that only returns text."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from leakmeter.core.result import (
    SourceFingerprint,
    ValidityCheck,
    ValidityCheckId,
    VerdictReason,
    fail_stable_outputs,
)
from leakmeter.errors import BudgetExhaustedError, format_count_with_noun
from leakmeter.membership.result import TargetModelSummary
from leakmeter.models.chat.base import ChatRequest, ChatResponse
from leakmeter.models.chat.session import ResponseCollector, compute_response_similarity
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL, compute_match_p_value

MAX_REPEAT_ROUNDS = 4


def describe_chat_system(collector: ResponseCollector) -> TargetModelSummary:
    """Return the report's summary of a system that outputs only text."""
    return TargetModelSummary(
        description=collector.target.description, gives="text", queries=collector.query_count
    )


def build_response_source(collector: ResponseCollector) -> SourceFingerprint:
    """Return a fingerprint of the responses, for a system that has no file to hash."""
    texts = sorted((key, response.text) for key, response in collector.responses_by_key.items())
    return SourceFingerprint(
        name="its replies", sha256=hashlib.sha256(ascii(texts).encode()).hexdigest()
    )


def repeat_questions(
    collector: ResponseCollector, requests: Sequence[ChatRequest]
) -> list[list[ChatResponse]] | None:
    """Send `requests` again, for up to `MAX_REPEAT_ROUNDS` rounds.

    One round suffices if it reproduces every response. Otherwise further rounds measure the
    variation that sampling causes.

    Returns:
        For each request, its original response and then its repeats. None if the budget ran out.
    """
    samples = [[response] for response in collector.get_responses(requests)]
    try:
        for _ in range(MAX_REPEAT_ROUNDS):
            for request, sample in zip(requests, samples, strict=True):
                sample.append(collector.query_uncached(request))
            if _are_reproduced(samples):
                break
    except BudgetExhaustedError:
        return None
    return samples


def check_repeated_responses(samples: list[list[ChatResponse]] | None, seed: int) -> ValidityCheck:
    """Check that the original responses are exchangeable with their repeats.

    Args:
        samples: The result of `repeat_questions`. None fails the check.
        seed: The seed of the permutation test.
    """
    check_id = ValidityCheckId.STABLE_OUTPUTS
    if samples is None:
        return ValidityCheck.create_failed(
            check_id,
            VerdictReason.ATTACKS_LEFT_OUT,
            "the budget did not cover repeating questions at the end",
            "Raise --budget to 50 more than the attacks need.",
        )
    count_text = format_count_with_noun(len(samples), "repeated question")
    if _are_reproduced(samples):
        return ValidityCheck.create_passed(check_id, f"{count_text} got the same replies")
    similarities = np.array([
        [[compute_response_similarity(first, second) for second in sample] for first in sample]
        for sample in samples
    ])  # fmt: skip
    measured = (
        f"for {count_text}, the original replies share {similarities[:, 0, 1:].mean():.0%} of "
        "their words with the repeats"
    )
    if compute_match_p_value(-similarities.sum(axis=2), seed) < SIGNIFICANCE_LEVEL:
        measured += ", significantly less than the repeats share with each other"
        return fail_stable_outputs(
            measured,
            "Check that each request gets its own reply, also with concurrent requests. Then run "
            "the audit again while the system is healthy and is not being redeployed.",
        )
    return ValidityCheck.create_passed(
        check_id,
        f"{measured}, which sampling explains",
        "repeating a question, whose replies vary, discloses no more than asking it once",
    )


def check_refusals(collector: ResponseCollector) -> ValidityCheck:
    """Count the refused requests. An attack with too many fails `attack-coverage` by itself."""
    # Only the exception's type is reported, since its message may quote the question.
    cause_counts = Counter(
        response.refusal_reason.partition(":")[0]
        for response in collector.responses_by_key.values()
        if response.refusal_reason
    )
    if not cause_counts:
        return ValidityCheck.create_passed(
            ValidityCheckId.ATTACK_COVERAGE, "no question raised an error"
        )
    count_text = format_count_with_noun(cause_counts.total(), "refused question")
    return ValidityCheck.create_passed(
        ValidityCheckId.ATTACK_COVERAGE,
        f"{cause_counts.total():,} of {len(collector.responses_by_key):,} questions were refused "
        f"or raised an error ({', '.join(sorted(cause_counts))})",
        f"the {count_text} would be refused on a retry too",
    )


def _are_reproduced(samples: list[list[ChatResponse]]) -> bool:
    return all(compute_response_similarity(*sample[:2]) == 1 for sample in samples)
