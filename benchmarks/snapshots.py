"""Record leakmeter's outputs at a fixed seed, and compare two recordings.

    python snapshots.py record OUT [--inputs DIR] [--only GLOB...]
    python snapshots.py compare A B [--only GLOB...] [--prose]
    python snapshots.py --tiny   # records one case twice, and compares the recordings

`compare` gives two results for each case in B. FIGURES are numbers, booleans, identifiers, arrays,
CSV cells, exit codes, and the structure of JSON; any difference makes the exit status 1. PROSE is
free text in JSON, HTML and terminal output; it never affects the exit status. Recordings are
comparable only if they share `--inputs`, library versions, thread counts and the CPU type.
"""

import csv
import difflib
import hashlib
import html
import io
import json
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import harness
import numpy as np

ENVIRONMENT = {"COLUMNS": "200", "NO_COLOR": "1", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
MAX_VALUE_LENGTH = 160
STATUS_FILE = "case.json"
TINY_CASE_PATTERNS = ["extraction-softmax"]
# A string is prose if its nearest JSON key is in PROSE_KEYS, or its path matches PROSE_JSON_PATH.
# Every other string is a figure.
PROSE_KEYS = {
    "assumes", "assumptions", "cost", "description", "detail", "doubt", "measured", "message",
    "next_steps", "note", "notices", "other_model", "paper", "remedy", "summary", "titles",
    "warnings",
}  # fmt: skip
PROSE_JSON_PATH = re.compile(r"\.(inputs\.[\w-]+\.name|recovered\.form|differences\[\d+]\.name)$")
# `versions` lists the libraries imported so far, so it depends on the preceding cases. A saved
# model's digest covers memory addresses and module paths; the cases record its predictions.
VOLATILE_JSON_PATH = re.compile(r"\.(provenance\.(date|versions)|saved\.sha256)$")
LOOPBACK_ADDRESS = re.compile(r"127\.0\.0\.1:\d+")
VOLATILE_TEXT = [
    (LOOPBACK_ADDRESS, "127.0.0.1:<port>"),
    (re.compile(r"[^\s\"']*leakmeter-snapshot-\w+"), "<directory>"),
]
VOLATILE_PROSE = [
    (re.compile(r"\b\d{4}-\d\d-\d\d\b"), "<date>"),
    (re.compile(r"\b\d+:\d\d:\d\d\b|\b[\d.]+ (s|seconds?|min|minutes?)\b"), "<duration>"),
    (re.compile(r"\b[0-9a-f]{64}\b"), "<digest>"),
]
NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


@dataclass
class Snapshot:
    """The values of one recorded case, each under a path such as `report.json.verdict`."""

    figures: dict[str, str] = field(default_factory=dict)
    prose: dict[str, str] = field(default_factory=dict)

    def add_file(self, path, name):
        self.figures[name] = "file"
        match path.suffix:
            case ".json":
                self.add_json(json.loads(path.read_bytes()), name)
            case ".csv":
                self.add_csv(path.read_text(), name)
            case ".npz":
                self.add_arrays(path, name)
            case ".html":
                self.add_prose(extract_html_text(path.read_text()), name)
            case ".log":
                self.add_prose(path.read_text(), name)
            case ".txt":
                self.add_prose(path.read_text(), name)
                for index, number in enumerate(NUMBER.findall(path.read_text())):
                    self.figures[f"{name}.numbers[{index}]"] = number
            case ".jsonl" | ".png":
                self.figures[name] = hashlib.sha256(path.read_bytes()).hexdigest()

    def add_json(self, value, path, key=None):
        if VOLATILE_JSON_PATH.search(path):
            self.figures[path] = "volatile"
        elif isinstance(value, dict):
            self.figures[path] = "object"
            if "sha256" in value and LOOPBACK_ADDRESS.search(value["name"]):
                value = value | {"sha256": "digest of a URL with an ephemeral port"}
            for child_key, child in value.items():
                self.add_json(child, f"{path}.{child_key}", child_key)
        elif isinstance(value, list):
            self.figures[path] = f"array of {len(value)}"
            for index, child in enumerate(value):
                self.add_json(child, f"{path}[{index}]", key)
        elif isinstance(value, str) and (key in PROSE_KEYS or PROSE_JSON_PATH.search(path)):
            self.figures[path] = "text"
            self.add_prose(value, path)
        else:
            self.figures[path] = mask_text(repr(value), VOLATILE_TEXT)

    def add_csv(self, text, path):
        header, *rows = csv.reader(io.StringIO(text))
        self.figures[path] = f"{len(rows)} rows of {','.join(header)}"
        for index, row in enumerate(rows):
            for column, cell in zip(header, row, strict=True):
                self.figures[f"{path}[{index}].{column}"] = cell

    def add_arrays(self, file_path, path):
        with np.load(file_path) as archive:
            for key, array in archive.items():
                digest = hashlib.sha256(array.tobytes()).hexdigest()
                self.figures[f"{path}.{key}"] = f"{array.dtype}{array.shape} {digest}"

    def add_prose(self, text, path):
        self.prose[path] = mask_text(text, VOLATILE_TEXT + VOLATILE_PROSE)


def mask_text(text, substitutions):
    for pattern, placeholder in substitutions:
        text = pattern.sub(placeholder, text)
    return text


def extract_html_text(page):
    """Return the text nodes of `page`, one per line, without the library versions."""
    page = re.sub(r"<(style|script|metadata)\b.*?</\1>", "", page, flags=re.DOTALL)
    nodes = (" ".join(html.unescape(node).split()) for node in re.split(r"<[^>]*>", page))
    return "\n".join(node for node in nodes if node and not re.search(r"python \d+\.\d+", node))


def load_snapshot(case_directory):
    snapshot = Snapshot()
    for path in sorted(case_directory.rglob("*")):
        if path.is_file():
            snapshot.add_file(path, path.relative_to(case_directory).as_posix())
    return snapshot


def select_names(names, patterns):
    """Return the `names` that match a pattern. Exit with 2 if a pattern matches none."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            print(f"No case matches {pattern!r}.", file=sys.stderr)
            sys.exit(2)
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def record_case(run_case, case_directory, input_directory):
    """Run a case in a temporary directory, and copy its `output` directory to `case_directory`."""
    status, log = {"exception": None}, io.StringIO()
    with tempfile.TemporaryDirectory(prefix="leakmeter-snapshot-") as directory, chdir(directory):
        Path("inputs").symlink_to(input_directory)
        output_directory = Path("output")
        output_directory.mkdir()
        try:
            with redirect_stdout(log), redirect_stderr(log):
                run_case()
        except Exception as error:
            status["exception"] = {"type": type(error).__name__, "message": str(error)}
            traceback.print_exception(error, limit=-4)
        shutil.copytree(output_directory, case_directory, ignore=shutil.ignore_patterns(".*"))
    status["owner_only_files"] = sorted(
        path.relative_to(case_directory).as_posix()
        for path in case_directory.rglob("*")
        if path.is_file() and not path.stat().st_mode & 0o077
    )
    (case_directory / STATUS_FILE).write_text(json.dumps(status, indent=2))
    return status


def record_cases(output_directory, input_directory, patterns):
    os.environ.update(ENVIRONMENT)
    os.umask(0o022)
    from snapshot_cases import CASES

    print(f"Recording {Path(find_spec('leakmeter').origin).parent}")
    input_directory.mkdir(parents=True, exist_ok=True)
    seconds_by_group = Counter()
    for name in select_names(CASES, patterns):
        case_directory = output_directory / name
        if (case_directory / STATUS_FILE).exists():
            shutil.rmtree(case_directory)
        start_seconds = time.process_time()
        status = record_case(CASES[name], case_directory, input_directory)
        cpu_seconds = time.process_time() - start_seconds
        seconds_by_group[name.partition("-")[0]] += cpu_seconds
        outcome = f"  raised {status['exception']['type']}" if status["exception"] else ""
        print(f"{name:<36}{cpu_seconds:6.1f} s{outcome}", flush=True)
    totals = ", ".join(f"{group} {seconds:.0f}" for group, seconds in seconds_by_group.items())
    print(f"CPU seconds: {totals}; total {seconds_by_group.total():.0f}")


def find_differing_paths(expected, actual):
    return [path for path in expected | actual if expected.get(path) != actual.get(path)]


def format_result(paths):
    return f"DIFFER ({len(paths)})" if paths else "identical"


def print_prose_difference(path, expected, actual):
    print(f"    {path}:")
    for line in difflib.unified_diff(expected.splitlines(), actual.splitlines(), n=0, lineterm=""):
        if not line.startswith(("---", "+++", "@@")):
            print(f"      {line}")


def compare_recordings(expected_directory, actual_directory, patterns, show_prose, max_path_count):
    """Print the differences, and return the number of cases whose figures differ."""
    recorded = sorted(path.parent.name for path in actual_directory.glob(f"*/{STATUS_FILE}"))
    names, failure_count = select_names(recorded, patterns), 0
    for name in names:
        if not (expected_directory / name / STATUS_FILE).exists():
            print(f"{name:<36}MISSING from {expected_directory}")
            failure_count += 1
            continue
        expected = load_snapshot(expected_directory / name)
        actual = load_snapshot(actual_directory / name)
        figure_paths = find_differing_paths(expected.figures, actual.figures)
        prose_paths = find_differing_paths(expected.prose, actual.prose) if show_prose else []
        prose_result = f"  PROSE {format_result(prose_paths)}" if show_prose else ""
        print(f"{name:<36}FIGURES {format_result(figure_paths)}{prose_result}")
        failure_count += bool(figure_paths)
        for path in figure_paths[:max_path_count]:
            before, after = (
                snapshot.figures.get(path, "<absent>")[:MAX_VALUE_LENGTH]
                for snapshot in (expected, actual)
            )
            print(f"    {path}: {before} -> {after}")
        for path in prose_paths[:max_path_count]:
            print_prose_difference(path, expected.prose.get(path, ""), actual.prose.get(path, ""))
    print(f"Figures differ in {failure_count} of {len(names)} cases.")
    return failure_count


def parse_arguments():
    parser = harness.create_parser(__doc__, reads_data=False)
    commands = parser.add_subparsers(dest="command")
    record = commands.add_parser("record", help="run the cases and store their outputs")
    record.add_argument("output_directory", type=Path, metavar="OUT")
    record.add_argument(
        "--inputs", type=Path, default=Path("build/snapshot-inputs"), metavar="DIR",
        help="cache of input models (default: %(default)s)",
    )  # fmt: skip
    compare = commands.add_parser("compare", help="compare the cases in B with those in A")
    compare.add_argument("expected_directory", type=Path, metavar="A")
    compare.add_argument("actual_directory", type=Path, metavar="B")
    compare.add_argument("--prose", action="store_true", help="also compare free text")
    compare.add_argument("--max-paths", type=int, default=5, help="differences to show per case")
    for command in (record, compare):
        command.add_argument("--only", nargs="+", default=["*"], metavar="GLOB")
    arguments = harness.parse_arguments(parser)
    if arguments.tiny == bool(arguments.command):
        parser.error("pass either a command or --tiny")
    return arguments


def compare_tiny_recordings(directory):
    """Record `TINY_CASE_PATTERNS` twice, and return the number of cases that differ."""
    recordings = directory / "expected", directory / "actual"
    for recording in recordings:
        record_cases(recording, directory / "inputs", TINY_CASE_PATTERNS)
    return compare_recordings(*recordings, TINY_CASE_PATTERNS, show_prose=True, max_path_count=5)


def main():
    arguments = parse_arguments()
    if arguments.tiny:
        return 1 if compare_tiny_recordings(arguments.cache_directory) else 0
    if arguments.command == "record":
        record_cases(
            arguments.output_directory.resolve(), arguments.inputs.resolve(), arguments.only
        )
        return 0
    failure_count = compare_recordings(
        arguments.expected_directory,
        arguments.actual_directory,
        arguments.only,
        arguments.prose,
        arguments.max_paths,
    )
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
