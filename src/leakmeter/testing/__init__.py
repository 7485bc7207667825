"""The contract tests of attacks, for built-in and plug-in attacks alike. They need no pytest."""

from leakmeter.testing.contract import check_attack
from leakmeter.testing.scenarios import Scenario

__all__ = ["Scenario", "check_attack"]
