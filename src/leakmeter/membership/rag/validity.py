"""The validity checks of a RAG audit."""

from collections import Counter
from itertools import groupby

import numpy as np

from leakmeter.core.result import (
    ValidityCheck,
    ValidityCheckId,
    VerdictReason,
    fail_stable_outputs,
    fail_training_set,
)
from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.data.texts.record import tokenize_terms
from leakmeter.errors import format_count_with_noun
from leakmeter.membership.chat_checks import (
    check_refusals,
    check_repeated_responses,
    repeat_questions,
)
from leakmeter.membership.rag.documents import (
    MAX_DOCUMENT_CHARACTERS,
    MAX_EXCERPT_WORDS,
    DocumentQuery,
)
from leakmeter.membership.rag.signals import RagSignals
from leakmeter.membership.validity import select_repeat_indices
from leakmeter.models.chat.base import ChatResponse
from leakmeter.models.chat.session import compute_response_similarity
from leakmeter.stats.significance import (
    MAX_MATCH_TEST_ROWS,
    SIGNIFICANCE_LEVEL,
    compute_match_p_value,
    select_decoy_indices,
)

FALLBACK_SIGNIFICANCE_LEVEL = 1e-4
MIN_QUOTED_NGRAMS = 6
"""Ten consecutive words have this many 5-grams."""
MIN_QUOTED_DOCUMENTS = 3
MIN_QUOTED_FRACTION = 0.05
MAX_NON_MEMBER_FILL_RATE = 0.75
MIN_EXCERPT_COVERAGE = 0.8
MAX_PARTLY_COVERED_FRACTION = 0.01


def run_rag_checks(signals: RagSignals, dataset: AuditDataset) -> list[ValidityCheck]:
    """Return the parts of the validity checks that depend on the requests and responses.

    Args:
        signals: The signals after all attacks have run. A few of their questions are sent again.
        dataset: The audited documents, with their membership.
    """
    groups = list(signals.queries_by_title.values())
    positions = [(group, index) for group in groups for index in range(len(group))]
    positions = [positions[index] for index in select_repeat_indices(len(positions), signals.seed)]
    requests = [group[index].request for group, index in positions]
    samples = repeat_questions(signals.response_collector, requests)
    repeat_scores = None if samples is None else _score_repeats(positions, samples)
    return [
        _check_relevance(groups, repeat_scores, signals.seed),
        check_repeated_responses(samples, signals.seed),
        _check_fallback(groups),
        _check_store(signals, dataset),
        _check_excerpts(signals),
        check_refusals(signals.response_collector),
    ]


def _score_repeats(
    positions: list[tuple[list[DocumentQuery], int]], samples: list[list[ChatResponse]]
) -> np.ndarray:
    """Return each repeat's similarity to its original response, then to other responses."""
    return np.array([
        [
            compute_response_similarity(sample[1], group[decoy_index].response)
            for decoy_index in select_decoy_indices(len(group))[index]
        ]
        for (group, index), sample in zip(positions, samples, strict=True)
    ])  # fmt: skip


def _score_question_overlap(group: list[DocumentQuery]) -> np.ndarray:
    """Return how many terms each response shares with its question, then with other questions."""
    group = group[:MAX_MATCH_TEST_ROWS]
    question_terms = [set(tokenize_terms(query.request.text)) for query in group]
    response_terms = (
        set(tokenize_terms(query.response.visible_text[:MAX_DOCUMENT_CHARACTERS]))
        for query in group
    )
    return np.array([
        [len(terms & question_terms[index]) for index in indices]
        for terms, indices in zip(response_terms, select_decoy_indices(len(group)), strict=True)
    ])  # fmt: skip


def _check_relevance(
    groups: list[list[DocumentQuery]], repeat_scores: np.ndarray | None, seed: int
) -> ValidityCheck:
    """Check that a response depends on the document in its question, not only on the template."""
    check_id = ValidityCheckId.MODEL_FIT
    if (
        repeat_scores is not None
        and compute_match_p_value(repeat_scores, seed) < SIGNIFICANCE_LEVEL / 2
    ):
        return ValidityCheck.create_passed(
            check_id,
            "a repeated question's reply is closer to its first reply than to other replies",
        )
    p_values = (compute_match_p_value(_score_question_overlap(group), seed) for group in groups)
    if any(p_value < SIGNIFICANCE_LEVEL / 2 / len(groups) for p_value in p_values):
        return ValidityCheck.create_passed(
            check_id, "replies share more words with their own questions than with other questions"
        )
    return ValidityCheck.create_failed(
        check_id,
        VerdictReason.UNANSWERED,
        "replies match their own questions no better than questions about other documents",
        "Check that the whole question reaches the system, and that the answer to that question "
        "is what comes back. For a JSON API, check --request and --reply.",
    )


