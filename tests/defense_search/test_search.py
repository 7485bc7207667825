"""The defense search on scikit-learn estimators and boosters."""

from collections import Counter
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pytest
from error_codes import raises_code
from extraction_effort import limit_optimizer_steps
from extraction_targets import make_classification_data, train_logistic_model
from lightgbm import LGBMClassifier
from loopback_servers import JsonHandler, run_mock_server
from sample_tables import (
    get_metrics,
    get_tpr,
    make_forest,
    make_noisy_splits,
    make_people_table,
    split_features_and_labels,
    train_people_model,
)
from sklearn.datasets import make_friedman1
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier
from validity_helpers import assert_blocked_by, create_splits
from xgboost import XGBClassifier

import leakmeter
from leakmeter.defense_search import classifier, pipeline, sweeps
from leakmeter.defense_search.evaluation import TradeoffSplit
from leakmeter.membership.evaluation.controls import MembershipSplit
from leakmeter.model_extraction.attacks import retraining

MEMBERS, NON_MEMBERS, UNSEEN = make_noisy_splits(600, 3)
FOREST = make_forest().fit(*MEMBERS)


def run_search(model=FOREST, members=MEMBERS, non_members=NON_MEMBERS, **options):
    return leakmeter.defend(model, members, non_members, **{"references": 4, "jobs": 1} | options)


def keep_defenses(monkeypatch, *names):
    """Restrict the built-in sweeps to the defenses with these `names`."""

    def build_sweeps(build_all_sweeps, *arguments, **options):
        all_sweeps = build_all_sweeps(*arguments, **options)
        return [[defense for defense in sweep if defense.name in names] for sweep in all_sweeps]

    for function in (sweeps.build_training_sweeps, sweeps.build_output_sweeps):
        monkeypatch.setattr(classifier, function.__name__, partial(build_sweeps, function))


@pytest.fixture
def fast_attacks(monkeypatch):
    """Omit `learned`, the slowest attack, from tests that do not depend on the attacks' power."""
    monkeypatch.setattr(classifier, "FULL_EVALUATION_ATTACK_IDS", ("lira", "rmia", "loss"))


def run_recommended_code(report, model, members):
    """Return the model that the report's code snippet builds from `model`."""
    namespace = {"model": model, "X_train": members[0], "y_train": members[1]}
    exec(report.result.recommended_candidate.code, namespace)
    return namespace["model"]


def get_candidates_by_name(report):
    return {candidate.name: candidate for candidate in report.result.candidates}


@pytest.fixture(scope="module")
def forest_report():
    return run_search(max_accuracy_loss=0.03)


def test_independent_audit_confirms_recommended_model(forest_report):
    original_audit, defended_audit = (
        leakmeter.audit(model, MEMBERS, UNSEEN, references=4, jobs=1)
        for model in (FOREST, forest_report.recommended)
    )
    assert get_tpr(defended_audit) < get_tpr(original_audit) / 3
    reported_auc = forest_report.result.after.leakage.auc.value
    assert get_metrics(defended_audit).auc.value == pytest.approx(reported_auc, abs=0.08)


def test_code_snippet_reproduces_recommended_model(forest_report):
    predictions = run_recommended_code(forest_report, make_forest(), MEMBERS).predict(UNSEEN[0])
    assert np.mean(predictions == forest_report.recommended.predict(UNSEEN[0])) > 0.9


def test_reference_models_are_trained_only_for_finalists(forest_report):
    assert forest_report.result.models_trained < 5 * len(forest_report.result.candidates) / 3


def test_labels_only_defense_is_attacked_adaptively(forest_report):
    candidate = get_candidates_by_name(forest_report)["labels only"]
    assert (candidate.status, candidate.within_limit) == ("attacked", False)
    assert candidate.standing.leakage.auc.value > 0.7


