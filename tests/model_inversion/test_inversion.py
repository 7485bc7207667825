"""Inversion: which attack is selected for which model, and what the report shows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from error_codes import raises_code
from extraction_effort import limit_optimizer_steps
from extraction_targets import RecordingFunction, make_face_images, train_regression_tree
from sample_tables import make_forest
from scipy.optimize import approx_fprime
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

import leakmeter
from leakmeter.data.dataset import InputSchema
from leakmeter.data.tables.domain import FeatureCodec, InputDomain
from leakmeter.models.classifier.gradients import build_gradient_functions

X, y = make_face_images()
MODEL = LogisticRegression().fit(X, y)


def test_linear_model_is_extracted_and_inverted_without_further_queries():
    model = RecordingFunction(MODEL.predict_proba)
    report = leakmeter.invert(model, (X, y), 20_000)
    assert (report.result.attack, report.reconstructions.shape) == ("extract-first", (8, 64))
    assert model.rows < 200
    assert list(MODEL.predict(report.reconstructions)) == list(range(8))


@pytest.mark.parametrize(
    "build_target",
    [
        lambda: MLPClassifier(30, random_state=0).fit(X, y).predict_proba,
        lambda: make_forest(50).fit(X, y).predict_proba,
        lambda: HistGradientBoostingClassifier(max_iter=10).fit(X, y).predict_proba,
        lambda: MODEL.predict,
        lambda: lambda rows: MODEL.predict_proba(rows).round(2),
    ],
    ids=["network", "forest", "boosting", "labels", "rounded"],
)
def test_non_extractable_model_is_inverted_by_black_box_attack(build_target):
    result = leakmeter.invert(build_target(), (X, y), 1200).result
    assert (result.attack, result.verdict) == ("black-box", "leak")
    assert result.likeness.hits >= 7


@pytest.mark.parametrize(
    ("model", "class_count", "feature_count", "budget", "attacks", "expected_to_run"),
    [
        (MLPClassifier(8, "tanh", random_state=0), 3, 3, 200, None, False),
        (MLPClassifier(8, "tanh", random_state=0), 3, 3, 200, ["extract-first"], True),
        (SVC(), 8, 6, 500, None, True),
    ],
)
def test_extract_first_is_skipped_if_black_box_can_measure_gradients(
    model, class_count, feature_count, budget, attacks, expected_to_run, monkeypatch
):
    limit_optimizer_steps(monkeypatch)
    rows, labels = X[y < class_count, :feature_count], y[y < class_count]
    result = leakmeter.invert(
        model.fit(rows, labels), (rows, labels), budget, attacks=attacks
    ).result
    entry = next(attack for attack in result.attacks if attack.id == "extract-first")
    expected = ("ran", None) if expected_to_run else ("skipped", "superseded")
    assert (entry.status, entry.skip_cause) == expected


@pytest.mark.parametrize(
    "steps",
    [
        (StandardScaler(), PCA(9, whiten=True), LogisticRegression()),
        (MinMaxScaler(), MLPClassifier((9, 7), "tanh", max_iter=20, random_state=0)),
    ],
)
def test_pipeline_gradients_match_finite_differences(steps):
    model, codec = make_pipeline(*steps).fit(X, y), FeatureCodec.from_features(X, InputSchema())
    domain = InputDomain.from_points(codec, X)
    point = domain.encode_points(X[:1])

    def compute_log_odds(design):
        probabilities = model.predict_proba(domain.decode_unprojected(design[None]))[0]
        return np.log(probabilities[1] / probabilities[0])

    gradients = build_gradient_functions(model, domain, X, y)[1](
        point, np.diff(np.eye(8)[:2], axis=0)
    )
    assert gradients[0] == pytest.approx(approx_fprime(point[0], compute_log_odds, 1e-6), abs=1e-4)


def test_convolutional_network_is_inverted_by_white_box_attack():
    torch.manual_seed(0)
    images, nn = torch.tensor(X.reshape(-1, 1, 8, 8), dtype=torch.float32), torch.nn
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(256, 8))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), torch.tensor(y)).backward()
        optimizer.step()
    report = leakmeter.invert(model, (images, y), 1)
    assert (report.result.attack, report.result.likeness.hits) == ("white-box", 8)
    assert report.reconstructions.shape == (8, 1, 8, 8)
    assert "weights" in report.result.summary
    assert model.training


def test_unlabeled_sample_gives_reconstructions_but_no_verdict():
    report = leakmeter.invert(MODEL, data=X, budget=200)
    assert (report.verdict, len(report.reconstructions)) == ("inconclusive", 8)
    assert report.check(matched=0.5).exit_code == 3


def test_images_are_owner_only_and_in_html_only_with_show_records(
    working_directory, run_cli, browser
):
    skops.io.dump(MODEL, "faces.skops")
    np.savez("faces.npz", images=X.reshape(-1, 8, 8), labels=y)
    command = "invert faces.skops --data faces.npz --budget 200"
    output_directory = working_directory / "leakmeter-inversion"
    page = browser.new_page()
    for options, exit_code, image_count in (
        ("--fail-above matched=0.5", 1, 0),
        ("--show-records", 0, 1),
    ):
        assert run_cli(f"{command} {options}")[0] == exit_code
        page.goto((output_directory / "report.html").as_uri())
        widths = page.locator("img").evaluate_all("nodes => nodes.map(node => node.naturalWidth)")
        assert widths == [8 * 66] * image_count
        assert not (output_directory / "reconstructions.png").stat().st_mode & 0o077
    assert not (output_directory / "report.json").stat().st_mode & 0o077
    assert leakmeter.Report.load(output_directory).reconstructions.shape == (8, 64)


def test_dataframe_sample_gives_dataframe_reconstructions():
    table = pd.DataFrame(X[:, :12]).add_prefix("c").assign(town=np.where(y % 2, "Bern", "Oslo"))

    def predict(rows):
        scores = rows.iloc[:, :12].to_numpy() @ MODEL.coef_[:, :12].T
        return scores + 3 * (rows["town"] == "Bern").to_numpy()[:, None] * (np.arange(8) % 2)

    report = leakmeter.invert(predict, (table, y), 100, show_records=True)
    assert list(report.reconstructions["town"]) == ["Oslo", "Bern"] * 4
    assert "town: Bern" in report.to_html()


def test_version_1_report_loads_and_renders():
    report = leakmeter.Report.load(Path(__file__).parents[1] / "fixtures/inversion-v1")
    assert (report.reconstructions.shape, report.result.likeness.hits) == ((8, 64), 8)
    assert "8 of 8" in report.to_html()


def test_regressor_is_rejected():
    with raises_code("unsupported-regressor"):
        leakmeter.invert(train_regression_tree(), X[:, :5], 100)
