"""The published schemas are current, and every stored report validates, loads and renders.

New reports of every kind are validated in tests/docs/test_examples.py.
"""

import html
from pathlib import Path

import jsonschema
import pytest
from error_codes import raises_code
from report_schemas import SCHEMA_DIRECTORY, read_json, validate_document

import leakmeter
from leakmeter.runtime.plugins import MEMBERSHIP_FAMILIES, SCHEMA_CLASSES

pytestmark = pytest.mark.unit

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
REPORT_PATHS = sorted(FIXTURE_DIRECTORY.glob("*/report.json"))


def test_published_schemas_are_current():
    assert {path.stem for path in SCHEMA_DIRECTORY.iterdir()} == set(SCHEMA_CLASSES)
    for kind in SCHEMA_CLASSES:
        schema = read_json(SCHEMA_DIRECTORY / f"{kind}.json")
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema == leakmeter.json_schema(kind), "Run: make docs"


def test_every_kind_and_family_has_valid_fixture():
    paths = [*REPORT_PATHS, *FIXTURE_DIRECTORY.glob("*/canaries.json")]
    documents = [read_json(path) for path in paths]
    assert {document["kind"] for document in documents} == set(SCHEMA_CLASSES)
    families = {document["family"] for document in documents if document["kind"] == "membership"}
    assert families == set(MEMBERSHIP_FAMILIES)
    for document in documents:
        validate_document(document)


@pytest.mark.parametrize("path", REPORT_PATHS, ids=lambda path: path.parent.name)
def test_stored_report_loads_renders_and_saves(path, tmp_path):
    report, document = leakmeter.Report.load(path.parent), read_json(path)
    assert report.result.model_dump(mode="json", exclude_unset=True) == document
    assert report.result.title.upper() in str(report)
    report.save(tmp_path)
    validate_document(read_json(tmp_path / "report.json"))
    page = html.unescape((tmp_path / "report.html").read_text("utf-8"))
    assert document["summary"][:40] in page


def test_version_1_report_loads_its_scores_and_fails_gate():
    report = leakmeter.Report.load(FIXTURE_DIRECTORY / "report-v1")
    assert (len(report.scores), len(report.candidates)) == (240, 12)
    assert report.check("auc=0.55").exit_code == 1


@pytest.mark.parametrize("path", REPORT_PATHS, ids=lambda path: path.parent.name)
def test_report_without_validity_checks_passes_no_gate(path):
    report = leakmeter.Report.load(path)
    limits = {"memorization": "extracted=1", "extraction": "agreement=1", "inversion": "matched=1"}
    assert report.check(limits.get(report.result.kind, "auc=1")).exit_code == 3


@pytest.mark.parametrize(
    "corrupt_document",
    [
        lambda document: document.pop("schema_version"),
        lambda document: document.pop("kind"),
        lambda document: document.update(verdict="safe"),
        lambda document: document.update(schema_version=3),
        lambda document: document["headline"]["figures"]["auc"].update(low="0.5"),
    ],
)
def test_corrupted_report_fails_validation(corrupt_document):
    corrupt_document(document := read_json(FIXTURE_DIRECTORY / "report-v1/report.json"))
    with pytest.raises(jsonschema.ValidationError):
        validate_document(document, "membership")


def test_unknown_kind_is_rejected_with_valid_kinds():
    with raises_code("unknown-schema") as error_info:
        leakmeter.json_schema("audit")
    error_info.match("membership")
