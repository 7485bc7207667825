"""Each attack's formula, on inputs small enough to compute by hand."""

from math import exp, log, sqrt

import numpy as np
import pandas as pd
import pytest
from sample_tables import make_noisy_splits
from scipy.special import expit, logit
from scipy.stats import norm

from leakmeter.attacks import Signals, load_attack_catalog
from leakmeter.membership.classifier.attacks.learned import (
    AttackFeatureExtractor,
    align_phi_quantiles,
)
from leakmeter.membership.classifier.references import perturb_features
from leakmeter.membership.signals import MembershipLabels
from leakmeter.models.base import Predictions
from leakmeter.models.classifier.function import FunctionTarget
from leakmeter.models.classifier.task import infer_task
from leakmeter.models.training import ReferenceModelOutputs, create_train_masks
from leakmeter.stats.roc import RocCurve

pytestmark = pytest.mark.unit


def build_signals(values, labels, kind=None, features=None, is_member=None, **fields):
    labels, predictions = np.array(labels), Predictions(np.array(values), kind)
    is_member = np.ones(len(labels), bool) if is_member is None else is_member
    membership = MembershipLabels(is_member, ~is_member, np.arange(len(labels)) % 4 < 2)
    task = infer_task(predictions, labels, is_member, None)
    return Signals(
        task=task, predictions=predictions, features=features, units=None, known=membership,
        member_fraction=0.5, seed=0, **{"target": None} | fields,
    )  # fmt: skip


def build_reference_outputs(inside, outside):
    """Return reference outputs from each pair's phi when trained with and without each record."""
    train_masks = create_train_masks(2 * len(inside), np.zeros(len(inside[0]), int), None, 0)
    phi = [
        np.where(mask, inside[index // 2], outside[index // 2])
        for index, mask in enumerate(train_masks)
    ]
    return ReferenceModelOutputs(np.array(train_masks), {"phi": np.array(phi, dtype=float)})


def run_attack(attack, signals):
    return load_attack_catalog()[attack].score(signals)


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        ("confidence", 0.7),
        ("loss", log(0.2)),
        ("entropy", 0.7 * log(0.7) + 0.2 * log(0.2) + 0.1 * log(0.1)),
        ("modified-entropy", 0.8 * log(0.2) + 0.7 * log(0.3) + 0.1 * log(0.9)),
        ("correctness", 0),
    ],
)
@pytest.mark.parametrize("as_logits", [False, True])
def test_threshold_attack_matches_its_formula(attack, expected, as_logits):
    values = np.array([[0.7, 0.2, 0.1]] * 3)
    signals = build_signals(np.log(values) + 5 if as_logits else values, [1, 0, 2])
    assert run_attack(attack, signals)[0] == pytest.approx(expected)


def test_phi_keeps_its_precision_where_probabilities_round_to_one():
    assert build_signals([[0, 60.0], [0, 50]], [1, 0]).phi.tolist() == pytest.approx([60, -50])


def test_phi_of_probability_one_is_finite_and_largest():
    phi = build_signals([[0, 1], [0.01, 0.99], [0, 1]], [1, 1, 0]).phi
    assert phi.tolist() == pytest.approx([log(200), log(99), -log(200)])


def test_regressor_loss_score_is_negative_absolute_error():
    assert run_attack("loss", build_signals([1.5, 2.0, 0.5], [1, 4, 0.5])) == pytest.approx(
        [-0.5, -2, 0]
    )


@pytest.fixture
def calibrated_signals():
    references = build_reference_outputs(inside=[[2, 1], [4, 1]], outside=[[0, -1], [1, 1]])
    return build_signals([[0, 2.5], [0, 0.0]], [1, 0], "logits", references=references)


def test_lira_is_gaussian_log_likelihood_ratio(calibrated_signals):
    # The first record's variances, 2 and 0.5, are shrunk toward the means, 1 and 1.25.
    std_in, std_out = sqrt((2 + 4 * 1) / 5), sqrt((0.5 + 4 * 1.25) / 5)
    expected = norm.logpdf(2.5, 3, std_in) - norm.logpdf(2.5, 0.5, std_out)
    assert run_attack("lira", calibrated_signals)[0] == pytest.approx(expected)
    assert run_attack("lira-offline", calibrated_signals)[0] == pytest.approx(2 / std_out)


def test_rmia_divides_by_mean_reference_probability(calibrated_signals):
    p, mean_out = expit(2.5), expit([0, 1]).mean()
    assert exp(run_attack("rmia", calibrated_signals)[0]) == pytest.approx(
        p / expit([2, 4, 0, 1]).mean()
    )
    assert exp(run_attack("rmia-offline", calibrated_signals)[0]) == pytest.approx(
        p / (0.65 * mean_out + 0.35)
    )


