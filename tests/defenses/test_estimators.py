"""Every defense is a scikit-learn estimator that can be saved and audited."""

import numpy as np
import pytest
import skops.io
from extraction_targets import make_classification_data
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import leakmeter
from leakmeter import defenses
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model

X, y = make_classification_data(5, 4)


@pytest.mark.parametrize("class_name", [name for name in defenses.__all__ if name != "unfitted"])
def test_defense_can_be_cross_validated_saved_and_audited(class_name, tmp_path):
    if class_name == "PrivateClassifier":
        model = defenses.PrivateClassifier(8, epochs=10, learning_rate=0.1)
    else:
        model = getattr(defenses, class_name)(LogisticRegression())
    assert cross_val_score(make_pipeline(StandardScaler(), clone(model)), X, y, cv=2).mean() > 0.6
    members, non_members = (X[:300], y[:300]), (X[300:], y[300:])
    skops.io.dump(model.fit(*members), tmp_path / "model.skops")
    loaded = load_model(tmp_path / "model.skops", ModelConfig(trust_pickle=False)).model
    assert np.array_equal(loaded.predict(X), model.predict(X))
    result = leakmeter.audit(loaded, members, non_members, attacks="lira", references=2).result
    assert result.get_attacks_by_status("ran")
    assert result.model.gives == ("labels" if class_name == "LabelsOnly" else "probabilities")
