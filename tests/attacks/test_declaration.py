"""The validation in the `attack` decorator."""

import pytest

from leakmeter.attacks import attack

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("attack_id", ["=cmd()", "Upper", "headline"])
def test_attack_rejects_reserved_or_non_kebab_case_id(attack_id):
    with pytest.raises(ValueError, match=r"^id ") as error_info:
        attack(attack_id, paper="none")
    assert repr(attack_id) in str(error_info.value)
