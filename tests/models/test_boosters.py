"""XGBoost and LightGBM parameters that have aliases."""

import json

import lightgbm
import pytest
import xgboost
from sample_tables import make_noisy_splits, make_people_table, split_features_and_labels

from leakmeter.data.dataset import TabularDataset
from leakmeter.models.classifier.trainers import CloneTrainer
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model

MEMBERS, NON_MEMBERS = make_noisy_splits()


def train_clone(model):
    return CloneTrainer(model).train_model(TabularDataset(*MEMBERS), seed=5, thread_count=1).model


@pytest.mark.parametrize(
    "aliases",
    [
        {"num_iterations": 500, "n_iter_no_change": 3, "seed": 1, "nthread": 1},
        {"num_round": 500, "early_stopping": 3, "random_seed": 1, "verbosity": -1, "n_jobs": 1},
        {"max_iter": 7, "n_jobs": 1},
    ],
)
def test_lightgbm_aliases_do_not_override_the_reference_settings(aliases):
    model = lightgbm.LGBMClassifier(verbose=-1, **aliases).fit(
        *MEMBERS, eval_X=NON_MEMBERS[0], eval_y=NON_MEMBERS[1]
    )
    # Set after fitting, since two OpenMP threads busy-wait on a loaded machine.
    model.set_params(**{name: 2 for name in ("nthread", "n_jobs") if name in aliases})
    booster = train_clone(model).booster_
    assert booster.num_trees() == model.booster_.num_trees() < 100
    assert "[seed: 5]" in booster.model_to_string()
    assert "[num_threads: 1]" in booster.model_to_string()


def test_xgboost_aliases_do_not_override_the_reference_settings():
    model = xgboost.XGBClassifier(n_estimators=3, subsample=0.5, seed=1, nthread=2, eta=0.9)
    config = json.loads(train_clone(model.fit(*MEMBERS)).get_booster().save_config())["learner"]
    assert (config["generic_param"]["seed"], config["generic_param"]["nthread"]) == ("5", "1")
    assert float(config["gradient_booster"]["tree_train_param"]["eta"]) == pytest.approx(0.9)


@pytest.mark.parametrize("aliases", [{}, {"cat_feature": [2]}, {"categorical_feature": "2"}])
def test_lightgbm_categorical_columns_are_detected_under_any_alias(aliases):
    X, y = split_features_and_labels(make_people_table().astype({"city": "category"}))
    model = lightgbm.LGBMClassifier(n_estimators=2, n_jobs=1, verbose=-1, **aliases).fit(X, y)
    assert list(load_model(model, ModelConfig()).target.schema.categories) == ["city"]
