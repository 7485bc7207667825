"""Audits and defense searches in which training fails, is interrupted or is randomized."""

import numpy as np
import pytest
from error_codes import raises_code
from sample_tables import make_forest, make_noisy_splits
from sklearn.linear_model import LogisticRegression

import leakmeter
from leakmeter.defense_search.search import DefenseSearch
from leakmeter.models.training import derive_model_seed

SPLITS = make_noisy_splits(200)
MODEL = make_forest().fit(*SPLITS[0])


def create_failing_trainer(*model_indices):
    failing_seeds = [derive_model_seed(0, index) for index in model_indices]

    def train_model(X, y, seed):
        if seed in failing_seeds:
            raise FloatingPointError("row 7 holds a secret")
        return make_forest().set_params(random_state=seed).fit(X, y)

    return train_model


def test_audit_drops_the_pair_of_a_failed_reference_and_redacts_its_error():
    sequential, parallel = (
        leakmeter.audit(MODEL, *SPLITS, train=create_failing_trainer(3), jobs=jobs)
        for jobs in (1, 2)
    )
    assert (sequential.verdict, sequential.result.references.count) == ("leak", 6)
    assert "6 of 8" in " ".join(sequential.result.warnings)
    assert "secret" not in sequential.to_html().partition("<body")[2]
    assert sequential.scores.equals(parallel.scores)


def test_audit_fails_with_too_many_failed_references_and_caches_the_others(tmp_path, capsys):
    for _ in range(2):
        with raises_code("train-function-failed") as error_info:
            leakmeter.audit(
                MODEL, *SPLITS, train=create_failing_trainer(3, 4, 7), jobs=1, out=tmp_path
            )
        assert "FloatingPointError" in str(error_info.value)
    assert "5 of 8" in capsys.readouterr().err


def test_interrupted_search_resumes_from_the_cache(tmp_path, monkeypatch, stub_html):
    options = {"references": 4, "max_accuracy_loss": 0.05, "jobs": 1}
    original_fit, fit_count, max_fit_count = type(MODEL).fit, 0, None

    def count_and_fit(model, X, y):
        nonlocal fit_count
        if fit_count == max_fit_count:
            raise KeyboardInterrupt
        fit_count += 1
        return original_fit(model, X, y)

    monkeypatch.setattr(type(MODEL), "fit", count_and_fit)
    expected = leakmeter.defend(MODEL, *SPLITS, **options)
    total_fit_count = fit_count
    fit_count, max_fit_count = 0, total_fit_count * 3 // 4
    with pytest.raises(KeyboardInterrupt):
        leakmeter.defend(MODEL, *SPLITS, out=tmp_path, **options)
    fit_count, max_fit_count = 0, None
    resumed = leakmeter.defend(MODEL, *SPLITS, out=tmp_path, **options)
    assert fit_count < 0.7 * total_fit_count
    assert resumed.to_dict() | {"saved": None} == expected.to_dict()


def test_search_is_reproducible_but_the_recommended_noise_is_unseeded(monkeypatch):
    def recommend_keyed_noise(search, run_search=DefenseSearch.run):
        trials, _ = run_search(search)
        return trials, next(trial for trial in trials if trial.defense.name == "keyed noise of 2")

    monkeypatch.setattr(DefenseSearch, "run", recommend_keyed_noise)
    monkeypatch.setattr("leakmeter.runtime.extras.find_missing_packages", lambda extra: ["opacus"])
    model, features = LogisticRegression().fit(*SPLITS[0]), SPLITS[1][0]
    first, second = (leakmeter.defend(model, *SPLITS, references=4, jobs=1) for _ in range(2))
    assert first.result.candidates == second.result.candidates
    assert not np.allclose(
        first.recommended.predict_proba(features), second.recommended.predict_proba(features)
    )
    assert first.result.after != second.result.after
