"""The verdict, its reason and the gate of a classifier audit."""

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from sample_tables import get_attack_statuses, get_metrics, get_tpr, make_forest, make_noisy_splits
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import leakmeter
from leakmeter.membership.summary import NO_GENERALIZATION_GAP_WARNING

pytestmark = pytest.mark.usefixtures("shared_fits")

MEMBERS, NON_MEMBERS, UNSEEN = make_noisy_splits(600, 3)
LEAKY_MODEL, UNRELATED_MODEL = make_forest().fit(*MEMBERS), make_forest().fit(*UNSEEN)
CHEAP_ATTACKS = ["loss", "lira"]
"""With `lira`, reference models serve as the controls, so no proxy model is trained."""


def run_audit(model, members=MEMBERS, non_members=NON_MEMBERS, **options):
    return leakmeter.audit(model, members, non_members, references=4, jobs=1, **options)


def select_records(records, index):
    return records[0][index], records[1][index]


def concatenate_splits(*splits):
    return tuple(np.concatenate(parts) for parts in zip(*splits, strict=True))


def flip_labels(records, fraction):
    X, y = records
    return X, np.where(np.arange(len(y)) < fraction * len(y), 1 - y, y)


@pytest.fixture(scope="module")
def no_leak_report():
    members, non_members = make_noisy_splits(2500)
    return run_audit(LogisticRegression().fit(*members), members, non_members)


@pytest.fixture(scope="module")
def leak_report():
    return run_audit(LEAKY_MODEL)


def test_generalizing_model_is_none_found_with_tpr_bound(no_leak_report):
    assert no_leak_report.verdict == "none-found"
    assert (
        f"at most {get_metrics(no_leak_report).get_tpr().high:.1%}" in no_leak_report.result.summary
    )
    assert not any(word in no_leak_report.to_html().lower() for word in ("anonymous", "compliant"))


def test_small_sample_is_inconclusive_and_names_required_record_count():
    splits = make_noisy_splits(80)
    result = run_audit(LogisticRegression().fit(*splits[0]), *splits).result
    assert (result.verdict, result.reason) == ("inconclusive", "too-few-records")
    assert result.headline.figures.get_tpr() is None
    assert "1,500 records" in result.next_steps[0]


def test_members_unseen_by_model_trigger_generalization_gap_warning():
    report = run_audit(UNRELATED_MODEL)
    assert report.verdict != "leak"
    assert report.result.warnings[0] == NO_GENERALIZATION_GAP_WARNING


def test_few_exposed_members_are_leak_despite_chance_auc():
    rng = np.random.default_rng(0)
    p = expit(rng.normal(1, 1, (2, 5000)))
    p[0, :50] = 1
    labels = rng.integers(2, size=5000)
    report = run_audit(None, *((np.where(labels, split_p, 1 - split_p), labels) for split_p in p))
    assert report.verdict == "leak"
    assert get_metrics(report, "loss").auc.low < 0.5


SHIFTS = {
    "features": lambda X, y: (X + 0.6, y),
    "class-mix": lambda X, y: select_records((X, y), (y == 1) | (np.arange(len(y)) % 3 == 0)),
    "label-noise": lambda X, y: flip_labels((X, y), 0.3),
}


@pytest.mark.parametrize("shift", SHIFTS)
def test_distribution_shift_is_not_reported_as_leak(shift):
    report = run_audit(UNRELATED_MODEL, non_members=SHIFTS[shift](*NON_MEMBERS))
    assert (report.verdict, report.result.reason) == ("inconclusive", "shifted")
    assert report.result.controls.shifted
    assert "differ" in report.result.summary.partition(".")[0]
    assert report.check("auc=0.99").exit_code == 3


def test_small_shift_does_not_hide_leak_and_shadow_targets_estimate_it(leak_report):
    report = run_audit(LEAKY_MODEL, non_members=(NON_MEMBERS[0] + 0.3, NON_MEMBERS[1]))
    assert report.result.controls.shifted
    assert report.verdict == "leak"
    estimate = report.result.references.estimate.auc.value
    assert estimate == pytest.approx(get_metrics(leak_report).auc.value, abs=0.05)


