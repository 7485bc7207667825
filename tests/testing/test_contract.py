"""Every built-in attack satisfies the contract, and each faulty attack breaks the right clause."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from error_codes import raises_code

from leakmeter.attacks import Attempt, Need, attack, load_attack_catalog
from leakmeter.runtime.plugins import ATTACK_PACKAGES
from leakmeter.testing import check_attack
from leakmeter.testing.scenarios import create_default_scenarios

CATALOGS = {family: load_attack_catalog(family) for family in ATTACK_PACKAGES}
BASE_ATTACKS = {
    "classifier": CATALOGS["classifier"]["loss"],
    "language": CATALOGS["language"]["loss"],
    "rag": CATALOGS["rag"]["s2mia"],
    "multimodal": CATALOGS["multimodal"]["cosine"],
    "extraction": CATALOGS["extraction"]["equations"],
    "inversion": CATALOGS["inversion"]["black-box"],
}
MEMBERSHIP_FAMILIES = ["classifier", "language", "rag", "multimodal"]


@pytest.mark.parametrize(
    ("family", "attack_id"),
    [(family, attack_id) for family, catalog in CATALOGS.items() for attack_id in catalog],
)
def test_builtin_attack_satisfies_contract(family, attack_id):
    check_attack(CATALOGS[family][attack_id])


def derive_attack(family, transform, **declarations):
    """Return an uninstalled attack whose output is `transform(argument, base_output)`."""
    base_attack = BASE_ATTACKS[family]

    def score(argument):
        return transform(argument, base_attack.score(argument))

    return replace(base_attack, id="derived", score=score, **declarations)


def derive_attack_with_side_effect(family, side_effect, **declarations):
    def apply_side_effect(argument, output):
        side_effect(argument)
        return output

    return derive_attack(family, apply_side_effect, **declarations)


def assert_breaks_clause(faulty_attack, clause):
    with pytest.raises(AssertionError, match=rf"\[{clause}\]") as error_info:
        check_attack(faulty_attack)
    return str(error_info.value)


def test_uninstalled_attack_satisfies_contract_after_another_mutated_its_inputs():
    def overwrite_inputs(signals):
        signals.features.fill(0)
        signals.target._target.model.estimators_.pop()

    faulty_attack = derive_attack_with_side_effect("classifier", overwrite_inputs)
    assert "features" in assert_breaks_clause(faulty_attack, "preserves-inputs")
    [scenario] = create_default_scenarios(faulty_attack)
    assert len(scenario.model.estimators_) == scenario.model.n_estimators
    check_attack(derive_attack("classifier", lambda _, scores: scores))


@pytest.mark.parametrize("family", CATALOGS)
def test_attack_without_docstring_breaks_declaration_clause(family):
    undocumented_attack = attack("undocumented", paper="none", family=family)(lambda _: None)
    assert "summary" in assert_breaks_clause(undocumented_attack, "declares-itself")


@pytest.mark.parametrize("family", [*MEMBERSHIP_FAMILIES, "inversion"])
def test_constant_output_breaks_leak_clause(family):
    assert_breaks_clause(derive_attack(family, lambda _, output: 0 * output), "finds-leak")


@pytest.mark.parametrize(
    "transform", [np.negative, lambda scores: scores[1:], lambda scores: scores * np.nan]
)
def test_inverted_or_malformed_scores_break_leak_clause(transform):
    faulty_attack = derive_attack("classifier", lambda _, scores: transform(scores))
    assert_breaks_clause(faulty_attack, "finds-leak")


def test_outlier_that_hides_leak_from_set_test_breaks_leak_clause():
    def add_outlier(signals, scores):
        is_outlier = np.arange(len(scores)) == np.argmax(
            signals.known.non_member & signals.known.held_out
        )
        return scores + 1e9 * is_outlier

    per_record_attack = derive_attack("rag", add_outlier, cross_fitted=True)
    check_attack(per_record_attack)
    message = assert_breaks_clause(replace(per_record_attack, whole_set=True), "finds-leak")
    assert "set p-value" in message


def test_set_test_that_rejects_without_leak_breaks_chance_clause():
    def stretch_member_scores(signals, scores):
        # Only the top 30% are reordered, so the AUC stays within its bounds.
        is_high = scores > np.quantile(scores, 0.7)
        return scores + 1e3 * (is_high & signals.known.member)

    faulty_attack = derive_attack(
        "classifier", stretch_member_scores, cross_fitted=True, whole_set=True
    )
    assert "set p-value" in assert_breaks_clause(faulty_attack, "stays-at-chance")


class ConstantSurrogate:
    def __init__(self, probability):
        self.probability = probability

    def predict_outputs(self, design):
        return np.tile([self.probability, 1 - self.probability], (len(design), 1))


@pytest.mark.parametrize("attempts", [[], [Attempt(ConstantSurrogate(0.9))]])
def test_missing_or_constant_surrogate_breaks_leak_clause(attempts):
    assert_breaks_clause(derive_attack("extraction", lambda *_: attempts), "finds-leak")


@pytest.mark.parametrize("family", MEMBERSHIP_FAMILIES)
def test_undeclared_label_access_breaks_membership_clause(family):
    faulty_attack = derive_attack(family, lambda signals, scores: scores + signals.known.member)
    assert_breaks_clause(faulty_attack, "hides-membership")


@pytest.mark.parametrize("family", MEMBERSHIP_FAMILIES)
def test_fit_on_tested_fold_breaks_chance_clause(family):
    faulty_attack = derive_attack(
        family, lambda signals, _: signals.known.member, cross_fitted=True
    )
    assert_breaks_clause(faulty_attack, "stays-at-chance")


@pytest.mark.parametrize("family", [*MEMBERSHIP_FAMILIES, "inversion"])
def test_unseeded_noise_breaks_repeat_clause(family):
    def add_noise(_, output):
        return output + np.random.default_rng().normal(0, 1e-6, output.shape)

    assert_breaks_clause(derive_attack(family, add_noise), "repeats")


def test_unseeded_surrogate_breaks_repeat_clause():
    def create_attempts(*_):
        return [Attempt(ConstantSurrogate(np.random.default_rng().random()))]

    assert_breaks_clause(derive_attack("extraction", create_attempts), "repeats")


def test_dependence_on_jobs_breaks_repeat_clause():
    faulty_attack = derive_attack(
        "classifier", lambda signals, scores: scores * signals.executor.max_workers
    )
    assert_breaks_clause(faulty_attack, "repeats")


def query_outside_oracle(prober):
    points = prober.domain.sample_uniform(1000, np.random.default_rng(0))
    prober.oracle._target.answer(prober.domain.coding.decode_points(points))


EXTRA_QUERIES = {
    "classifier": lambda signals: signals.target.answer(signals.features),
    "language": lambda signals: signals.model.likelihoods(signals.passages),
    "rag": lambda signals: signals.ask("Quoting", signals.documents, 8),
    "extraction": query_outside_oracle,
    "inversion": query_outside_oracle,
}


@pytest.mark.parametrize("family", EXTRA_QUERIES)
def test_undeclared_queries_break_budget_clause(family):
    faulty_attack = derive_attack_with_side_effect(family, EXTRA_QUERIES[family])
    assert_breaks_clause(faulty_attack, "keeps-budget")


def test_undeclared_image_augmentation_breaks_budget_clause():
    assert_breaks_clause(replace(CATALOGS["multimodal"]["aea"], extra_queries=0), "keeps-budget")


def test_white_box_inversion_with_queries_breaks_budget_clause():
    assert_breaks_clause(replace(BASE_ATTACKS["inversion"], knowledge="white"), "keeps-budget")


@pytest.mark.parametrize(
    ("family", "path", "modify"),
    [
        ("classifier", "phi", lambda signals: signals.phi.sort()),
        ("language", "passages", lambda signals: signals.passages.reverse()),
        (
            "language",
            "model",
            lambda signals: next(signals.model.network.module.parameters()).data.zero_(),
        ),
        ("rag", "documents", lambda signals: signals.documents.sort()),
        ("multimodal", "target_reading", lambda signals: signals.target_reading["text"].fill(0)),
        ("extraction", "sample", lambda prober: prober.sample_points[0].fill(0)),
        ("inversion", "domain", lambda prober: prober.domain.low.fill(-1)),
    ],
)
def test_mutation_breaks_input_clause(family, path, modify):
    faulty_attack = derive_attack_with_side_effect(family, modify)
    assert path in assert_breaks_clause(faulty_attack, "preserves-inputs")


def test_attack_gets_only_declared_signals():
    with pytest.raises(KeyError, match="transformed"):
        check_attack(replace(CATALOGS["multimodal"]["aea"], wants=()))


def test_scenario_with_unmet_need_is_rejected():
    [scenario] = create_default_scenarios(BASE_ATTACKS["classifier"])
    with raises_code("attack-unavailable"):
        check_attack(
            replace(BASE_ATTACKS["classifier"], needs=frozenset({Need.OTHER_MODEL})),
            replace(scenario, options={}),
        )


def test_scenario_with_too_few_records_is_rejected():
    [scenario] = create_default_scenarios(BASE_ATTACKS["rag"])
    small_scenario = replace(
        scenario, members=scenario.members[:12], non_members=scenario.non_members[:12]
    )
    with pytest.raises(ValueError, match="scenario"):
        check_attack(BASE_ATTACKS["rag"], small_scenario)


def test_check_attack_needs_neither_pytest_nor_torch():
    script = (
        "import sys\n"
        "sys.modules['pytest'] = None\n"  # NumPy imports it if it is installed.
        "from leakmeter.attacks import load_attack_catalog\n"
        "from leakmeter.testing import check_attack\n"
        "check_attack(load_attack_catalog()['loss'])\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
