"""ROUGE, BLEU and the longest match of two word sequences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakmeter.stats.text_overlap import (
    compute_bleu,
    compute_longest_match_length,
    compute_rouge_l,
    compute_rouge_n,
)

pytestmark = pytest.mark.unit


def test_overlap_metrics_match_hand_computed_values():
    generated, expected = map(str.split, ("the cat sat on a mat", "the cat lay on the mat"))
    assert compute_rouge_n(generated, expected, 1) == 4 / 6
    assert compute_rouge_n(generated, expected, 2) == 1 / 5
    assert compute_rouge_l(generated, expected) == 4 / 6
    assert compute_longest_match_length(generated, expected) == 2
    assert compute_bleu(generated, expected) == pytest.approx((4 / 6 * 2 / 6 / 5 / 4) ** 0.25)
    assert compute_bleu(expected[:3], expected) == pytest.approx(np.exp(-1))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(*[st.lists(st.sampled_from("abc"), max_size=9)] * 2)
def test_overlap_metrics_are_ordered_and_bounded(generated, expected):
    word_count = max(1, len(generated) + len(expected))
    match_fraction = 2 * compute_longest_match_length(generated, expected) / word_count
    rouge_l = compute_rouge_l(generated, expected)
    assert 0 <= match_fraction <= rouge_l <= compute_rouge_n(generated, expected, 1) <= 1
    assert rouge_l == compute_rouge_l(expected, generated)
    assert 0 <= compute_bleu(generated, expected) <= 1
