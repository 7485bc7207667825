"""Extraction on inputs with closed-form solutions, and properties of its components."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from scipy.special import expit, softmax
from sklearn.ensemble import HistGradientBoostingRegressor

import leakmeter
from leakmeter.data.dataset import InputSchema
from leakmeter.data.tables.domain import FeatureCodec, InputDomain
from leakmeter.model_extraction import evaluation
from leakmeter.model_extraction.attacks.version_space import compute_analytic_center
from leakmeter.model_extraction.evaluation import compute_row_recovery
from leakmeter.model_extraction.fitting import tree
from leakmeter.model_extraction.fitting.hidden_layer import compute_normal_equations
from leakmeter.model_extraction.fitting.linear import fit_weighted_softmax
from leakmeter.model_extraction.fitting.posterior import FeatureMap, fit_laplace_posterior
from leakmeter.model_extraction.fitting.tree import fit_tree_partition
from leakmeter.model_extraction.queries.boundary import (
    bisect_pairs,
    make_midpoint_function,
    swap_half_of_differing_columns,
)
from leakmeter.model_extraction.queries.output_spec import OutputSpec
from leakmeter.model_inversion.evaluation import compute_reconstruction_similarity
from leakmeter.models.base import Predictions
from leakmeter.models.surrogate.description import SurrogateFormatter
from leakmeter.models.surrogate.predictors import Kernel, Network

pytestmark = pytest.mark.unit

SQUARE_POINTS = np.random.default_rng(0).uniform(-2, 2, (200, 2))
property_settings = settings(max_examples=30, deadline=None, derandomize=True)


def build_domain(features):
    codec = FeatureCodec.from_features(features, InputSchema())
    return InputDomain.from_points(codec, codec.encode_features(features))


def get_linear_weights(report):
    weights, bias, _ = SurrogateFormatter(report.surrogate).compute_linear_weights()
    return np.vstack([weights, bias])


def test_equations_recover_logistic_weights():
    report = leakmeter.extract(lambda rows: expit(rows @ [2, -3] + 0.5), SQUARE_POINTS, 12)
    assert get_linear_weights(report).ravel() == pytest.approx([2, -3, 0.5])


def test_one_vs_rest_recovers_absolute_weights():
    weights = np.array([[1.0, -1, 0.5], [0.3, 0.8, -1], [0.1, 0, -0.4]])

    def predict(rows):
        sigmoids = expit(rows @ weights[:2] + weights[2])
        return sigmoids / sigmoids.sum(axis=1, keepdims=True)

    assert get_linear_weights(leakmeter.extract(predict, SQUARE_POINTS, 60)) == pytest.approx(
        weights, abs=1e-5
    )


@pytest.mark.parametrize("attack", ["lowd-meek", "version-space"])
def test_label_only_attack_recovers_weights_up_to_scale(attack):
    report = leakmeter.extract(
        lambda rows: rows @ [2, -3] + 0.5 > 0, SQUARE_POINTS, 200, attacks=attack
    )
    weights = get_linear_weights(report).ravel()
    assert 2 * weights / weights[0] == pytest.approx([2, -3, 0.5], abs=1e-3)


def test_lowd_meek_recovers_quadratic_boundary():
    def is_inside_circle(rows):
        return np.sum(rows**2, axis=1) < 2

    report = leakmeter.extract(is_inside_circle, SQUARE_POINTS, 600, attacks=["lowd-meek"])
    assert report.result.recovered.form == "a polynomial of degree 2"
    assert list(report.surrogate.predict([[1.413, 0], [1.415, 0]])) == [True, False]


@pytest.mark.parametrize("attack", ["corner-test", "path-finding"])
def test_tree_attack_recovers_splits_and_leaf_values(attack):
    grid = pd.DataFrame(np.indices((50, 50)).reshape(2, -1).T, columns=["a", "b"])

    def predict(rows):
        return np.where(rows.a <= 20, 1.5, np.where(rows.b <= 7, 2.5, 3.5))

    assert leakmeter.extract(predict, grid, 300, attacks=[attack]).result.recovered.tree == [
        "a <= 20.5?", "  yes: 1.5", "  no: b <= 7.5?", "    yes: 2.5", "    no: 3.5",
    ]  # fmt: skip


def test_weighted_softmax_downweights_probabilities_rounded_to_zero():
    design = np.linspace(-1, 1, 41)[:, None]
    probabilities = softmax(design * [6, -6], axis=1).round(2)
    slope = np.diff(fit_weighted_softmax(design, probabilities, 0.005).weights[0])
    unweighted_slope = np.polyfit(
        design[:, 0], np.diff(np.log(probabilities.clip(0.005)))[:, 0], 1
    )[0]
    assert (slope.item(), unweighted_slope) == (
        pytest.approx(-12, abs=0.5),
        pytest.approx(-7, abs=0.5),
    )


def test_analytic_center_of_quadrant_matches_closed_form():
    # -log a - log b + a² + b² is minimal at a = b = 1/√2.
    theta, _ = compute_analytic_center(np.eye(2), np.array([0.1, 2.0]))
    assert theta == pytest.approx([0.707, 0.707], abs=0.1)


def test_log_evidence_selects_linear_or_kernel_features():
    kernel = FeatureMap.from_landmarks(SQUARE_POINTS[:40], 0.3)
    for labels, is_linear in (
        (SQUARE_POINTS[:, 0] > 0.3, True),
        (np.sum(SQUARE_POINTS**2, 1) < 2, False),
    ):
        linear_fit, kernel_fit = (
            fit_laplace_posterior(feature_map, SQUARE_POINTS, np.eye(2)[labels * 1])
            for feature_map in (FeatureMap(), kernel)
        )
        assert (linear_fit.log_evidence > kernel_fit.log_evidence) == is_linear


def test_normal_equations_match_full_jacobian():
    rng = np.random.default_rng(0)
    inputs, parameters = rng.normal(size=(9, 3)), rng.normal(size=6 + 6 + 1)

    def compute_outputs(parameters):
        hidden = np.tanh(parameters[-1] * inputs @ parameters[:6].reshape(2, 3).T)
        return (np.column_stack([hidden, np.ones(9)]) @ parameters[6:12].reshape(3, 2)).ravel()

    jacobian, errors = approx_fprime(parameters, compute_outputs, 1e-7), rng.normal(size=(9, 2))
    hidden = np.tanh(parameters[-1] * inputs @ parameters[:6].reshape(2, 3).T)
    inner = (1 - hidden**2)[:, :, None] * inputs[:, None] * parameters[-1]
    shared = jacobian[:, -1].reshape(9, 2, 1)
    gram, gradient = compute_normal_equations(
        inner, hidden, parameters[6:12].reshape(3, 2), errors, shared
    )
    assert gram == pytest.approx(jacobian.T @ jacobian, abs=1e-4)
    assert gradient == pytest.approx(jacobian.T @ errors.ravel(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["tanh", "relu", "logistic", "kernel"])
def test_input_gradients_match_finite_differences(architecture):
    normal = np.random.default_rng(0).normal
    surrogate = Network(
        "softmax", [normal(size=(2, 4)), normal(size=(4, 3))], [0.1, 0.2], architecture
    )
    if architecture == "kernel":
        surrogate = Kernel(
            "softmax", normal(size=(4, 2)), np.array([0.5, 2]), normal(size=(4, 3)), 0
        )
    point, score_weights = np.array([0.3, -0.4]), np.array([[1, -0.5, 2]])
    expected = approx_fprime(
        point, lambda row: (surrogate.compute_scores(row[None]) * score_weights).sum(), 1e-7
    )
    assert surrogate.compute_input_gradients(point[None], score_weights)[0] == pytest.approx(
        expected, abs=1e-5
    )


def test_boosted_surrogate_matches_scikit_learn_predictions(monkeypatch):
    fitted = []

    def record_regressor(**parameters):
        fitted.append(HistGradientBoostingRegressor(**parameters))
        return fitted[-1]

    monkeypatch.setattr(tree, "HistGradientBoostingRegressor", record_regressor)
    values = np.sin(SQUARE_POINTS).sum(axis=1, keepdims=True)
    surrogate = tree.fit_boosted_surrogate(SQUARE_POINTS, values, "identity")
    expected = fitted[0].predict(SQUARE_POINTS / 2) * values.std() + values.mean()
    assert surrogate.compute_scores(SQUARE_POINTS / 2)[:, 0] == pytest.approx(expected)


@property_settings
@given(st.integers(0, 10**6), st.integers(1, 40))
def test_tree_partition_maps_every_point_to_its_leaf_id(seed, leaf_id_count):
    rng = np.random.default_rng(seed)
    design = np.unique(rng.integers(0, 6, (80, 3)), axis=0) / 3 - 1
    leaf_ids = rng.integers(leaf_id_count, size=len(design))
    assert np.array_equal(
        fit_tree_partition(design, leaf_ids)
        .to_surrogate(leaf_ids[:, None])
        .compute_scores(design)[:, 0],
        leaf_ids,
    )


@property_settings
@given(st.integers(0, 3), st.integers(0, 98))
def test_bisection_ends_on_either_side_of_the_threshold(column, threshold):
    domain = build_domain(np.array([[0] * 4, [99] * 4]))

    def is_above_threshold(points):
        return points[:, column] > threshold

    endpoints = bisect_pairs(
        is_above_threshold, swap_half_of_differing_columns, domain.low[None], domain.high[None]
    )
    inside, outside = bisect_pairs(is_above_threshold, make_midpoint_function(domain), *endpoints)
    assert np.array_equal((outside - inside)[0], np.eye(4)[column])
    assert inside[0, column] == threshold


@property_settings
@given(st.integers(0, 10**6))
def test_sampled_points_are_valid_rows_and_round_trip(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({
        "count": rng.integers(-5, 500, 60),
        "code": rng.choice([10, 20, 50], 60),
        "share": rng.random(60).astype(np.float32),
        "city": rng.choice(np.array(["Oslo", "Bern", None]), 60),
        "size": pd.Categorical(rng.choice(["S", "L"], 60), ["S", "L"]),
        "owner": rng.random(60) < 0.5,
        "since": pd.to_datetime(rng.integers(0, 9000, 60), unit="D"),
    })  # fmt: skip
    domain = build_domain(table)
    points = domain.sample_uniform(50, rng)
    rows = domain.coding.decode_points(points)
    assert list(rows.dtypes) == list(table.dtypes)
    assert set(rows["code"]) <= {10, 20, 50}
    assert rows["count"].between(table["count"].min(), table["count"].max()).all()
    assert np.array_equal(domain.features_to_points(rows), points)
    assert np.array_equal(domain.decode_design(domain.encode_points(points)), points)


@pytest.mark.parametrize(
    ("values", "output_kind", "link", "resolution"),
    [
        ([[0.25, 0.75], [0.31, 0.69]], "probabilities", "softmax", 0.01),
        ([[25.1, 74.9], [31, 69]], "probabilities", "softmax", 0.001),
        ([1 / 3, 0.9], "probabilities", "softmax", 0),
        ([[0.9, 0.8], [1 / 3, 0.1]], "probabilities", "sigmoid", 0),
        ([[2.5, -1], [0, 3]], "scores", "identity", 0),
        ([2.5, -1], "values", "identity", 0),
        ([3, 7], "labels", "softmax", 0),
        (["a", "b"], "labels", "softmax", 0),
    ],
)
def test_output_spec_is_inferred_from_predictions(values, output_kind, link, resolution):
    spec = OutputSpec.from_predictions(Predictions(np.array(values)), 2, None)
    assert (spec.output_kind, spec.link, spec.probability_resolution) == (
        output_kind,
        link,
        pytest.approx(resolution),
    )


def test_agreement_is_compared_with_constant_baseline():
    target_outputs = np.eye(2)[[0] * 80 + [1] * 20]
    metrics = evaluation.compute_agreement(
        target_outputs, np.eye(2)[[0] * 82 + [1] * 18], np.full(100, 0.02), None
    )
    assert (metrics.share.value, metrics.baseline.value, metrics.beats_baseline) == (
        0.98,
        0.8,
        True,
    )
    assert metrics.distance.value == pytest.approx(0.02)
    assert not evaluation.compute_agreement(
        target_outputs, np.eye(2)[[0] * 100], None, None
    ).beats_baseline


def test_agreement_cost_is_first_checkpoint_that_stays_above_level():
    agreement = evaluation.compute_agreement(
        np.eye(2)[[0] * 460 + [1] * 40], np.eye(2)[[0] * 500], None, None
    )
    curve = [
        evaluation.AgreementCheckpoint(queries=queries, attack="a", test=1, uniform=uniform)
        for queries, uniform in ((10, 0.995), (20, 0.98), (30, 0.992))
    ]
    costs = evaluation.compute_agreement_costs(
        curve, evaluation.FidelityMetrics(test=agreement, uniform=agreement), 0.5
    )
    assert [tuple(cost.model_dump().values()) for cost in costs] == [
        (0.99, 30, 15, True),
        (0.999, None, None, False),
    ]


def test_reconstruction_similarity_ignores_offset_shared_by_all_classes():
    means = np.eye(6) + 100
    assert compute_reconstruction_similarity(3 * np.eye(6), means, 0).hits == 6
    assert compute_reconstruction_similarity(3 * np.eye(6), means, 0).p_value == pytest.approx(
        1 / 720, abs=0.001
    )
    assert compute_reconstruction_similarity(np.roll(means, 1, axis=0), means, 0).hits == 0
    assert compute_reconstruction_similarity(np.full((6, 6), 100.0), means, 0).p_value == 1


def test_row_recovery_counts_each_row_once_and_skips_ambiguous_matches():
    known_rows = np.array([[0, 0], [1, 1], [-1, 0.5], [-1, 0.52]])
    metrics = compute_row_recovery(
        np.array([[0.01, 0], [0, 0.02], [0.7, 0.7], [-1, 0.51]]), known_rows, "members"
    )
    assert (metrics.rows, metrics.error) == ([0], pytest.approx(0.0025))
