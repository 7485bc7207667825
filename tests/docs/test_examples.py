"""Every Python block and every leakmeter command in the docs runs, and writes valid reports."""

import doctest
import re
import shlex
import shutil
import sys
from pathlib import Path

import doc_environments
import pytest
from dask_cluster import run_dask_cluster
from doc_examples import iter_examples
from report_schemas import read_json, validate_document

import leakmeter
from leakmeter.cli import app
from leakmeter.membership import pipeline as membership_pipeline
from leakmeter.model_extraction import pipeline as extraction_pipeline

pytestmark = pytest.mark.usefixtures("shared_fits")

ROOT_DIRECTORY = Path(__file__).parents[2]
PAGES = [ROOT_DIRECTORY / "README.md", *sorted(ROOT_DIRECTORY.glob("docs/*.md"))]
EXAMPLES = list(
    dict.fromkeys(
        example for page in PAGES for example in iter_examples(page.read_text("utf-8"), page.name)
    )
)
COMMAND_NAMES = {command.name for command in app.registered_commands}
# Without arguments, these are mentions in a sentence, and are run with --help.
COMMANDS_WITH_ARGUMENTS = COMMAND_NAMES - {"attacks", "demo", "schema"}
# These are slow, and tests/cli and tests/model_extraction run them.
SKIPPED_COMMANDS = ("demo", "demo classifier", "demo extraction")
DEMO_SIZE_OVERRIDES = {
    "language.DEMO_TEXT_COUNT": 12,
    "rag.DEMO_DOCUMENT_COUNT": 10,
    "rag.MAX_DEMO_RESPONSE_TOKENS": 2,
    "multimodal.DEMO_PAIR_COUNT": 10,
}


@pytest.fixture(scope="module")
def default_environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("default")
    doc_environments.write_table_files(directory)
    doc_environments.write_text_files(directory)
    with doc_environments.run_default_server() as server:
        yield directory, server.root, doc_environments.build_default_namespace


@pytest.fixture(scope="module")
def image_environment(tmp_path_factory):
    doc_environments.write_image_files(directory := tmp_path_factory.mktemp("images"))
    with doc_environments.run_image_server() as server:
        yield directory, server.root, doc_environments.build_image_namespace


@pytest.fixture(scope="module")
def scheduler_address(tmp_path_factory):
    with run_dask_cluster(tmp_path_factory.mktemp("workers"), 1) as cluster:
        yield cluster.address


@pytest.fixture
def environment(example, request, tmp_path, monkeypatch):
    """Enter a copy of the example's directory, and yield its namespace and address functions."""
    uses_images = re.search("processor|train/|multimodal", example.text)
    directory, server_url, build_namespace = request.getfixturevalue(
        "image_environment" if uses_images else "default_environment"
    )
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "work"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, value in DEMO_SIZE_OVERRIDES.items():
        monkeypatch.setattr(f"leakmeter.demos.{name}", value)

    def redirect_to_loopback(text):
        text = re.sub(r"\bURL\b", f"{server_url}/invocations", text)
        text = re.sub(
            r"""\b(tcp|tls)://[^\s'"]+""",
            lambda _: request.getfixturevalue("scheduler_address"),
            text,
        )
        return re.sub(r"""\bhttps?://[^/\s'"]+""", server_url, text)

    yield build_namespace, redirect_to_loopback
    for module_name in ("app", "training"):
        sys.modules.pop(module_name, None)


def list_report_paths():
    return {*Path().rglob("report.json"), *Path().rglob("canaries.json")}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.location)
def test_example_runs_and_writes_valid_reports(example, environment, run_cli):
    build_namespace, redirect_to_loopback = environment
    documents, input_paths = [], list_report_paths()
    if example.python:
        namespace = {"leakmeter": leakmeter, "__name__": "example", **build_namespace()}
        exec(compile(redirect_to_loopback(example.python), example.location, "exec"), namespace)
        reports = (value for value in namespace.values() if isinstance(value, leakmeter.Report))
        documents += [report.to_dict() for report in reports]
    for command in example.commands:
        if command in SKIPPED_COMMANDS:
            continue
        arguments = shlex.split(redirect_to_loopback(command))
        if command in COMMANDS_WITH_ARGUMENTS:
            arguments.append("--help")
        exit_code, _, error = run_cli(arguments)
        assert exit_code in ((0, 1, 3) if "--fail-" in command else (0,)), error
    documents += map(read_json, list_report_paths() - input_paths)
    for document in documents:
        validate_document(document)
        attacks = document.get("attacks", ())
        assert [attack for attack in attacks if attack["status"] == "failed"] == []


def test_every_command_has_an_example():
    commands = {command for example in EXAMPLES for command in example.commands}
    assert {command.split()[0] for command in commands - COMMANDS_WITH_ARGUMENTS} >= COMMAND_NAMES


@pytest.mark.parametrize("module", [membership_pipeline, extraction_pipeline])
def test_docstring_examples_pass(module):
    results = doctest.testmod(module)
    assert (results.failed, results.attempted > 0) == (0, True)
