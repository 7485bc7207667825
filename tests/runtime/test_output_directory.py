"""A report is replaced atomically, and no other file in the output directory is lost."""

import os
import shutil
from pathlib import Path

import pytest
from error_codes import raises_code
from output_directories import (
    SPLITS,
    get_distinct_reports,
    read_files,
    read_visible_files,
    run_audit,
    run_extraction,
)
from sample_tables import make_forest

import leakmeter
from leakmeter import InputError, Report
from leakmeter.runtime.cache import CACHE_DIRECTORY_NAME
from leakmeter.runtime.output_directory import REPORT_MANIFEST_FILENAME
from leakmeter.runtime.storage import lock_directory

pytestmark = pytest.mark.usefixtures("stub_html")


def record_snapshots(output_directory, write_files):
    """Call `write_files`, and return a copy of `output_directory` from before each change.

    Each copy is the state that a kill at that point would leave.
    """
    snapshots = []

    def wrap_operation(operation):
        def snapshot_and_call(*arguments, **keywords):
            if output_directory.exists():
                destination = output_directory.with_name(f"snapshot-{len(snapshots)}")
                snapshots.append(shutil.copytree(output_directory, destination))
            return operation(*arguments, **keywords)

        return snapshot_and_call

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))
        write_files()
    return snapshots


@pytest.mark.parametrize("is_edited", [False, True])
def test_kill_at_any_step_of_a_save_leaves_one_complete_report(is_edited, tmp_path):
    old_report, new_report = get_distinct_reports()
    old_report.save(output_directory := tmp_path / "out")
    if is_edited:
        with (output_directory / "records.csv").open("a") as file:
            file.write("True,100,1,1\n")
    initial_state, old_files = read_files(output_directory), read_visible_files(output_directory)
    snapshots = record_snapshots(output_directory, lambda: new_report.save(output_directory))
    final_state, new_files = read_files(output_directory), read_visible_files(output_directory)
    assert read_visible_files(output_directory / "earlier") == (old_files if is_edited else {})
    recovered_states = set()
    for snapshot in snapshots:
        files = read_visible_files(snapshot)
        assert files.items() <= old_files.items() or files.items() <= new_files.items()
        assert "report.html" not in files or files in (old_files, new_files)
        assert Report.load(snapshot).to_dict() in (old_report.to_dict(), new_report.to_dict())
        assert read_visible_files(snapshot) in (old_files, new_files)
        with lock_directory(snapshot):
            pass
        recovered_states.add([initial_state, final_state].index(read_files(snapshot)))
    assert recovered_states == {0, 1}


def test_kill_at_any_step_never_leaves_canaries_without_their_manifest(tmp_path):
    (source_path := tmp_path / "texts.txt").write_text("One text here.\nAnd another.\n")
    output_directory = tmp_path / "out"
    snapshots = record_snapshots(
        output_directory, lambda: leakmeter.canaries(source_path, out=output_directory, seed=0)
    )
    expected_files = read_files(output_directory)
    assert set(expected_files) == {"texts.txt", "canaries.json"}
    error_codes = set()
    for snapshot in snapshots:
        files = read_visible_files(snapshot)
        assert "texts.txt" not in files or files == expected_files
        try:
            leakmeter.canaries(source_path, out=snapshot, seed=0)
        except InputError as error:
            error_codes.add(error.code)
        assert read_files(snapshot) == expected_files
    assert error_codes == {"canary-output-exists"}


def test_report_of_another_kind_is_moved_to_a_backup(tmp_path, capsys):
    extraction_report = run_extraction(tmp_path)
    extraction_files = read_files(tmp_path)
    run_audit(tmp_path)
    assert set(read_visible_files(tmp_path)) == {"report.html", "report.json", "records.csv"}
    assert read_files(tmp_path / "earlier") == extraction_files
    assert Report.load(tmp_path / "earlier").to_dict() == extraction_report.to_dict()
    assert str(tmp_path / "earlier") in capsys.readouterr().err
    run_extraction(tmp_path)
    assert read_files(tmp_path / "earlier") == extraction_files
    assert "records.csv" in read_visible_files(tmp_path / "earlier-2")


def test_report_with_a_corrupt_manifest_is_moved_to_a_backup(tmp_path):
    old_report, new_report = get_distinct_reports()
    old_report.save(tmp_path)
    old_files = read_visible_files(tmp_path)
    (tmp_path / REPORT_MANIFEST_FILENAME).write_bytes(b"\xff{")
    new_report.save(tmp_path)
    assert read_visible_files(tmp_path / "earlier") == old_files


def test_user_files_that_resemble_cache_entries_are_kept(tmp_path):
    (link_target := tmp_path / "linked").mkdir()
    (output_directory := tmp_path / "out").mkdir()
    (output_directory / CACHE_DIRECTORY_NAME).symlink_to(link_target)
    names = ("copy.npz", "a-0.npz", "a-0.0123abcd.npz", ".a.npz.0123456789ab.partial")
    paths = [directory / name for directory in (output_directory, link_target) for name in names]
    for path in paths:
        path.write_text("user data")
        os.utime(path, (0, 0))
    run_audit(output_directory, train=lambda X, y, seed: make_forest(2).fit(X, y))
    assert [path.read_text() for path in paths] == ["user data"] * 8
    assert set(read_files(link_target)) == set(names)


@pytest.mark.parametrize("link_target", ["other/report.html", "missing"])
def test_symbolic_link_is_neither_followed_nor_replaced(link_target, tmp_path):
    get_distinct_reports()[0].save(tmp_path / "other")
    (tmp_path / "report.html").symlink_to(link_target)
    with raises_code("output-overwrites-file"):
        run_audit(tmp_path)
    assert (tmp_path / "report.html").readlink() == Path(link_target)


def test_file_created_during_the_run_is_moved_to_a_backup(tmp_path):
    def train_model(X, y, seed):
        (tmp_path / "records.csv").write_text("user data")
        return make_forest(2).fit(X, y)

    report = run_audit(tmp_path, train=train_model)
    assert read_files(tmp_path / "earlier") == {"records.csv": b"user data"}
    assert len(Report.load(tmp_path).scores) == len(report.scores)


def test_run_that_would_overwrite_its_input_is_rejected(tmp_path):
    run_extraction(tmp_path)
    with raises_code("output-overwrites-input"):
        run_extraction(tmp_path, str(tmp_path / "copy.npz"))


def test_recommended_model_is_kept_and_moved_with_its_report(tmp_path):
    def train_model(X, y, seed, depth=None):
        return make_forest(5, max_depth=depth).fit(X, y)

    options = {"train": train_model, "settings": {"depth": [2]}, "max_accuracy_loss": 0.5}
    model = train_model(*SPLITS[0], 0)
    report = leakmeter.defend(model, *SPLITS, references=4, jobs=1, out=tmp_path, **options)
    saved_files = read_files(tmp_path)
    assert "defended.skops" in saved_files
    report.save(tmp_path)
    assert read_visible_files(tmp_path).items() <= saved_files.items()
    assert read_files(tmp_path).keys() == saved_files.keys()
    run_audit(tmp_path)
    assert "defended.skops" in read_visible_files(tmp_path / "earlier")
    assert "defended.skops" not in read_visible_files(tmp_path)


def test_invalid_input_leaves_no_output_directory(tmp_path):
    with raises_code("unknown-attack"):
        run_audit(tmp_path / "a" / "b", "nonsense")
    assert not list(tmp_path.iterdir())
