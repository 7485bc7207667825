"""Every benchmark script runs offline with --tiny, and prints its result rows."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.benchmark

BENCHMARK_DIRECTORY = Path(__file__).resolve().parents[2] / "benchmarks"
SCRIPT_NAMES = sorted(
    path.name
    for path in BENCHMARK_DIRECTORY.glob("*.py")
    if "__name__ == " in path.read_text("utf-8")
)
"""The scripts in benchmarks/peers are excluded, since they need the peers' environment."""
SUBPROCESS_SCRIPT_NAMES = {"kills.py", "limits.py", "snapshots.py"}
"""These fork, or change process-wide state such as the umask."""

# By command line: patterns that each must match at the start of an output line.
# <n> stands for a number, and <verdict> for a verdict.
EXPECTED_ROWS = {
    "calibration.py": [
        r"no shift: \{'<verdict>': <n>.*coverage: AUC <n>%, TPR <n>%",
        r"leaky: 2 audits; coverage: AUC <n>%, TPR <n>%",
    ],
    "check_cost.py": [
        r" +100 LogisticRegression +estimator +<n> s, checks \+<n>%, slices \+<n>%",
        r" +100 LogisticRegression +function .* [1-9]\d* of <n> queries",
    ],
    "cluster.py": [
        r"Empty job on one worker: <n> ms",
        r"Job on 1 MiB of shared data: <n> s",
        r"\| references( \| <n>){4} \|",
    ],
    "commands.py": [r"\| audit-table \| 250 rows( \| <n>){4} \|"],
    "defenses.py": [
        r"forest: .* [1-9]\d* defenses",
        r" +holdout, original: TPR <n>%, AUC <n>",
        r" +CPU: search <n> s, audits <n> s",
        r"softmax, undefended: \S+, <n>% after <n> queries",
        r"softmax, parameter noise: \S+, <n>% after <n> queries",
        r"epsilon 1: bounds \[<n>\]; without noise \[<n>\]",
    ],
    "extraction.py": [r"softmax, 120 queries: test <n>% .* uniform <n>% .* exact 1 "],
    "inversion.py": [r"default: matched <n> .* correlation <n> .* queries <n>"],
    "kills.py": [r"\| classifier \| <n> s \| 1 of 1 \| 1 of 1 \| <n> of <n> \|"],
    "language_power.py": [
        r"learned +<n> ",
        r"premia\S* +<n> ",
        r"Failed attacks: \[\]",
        r"Headline TPR over MIMIR's best: ",
        r"WikiMIA-64: <verdict> .* headline AUC <n>, blind <n>",
        r"1 random splits of <n> unseen passages: \{.*: 1\}",
    ],
    "language_speed.py": [
        r"Audit and report: <n> s",
        r"Cached audit: <n> s, <n> forward passes",
        r"recall: <n> s uncached, <n> s cached",
        r"neighborhood: <n> s uncached, <n> s cached",
    ],
    "limits.py": [
        r"\| records-csv \| 100 \| <n> s \| <n> GiB \| read \|",
        r"\| records-csv \| 101 \| <n> s \| <n> GiB \| rejected: ",
        r"\| response \| 101 \| <n> s \| <n> GiB \| rejected: ",
    ],
    "mistakes.py": [r"swap-sets +estimator +exit [13]", r"swap-sets +endpoint +exit [13]"],
    "mistakes.py --safe 2": [
        r"LogisticRegression on income +function +exit 0",
        r"2 of 2 runs pass",
    ],
    "multimodal.py": [r"tuned: <verdict> .* AUC <n>.*'encoded': <n>", r" +learned: AUC <n>"],
    "power.py": [r"credit-svm +50%( +<n>){7}", r"ratio 8: geometric mean <n>"],
    "rag.py": [r"filtered: <verdict> .* <n> queries per document", r" +wording: AUC <n>"],
    "scale.py": [r"300 rows from csv: <n> s, overhead <n> s, <verdict>, <n> GiB"],
    "screenshot.py": [r"Wrote .*report\.png: 1500 x 780 pixels"],
    "selection.py": [r"softmax, 120 queries: test <n>%", r"\(<n> min elapsed\)"],
    "snapshots.py": [r"extraction-softmax +<n> s$", r"extraction-softmax +FIGURES identical"],
    "speed.py": [r"leakmeter( +<n>){6}", r"leakmeter --help: median <n> s"],
    "text_mistakes.py": [
        r"\| control: texts \| local \| <n> \| leak \|",
        r"\| control: texts \| endpoint \| <n> \| leak \|",
        r"0 of 2 runs with a mistake passed",
    ],
    "text_mistakes.py --safe 1": [r"1 of 1 audits of safe models passed", r"The checks added <n>%"],
}
PLACEHOLDERS = {"<n>": r"-?\d[\d,.]*", "<verdict>": "(leak|none-found|inconclusive)"}


@pytest.fixture(scope="module", autouse=True)
def benchmark_environment():
    """Make the benchmarks' modules importable. Unload them afterward: their names are generic."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
        for name in ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            monkeypatch.setenv(name, "1")
        yield
    for path in BENCHMARK_DIRECTORY.glob("*.py"):
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            del sys.modules[path.stem]


def run_script(script_name, flags, monkeypatch):
    """Run a benchmark with --tiny, and return its exit code."""
    arguments = [os.fspath(BENCHMARK_DIRECTORY / script_name), "--tiny", *flags]
    if script_name in SUBPROCESS_SCRIPT_NAMES:
        return subprocess.run([sys.executable, *arguments], check=False).returncode
    monkeypatch.setattr(sys, "argv", arguments)
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as error:
        return error.code or 0
    return 0


def test_every_script_has_expected_rows():
    assert sorted({command_line.split()[0] for command_line in EXPECTED_ROWS}) == SCRIPT_NAMES


@pytest.mark.parametrize("command_line", sorted({*SCRIPT_NAMES, *EXPECTED_ROWS}))
def test_tiny_run_prints_result_rows(command_line, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    script_name, *flags = command_line.split()

    exit_code = run_script(script_name, flags, monkeypatch)

    output, error_output = capfd.readouterr()
    print(output, error_output)  # For pytest's report.
    assert exit_code == 0
    for pattern in EXPECTED_ROWS[command_line]:
        regex = re.sub(r"<\w+>", lambda match: PLACEHOLDERS[match[0]], pattern)
        assert re.search(f"^{regex}", output, re.MULTILINE), f"No output line matches {pattern}"
    assert list(tmp_path.iterdir()) == []
