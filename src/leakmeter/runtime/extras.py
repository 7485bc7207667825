"""Checking that an optional extra is installed, and building the command that installs it."""

import importlib.util
import subprocess
import sys
from functools import cache
from importlib import metadata

from packaging.requirements import Requirement

from leakmeter.errors import InputError


def require_extra(extra: str, purpose: str) -> None:
    """Check that the packages of an extra are installed.

    Args:
        extra: The extra's name in pyproject.toml.
        purpose: The end of the sentence "The extra is needed for ...".

    Raises:
        InputError: If a package is missing. The message gives the install command.
    """
    if missing_packages := find_missing_packages(extra):
        raise InputError(
            f"The [{extra}] extra is needed for {purpose}. Missing: {', '.join(missing_packages)}. "
            f"Install it with: {build_install_command(extra)}",
            code="missing-extra",
        )


def find_missing_packages(extra: str) -> list[str]:
    """Return the names of the packages of `extra` that cannot be imported."""
    names = (requirement.name for requirement in _get_requirements(extra))
    return [name for name in names if importlib.util.find_spec(name) is None]


def build_install_command(extra: str, *, portable: bool = False) -> str:
    """Return a command that installs an extra into this environment, from any directory.

    It names the extra's packages and not leakmeter, so it needs neither the checkout, wheel or
    repository that this copy came from, nor a package named leakmeter on an index.

    Args:
        extra: The extra's name in pyproject.toml.
        portable: Whether to omit the interpreter's path, which must not appear in a report.
    """
    python = "python" if portable else subprocess.list2cmdline([sys.executable])
    has_pip = importlib.util.find_spec("pip") is not None  # Environments made by uv have none.
    installer = f"{python} -m pip install" if has_pip else f"uv pip install --python {python}"
    packages = (f'"{package.name}{package.specifier}"' for package in _get_requirements(extra))
    return " ".join([installer, *packages])


@cache
def _get_requirements(extra: str) -> list[Requirement]:
    return [
        requirement
        for requirement in map(Requirement, metadata.requires("leakmeter") or [])
        if requirement.marker and requirement.marker.evaluate({"extra": extra})
    ]
