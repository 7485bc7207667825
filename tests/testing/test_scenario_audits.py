"""The contract runs attacks alone. These full audits check the verdicts on the same scenarios."""

import pytest

import leakmeter
from leakmeter.attacks import load_attack_catalog
from leakmeter.testing.scenarios import create_default_scenarios

CASES = {
    "classifier": ("classifier", "loss", ["all"]),
    "language": ("language", "loss", None),
    "preferences": ("language", "premia-pair", None),
    "rag": ("rag", "s2mia", ["all"]),
    "dual-encoder": ("multimodal", "cosine", ["all"]),
    "vision-language": ("multimodal", "loss", ["loss", "reference-inference"]),
}


def audit_scenario(case, has_leak):
    family, attack_id, attacks = CASES[case]
    [scenario] = create_default_scenarios(load_attack_catalog(family)[attack_id])
    members = scenario.members if has_leak else scenario.unseen_records
    return leakmeter.audit(
        scenario.model, members, scenario.non_members, attacks=attacks, jobs=1, **scenario.options
    ).result


@pytest.mark.parametrize("case", CASES)
def test_audit_reports_planted_leak(case):
    result = audit_scenario(case, has_leak=True)
    assert result.verdict == "leak"
    assert not result.get_attacks_by_status("failed")
    catalog = load_attack_catalog(result.family)
    for entry in result.get_attacks_by_status("ran"):
        assert entry.figures.auc.low > 0.58, entry.id
        assert not entry.inverted
        has_set_leak = entry.set_p_value is not None and entry.set_p_value < 0.01
        assert has_set_leak == catalog[entry.id].whole_set


@pytest.mark.parametrize("case", CASES)
def test_audit_is_inconclusive_on_unseen_records(case):
    result = audit_scenario(case, has_leak=False)
    assert result.verdict == "inconclusive"
    significance_level = 0.01 / len(result.attacks)  # The Bonferroni correction.
    assert all((entry.set_p_value or 1) > significance_level for entry in result.attacks)