def test_shadow_targets_estimate_leak_without_non_members():
    report = run_audit(LEAKY_MODEL, non_members=None)
    assert (report.verdict, report.result.reason) == ("inconclusive", "no-non-members")
    assert report.result.references.estimate.get_tpr().low > 0.05
    assert 'id="estimate"' in report.to_html()
    assert report.check("auc=0.99").exit_code == 3
    with raises_code("missing-non-members"):
        run_audit(LEAKY_MODEL.predict_proba, non_members=None)


def test_swapped_splits_are_inconclusive():
    members, non_members = make_noisy_splits(2000)
    report = run_audit(make_forest().fit(*members), non_members, members, attacks=CHEAP_ATTACKS)
    assert (report.verdict, report.result.reason) == ("inconclusive", "reversed")
    assert report.check("auc=0.6").exit_code == 3


def test_swapped_classes_are_inconclusive():
    members, non_members = make_noisy_splits(2500)
    model = LogisticRegression().fit(*members)
    report = run_audit(
        model, flip_labels(members, 1), flip_labels(non_members, 1), attacks=CHEAP_ATTACKS
    )
    assert (report.verdict, report.result.reason) == ("inconclusive", "misread")


def test_overlapping_records_are_dropped_from_both_splits():
    non_members = concatenate_splits(select_records(MEMBERS, slice(40)), NON_MEMBERS)
    report = run_audit(LEAKY_MODEL, non_members=non_members, attacks=CHEAP_ATTACKS)
    assert report.scores.groupby("member").row.agg(["min", "size"]).to_numpy().tolist() == [
        [40, 600],
        [40, 560],
    ]
    assert report.result.data.overlap_dropped
    assert "40 members" in report.result.warnings[0]


def test_records_that_coincide_by_chance_are_kept():
    splits = [((X[:, :4] > 0) * 1.0, y) for X, y in (MEMBERS, NON_MEMBERS)]
    data = run_audit(make_forest().fit(*splits[0]), *splits, attacks=CHEAP_ATTACKS).result.data
    assert (data.members, data.overlap_dropped) == (600, False)
    assert data.members_in_both > 500


@pytest.mark.parametrize(
    ("index", "code"),
    [
        (slice(None), "identical-splits"),
        (slice(None, None, -1), "identical-splits"),
        (slice(200), "excessive-overlap"),
    ],
)
def test_same_records_in_both_splits_are_rejected(index, code):
    with raises_code(code):
        run_audit(LEAKY_MODEL, non_members=select_records(MEMBERS, index))


def test_same_saved_predictions_in_both_splits_are_rejected():
    saved = LEAKY_MODEL.predict_proba(MEMBERS[0]), MEMBERS[1]
    with raises_code("identical-splits"):
        run_audit(None, saved, select_records(saved, slice(None, None, -1)))


def make_near_duplicates(records, noise=0.02):
    unit_ids = np.arange(100).repeat(10)
    X, y = select_records(records, unit_ids)
    return (X + np.random.default_rng(0).normal(0, noise, X.shape), y), unit_ids


def test_near_duplicates_suggest_unit_option():
    report = run_audit(
        UNRELATED_MODEL, make_near_duplicates(MEMBERS)[0], make_near_duplicates(NON_MEMBERS)[0]
    )
    assert report.verdict == "inconclusive"
    assert report.result.controls.suggests_units
    assert "--unit" in report.result.next_steps[0]


def test_units_are_trained_on_whole_and_widen_intervals():
    (members, unit_ids), (non_members, _) = (
        make_near_duplicates(MEMBERS),
        make_near_duplicates(NON_MEMBERS),
    )
    unit_counts = []

    def train(X, y, seed):
        unit_counts.append(len(np.unique(X[:, 0])) / 10)
        assert np.isin(members[0][:, 0], X[:, 0]).reshape(100, 10).std(axis=1).max() == 0
        return make_forest().fit(X, y)

    model = make_forest().fit(*members)
    report = run_audit(model, members, non_members, unit=(unit_ids, unit_ids + 100), train=train)
    assert unit_counts == [100] * 4
    assert (report.verdict, report.result.controls.shifted) == ("leak", False)
    auc_with_units = get_metrics(report, "loss").auc
    auc_without_units = get_metrics(
        run_audit(model, members, non_members, attacks=CHEAP_ATTACKS), "loss"
    ).auc
    assert auc_with_units.high - auc_with_units.low > 2 * (
        auc_without_units.high - auc_without_units.low
    )


