"""A feature whose extra is missing reports the command that installs it."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from error_codes import raises_code
from loopback_servers import find_free_port
from packaging.requirements import Requirement
from sample_tables import make_noisy_splits
from sklearn.linear_model import LogisticRegression

import leakmeter
from leakmeter.defenses import PrivateClassifier
from leakmeter.runtime import extras

PYPROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
OPTIONAL_DEPENDENCIES = PYPROJECT["project"]["optional-dependencies"]
TABLE_OPTIONS = "--members train.csv --non-members test.csv"
TEXT_OPTIONS = "--members {directory}/train.jsonl --non-members {directory}/held-out.jsonl"


def iter_declared_requirements(extra):
    for requirement in map(Requirement, OPTIONAL_DEPENDENCIES[extra]):
        if requirement.name == "leakmeter":
            yield from iter_declared_requirements(*requirement.extras)
        else:
            yield requirement


@pytest.mark.parametrize("extra", sorted(OPTIONAL_DEPENDENCIES.keys() - {"dev", "test"}))
def test_install_command_names_this_interpreter_and_only_the_extras_packages(extra):
    assert extras.find_missing_packages(extra) == []
    command = shlex.split(extras.build_install_command(extra))
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert set(map(Requirement, command[4:])) == set(iter_declared_requirements(extra))


def test_install_command_uses_uv_without_pip(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    command = extras.build_install_command("torch")
    assert command.startswith(f"uv pip install --python {sys.executable} ")


@pytest.mark.parametrize(
    ("extra", "package", "command"),
    [
        ("torch", "torch", f"audit model.pt --trust-pickle {TABLE_OPTIONS}"),
        ("language", "peft", f"audit {{directory}}/tuned {TEXT_OPTIONS}"),
        ("language", "peft", f"memorization {{directory}}/tuned {TEXT_OPTIONS}"),
        ("language", "peft", "demo language"),
        ("language", "peft", "demo rag"),
        (
            "language",
            "peft",
            f"audit json:dumps --rag {TEXT_OPTIONS} --helper questions={{directory}}/base",
        ),
        ("vision", "sentencepiece", "demo multimodal"),
        (
            "cluster",
            "distributed",
            f"audit model.joblib --trust-pickle {TABLE_OPTIONS} --scheduler {{address}}",
        ),
    ],
)
def test_command_without_its_extra_names_the_package_and_install_command(
    extra, package, command, working_directory, language_directory, run_cli, monkeypatch
):
    Path("model.pt").touch()
    monkeypatch.setitem(sys.modules, package, None)
    status, _, stderr = run_cli(
        command.format(directory=language_directory, address=f"tcp://127.0.0.1:{find_free_port()}")
    )
    assert status == 2
    assert f"Missing: {package}." in stderr
    assert stderr.endswith(f"{extras.build_install_command(extra)} [missing-extra]\n")


def test_defend_without_opacus_continues_and_reports_a_portable_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus", None)
    splits = make_noisy_splits(60)
    with raises_code("missing-extra") as error_info:
        PrivateClassifier().fit(*splits[0])
    assert "opacus" in str(error_info.value)
    report = leakmeter.defend(LogisticRegression().fit(*splits[0]), *splits, references=4, jobs=1)
    command = extras.build_install_command("private", portable=True)
    assert command in " ".join(report.result.warnings)
    assert sys.prefix not in report.to_html()
