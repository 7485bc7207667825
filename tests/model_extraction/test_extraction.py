"""Extraction of a model of undeclared family: the surrogate, and what the report claims."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from error_codes import raises_code
from extraction_effort import limit_optimizer_steps
from extraction_targets import (
    RecordingFunction,
    make_classification_data,
    predict_kernel_model,
    predict_tanh_network,
    sample_uniform_rows,
    train_classification_tree,
    train_logistic_model,
    train_one_vs_rest_model,
    train_regression_tree,
)
from lightgbm import LGBMClassifier
from onnx_export import to_onnx
from sample_tables import (
    make_forest,
    make_people_pipeline,
    make_people_table,
    make_reviews,
    split_features_and_labels,
)
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import leakmeter
from leakmeter.model_extraction.attacks import equations
from leakmeter.model_extraction.inputs import MAX_REPEAT_QUERIES
from leakmeter.model_extraction.queries.prober import Prober

X, y = make_classification_data()
FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def predict_rounded(rows):
    return train_logistic_model(5, 3).predict_proba(rows).round(2)


def predict_top_two(rows):
    probabilities = train_logistic_model(5, 4).predict_proba(rows)
    return probabilities * (probabilities >= np.sort(probabilities)[:, [-2]])


@pytest.mark.parametrize(
    ("build_target", "budget", "attack", "finding"),
    [
        (lambda: train_logistic_model().predict_proba, 15, "equations", "exact"),
        (lambda: train_logistic_model(5, 4).predict_proba, 15, "equations", "exact"),
        (lambda: train_logistic_model(5, 4).predict_log_proba, 15, "equations", "exact"),
        (lambda: train_one_vs_rest_model().predict_proba, 50, "one-vs-rest", "exact"),
        (lambda: predict_rounded, 150, "weighted-equations", "close"),
        (lambda: predict_top_two, 150, "weighted-equations", "close"),
        (lambda: predict_tanh_network, 600, "network", "exact"),
        (lambda: train_regression_tree(30).predict, 3000, "corner-test", "exact"),
        (lambda: train_logistic_model().predict, 80, "version-space", "close"),
        (lambda: SVC(gamma=0.02).fit(X, y).predict, 300, "adaptive-retraining", "close"),
        (lambda: make_forest(50).fit(X, y).predict_proba, 600, "distillation", "partial"),
    ],
)  # fmt: skip
def test_scheduler_selects_attack_for_model_family(build_target, budget, attack, finding):
    target = RecordingFunction(build_target())
    result = leakmeter.extract(target, X, budget).result
    assert (result.attack, result.finding) == (attack, finding)
    assert target.rows == result.spending.queries + 2000 <= budget + 2000
    assert len(np.unique(np.vstack(target.batches), axis=0)) >= target.rows - MAX_REPEAT_QUERIES


def test_extraction_stops_at_exact_surrogate_and_reports_its_cost():
    report = leakmeter.extract(train_logistic_model(), X, 5000, price=0.5)
    assert report.result.spending.queries < 70
    assert [cost.money for cost in report.result.costs] == [6.5] * 3
    assert report.surrogate.predict_proba(X) == pytest.approx(
        train_logistic_model().predict_proba(X)
    )


def test_pipeline_is_queried_only_with_valid_rows():
    features, labels = split_features_and_labels(make_people_table())
    model = make_people_pipeline(LogisticRegression()).fit(features, labels)
    target = RecordingFunction(model.predict_proba)
    report = leakmeter.extract(target, (features, labels), 30)
    queried_rows = pd.concat(target.batches)
    assert list(queried_rows.dtypes) == list(features.dtypes)
    assert set(queried_rows.city) == set(features.city)
    unseen_rows = split_features_and_labels(make_people_table(seed=1))[0].dropna()
    assert report.surrogate.predict_proba(unseen_rows) == pytest.approx(
        model.predict_proba(unseen_rows)
    )
    assert list(report.surrogate.predict(unseen_rows)) == list(model.predict(unseen_rows))


def test_model_that_rejects_non_integers_is_extracted_with_integer_queries():
    def predict_integers_only(rows):
        assert not (rows % 1).any()
        return train_logistic_model().predict_proba(rows / 10)

    model = RecordingFunction(predict_integers_only)
    result = leakmeter.extract(model, (10 * X).round(), 20).result
    assert (result.finding, result.data.integers) == ("exact", 5)
    assert model.rows <= 20 + 2000


def test_quantile_bin_edges_are_recovered():
    model = make_pipeline(KBinsDiscretizer(4), LogisticRegression()).fit(X, y)
    result = leakmeter.extract(model, X, 1000).result
    assert result.finding == "exact"
    assert result.recovered.edges["x2"] == pytest.approx(model[0].bin_edges_[2][1:-1], abs=1e-3)


def test_tree_after_one_hot_encoder_is_extracted():
    tree = DecisionTreeClassifier(max_leaf_nodes=12, min_samples_leaf=9, random_state=0)
    table = make_people_table().dropna()
    result = leakmeter.extract(
        make_people_pipeline(tree).fit(*split_features_and_labels(table)), table, 1500
    ).result
    assert (result.attack, result.fidelity.min_agreement) == ("corner-test", 1)


def test_support_vectors_are_recovered_from_scores():
    model = SVC(gamma=0.1).fit(X[:14], y[:14])
    report = leakmeter.extract(model, X[100:], 1000, members=X[:14])
    recovered_indices = report.result.stored_rows.rows
    assert set(recovered_indices) <= set(model.support_)
    assert len(recovered_indices) >= 0.8 * len(model.support_)
    assert report.verdict == "leak"
    assert np.abs(report.reconstructions - X[recovered_indices[0]]).max(axis=1).min() < 0.05


def test_rows_not_stored_in_kernel_model_are_not_recovered():
    report = leakmeter.extract(predict_kernel_model, X[100:], 400, members=X[6:100])
    assert (report.result.stored_rows.centers, report.result.stored_rows.rows) == (6, [])


def test_torch_onnx_sparse_text_and_booster_targets_are_extracted(tmp_path):
    float32_rows, texts = X.astype(np.float32), make_reviews(60, 0)
    (tmp_path / "m.onnx").write_bytes(
        to_onnx(train_logistic_model(), float32_rows[:1]).SerializeToString()
    )
    text_model = make_pipeline(CountVectorizer(binary=True), LogisticRegression()).fit(*texts)
    torch.manual_seed(0)
    for model, data, budget in [
        (torch.nn.Linear(5, 3), torch.tensor(float32_rows), 20),
        (tmp_path / "m.onnx", float32_rows, 40),
        (train_logistic_model(), sparse.csr_matrix(X), 20),
        (text_model, texts[0], 700),
    ]:
        assert leakmeter.extract(model, data, budget).result.finding == "exact"
    booster = LGBMClassifier(n_estimators=10, verbose=-1).fit(X, y).booster_
    assert leakmeter.extract(booster, X, 400).result.fidelity.min_agreement > 0.9


@pytest.mark.parametrize("answers", [None, "labels"])
def test_constant_model_is_reported_as_constant(answers):
    report = leakmeter.extract(DummyClassifier().fit(X, y), X, 100, answers=answers)
    assert (report.result.finding, report.verdict) == ("constant", "inconclusive")
    assert report.result.title.upper() in str(report)
    assert "100%" not in str(report)
    assert report.check(agreement=0.99).exit_code == 3


def test_model_with_constant_label_and_varying_scores_is_extracted():
    report = leakmeter.extract(lambda rows: 1 / (1 + np.exp(9 - rows[:, 0])), X, 20)
    assert report.result.finding == "exact"
    assert "nearly all" in report.result.warnings[0]


@pytest.mark.parametrize("attacks", [None, ["path-finding"]])
def test_tree_with_pure_leaves_is_not_reported_as_extracted(attacks, monkeypatch):
    limit_optimizer_steps(monkeypatch)
    model, rows = train_classification_tree(), sample_uniform_rows(X)
    report = leakmeter.extract(model, X, 1500, attacks=attacks)
    true_agreement = np.mean(report.surrogate.predict(rows) == model.predict(rows))
    assert report.result.finding in ("partial", "none")
    assert report.result.fidelity.uniform.share.value == pytest.approx(true_agreement, abs=0.04)
    assert (report.result.spending.queries > 1400) == (attacks is None)


def test_scoring_rows_override_false_claim_of_exactness(monkeypatch):
    limit_optimizer_steps(monkeypatch)
    monkeypatch.setattr(Prober, "verify_surrogate", lambda *_: True)

    def predict_mostly_linear(rows):
        return train_logistic_model().predict_proba(rows * np.where(rows[:, :1] > 2.5, -1, 1))

    reports = (leakmeter.extract(predict_mostly_linear, X, 200, seed=seed) for seed in range(20))
    report = next(report for report in reports if report.result.stopped_early)
    assert report.result.finding == "partial"
    assert "scoring rows" in report.result.warnings[0]
    assert report.check(agreement=0.999).exit_code == 3


def test_custom_decision_threshold_blocks_gate_until_labels_are_extracted(monkeypatch):
    limit_optimizer_steps(monkeypatch)
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.1).fit(X, y)
    report = leakmeter.extract(model, X, 5)
    assert report.result.other_labels
    assert "--answers labels" in " ".join(report.result.warnings)
    assert report.check(agreement=0.999).exit_code == 3
    surrogate = leakmeter.extract(model, X, 100, answers="labels").surrogate
    assert np.mean(surrogate.predict(X) == model.predict(X)) > 0.99


def test_rounded_regression_output_is_inferred_as_values_and_extracted():
    report = leakmeter.extract(lambda rows: (600 + rows @ [3, 2, 1, 1, 1]).round(), X, 300)
    assert report.result.model.gives == "values"
    assert report.check(agreement=0.9).exit_code == 1


def test_constant_sample_column_is_named_in_warning():
    result = leakmeter.extract(train_logistic_model(), X * [1, 1, 0, 1, 1], 20).result
    assert "'x2'" in result.warnings[0]


def test_smooth_function_has_no_stored_rows():
    result = leakmeter.extract(lambda rows: np.exp(rows[:, :2] @ [0.3, 0.2]), X[:, :2], 300).result
    assert result.stored_rows is None


def test_failed_attack_is_reported_and_blocks_gate(monkeypatch):
    limit_optimizer_steps(monkeypatch)
    monkeypatch.setattr(equations, "AxisProbe", None)
    report = leakmeter.extract(train_logistic_model(), X, 12, check_queries=200)
    failed = next(attack for attack in report.result.attacks if attack.id == "equations")
    assert failed.status == "failed"
    assert "TypeError" in failed.note
    assert report.check(agreement=1).exit_code == 3


def test_saved_surrogate_is_owner_only_and_loadable(tmp_path):
    table = make_people_table()
    model = make_people_pipeline(LogisticRegression()).fit(*split_features_and_labels(table))
    report = leakmeter.extract(model, table, 30, out=tmp_path)
    visible_paths = tmp_path.glob("[!.]*")
    assert {path.name: path.stat().st_mode & 0o077 for path in visible_paths} == dict.fromkeys(
        ["report.html", "report.json", "copy.npz", "copy.txt"], 0
    )
    assert leakmeter.Report.load(tmp_path).to_dict() == report.to_dict()
    complete_rows = table.dropna().iloc[:, ::-1]
    surrogate = leakmeter.Surrogate.load(tmp_path / "copy.npz")
    assert list(surrogate.predict(complete_rows)) == list(model.predict(complete_rows))
    assert leakmeter.extract(tmp_path / "copy.npz", table, 30).result.finding == "exact"


def test_existing_user_file_is_kept_and_no_query_is_made(tmp_path):
    np.savez(tmp_path / "copy.npz", user_data=[1])
    model = RecordingFunction(train_logistic_model().predict_proba)
    with raises_code("output-overwrites-file"):
        leakmeter.extract(model, X, 20, out=tmp_path)
    assert model.rows == 0


def test_version_1_report_and_surrogate_load():
    report = leakmeter.Report.load(FIXTURES_DIRECTORY / "extraction-v1")
    rows = split_features_and_labels(make_people_table(seed=1))[0].dropna()
    model = make_people_pipeline(LogisticRegression()).fit(
        *split_features_and_labels(make_people_table())
    )
    assert report.surrogate.predict_proba(rows) == pytest.approx(
        model.predict_proba(rows), abs=1e-3
    )
    assert report.result.finding == "exact"
    assert report.result.title in report.to_html()


def test_html_report_escapes_markup_and_redacts_rare_values(browser):
    markup = "</td><script>alert(1)</script>\x1b[2J"
    table = pd.DataFrame({markup: X[:, 0], "name": ["Ada Secret", *[markup, "b"] * 299, "b"]})

    def predict(rows):
        return 1 / (1 + np.exp(rows[markup] + 3 * (rows["name"] == "Ada Secret")))

    report, page = leakmeter.extract(predict, table, 30), browser.new_page()
    page.set_content(report.to_html())
    assert page.locator("script").count() == 0
    assert "</td><script>" in page.inner_text("#recovered")
    assert page.locator("#cost svg").bounding_box()["width"] > 300
    assert "Ada Secret" not in report.to_html() + str(report.to_dict())