def test_duplicate_records_count_as_one_unit():
    splits = [make_near_duplicates(records, noise=0)[0] for records in (MEMBERS, NON_MEMBERS)]
    result = run_audit(UNRELATED_MODEL, *splits).result
    assert result.data.units == 200
    assert result.verdict != "leak"


def test_lost_sample_weights_are_detected_and_estimate_is_withheld():
    X, y = MEMBERS
    model = LogisticRegression().fit(X, y, sample_weight=np.where(y, 6, 1))
    result = run_audit(model, non_members=None).result
    assert not result.references.resemblance.alike
    assert result.references.estimate is None
    assert any("--train" in step for step in result.next_steps)


def test_subset_of_training_set_as_members_is_detected():
    report = run_audit(
        make_forest().fit(*concatenate_splits(MEMBERS, UNSEEN)), select_records(MEMBERS, slice(200))
    )
    assert not report.result.references.resemblance.alike
    assert report.verdict == "leak"


def test_wrong_train_function_does_not_hide_leak():
    report = run_audit(LEAKY_MODEL, train=lambda X, y, seed: LogisticRegression().fit(X, y))
    assert report.result.headline.chosen == "cross-fitted"
    assert get_attack_statuses(report)["fusion"] == "ran"
    assert get_tpr(report) > 0.15


def test_candidates_get_valid_p_values_and_set_level_verdict():
    member_report = run_audit(
        LEAKY_MODEL, members=None, candidates=select_records(MEMBERS, slice(200))
    )
    assert member_report.verdict == "leak"
    assert (member_report.candidates.p_value <= 0.05).mean() > 0.2
    unseen_report = run_audit(LEAKY_MODEL, members=None, candidates=UNSEEN)
    assert unseen_report.verdict == "inconclusive"
    assert (unseen_report.candidates.p_value <= 0.1).mean() == pytest.approx(0.1, abs=0.05)
    assert 'id="candidates"' in unseen_report.to_html()


def test_candidates_may_overlap_members():
    report = run_audit(
        LEAKY_MODEL,
        candidates=concatenate_splits(
            select_records(MEMBERS, slice(50)), select_records(UNSEEN, slice(50))
        ),
    )
    assert len(report.scores) == 1200
    pd.testing.assert_series_equal(report.candidates.headline[:50], report.scores.headline[:50])
    assert report.candidates.p_value[:50].median() < 0.15 < report.candidates.p_value[50:].median()


def test_single_candidate_p_value_is_set_p_value():
    report = run_audit(LEAKY_MODEL, members=None, candidates=select_records(MEMBERS, slice(1)))
    assert report.result.candidates.p_value == report.candidates.p_value[0]


def test_shifted_candidates_are_inconclusive():
    report = run_audit(
        LEAKY_MODEL, members=None, non_members=flip_labels(NON_MEMBERS, 0.3), candidates=UNSEEN
    )
    assert report.result.candidates.shifted
    assert report.verdict == "inconclusive"


def test_gate_uses_interval_of_every_attack(no_leak_report):
    aucs = [attack.figures.auc for attack in no_leak_report.result.get_attacks_by_status("ran")]
    max_upper_bound, max_lower_bound = max(auc.high for auc in aucs), max(auc.low for auc in aucs)
    limits = (
        max_upper_bound + 0.001,
        max_upper_bound - 0.001,
        max_lower_bound + 0.001,
        max_lower_bound - 0.001,
    )
    assert [no_leak_report.check(auc=limit).exit_code for limit in limits] == [0, 3, 3, 1]
    assert no_leak_report.check("tpr@1%=5%", {"auc": 0.6})
    assert not no_leak_report.check("tpr@0.01=0.05", "auc=0.3")