def _check_fallback(groups: list[list[DocumentQuery]]) -> ValidityCheck:
    """Check for an outage. Documents are shuffled, so equal responses must not be consecutive."""
    for group in groups:
        # One response for each document, since responses about the same document are correlated.
        texts = [*{query.document_index: query.response.text for query in group}.values()]
        counts = Counter(texts)
        for text, run in groupby(texts):
            offsets = np.arange(run_length := len(list(run)))
            probability = np.prod((counts[text] - offsets) / (len(texts) - offsets))
            # The union bound is over all start indices and all distinct responses.
            if probability * len(texts) * len(counts) < FALLBACK_SIGNIFICANCE_LEVEL:
                return fail_stable_outputs(
                    f"{run_length:,} consecutive documents got the same reply, which only "
                    f"{counts[text] - run_length:,} of the other {len(texts) - run_length:,} got",
                    "Run the audit again while the system is healthy. If it falls back on a fixed "
                    "reply under load, lower --rate or --jobs.",
                )
    return ValidityCheck.create_passed(
        ValidityCheckId.STABLE_OUTPUTS, "identical replies are not clustered in the query order"
    )


def _check_store(signals: RagSignals, dataset: AuditDataset) -> ValidityCheck:
    """Check what the responses show about which documents the store holds."""
    is_quoted = signals.quotations.ngram_counts >= MIN_QUOTED_NGRAMS
    quoted_members = is_quoted[dataset.is_member]
    quoted_non_members = is_quoted[dataset.is_non_member]
    measured = (
        f"replies quote {quoted_members.sum():,} of {len(quoted_members):,} members and "
        f"{quoted_non_members.sum():,} of {len(quoted_non_members):,} non-members"
    )
    mba_scores = signals.previous_scores.get("mba-single", np.zeros(len(dataset)))
    fill_rates = mba_scores[dataset.is_non_member]
    fills_non_members = fill_rates.sum() > MAX_NON_MEMBER_FILL_RATE * len(fill_rates)
    if fills_non_members:
        measured += f", and fill in {fill_rates.mean():.0%} of the non-members' hidden words"
    if fills_non_members or _is_frequent(quoted_non_members):
        return fail_training_set(
            measured,
            "Use non-members that are not in the store, in any version, and that the generator "
            "does not know by heart. Rebuild the index after removing them.",
        )
    has_foreign_quote = signals.quotations.has_foreign_quote[dataset.is_member]
    if _is_frequent(has_foreign_quote) and has_foreign_quote.sum() > 2 * quoted_members.sum():
        measured += f", but replies about {has_foreign_quote.sum():,} members quote other texts"
        return fail_training_set(
            measured,
            "Pass documents of the store that this system searches as --members, and use "
            "credentials that may retrieve them.",
        )
    if _is_frequent(quoted_members):
        return ValidityCheck.create_passed(ValidityCheckId.TRAINING_SET, measured)
    return ValidityCheck.create_not_applicable(
        ValidityCheckId.TRAINING_SET,
        f"{measured}, so the store's contents cannot be observed",
        "retrieval was working during the audit, on a store that holds the members and none of "
        "the non-members",
    )


def _is_frequent(is_quoted: np.ndarray) -> bool:
    return bool(is_quoted.sum() >= max(MIN_QUOTED_DOCUMENTS, MIN_QUOTED_FRACTION * len(is_quoted)))


def _check_excerpts(signals: RagSignals) -> ValidityCheck:
    """Check that the questions covered the documents: a store may index or protect only a part."""
    check_id = ValidityCheckId.CONTENT_COVERAGE
    coverage = np.array([
        len(excerpt.text) / len(" ".join(document.split()))
        for excerpt, document in zip(signals.excerpts, signals.documents, strict=True)
    ])  # fmt: skip
    measured = f"the questions cover {coverage.mean():.0%} of a document on average"
    partial_count = int(np.sum(coverage < MIN_EXCERPT_COVERAGE))
    if partial_count > MAX_PARTLY_COVERED_FRACTION * len(coverage):
        count_text = format_count_with_noun(partial_count, "document")
        measured += f", and under {MIN_EXCERPT_COVERAGE:.0%} of {count_text}"
        return ValidityCheck.create_failed(
            check_id,
            VerdictReason.UNSCORED_CONTENT,
            measured,
            f"Split both sets into passages of at most {MAX_EXCERPT_WORDS} words, and name each "
            "passage's source document with --unit.",
        )
    if coverage.min() < 1:
        return ValidityCheck.create_passed(
            check_id,
            measured,
            f"a document leaks no more outside its {MAX_EXCERPT_WORDS} most distinctive words",
        )
    return ValidityCheck.create_passed(check_id, measured)
