"""A prediction function that returns several arrays."""

import numpy as np
import pytest

from leakmeter.models.classifier.function import FunctionTarget

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_values_are_selected_beside_embeddings_for_any_row_count(row_count):
    features = np.arange(4.0 * row_count).reshape(row_count, 4)
    target = FunctionTarget(lambda rows: (rows.sum(axis=1), rows))
    np.testing.assert_array_equal(target.answer(features).values, features.sum(axis=1))
