"""Fixtures that install the package in tests/plugin with pip, into a temporary directory."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PLUGIN_DIRECTORY = Path(__file__).parents[1] / "plugin"


@pytest.fixture(scope="session")
def plugin_installation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    offline_flags = ["--no-index", "--no-build-isolation", "--no-compile"]
    pip_install = [sys.executable, "-m", "pip", "install", "--quiet", *offline_flags]
    subprocess.run([*pip_install, "--target", directory, PLUGIN_DIRECTORY], check=True)
    return directory


@pytest.fixture
def site_directory(plugin_installation, tmp_path, monkeypatch):
    """A copy of the installation on `sys.path`, which the test may modify."""
    directory = shutil.copytree(plugin_installation, tmp_path / "site")
    monkeypatch.syspath_prepend(directory)
    yield directory
    for path in PLUGIN_DIRECTORY.glob("*.py"):
        sys.modules.pop(path.stem, None)
