"""Models that the released version saved still load, and give the same predictions.

fixtures/defenses-v1/README.md describes the files.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from leakmeter import defenses
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/defenses-v1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "predictions.json").read_text("utf-8"))


@pytest.mark.parametrize("suffix", ["skops", "joblib"])
@pytest.mark.parametrize("name", EXPECTED["models"])
def test_released_model_loads_and_gives_same_predictions(name, suffix):
    config = ModelConfig(trust_pickle=suffix == "joblib")
    model = load_model(FIXTURE_DIRECTORY / f"{name}.{suffix}", config).model
    expected = EXPECTED["models"][name]
    assert type(model) is getattr(defenses, expected["class"])
    rows = pd.DataFrame(EXPECTED["rows"])
    if not hasattr(model, "feature_names_in_"):
        rows = rows.to_numpy()
    assert model.predict(rows).tolist() == expected["predict"]
    if expected["predict_proba"] is None:
        assert not hasattr(model, "predict_proba")
    else:
        np.testing.assert_allclose(model.predict_proba(rows), expected["predict_proba"], atol=1e-9)
    clone(model)  # Raises if a constructor parameter is missing from the saved attributes.