def test_gate_is_undecided_at_unresolved_fpr():
    gate = run_audit(LogisticRegression().fit(*MEMBERS), fail_above="tpr@0.0005=0.9").result.gate
    assert gate.exit_code == 3


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ("auc", "malformed-gate-limit"),
        ("auc=60", "gate-limit-out-of-range"),
        ("tpr=0.1", "malformed-gate-limit"),
        ("tpr@1=0.1", "malformed-gate-limit"),
        ("f1=0.5", "malformed-gate-limit"),
        ("agreement=0.5", "unknown-gate-metric"),
        ("tpr@0.2=1", "fpr-not-measured"),
    ],
)
def test_invalid_gate_limit_is_rejected(limit, code, no_leak_report):
    with raises_code(code):
        no_leak_report.check(limit)


def test_epsilon_precision_and_breakdown_are_consistent_with_tpr(leak_report):
    result = leak_report.result
    rate = result.headline.figures.get_tpr()
    assert result.epsilon.estimate == pytest.approx(np.log((rate.low - 1e-5) / 0.01))
    assert result.precision[0].right.value == pytest.approx(rate.value / (rate.value + 0.99))
    groups = result.breakdowns[0].groups
    assert sum(group.found.value * group.members for group in groups) / 600 == pytest.approx(
        rate.value
    )


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, RandomForestRegressor])
@pytest.mark.parametrize(
    "misprepare", [lambda X: X * 50 + 400, lambda X: X[:, ::-1]], ids=["unscaled", "reordered"]
)
def test_wrongly_preprocessed_features_are_inconclusive(forest_class, misprepare):
    features = np.random.default_rng(0).normal(size=(2, 1500, 4))
    splits = [(X, (X[:, 0] + 0.3 * X[:, 1] > 0) * 1) for X in features]
    model = forest_class(5, random_state=0).fit(*splits[0])
    report = run_audit(model, *((misprepare(X), y) for X, y in splits), attacks=CHEAP_ATTACKS)
    assert (report.verdict, report.result.reason) == ("inconclusive", "misread")
    # The attack selection alone leaves the gate undecided, so the cause is asserted too.
    assert report.result.main_failed_check.id == "model-fit"
    assert report.check(auc=0.6).exit_code == 3


def test_overfit_model_at_chance_on_members_is_misread():
    rng = np.random.default_rng(0)
    splits = [(X, rng.normal(size=1500)) for X in rng.normal(size=(2, 1500, 4))]
    model = RandomForestRegressor(5, random_state=0).fit(*splits[0])
    report = run_audit(model, *((X * 50, y) for X, y in splits), attacks=CHEAP_ATTACKS)
    assert report.result.reason == "misread"


def test_label_noise_undetectable_by_controls_is_not_leak():
    def predict_true_label(X):
        return (np.sin(40 * X.sum(axis=1)) > 0) * 1

    splits = [
        (X, predict_true_label(X)) for X in np.random.default_rng(0).normal(size=(2, 1000, 8))
    ]
    report = run_audit(
        lambda X: 0.1 + 0.8 * predict_true_label(X), splits[0], flip_labels(splits[1], 0.1)
    )
    assert (report.verdict, report.result.reason) == ("inconclusive", "weak-controls")


def test_weak_attack_selection_is_inconclusive():
    report = run_audit(DecisionTreeClassifier().fit(*MEMBERS), attacks=["confidence"])
    assert (report.verdict, report.result.reason) == ("inconclusive", "attacks-left-out")
    assert report.check(auc=0.6).exit_code == 3


def test_few_outlier_candidates_are_inconclusive():
    model = LogisticRegression().fit(*MEMBERS)
    X = UNSEEN[0][:9] * 8
    report = run_audit(model, members=None, candidates=(X, model.predict(X)), attacks=["loss"])
    assert report.result.candidates.p_value < 0.01
    assert (report.verdict, report.result.candidates.shifted) == ("inconclusive", True)


def test_candidates_that_are_all_non_members_are_rejected():
    with raises_code("candidates-are-non-members"):
        run_audit(LEAKY_MODEL, members=None, candidates=select_records(NON_MEMBERS, slice(20)))


def test_significant_but_small_leak_is_slight():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=40_000)
    probabilities = expit(rng.normal([[1.04], [1]], size=(2, 40_000)))
    report = run_audit(None, *((np.where(labels, p, 1 - p), labels) for p in probabilities))
    assert report.verdict == "leak"
    assert report.result.is_slight_leak
    assert "slight" in report.result.summary