def test_reference_attack_is_log_probability_ratio(calibrated_signals):
    calibrated_signals.external_reference_outputs = {"phi": np.array([logit(0.4), 0])}
    assert run_attack("reference", calibrated_signals) == pytest.approx([log(expit(2.5) / 0.4), 0])


def test_label_only_score_is_fraction_of_perturbations_with_true_label():
    predictions = iter([[1, 1], [1, 1], [1, 0], [0, 1]])
    target = FunctionTarget(lambda _: np.array(next(predictions)))
    signals = build_signals([[0.2, 0.8]] * 2, [1, 0], features=np.eye(2), target=target)
    assert run_attack("label-only", signals).tolist() == [0.75, 0.25]


def test_perturbed_records_keep_their_types_and_stay_in_their_domain():
    table = pd.DataFrame({"kind": pd.Categorical(list("abcd") * 100), "count": np.arange(400)})
    perturbed = perturb_features(table, np.random.default_rng(0))
    assert perturbed.dtypes.equals(table.dtypes)
    assert perturbed["count"].isin(table["count"]).all()
    assert 0.4 < (perturbed["count"] != table["count"]).mean() < 0.6


def test_quantile_attack_removes_difficulty_predicted_by_features():
    is_hard, is_member = np.arange(800) < 400, np.arange(800) % 2 == 0
    phi = np.where(is_hard, -3.0, 3.0) + is_member
    logits = np.column_stack([0 * phi, phi])
    signals = build_signals(logits, [1] * 800, "logits", is_hard[:, None] * 1.0, is_member)
    scores = run_attack("quantile", signals)
    assert scores[is_member & is_hard].min() > scores[~is_member].max()
    np.testing.assert_allclose(scores[~is_member], 0, atol=0.25)


@pytest.mark.parametrize("attack", ["shadow", "learned"])
def test_fitted_attacks_learn_the_direction_from_the_references(attack):
    """These references are less confident on their members, so a low phi must score high."""
    (features, labels), is_member = make_noisy_splits(400, 1)[0], np.arange(400) % 2 == 0
    noise = np.random.default_rng(0).normal(0, 0.1, (5, 400))
    phi = np.where(is_member, -1, 1) + noise[4]
    logits = np.column_stack([phi * (labels == 0), phi * labels])
    references = build_reference_outputs(noise[:2] - 1, noise[2:4] + 1)
    signals = build_signals(logits, labels, "logits", features, references=references)
    assert RocCurve(run_attack(attack, signals), is_member).auc > 0.99


def test_fusion_learns_non_monotonic_signal_from_known_members():
    is_member = np.arange(400) % 2 == 0
    p = np.where(is_member, 0.5, np.where(np.arange(400) < 200, 0.1, 0.9))
    signals = build_signals(p, np.arange(400) > 0, is_member=is_member)
    assert RocCurve(run_attack("fusion", signals), is_member).auc > 0.99


def test_proxy_family_is_the_one_most_correlated_with_target():
    features, labels = make_noisy_splits(400, 1)[0]
    slope = np.linalg.lstsq(features, labels - labels.mean())[0]
    signals = build_signals(features @ slope * 4, labels, "logits", features)
    assert next(iter(signals.proxy_candidates)).model_family == "linear"


def test_attack_features_remove_regional_effect():
    features = np.arange(200.0)[:, None]
    references = build_reference_outputs(np.ones((2, 200)), np.full((2, 200), -1))
    signals = build_signals(np.zeros((200, 2)), [1] * 200, "logits", features)
    record_effect = np.random.default_rng(0).choice([-1.0, 1], 200)
    phi = record_effect + np.where(features[:, 0] < 100, 4, -4)
    attack_features = AttackFeatureExtractor(signals, references).create_feature_function(
        references
    )(phi)
    varying_features = attack_features[:, attack_features.std(axis=0) > 1e-6]
    assert np.corrcoef(phi, record_effect)[0, 1] < 0.4
    assert max(np.corrcoef(column, record_effect)[0, 1] for column in varying_features.T) > 0.8


def test_alignment_matches_quantiles():
    references = build_reference_outputs([[10, 11, 12, 13]], [[0, 1, 2, 3]])
    aligned_phi = align_phi_quantiles(
        np.array([70.0, 50, 80, 60]), references, 0.5, np.zeros(4, int)
    )
    assert aligned_phi.tolist() == [10.5, 0.5, 12.5, 2.5]
