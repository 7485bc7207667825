"""A mistake in a classifier's audit fails a validity check, and a correct audit fails none."""

import numpy as np
import pandas as pd
import pytest
from sample_tables import (
    make_forest,
    make_people_table,
    split_features_and_labels,
    train_people_model,
)
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from validity_helpers import (
    assert_blocked_by,
    create_splits,
    get_check,
    run_audit,
    wrap_in_function,
)
from xgboost import XGBClassifier

from leakmeter.core.result import ValidityCheckId

pytestmark = pytest.mark.usefixtures("shared_fits")

MEMBERS, NON_MEMBERS, UNSEEN = create_splits(split_count=3)
BOTH_SETS = tuple(np.concatenate(parts) for parts in zip(MEMBERS, NON_MEMBERS, strict=True))


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (DecisionTreeClassifier(max_depth=1), "predict_proba"),
        (DecisionTreeClassifier(max_depth=2, class_weight="balanced"), "predict_proba"),
        (make_pipeline(StandardScaler(), LinearSVC()), "decision_function"),
        (LogisticRegression(), "predict"),
    ],
)
def test_safe_function_passes_every_check(model, method):
    predict = getattr(model.fit(*MEMBERS), method)
    result = run_audit(wrap_in_function(predict), MEMBERS, NON_MEMBERS)
    assert [check.id for check in result.checks] == list(ValidityCheckId)
    assert result.gate.exit_code == 0
    assumptions = get_check(result, "training-set").assumptions
    assert assumptions
    assert assumptions[0] in result.summary
    assert ("only labels" in result.summary) == (method == "predict")


def test_omitted_scaler_fails_model_fit():
    # Only one column needs the scaler, so the model still beats a constant by far.
    def scale_column(features):
        return np.column_stack([features[:, 0] / 10 - 5, features[:, 1:]])

    model = make_forest().fit(scale_column(MEMBERS[0]), MEMBERS[1])
    result = run_audit(wrap_in_function(model.predict_proba), MEMBERS, NON_MEMBERS)
    assert_blocked_by(result, "model-fit", "misread")
    assert "calibrated" in get_check(result, "model-fit").measured


def test_constant_outputs_fail_model_fit():
    result = run_audit(lambda rows: np.tile([0.65, 0.35], (len(rows), 1)), MEMBERS, NON_MEMBERS)
    assert_blocked_by(result, "model-fit", "misread")


def test_transformed_target_fails_model_fit():
    rng = np.random.default_rng(0)
    splits = [(X, np.exp(X[:, 0] / 10 + rng.normal(size=len(X)))) for X, _ in (MEMBERS, UNSEEN)]
    model = RandomForestRegressor(5, random_state=0).fit(splits[0][0], np.log1p(splits[0][1]))
    assert_blocked_by(run_audit(wrap_in_function(model.predict), *splits), "model-fit", "misread")


@pytest.mark.parametrize("training_set", [BOTH_SETS, UNSEEN], ids=["both sets", "neither set"])
@pytest.mark.parametrize("is_function", [False, True])
def test_other_training_set_fails_training_set(training_set, is_function):
    model = make_forest().fit(*training_set)
    target = wrap_in_function(model.predict_proba) if is_function else model
    result = run_audit(target, MEMBERS, NON_MEMBERS)
    assert_blocked_by(result, "training-set", "training-set-mismatch")


@pytest.mark.parametrize(
    ("training_set", "expected_count"),
    [(BOTH_SETS, "1,200"), ([part[:400] for part in MEMBERS], "400")],
    ids=["both sets", "subset of members"],
)
def test_sample_count_fails_training_set(training_set, expected_count):
    result = run_audit(DecisionTreeClassifier(max_depth=1).fit(*training_set), MEMBERS, NON_MEMBERS)
    assert_blocked_by(result, "training-set", "training-set-mismatch")
    assert f"{expected_count} records" in get_check(result, "training-set").measured


def test_function_trained_on_few_members_fails_training_set():
    model = make_forest(30).fit(*(part[:60] for part in MEMBERS))
    result = run_audit(wrap_in_function(model.predict_proba), MEMBERS, NON_MEMBERS)
    assert_blocked_by(result, "training-set", "training-set-mismatch")


def test_unstable_tree_passes_if_retraining_reproduces_it():
    members, non_members = create_splits()
    result = run_audit(DecisionTreeClassifier(max_depth=2).fit(*members), members, non_members)
    assert result.references.resemblance.reproduced
    assert result.gate.exit_code == 0


def test_unknown_category_fails_content_coverage():
    members = make_people_table()
    members.loc[0, "city"] = "Bergen"
    result = run_audit(
        train_people_model(),
        split_features_and_labels(members),
        split_features_and_labels(make_people_table(seed=1)),
    )
    assert_blocked_by(result, "content-coverage", "misread")


def test_lost_hyperparameters_fail_training_set():
    trained = XGBClassifier(n_estimators=30, max_depth=3, learning_rate=0.1).fit(*MEMBERS)
    loaded = XGBClassifier()
    loaded.load_model(trained.get_booster().save_raw())
    result = run_audit(loaded, MEMBERS, NON_MEMBERS)
    assert_blocked_by(result, "training-set", "training-set-mismatch")


