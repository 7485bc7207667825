"""The distributions contain exactly the package, which works in a new virtual environment."""

import json
import os
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

import leakmeter

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run_process(*command, cwd, exit_code=0, **options):
    process = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, **options
    )
    assert process.returncode == exit_code, process.stderr
    return process


@pytest.fixture(scope="module")
def sdist_directory(tmp_path_factory):
    """The unpacked sdist, with the wheel that was built from it in dist/."""
    directory = tmp_path_factory.mktemp("built")
    build_command = sys.executable, "-m", "hatchling", "build", "--target"
    run_process(*build_command, "sdist", "--directory", directory, cwd=ROOT)
    with tarfile.open(*directory.iterdir()) as archive:
        archive.extractall(directory / "unpacked", filter="data")
    (unpacked_directory,) = (directory / "unpacked").iterdir()
    run_process(*build_command, "wheel", cwd=unpacked_directory)
    return unpacked_directory


def test_sdist_and_wheel_contain_only_package_files(sdist_directory):
    assert {path.name for path in sdist_directory.iterdir()} - {"dist", ".gitignore"} == {
        "CHANGELOG.md", "LICENSE", "PKG-INFO", "README.md", "docs", "pyproject.toml", "src",
    }  # fmt: skip
    with zipfile.ZipFile(*sdist_directory.glob("dist/*.whl")) as wheel:
        wheel_names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    patterns = (
        "leakmeter/**/*.py",
        "leakmeter/*/templates/*",
        "leakmeter/py.typed",
        "leakmeter/**/*.pyi",
    )
    source_paths = (path for pattern in patterns for path in (ROOT / "src").glob(pattern))
    assert wheel_names == {path.relative_to(ROOT / "src").as_posix() for path in source_paths}
    # The package imports its exports lazily from the stub.
    assert {"leakmeter/py.typed", "leakmeter/__init__.pyi"} <= wheel_names


@pytest.mark.outside
def test_wheel_and_git_installs_run_demos_and_extra_install_command_works(
    sdist_directory, tmp_path
):
    venv.create(tmp_path / "a new venv", with_pip=True)
    python, command = (tmp_path / "a new venv/bin" / name for name in ("python", "leakmeter"))
    install = python, "-m", "pip", "install", "--quiet", "--no-compile"

    run_process(*install, *sdist_directory.glob("dist/*.whl"), cwd=tmp_path)
    run_process(command, "demo", cwd=tmp_path)
    verdicts = [
        leakmeter.Report.load(directory).verdict for directory in tmp_path.glob("leakmeter-demo/*")
    ]
    assert verdicts == ["leak"] * 3
    assert json.loads(run_process(command, "schema", cwd=tmp_path).stdout)["required"]
    stderr = run_process(command, "demo", "language", cwd=tmp_path, exit_code=2).stderr
    assert "[language]" in stderr
    assert stderr.endswith("[missing-extra]\n")

    check_extra = (
        python,
        "-c",
        "from leakmeter.runtime.extras import require_extra; require_extra('cluster', 'a test')",
    )
    install_command = run_process(*check_extra, cwd=tmp_path, exit_code=1).stderr.rpartition(
        "Install it with: "
    )[2]
    run_process(f"{install_command.strip()} --no-compile", cwd=tmp_path, shell=True)
    run_process(*check_extra, cwd=tmp_path)

    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run_process(*git, *step, cwd=sdist_directory)
    run_process(python, "-m", "pip", "uninstall", "--yes", "leakmeter", cwd=tmp_path)
    run_process(*install, f"git+{sdist_directory.as_uri()}", cwd=tmp_path)
    assert "EXACT COPY" in run_process(command, "demo", "extraction", cwd=tmp_path).stdout
