"""The public texts of the `corpus` option."""

import pytest
from tiny_language import MEMBERS, NON_MEMBERS, run_audit


@pytest.mark.parametrize(("encoding", "is_named"), [("cp1252", True), ("utf-8", False)])
def test_report_names_corpus_encoding_unless_unicode(encoding, is_named, tmp_path):
    corpus_path = tmp_path / "corpus.txt"
    corpus_path.write_text("Grüße aus Köln, für die Bürger der Straße.\n" * 20, encoding)
    report = run_audit(None, MEMBERS[:20], NON_MEMBERS[:20], attacks="dc-pdd", corpus=corpus_path)
    assert any("cp125" in notice for notice in report.result.data.notices) == is_named


@pytest.mark.parametrize(("encoding", "is_failed"), [(None, True), ("cp1252", False)])
def test_guessed_corpus_encoding_fails_content_coverage(encoding, is_failed, tmp_path):
    corpus_path = tmp_path / "corpus.txt"
    corpus_path.write_text("Grüße aus Köln, für die Bürger der Straße.\n" * 20, "cp1252")
    report = run_audit(
        None,
        MEMBERS[:20],
        NON_MEMBERS[:20],
        attacks="dc-pdd",
        corpus=corpus_path,
        encoding=encoding,
    )
    assert ("content-coverage" in [check.id for check in report.result.failed_checks]) == is_failed