@pytest.mark.usefixtures("fast_attacks")
def test_one_reference_pair_can_eliminate_finalist(monkeypatch):
    keep_defenses(monkeypatch)
    model_counts_by_depth = Counter()

    def train(X, y, seed, depth=None):
        model_counts_by_depth[depth] += 1
        return make_forest().set_params(max_depth=depth, random_state=seed).fit(X, y)

    result = run_search(
        max_accuracy_loss=0.05, train=train, settings=[{"depth": 3}, {"depth": 5}], references=8
    ).result
    assert (result.recommended, result.candidates[2].status) == ("depth=3", "dropped")
    assert model_counts_by_depth == {None: 8, 3: 1 + 8, 5: 1 + 2}
    assert result.models_trained == model_counts_by_depth.total()


@pytest.mark.usefixtures("fast_attacks")
def test_selection_is_independent_of_test_split(monkeypatch):
    search_tree = partial(
        run_search, DecisionTreeClassifier(random_state=0).fit(*MEMBERS), max_accuracy_loss=0.03
    )
    expected = search_tree().result
    split_records = pipeline._split_records

    def swap_test_membership(evaluator, seed):
        selection_split, test_split = split_records(evaluator, seed)
        masks = test_split.membership_split
        assert not (masks.is_compared & selection_split.membership_split.is_compared).any()
        swapped = MembershipSplit(masks.is_non_member, masks.is_member, None, masks.is_held_out)
        return selection_split, TradeoffSplit(swapped, test_split.strata)

    monkeypatch.setattr(pipeline, "_split_records", swap_test_membership)
    result = search_tree().result
    assert result.recommended == expected.recommended is not None
    assert result.candidates == expected.candidates
    assert result.before.leakage.auc.value < 0.5


def test_html_report_shows_code_and_recommended_point(forest_report, browser, tmp_path):
    forest_report.save(tmp_path)
    page = browser.new_page()
    page.set_content(leakmeter.Report.load(tmp_path).to_html())
    assert page.inner_text("#result pre") == forest_report.result.recommended_candidate.code
    assert "Recommended" in page.locator("#tradeoff svg").text_content()


def test_version_1_report_loads_and_renders():
    report = leakmeter.Report.load(Path(__file__).parents[1] / "fixtures/defense-v1")
    assert report.result.recommended in report.to_html()


@pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")
def test_defend_recommends_nothing_without_significant_leak(monkeypatch):
    """Epsilon and extraction are still reported for the candidates."""
    # Every output defense costs one extraction, and every epsilon three trainings by DP-SGD.
    keep_defenses(
        monkeypatch, "alpha=3.0", "alpha=10.0", "3 shards", "DP-SGD, epsilon=8",
        "rounded, decimals=2", "keyed noise of 0.5", "labels only", "parameter noise of 0.1",
    )  # fmt: skip
    limit_optimizer_steps(monkeypatch)
    report = run_search(LogisticRegression(C=1.0).fit(*UNSEEN), budget=120, max_accuracy_loss=0.1)
    candidates = get_candidates_by_name(report)
    assert (report.recommended, report.result.recommended) == (None, None)
    assert candidates["alpha=3.0"].within_limit
    assert candidates["no defence"].copied.finding == "exact"
    assert candidates["parameter noise of 0.1"].copied.finding == "exact"
    assert candidates["rounded, decimals=2"].copied.agreement > 0.99
    privacy = candidates["DP-SGD, epsilon=8"].privacy
    assert privacy.audited < 7.9 < privacy.accounted <= 8


@pytest.mark.usefixtures("fast_attacks")
def test_failed_extraction_attack_makes_extraction_inconclusive(monkeypatch):
    keep_defenses(monkeypatch)
    limit_optimizer_steps(monkeypatch)
    monkeypatch.setattr(retraining, "fit_candidate_surrogates", None)
    result = run_search(budget=40).result
    extraction = result.candidates[0].copied
    assert "attack-coverage" in extraction.doubt
    assert extraction.format_text().startswith("inconclusive")


def test_defend_recommends_nothing_after_failed_check():
    splits = create_splits(split_count=3)[:2]
    model = make_forest().fit(*map(np.concatenate, zip(*splits, strict=True)))
    report = run_search(model, *splits, fail_above="auc=0.99")
    assert report.recommended is None
    assert_blocked_by(report.result, "training-set", "training-set-mismatch")
    assert "validity check failed" in report.to_html()


