"""Each supported kind of model and input is audited without failures, and its leak is detected."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from error_codes import raises_code
from sample_tables import (
    get_attack_statuses,
    get_metrics,
    get_tpr,
    make_forest,
    make_noisy_splits,
    make_people_pipeline,
    make_people_table,
    make_reviews,
    split_features_and_labels,
)
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import leakmeter

pytestmark = pytest.mark.usefixtures("shared_fits")

MEMBERS, NON_MEMBERS = make_noisy_splits()


def assert_leak_detected(model, members, non_members, headline="learned", **options):
    """Run the default attacks, assert that they detect a leak, and return the report."""
    report = leakmeter.audit(model, members, non_members, references=4, jobs=1, **options)
    assert "failed" not in get_attack_statuses(report).values()
    assert report.verdict == "leak"
    assert get_metrics(report).auc.value > 0.65
    assert headline is None or report.result.headline.attacks == [headline]
    return report


@pytest.fixture(scope="module")
def forest_report():
    return assert_leak_detected(make_forest().fit(*MEMBERS), MEMBERS, NON_MEMBERS)


@pytest.mark.parametrize(
    "encode_labels",
    [
        lambda y: np.array(["no", "yes"])[y],
        lambda y: y.astype(bool),
        lambda y: y.astype(float),
        lambda y: y + 1,
        lambda y: y[:, None],
        lambda y: pd.Series(y, index=np.arange(len(y)) + 500),
        lambda y: pd.Categorical(np.array(["no", "yes"])[y]),
        list,
    ],
    ids=["text", "boolean", "float", "1-2", "column", "index", "categorical", "list"],
)
def test_label_encoding_does_not_change_scores(encode_labels, forest_report):
    splits = [(X, encode_labels(y)) for X, y in (MEMBERS, NON_MEMBERS)]
    model = make_forest().fit(MEMBERS[0], np.ravel(splits[0][1]))
    pd.testing.assert_frame_equal(assert_leak_detected(model, *splits).scores, forest_report.scores)


def test_scores_are_in_input_order(forest_report):
    model, (X, y) = make_forest().fit(*MEMBERS), NON_MEMBERS
    non_member_scores = forest_report.scores[~forest_report.scores.member]
    assert non_member_scores.row.tolist() == list(range(len(y)))
    np.testing.assert_allclose(non_member_scores.confidence, model.predict_proba(X).max(axis=1))


def test_pipeline_with_text_categories_missing_values_and_custom_index_is_audited():
    tables = [
        make_people_table(seed=seed).assign(note=make_reviews(300, seed)[0]) for seed in (0, 1)
    ]
    tables = [table.astype({"city": "category"}).set_axis(table.index * 3 + 50) for table in tables]
    model = make_people_pipeline(make_forest())
    model[0].transformers.append(("words", TfidfVectorizer(), "note"))
    assert_leak_detected(
        model.fit(*split_features_and_labels(tables[0])), *map(split_features_and_labels, tables)
    )


def test_column_dropped_by_the_pipeline_does_not_count_as_distribution_shift():
    tables = make_people_table(), make_people_table(seed=1)
    splits = [(table.drop(columns="risk"), table.risk) for table in tables]
    result = assert_leak_detected(
        make_people_pipeline(make_forest()).fit(*splits[0]), *splits
    ).result
    assert not result.controls.shifted
    assert result.data.columns_set_aside == ["id"]


def test_text_pipeline_is_audited():
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*make_reviews(300, 0))
    assert_leak_detected(model, make_reviews(300, 0), make_reviews(300, 1))


@pytest.mark.parametrize("sparse_type", [sparse.csr_matrix, sparse.coo_array])
def test_sparse_features_are_audited(sparse_type):
    splits = [(sparse_type(np.maximum(X, 0)), y) for X, y in (MEMBERS, NON_MEMBERS)]
    assert_leak_detected(make_forest().fit(*splits[0]), *splits)


@pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier(3, weights="distance"),
        DecisionTreeClassifier(random_state=0),
        xgboost.XGBClassifier(n_estimators=30),
        lightgbm.LGBMClassifier(n_estimators=40, min_child_samples=3, n_jobs=1, verbose=-1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_each_estimator_family_is_audited(model):
    assert get_tpr(assert_leak_detected(model.fit(*MEMBERS), MEMBERS, NON_MEMBERS)) > 0.05


def test_classifier_without_probabilities_is_audited_by_its_scores():
    rng = np.random.default_rng(0)
    splits = [(rng.normal(size=(200, 300)), rng.integers(3, size=200)) for _ in range(2)]
    assert assert_leak_detected(LinearSVC().fit(*splits[0]), *splits).result.model.gives == "scores"


@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBClassifier(n_estimators=60, enable_categorical=True),
        lightgbm.LGBMClassifier(n_estimators=80, min_child_samples=2, n_jobs=1, verbose=-1),
        HistGradientBoostingClassifier(max_iter=60, min_samples_leaf=2),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize("has_accents", [False, True])
def test_native_categorical_features_from_a_file_give_equal_scores(model, has_accents, tmp_path):
    tables = [
        make_people_table(seed=seed).assign(risk=lambda table: (table.risk == "High").astype(int))
        for seed in (0, 1)
    ]
    if not has_accents:
        tables = [
            table.assign(city=table.city.str.replace("[üã]", "u", regex=True)) for table in tables
        ]
    splits = [split_features_and_labels(table.astype({"city": "category"})) for table in tables]
    for name, table in zip("ab", tables, strict=True):
        saved_table = table if has_accents else table.assign(city=table.city.str.upper())
        saved_table.to_csv(tmp_path / f"{name}.csv", index=False)
    actual = assert_leak_detected(model.fit(*splits[0]), tmp_path / "a.csv", tmp_path / "b.csv")
    expected = leakmeter.audit(model, *splits, attacks="loss,lira", references=4, jobs=1)
    columns = ["member", "row", "loss", "lira"]
    pd.testing.assert_frame_equal(actual.scores[columns], expected.scores[columns])


def test_native_boosters_are_audited(disable_tree_proxies):
    xgboost_booster = xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(*MEMBERS), 30)
    parameters = {"objective": "binary", "min_data": 2, "num_threads": 1, "verbose": -1}
    lightgbm_booster = lightgbm.train(parameters, lightgbm.Dataset(*MEMBERS), 40)
    for booster in (xgboost_booster, lightgbm_booster):
        assert_leak_detected(booster, MEMBERS, NON_MEMBERS, headline=None)


def test_early_stopping_model_is_retrained_without_its_validation_set():
    model = xgboost.XGBClassifier(n_estimators=30, early_stopping_rounds=5)
    assert_leak_detected(
        model.fit(*MEMBERS, eval_set=[MEMBERS], verbose=False), MEMBERS, NON_MEMBERS
    )


@pytest.mark.parametrize("output_count", [1, 2])
def test_regressor_is_audited(output_count):
    rng = np.random.default_rng(0)
    splits = [
        (X, np.squeeze(X[:, :output_count] + rng.normal(size=(300, output_count))))
        for X, _ in (MEMBERS, NON_MEMBERS)
    ]
    report = assert_leak_detected(
        RandomForestRegressor(15, random_state=0).fit(*splits[0]), *splits
    )
    assert get_attack_statuses(report)["confidence"] == "skipped"


def test_multilabel_classifier_is_audited():
    splits = [(X, np.column_stack([y, y[::-1]])) for X, y in (MEMBERS, NON_MEMBERS)]
    assert_leak_detected(make_forest().fit(*splits[0]), *splits)


@pytest.mark.parametrize("model", [make_forest(), xgboost.XGBClassifier(n_estimators=20)])
def test_class_with_one_record_is_supported(model):
    X, y = MEMBERS
    members = X, np.where(np.arange(300) == 7, 1, y * 2)
    assert_leak_detected(model.fit(*members), members, (NON_MEMBERS[0], NON_MEMBERS[1] * 2))


@pytest.mark.parametrize("model", [make_forest(), xgboost.XGBClassifier(n_estimators=20)])
def test_class_absent_from_members_is_reported_and_gets_the_lowest_score(model):
    X, y = NON_MEMBERS
    report = assert_leak_detected(
        model.fit(*MEMBERS), MEMBERS, (X, np.where(np.arange(300) < 3, 7, y))
    )
    assert "3 of the non-members have a label" in str(report)
    assert report.scores.loss[300:303].max() == report.scores.loss.min()


@pytest.mark.parametrize("encoder", [OneHotEncoder, OrdinalEncoder])
def test_rare_category_may_be_absent_from_a_reference_training_set(encoder):
    tables = make_people_table(), make_people_table(seed=1)
    tables[0].loc[5, "city"] = "Reykjavik"
    model = make_pipeline(
        make_column_transformer((encoder(), ["city"]), remainder="passthrough"), make_forest()
    )
    assert_leak_detected(
        model.fit(*split_features_and_labels(tables[0])), *map(split_features_and_labels, tables)
    )


class FitCountingForest(RandomForestClassifier):
    fit_count = 0

    def fit(self, X, y):
        FitCountingForest.fit_count += 1
        return super().fit(X, y)


def test_grid_search_is_not_repeated_for_references():
    search = GridSearchCV(FitCountingForest(15, random_state=0), {"max_features": [2, 3]}, cv=2)
    model = make_pipeline(search).fit(*MEMBERS)
    FitCountingForest.fit_count = 0
    assert_leak_detected(model, MEMBERS, NON_MEMBERS)
    assert FitCountingForest.fit_count == 4


def test_frozen_estimator_is_retrained_for_references(disable_tree_proxies):
    frozen = FrozenEstimator(make_forest().fit(*MEMBERS))
    report = assert_leak_detected(
        CalibratedClassifierCV(frozen).fit(*MEMBERS), MEMBERS, NON_MEMBERS, None
    )
    assert not report.result.controls.shifted


@pytest.mark.parametrize(
    "convert_output",
    [
        lambda probabilities: probabilities[:, 1],
        lambda probabilities: np.log(probabilities + 0.01),
        lambda probabilities: probabilities.round(1).tolist(),
    ],
    ids=["one-column", "logits", "rounded-list"],
)
def test_function_output_format_is_detected(convert_output, forest_report, disable_tree_proxies):
    model = make_forest().fit(*MEMBERS)
    report = assert_leak_detected(
        lambda X: convert_output(model.predict_proba(X)), MEMBERS, NON_MEMBERS, headline=None
    )
    assert report.scores.loss.corr(forest_report.scores.loss, method="spearman") > 0.95


@pytest.mark.parametrize("method_name", ["predict_proba", "predict"])
def test_function_is_audited_with_proxies(method_name):
    predict = getattr(make_forest().fit(*MEMBERS), method_name)
    report = assert_leak_detected(lambda X: predict(X), MEMBERS, NON_MEMBERS, headline=None)
    statuses = get_attack_statuses(report)
    assert (statuses["learned"], statuses["proxy"]) == ("skipped", "ran")
    assert get_tpr(report) > 0.05


def test_label_only_model_with_a_train_function_is_audited():
    def train(X, y, seed):
        return DecisionTreeClassifier(random_state=seed).fit(X, y).predict

    report = assert_leak_detected(train(*MEMBERS, 0), MEMBERS, NON_MEMBERS, train=train)
    assert get_attack_statuses(report)["loss"] == "skipped"
    assert get_tpr(report) > 3 * get_tpr(report, "correctness")


def test_constant_model_gives_a_report_without_nan(disable_tree_proxies):
    report = leakmeter.audit(DummyClassifier().fit(*MEMBERS), MEMBERS, NON_MEMBERS, jobs=1)
    json.dumps(report.to_dict(), allow_nan=False)
    assert report.verdict != "leak"
    assert "failed" not in get_attack_statuses(report).values()
    assert get_metrics(report, "confidence").auc.value == 0.5
    assert "nan" not in report.to_html().lower().replace("provenance", "")


class WeightRequiringTree(DecisionTreeClassifier):
    def fit(self, X, y, sample_weight):
        return super().fit(X, y, sample_weight)


def test_failed_cloning_falls_back_to_proxies(disable_tree_proxies):
    report = leakmeter.audit(
        WeightRequiringTree().fit(*MEMBERS, np.ones(300)), MEMBERS, NON_MEMBERS, jobs=1
    )
    statuses = get_attack_statuses(report)
    assert (statuses["learned"], statuses["proxy"]) == ("failed", "ran")
    assert report.verdict == "leak"


@pytest.mark.parametrize(
    ("model", "code", "expected_detail"),
    [
        (make_forest(), "prediction-failed", "NotFittedError"),
        ({"weight": 1}, "not-a-model", "dict"),
        (lambda X: np.full(len(X), np.nan), "missing-output", "NaN"),
        (lambda X: np.zeros(3), "invalid-output-shape", "(3,)"),
        (lambda X: np.array(["cat"] * len(X)), "label-mismatch", "'cat'"),
        (lambda X: 1 / 0, "prediction-failed", "ZeroDivisionError"),
    ],
)
def test_unusable_model_is_rejected_with_its_cause(model, code, expected_detail):
    with raises_code(code) as error_info:
        leakmeter.audit(model, MEMBERS, NON_MEMBERS)
    assert expected_detail in str(error_info.value)


def test_train_function_must_return_a_new_model():
    model = make_forest().fit(*MEMBERS)
    for train in (lambda X, y, seed: None, lambda X, y, seed: model):
        with raises_code("train-returned-no-new-model"):
            leakmeter.audit(model, MEMBERS, NON_MEMBERS, train=train, jobs=1)
