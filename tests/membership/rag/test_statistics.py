"""The permutation test that checks whether responses match their questions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakmeter.stats.significance import compute_match_p_value, select_decoy_indices

pytestmark = pytest.mark.unit


def test_match_p_value_agrees_with_the_exact_probability():
    scores = np.array([[1, 0, 0, 0]] * 2 + [[3, 3, 3, 3]])
    assert compute_match_p_value(scores, 0) == pytest.approx(1 / 16, abs=0.01)
    assert compute_match_p_value(scores[2:], 0) == 1


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 50))
def test_decoys_are_distinct_and_balanced(row_count):
    indices = select_decoy_indices(row_count)
    assert list(indices[:, 0]) == list(range(row_count))
    assert all(len(set(row)) == len(row) for row in indices)
    assert set(np.bincount(indices.ravel())) == {indices.shape[1]}
