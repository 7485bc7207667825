"""Shared fixtures. Those that need torch or a browser import it lazily, for the unit tier."""

import gc
import shutil
import sys
from pathlib import Path

import joblib
import pytest
import shared_weights
from sample_tables import make_people_table, train_people_model
from shared_fits import shared_fits

from leakmeter.cli import main

__all__ = ["shared_fits"]


@pytest.fixture
def empty_working_directory(tmp_path, monkeypatch):
    """An empty temporary directory, which is the current directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A temporary current directory with model.joblib, train.csv and test.csv."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    joblib.dump(train_people_model(), "model.joblib")
    make_people_table().to_csv("train.csv", index=False)
    make_people_table(seed=1).to_csv("test.csv", index=False)
    return tmp_path


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs a command line or argument list: `(exit_code, stdout, stderr)`."""

    def run_command(command_line):
        arguments = command_line.split() if isinstance(command_line, str) else command_line
        monkeypatch.setattr(sys, "argv", ["leakmeter", *arguments])
        monkeypatch.setenv("COLUMNS", "200")
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def auxiliary_models(tmp_path_factory):
    """The paths of tiny auxiliary models, by role."""
    import tiny_language

    return tiny_language.save_auxiliary_models(tmp_path_factory.mktemp("auxiliary-models"))


@pytest.fixture(scope="session")
def language_directory(tmp_path_factory):
    """A directory with the models `tuned` and `base`, train.jsonl and held-out.jsonl."""
    import tiny_language

    directory = tmp_path_factory.mktemp("language-models")
    tiny_language.save_model(tiny_language.get_tuned_model(), directory / "tuned")
    tiny_language.save_model(tiny_language.get_base_model(), directory / "base")
    tiny_language.write_jsonl(directory / "train.jsonl", tiny_language.MEMBERS)
    tiny_language.write_jsonl(directory / "held-out.jsonl", tiny_language.NON_MEMBERS)
    return directory


@pytest.fixture(scope="module")
def browser():
    """A headless Chromium without background network traffic."""
    from playwright.sync_api import sync_playwright

    executable_names = ("chromium", "chromium-browser", "google-chrome")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        path = next(
            filter(None, map(shutil.which, executable_names)), playwright.chromium.executable_path
        )
        yield playwright.chromium.launch(executable_path=path, args=flags)


def pytest_configure(config):
    """Share trained models between xdist workers, through the run's base temp directory."""
    # As in the command line: full collections of the libraries' long-lived objects are slow.
    gc.set_threshold(200_000)
    if hasattr(config, "workerinput") and config.option.basetemp:
        shared_weights.cache_directory = Path(config.option.basetemp).parent
