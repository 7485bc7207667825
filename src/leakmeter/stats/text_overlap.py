"""Overlap metrics between a candidate and a reference word sequence: ROUGE, BLEU and others."""

from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np

WordSequence = Sequence[str]


def count_shared_ngrams(
    candidate: WordSequence, reference: WordSequence, n: int
) -> tuple[int, int, int]:
    """Return the numbers of n-grams in both (clipped counts), in `candidate` and in `reference`."""
    candidate_ngrams, reference_ngrams = (
        Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))
        for words in (candidate, reference)
    )
    return (
        (candidate_ngrams & reference_ngrams).total(),
        candidate_ngrams.total(),
        reference_ngrams.total(),
    )


def compute_rouge_n(candidate: WordSequence, reference: WordSequence, n: int) -> float:
    """Return ROUGE-N, the F1 score of shared n-grams."""
    shared_count, candidate_count, reference_count = count_shared_ngrams(candidate, reference, n)
    return 2 * shared_count / max(1, candidate_count + reference_count)


def compute_rouge_l(candidate: WordSequence, reference: WordSequence) -> float:
    """Return ROUGE-L, the F1 score of the longest common subsequence."""
    lengths = np.zeros(len(reference) + 1)
    reference_words = np.array(reference, dtype=object)
    for word in candidate:
        lengths[1:] = np.maximum.accumulate(
            np.maximum(lengths[1:], lengths[:-1] + (reference_words == word))
        )
    return 2 * lengths[-1] / max(1, len(candidate) + len(reference))


def compute_bleu(candidate: WordSequence, reference: WordSequence) -> float:
    """Return sentence BLEU. Counts for n > 1 get add-one smoothing, or short replies score 0."""
    counts = np.array([count_shared_ngrams(candidate, reference, n)[:2] for n in (1, 2, 3, 4)])
    counts[1:] += 1
    if not counts[0, 0]:
        return 0.0
    log_brevity_penalty = min(0, 1 - len(reference) / len(candidate))
    return float(np.exp(log_brevity_penalty + np.log(counts[:, 0] / counts[:, 1]).mean()))


def compute_longest_match_length(candidate: WordSequence, reference: WordSequence) -> int:
    """Return the length in words of the longest common contiguous subsequence."""
    return SequenceMatcher(None, candidate, reference, autojunk=False).find_longest_match().size
