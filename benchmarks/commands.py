"""Time every command at a small size, a medium size and ten times the medium size.

Each runs in a new process, through the CLI and through the Python API. The CLI time is that of the
whole process. The API time excludes imports and reading the model and the records.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import harness

SCRIPT = str(Path(__file__).absolute())
POSITIONAL_PARAMETERS = ("model", "file", "before", "after")
JOB_NAMES = [
    "audit-table", "audit-no-references", "defend", "compare", "extract", "invert", "audit-texts",
    "memorization", "canaries", "audit-rag", "audit-images",
]  # fmt: skip
SIZE_NAMES = ["small", "medium", "large"]
INTERFACES = ["cli", "api"]
TINY_DEFAULTS = {"jobs": ["audit-table"], "sizes": ["tiny"]}


class ProcessResult(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_gibibytes: float
    last_line: str


def build_cli_arguments(command: str, keywords: dict) -> list[str]:
    arguments = [command]
    for name, value in keywords.items():
        if name not in POSITIONAL_PARAMETERS:
            arguments.append(f"--{name.replace('_', '-')}")
        if value is not True:
            arguments.append(str(value))
    return arguments if command == "compare" else [*arguments, "--out", "cli-output"]


def time_api_call(command: str, keywords: dict) -> float:
    import joblib
    import pandas as pd

    import leakmeter
    import leakmeter.report.html

    readers = {".joblib": joblib.load, ".csv": pd.read_csv}
    if command != "canaries":
        readers[".jsonl"] = lambda path: list(pd.read_json(path, lines=True)["text"])
    if Path("tuned").exists():
        import leakmeter.models.language.pretrained
    options = {} if command == "compare" else {"out": "api-output"}
    for name, value in keywords.items():
        read_file = readers.get(Path(str(value)).suffix)
        options[name] = read_file(value) if read_file else value
    positional = [options.pop(name) for name in POSITIONAL_PARAMETERS if name in options]
    function, start_time = getattr(leakmeter, command), time.monotonic()
    function(*positional, **options)
    return time.monotonic() - start_time


def run_python(*arguments: str) -> ProcessResult:
    """Run Python in a child process. If it fails, exit with its output."""
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.monotonic()
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall_seconds = time.monotonic() - start_time
        output.seek(0)
        if process.returncode:
            sys.exit(output.read())
        cpu_seconds, last_line = usage.ru_utime + usage.ru_stime, output.read().splitlines()[-1]
        return ProcessResult(wall_seconds, cpu_seconds, usage.ru_maxrss / 2**20, last_line)


def measure_job(job_name: str, size_name: str, interfaces: list[str]) -> str:
    # A child writes the inputs, since on Linux children inherit this process's peak memory.
    description = run_python(SCRIPT, "--prepare", job_name, size_name).last_line
    size_label, command, keywords = json.loads(description)
    cells = [job_name, size_label]
    if "cli" in interfaces:
        run = run_python("-m", "leakmeter", *build_cli_arguments(command, keywords))
        cells += [f"{run.wall_seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_gibibytes:.2f}"]
    if "api" in interfaces:
        run = run_python(SCRIPT, "--call", command, json.dumps(keywords))
        cells.append(f"{float(run.last_line):.2f}")
    return f"| {' | '.join(cells)} |"


def prepare_inputs(job_name: str, size_name: str) -> list:
    """Write a job's input files, and return its size label, command and keywords."""
    import command_inputs

    prepare_job, unit, small, medium = command_inputs.JOBS[job_name]
    size = {"tiny": small // 4, "small": small, "medium": medium, "large": 10 * medium}[size_name]
    return [f"{size:,} {unit}", *prepare_job(size)]


def main() -> None:
    parser = harness.create_parser(__doc__, reads_data=False)
    parser.add_argument("--jobs", nargs="+", choices=JOB_NAMES, default=JOB_NAMES)
    parser.add_argument("--sizes", nargs="+", choices=["tiny", *SIZE_NAMES], default=SIZE_NAMES)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--prepare", nargs=2, metavar=("JOB", "SIZE"), help="only write inputs")
    parser.add_argument("--call", nargs=2, help=argparse.SUPPRESS)
    arguments = harness.parse_arguments(parser, tiny_defaults=TINY_DEFAULTS)
    if arguments.prepare:
        print(json.dumps(prepare_inputs(*arguments.prepare)))
    elif arguments.call:
        print(time_api_call(arguments.call[0], json.loads(arguments.call[1])))
    else:
        print("| Job | Size | CLI: s | CPU s | GiB | API: s |")
        for job_name in arguments.jobs:
            for size_name in arguments.sizes:
                with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                    print(measure_job(job_name, size_name, arguments.interfaces), flush=True)


if __name__ == "__main__":
    main()