@pytest.mark.usefixtures("fast_attacks")
def test_grid_search_snippet_runs_and_unserializable_model_is_not_saved(tmp_path, monkeypatch):
    keep_defenses(monkeypatch, "min_samples_leaf=20", "max_depth=3", "3 shards")
    members, non_members = make_noisy_splits(200)
    grid_search = GridSearchCV(make_forest(5, warm_start=True), {"max_features": [3]}, cv=2)
    model = make_pipeline(FunctionTransformer(lambda rows: rows), grid_search).fit(*members)
    report = run_search(model, members, non_members, max_accuracy_loss=0.05, out=tmp_path)
    predictions = run_recommended_code(report, model, members).predict(non_members[0])
    assert np.array_equal(predictions, report.recommended.predict(non_members[0]))
    assert report.result.saved is None
    assert "could not be saved" in " ".join(report.result.warnings)


def test_regressor_is_defended_within_mean_absolute_error_limit():
    X, y = make_friedman1(800, noise=4, random_state=0)
    splits = (X[:400], y[:400]), (X[400:], y[400:])
    model = RandomForestRegressor(10, random_state=0).fit(*splits[0])
    result = run_search(model, *splits, max_accuracy_loss=0.05).result
    assert result.main_utility_metric == "mean absolute error"
    assert result.after.leakage.auc.value < result.before.leakage.auc.value - 0.15


@pytest.mark.parametrize(
    "model",
    [
        XGBClassifier(n_estimators=20, n_jobs=1),
        LGBMClassifier(n_estimators=30, verbose=-1, n_jobs=1),
    ],
    ids=["xgboost", "lightgbm"],
)
def test_booster_gets_recommendation_and_no_candidate_fails(model):
    splits = make_noisy_splits(300)
    result = run_search(model.fit(*splits[0]), *splits, max_accuracy_loss=0.05).result
    assert result.recommended
    assert "failed" not in {candidate.status for candidate in result.candidates}


def test_command_saves_owner_only_model_and_keeps_user_file(
    working_directory, run_cli, monkeypatch
):
    keep_defenses(monkeypatch, "min_samples_leaf=20", "min_samples_leaf=50", "max_depth=3")
    command = (
        "defend model.joblib --trust-pickle --members train.csv --non-members test.csv "
        "--references 4 --jobs 1"
    )
    exit_code, output, _ = run_cli(f"{command} --max-accuracy-loss 0.05 --fail-above auc=0.8")
    assert exit_code == 0
    assert output.startswith("SAFER MODEL FOUND")
    model_path = working_directory / "leakmeter-defense/defended.joblib"
    assert not model_path.stat().st_mode & 0o077
    test_split = split_features_and_labels(make_people_table(seed=3))
    original_accuracy = train_people_model().score(*test_split)
    assert joblib.load(model_path).score(*test_split) > original_accuracy - 0.05
    model_path.write_text("user data")
    assert "[output-overwrites-file]" in run_cli(command)[2]
    assert model_path.read_text() == "user data"


@pytest.mark.parametrize(
    ("model", "options", "code"),
    [
        (train_logistic_model().predict_proba, {}, "model-not-trainable"),
        (train_logistic_model(), {"max_accuracy_loss": 1}, "invalid-max-accuracy-loss"),
        (train_logistic_model(), {"settings": {"C": [1]}}, "settings-without-train"),
        (train_logistic_model(), {"settings": ["C"], "train": len}, "invalid-sweep"),
    ],
)
def test_invalid_input_is_rejected(model, options, code):
    X, y = make_classification_data()
    with raises_code(code):
        run_search(model, (X[:300], y[:300]), (X[300:], y[300:]), **options)


def test_endpoint_is_rejected():
    with run_mock_server(JsonHandler) as server, raises_code("endpoint-not-trainable"):
        run_search(f"{server.root}/invocations")
