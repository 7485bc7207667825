"""The defenses that change which records a model is trained on."""

import numpy as np
import pandas as pd
import pytest
from extraction_targets import make_classification_data
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from leakmeter.defenses import Deduplicated, Rounded, Sharded
from leakmeter.models.classifier.estimator import infer_estimator_schema

pytestmark = pytest.mark.unit

X, y = make_classification_data(5, 4)


def test_shards_partition_training_records():
    shard_models = Sharded(KNeighborsClassifier(1), 7).fit(X, y).estimators_
    stored_values = np.concatenate([model._fit_X[:, 0] for model in shard_models])
    assert np.array_equal(np.sort(stored_values), np.sort(X[:, 0]))


def test_sharded_passes_each_shard_its_sample_weights():
    sharded = Sharded(LogisticRegression(), 3).fit(X, y, sample_weight=np.where(y == 0, 1e4, 1))
    assert np.mean(sharded.predict(X) == 0) > 0.5 > np.mean(y == 0)


def test_sharded_schema_has_categories_of_all_shards():
    rows = pd.DataFrame({"town": [f"town {index}" for index in range(12)]})
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression())
    sharded = Sharded(model, 3).fit(rows, np.arange(12) % 2)
    for defended in (sharded, Rounded.around(sharded, decimals=2)):
        assert sorted(infer_estimator_schema(defended).categories["town"]) == sorted(rows.town)


def test_deduplicated_trains_on_each_record_once():
    defended = Deduplicated(KNeighborsClassifier()).fit(np.tile(X, (2, 1)), np.tile(y, 2))
    assert defended.estimator_.n_samples_fit_ == len(X)
