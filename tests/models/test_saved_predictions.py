"""Audits of saved predictions, and of functions that return tables of predictions."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from sample_tables import (
    get_attack_statuses,
    get_tpr,
    make_forest,
    make_noisy_splits,
    make_people_table,
    split_features_and_labels,
    train_people_model,
)

import leakmeter

pytestmark = pytest.mark.usefixtures("shared_fits")

MEMBERS, NON_MEMBERS = [(X.astype("float32"), y) for X, y in make_noisy_splits()]


def compute_loss_scores(model, members=MEMBERS, non_members=NON_MEMBERS):
    return leakmeter.audit(model, members, non_members, attacks=["loss"], jobs=1).scores.loss


@cache
def get_people_loss_scores():
    tables = make_people_table(), make_people_table(seed=1)
    return compute_loss_scores(train_people_model(), *map(split_features_and_labels, tables))


@cache
def get_forest_loss_scores():
    return compute_loss_scores(make_forest().fit(*MEMBERS))


def create_prediction_tables(column_names):
    model = train_people_model()
    tables = make_people_table(), make_people_table(seed=1)
    return [
        pd.DataFrame(
            model.predict_proba(split_features_and_labels(table)[0]), columns=column_names
        ).assign(label=table.risk)
        for table in tables
    ]


@pytest.mark.parametrize(
    ("column_names", "saved_columns"),
    [
        (["prob_High", "prob_Low"], ["prob_Low", "prob_High"]),
        (["High", "Low"], ["High", "Low"]),
        (["p_high", "other"], ["p_high"]),
        (["other", "probability"], ["probability"]),
        (["p0", "p1"], ["p0", "p1"]),
    ],
)
def test_table_with_a_membership_column_gives_the_models_scores(
    column_names, saved_columns, working_directory, disable_tree_proxies
):
    members, non_members = (
        table[[*saved_columns, "label"]] for table in create_prediction_tables(column_names)
    )
    pd.concat([members.assign(member=1), non_members.assign(member=0)]).to_csv("p.csv", index=False)
    report = leakmeter.audit("p.csv")
    expected = get_people_loss_scores()
    np.testing.assert_allclose(np.exp(report.scores.loss), np.exp(expected), atol=1e-9)
    assert report.verdict == "leak"
    assert get_attack_statuses(report)["proxy"] == "skipped"
    assert "without features" in report.result.summary


def test_saved_predictions_with_features_enable_the_proxy_attack(
    working_directory, run_cli, stub_html
):
    for seed, table in enumerate(create_prediction_tables(["prob_High", "prob_Low"])):
        table.join(split_features_and_labels(make_people_table(seed=seed))[0]).to_csv(
            f"{seed}.csv", index=False
        )
    assert run_cli("audit --members 0.csv --non-members 1.csv --jobs 1")[0] == 0
    report = leakmeter.Report.load("leakmeter-report")
    assert get_tpr(report, "proxy") > 3 * get_tpr(report, "loss")


def test_prediction_arrays_give_the_models_scores(disable_tree_proxies):
    model = make_forest().fit(*MEMBERS)
    splits = [(model.predict_proba(X), y) for X, y in (MEMBERS, NON_MEMBERS)]
    assert compute_loss_scores(None, *splits).equals(get_forest_loss_scores())


def test_table_without_a_model_or_predictions_is_rejected(working_directory):
    with raises_code("missing-predictions"):
        leakmeter.audit(None, "train.csv", "test.csv", label="risk")


def test_feature_column_is_not_selected_as_the_prediction(disable_tree_proxies):
    tables = [
        table[["probability", "label"]].assign(score=0.5, p1=0.5)
        for table in create_prediction_tables(["other", "probability"])
    ]
    assert compute_loss_scores(None, *tables).equals(
        compute_loss_scores(None, *(table[["probability", "label"]] for table in tables))
    )
    with raises_code("ambiguous-prediction-columns") as error_info:
        compute_loss_scores(
            None, *(table.rename(columns={"probability": "prediction"}) for table in tables)
        )
    assert "'prediction', 'score'" in str(error_info.value)


def test_function_may_return_named_columns_of_percentages(disable_tree_proxies):
    model = make_forest().fit(*MEMBERS)
    actual = compute_loss_scores(lambda X: pd.DataFrame(100 * model.predict_proba(X))[[1, 0]])
    np.testing.assert_allclose(actual, get_forest_loss_scores(), atol=1e-9)


def create_saved_table():
    (X, y), model = map(np.concatenate, zip(MEMBERS, NON_MEMBERS, strict=True)), make_forest(30)
    probabilities = model.fit(*MEMBERS).predict_proba(X)
    return pd.DataFrame(
        {
            "member": np.arange(600) < 300,
            "label": y,
            "p0": probabilities[:, 0],
            "p1": probabilities[:, 1],
            "loss": X[:, 0],
            "is_adult": X[:, 1] > 0,
        }
    )


def test_columns_derived_from_the_prediction_are_detected_by_content(disable_tree_proxies):
    table = create_saved_table()
    predicted_labels = (table.p1 > table.p0).astype(int)
    derived_columns = {
        "a": predicted_labels,
        "b": predicted_labels.map({0: "deny", 1: "approve"}),
        "c": 1 - predicted_labels,
        "predict": (table.p1 > 0.35).astype(int),
        "d": predicted_labels == table.label,
        "e": (300 + 550 * table.p1).round(),
        "f": -np.log(table.p1.where(table.label == 1, table.p0) + 1e-6),
        "g": table[["p0", "p1"]].max(axis=1),
        "h": pd.cut(table.p1, 3, labels=["low", "medium", "high"]).astype(str),
    }
    actual, expected = (
        leakmeter.audit(frame, attacks=["loss"], jobs=1)
        for frame in (table.assign(**derived_columns), table)
    )
    assert actual.result.data.columns_set_aside == list(derived_columns)
    assert actual.scores.equals(expected.scores)


@pytest.mark.parametrize(
    ("edit_table", "code", "expected_detail"),
    [
        (
            lambda table: table.assign(
                x=(table.p1 > table.p0).astype(int), p0=table.p1, p1=table.p0
            ),
            "inconsistent-predicted-label",
            "'x'",
        ),
        (
            lambda table: table.assign(predict=np.roll(table.p1 > table.p0, 1).astype(int)),
            "inconsistent-predicted-label",
            "'predict'",
        ),
        (lambda table: table.assign(p0=table.p1), "invalid-probabilities", "'p0'"),
        (
            lambda table: table.drop(columns=["p0", "p1"]).assign(probability=table.loss),
            "invalid-probabilities",
            "'probability'",
        ),
    ],
)
def test_inconsistent_saved_predictions_are_rejected(edit_table, code, expected_detail):
    with raises_code(code) as error_info:
        leakmeter.audit(edit_table(create_saved_table()))
    assert expected_detail in str(error_info.value)