@pytest.mark.parametrize("options", [{"attacks": ["loss"]}, {"references": 2}])
def test_weakened_audit_fails_attack_coverage(options):
    result = run_audit(LogisticRegression().fit(*MEMBERS), MEMBERS, NON_MEMBERS, **options)
    assert_blocked_by(result, "attack-coverage", "attacks-left-out")


def test_failed_check_does_not_hide_leak():
    model = make_forest().fit(*MEMBERS)
    predictions = ((model.predict_proba(X), y) for X, y in (MEMBERS, NON_MEMBERS))
    result = run_audit(None, *predictions)
    assert_blocked_by(result, "attack-coverage", "no-features")
    assert result.verdict == "leak"
    assert get_check(result, "attack-coverage").measured in result.summary


def create_tables(member_ids, non_member_ids, column):
    return [
        pd.DataFrame(X).add_prefix("x").assign(label=y, **{column: ids})
        for (X, y), ids in ((MEMBERS, member_ids), (NON_MEMBERS, non_member_ids))
    ]


ROW_INDICES = np.arange(600)
ADDRESSES = [f"user{index % 100}@example.com" for index in ROW_INDICES]


@pytest.mark.parametrize(
    ("member_ids", "non_member_ids", "column", "unit", "expected_status"),
    [
        (ROW_INDICES % 100, ROW_INDICES % 100, "chart", "chart", "failed"),
        (ROW_INDICES % 100, ROW_INDICES % 100, "Patient ID", None, "failed"),
        (ROW_INDICES, ROW_INDICES + 590, "customer_id", None, "failed"),
        (ADDRESSES, ADDRESSES, "contact", None, "failed"),
        (ROW_INDICES % 100, ROW_INDICES % 100 + 100, "patient_id", None, "passed"),
        (ROW_INDICES, ROW_INDICES, "id", None, "not-applicable"),
        (ROW_INDICES % 12, ROW_INDICES % 12, "month", None, "not-applicable"),
    ],
)
def test_disjoint_units_check_detects_shared_identifiers(
    member_ids, non_member_ids, column, unit, expected_status
):
    tables = create_tables(member_ids, non_member_ids, column)
    model = LogisticRegression().fit(tables[0].filter(like="x"), tables[0].label)
    result = run_audit(model, *tables, label="label", unit=unit)
    assert get_check(result, "disjoint-units").status == expected_status
    assert result.gate.exit_code == (3 if expected_status == "failed" else 0)
    assert "example.com" not in result.model_dump_json()
    if expected_status == "passed":
        assert result.slices.unit_level_slice.members == 100


def test_month_column_is_not_inferred_as_unit():
    tables = create_tables(ROW_INDICES % 6, ROW_INDICES % 6 + 6, "month")
    model = LogisticRegression().fit(tables[0].drop(columns="label"), tables[0].label)
    result = run_audit(model, *tables, label="label")
    assert result.controls.shifted
    assert not result.controls.suggests_units


def create_text_splits():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=1200)
    texts = [
        " ".join([("bad", "good")[sentiment], *map("w{}".format, rng.integers(100_000, size=6))])
        for sentiment in labels ^ (rng.random(1200) < 0.1)
    ]
    return (texts[:600], labels[:600]), (texts[600:], labels[600:])


def create_category_splits():
    rng = np.random.default_rng(0)
    return [
        (np.column_stack([rng.integers(400, size=len(y)), X[:, 0].round(-1)]), y)
        for X, y in (MEMBERS, NON_MEMBERS)
    ]


@pytest.mark.parametrize(
    ("encoder", "create_encoder_splits"),
    [(TfidfVectorizer(), create_text_splits), (TargetEncoder(), create_category_splits)],
)
@pytest.mark.parametrize("is_function", [False, True])
def test_encoder_that_inverts_scores_is_not_reported_as_swapped_sets(
    encoder, create_encoder_splits, is_function
):
    members, non_members = create_encoder_splits()
    model = make_pipeline(encoder, LogisticRegression()).fit(*members)
    result = run_audit(
        wrap_in_function(model.predict_proba) if is_function else model, members, non_members
    )
    assert "reversed" not in result.doubts
    assert "swapped" not in result.model_dump_json()


def create_two_output_audit(rating_model, rating_offset=0):
    """Return a function that predicts a price near 500,000 and a rating near 50, and its splits."""
    rng = np.random.default_rng(0)
    splits = [
        (X, X[:, :2] * [10_000, 1] + rng.normal(size=(len(X), 2)) * [50_000, 5])
        for X, _ in (MEMBERS, NON_MEMBERS)
    ]
    features, labels = splits[0]
    models = (
        Ridge().fit(features, labels[:, 0]),
        rating_model.fit(features, labels[:, 1] - rating_offset),
    )
    return lambda rows: np.column_stack([model.predict(rows) for model in models]), *splits


def test_output_in_large_units_does_not_mask_leak_in_another():
    result = run_audit(*create_two_output_audit(DecisionTreeRegressor(random_state=0)))
    assert result.headline.figures.get_tpr().low > 0.1
    assert result.model.on_members > 10_000


def test_one_misread_output_fails_model_fit():
    result = run_audit(*create_two_output_audit(Ridge(), rating_offset=50))
    assert_blocked_by(result, "model-fit", "misread")


def test_regressor_passes_every_check():
    splits = [(X, X[:, 0] + 3 * y) for X, y in (MEMBERS, NON_MEMBERS)]
    assert run_audit(Ridge().fit(*splits[0]), *splits).gate.exit_code == 0
