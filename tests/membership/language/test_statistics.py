"""The array functions behind the language attacks, on worked examples."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakmeter.membership.language.attacks.reference import compute_positive_gain_fraction
from leakmeter.membership.language.attacks.samia import compute_unigram_recall
from leakmeter.stats.crossfit import cross_fit_linear_probe
from leakmeter.stats.ragged import RaggedIndex
from leakmeter.stats.significance import compute_permutation_p_value

pytestmark = pytest.mark.unit


def test_positive_gain_fraction_is_highest_for_text_without_errors():
    gain, is_error = np.array([1.0, -3, 9, 5, 5, 0]), np.array([1, 1, 0, 0, 0, 1], dtype=bool)
    fractions = compute_positive_gain_fraction(RaggedIndex([3, 2, 1]), gain, is_error)
    assert list(fractions) == [0.25, 1, 0.5]


def test_unigram_recall_ignores_case_and_clips_repeats():
    assert compute_unigram_recall("the cat saw the dog", "The bird saw a dog dog") == 3 / 5


def test_linear_probe_selects_informative_view_and_stays_at_chance_on_noise():
    is_member, is_held_out = np.arange(400) % 2 == 0, np.arange(400) < 200
    masks = is_member, is_held_out, np.ones(400, dtype=bool)
    views = np.random.default_rng(0).normal(size=(400, 6, 50))
    assert cross_fit_linear_probe(views, *masks)[is_member].mean() == pytest.approx(0.5, abs=0.04)
    views[:, 4, 7] += 4 * is_member
    assert cross_fit_linear_probe(views, *masks)[is_member].mean() > 0.73


@pytest.mark.parametrize("unit_size", [1, 10])
def test_permutation_p_value_is_exact_and_permutes_whole_units(unit_size):
    # Of the 20 subsets of three scores, 2 sum to at least 14.
    columns = np.array([6.0, 5, 3, 4, 2, 1]), np.arange(6) < 3, np.arange(6)
    scores, is_member, units = (column.repeat(unit_size) for column in columns)
    p_value = compute_permutation_p_value(scores, is_member, units, np.random.default_rng(0))
    assert p_value == pytest.approx(0.1, abs=0.01)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=12), min_size=1, max_size=6),
    st.integers(1, 14),
)
def test_ragged_index_agrees_with_nested_lists(segments, width):
    index, values = RaggedIndex([len(segment) for segment in segments]), np.concatenate(segments)
    expected_means = [
        np.mean(sorted(segment)[: max(1, math.floor(0.3 * len(segment) + 1e-9))])
        for segment in segments
    ]
    assert index.compute_min_k_mean(values, 0.3) == pytest.approx(expected_means)
    sums, is_complete = index.compute_window_sums(values, width)
    assert list(sums[is_complete]) == [
        sum(segment[start : start + width])
        for segment in segments
        for start in range(max(1, len(segment) - width + 1))
    ]
    assert list(values[index.mark_first_occurrences(values + 9)]) == [
        value for segment in segments for value in dict.fromkeys(segment)
    ]
    assert list(values[index.get_flat_indices(np.arange(len(segments))[::-1])]) == [
        value for segment in segments[::-1] for value in segment
    ]
