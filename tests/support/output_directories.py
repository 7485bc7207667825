"""Small runs that write reports, and helpers that inspect and limit their output directories."""

import resource
from contextlib import contextmanager
from functools import cache

import pytest
from extraction_targets import make_classification_data, train_logistic_model
from sample_tables import make_forest, make_noisy_splits

import leakmeter

SPLITS = make_noisy_splits(100)
MODEL = make_forest(5).fit(*SPLITS[0])


def run_audit(out=None, attacks="lira", **options):
    """Audit `MODEL`. Without a reference attack, the controls train proxies, which is slower."""
    return leakmeter.audit(
        MODEL, *SPLITS, attacks=attacks, references=2, jobs=1, out=out, **options
    )


def run_extraction(out=None, model=None):
    sample = make_classification_data()[0]
    return leakmeter.extract(model or train_logistic_model(), sample, 20, check_queries=50, out=out)


@cache
def get_distinct_reports():
    """Return two membership reports that differ in every file."""
    return run_audit(), run_audit(attacks="lira,confidence,entropy")


def read_files(directory, pattern="**/*"):
    """Return the content of each file that matches `pattern`, by relative path."""
    paths = (path for path in directory.glob(pattern) if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_visible_files(directory):
    """Return the content of each top-level file whose name does not start with a dot."""
    return read_files(directory, "[!.]*")


@contextmanager
def limit_file_size(max_byte_count):
    """Make a write beyond `max_byte_count` fail partway, as it does on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.fixture
def stub_html(monkeypatch):
    """Replace the HTML page with its signature and the JSON result, since charts are slow."""
    signature = "<!doctype html>\n<!-- leakmeter report -->"
    monkeypatch.setattr(
        leakmeter.Report, "to_html", lambda report: signature + report.result.model_dump_json()
    )
