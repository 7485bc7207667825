"""A failed write ends the run with the code "disk-full", and loses no completed work."""

import math

import pytest
import tiny_language
from error_codes import raises_code
from extraction_targets import train_logistic_model
from output_directories import (
    get_distinct_reports,
    limit_file_size,
    read_files,
    read_visible_files,
    run_extraction,
)
from rag_systems import HELD_OUT_DOCUMENTS, STORED_DOCUMENTS, RetrievalSystem

import leakmeter
from leakmeter.defense_search.saving import save_defended_model
from leakmeter.runtime.output_directory import replace_report_files

AUDIT_COMMAND = (
    "audit model.joblib --trust-pickle --members train.csv --non-members test.csv --out out"
)


@pytest.mark.parametrize(
    ("attacks", "max_byte_count", "is_cache_reused"),
    [("lira", 2000, False), ("proxy", 2000, False), ("lira", 30_000, True)],
    ids=["caching-references", "caching-inside-an-attack", "saving-the-report"],
)
def test_cli_keeps_the_old_report_and_can_be_rerun(
    attacks, max_byte_count, is_cache_reused, working_directory, run_cli, request
):
    if not is_cache_reused:  # Otherwise the HTML page is the file that exceeds the limit.
        request.getfixturevalue("stub_html")
    get_distinct_reports()[0].save(output_directory := working_directory / "out")
    old_files = read_visible_files(output_directory)
    command = f"{AUDIT_COMMAND} --attacks {attacks} --references 2 --jobs 1"
    with limit_file_size(max_byte_count):
        status, stdout, stderr = run_cli(command)
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert stderr.endswith("[disk-full]\n")
    assert read_visible_files(output_directory) == old_files
    assert not [
        name for name in read_files(output_directory) if "partial" in name or "draft" in name
    ]
    status, _, stderr = run_cli(command)
    assert (status, "reusing 2 of 2" in stderr) == (0, is_cache_reused)


def test_failed_write_of_any_report_file_leaves_the_directory_unchanged(tmp_path):
    old_report, new_report = get_distinct_reports()
    old_report.save(tmp_path)
    old_files = read_files(tmp_path)
    large_scores = new_report.scores.sample(20_000, replace=True, random_state=0)
    for max_byte_count in (0, 20_000, 200_000):
        with limit_file_size(max_byte_count), raises_code("disk-full"):
            leakmeter.Report(new_report.result, large_scores).save(tmp_path)
        assert read_files(tmp_path) == old_files


def test_failed_save_of_a_language_model_leaves_no_file(tmp_path):
    model = tiny_language.with_tokenizer(tiny_language.build_untrained_model())
    with (
        limit_file_size(50_000),
        raises_code("disk-full"),
        replace_report_files(tmp_path, "defense") as staging_directory,
    ):
        save_defended_model(model, None, staging_directory)
    assert not list(tmp_path.iterdir())


def test_resumed_rag_audit_repeats_only_the_unlogged_query_and_a_sample(tmp_path, stub_html):
    systems = []

    def run_rag_audit(out):
        systems.append(system := RetrievalSystem())
        splits = STORED_DOCUMENTS[:20], HELD_OUT_DOCUMENTS[:20]
        return leakmeter.audit(leakmeter.Rag(system), *splits, out=out).to_dict()

    with limit_file_size(5000), raises_code("disk-full"):
        run_rag_audit(tmp_path)
    resumed_result = run_rag_audit(tmp_path)
    first_count, second_count = (len(system.asked) for system in systems)
    assert resumed_result == run_rag_audit(None)
    # The resumed run verifies a quarter of the logged responses.
    verification_count = math.ceil((first_count - 1) / 4)
    assert first_count + second_count == resumed_result["model"]["queries"] + 1 + verification_count


def test_write_error_during_a_query_is_not_reported_as_a_model_error(tmp_path):
    with limit_file_size(1000), raises_code("disk-full"):
        run_extraction(tmp_path, train_logistic_model().predict_proba)


def test_failed_write_of_canaries_leaves_no_file(tmp_path):
    (source_path := tmp_path / "texts.txt").write_text("One text here.\n" * 5000)
    with limit_file_size(50_000), raises_code("disk-full"):
        leakmeter.canaries(source_path, out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source_path]
