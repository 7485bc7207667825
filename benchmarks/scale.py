"""The time and memory of a default audit by row count, from arrays and from files.

The model is a logistic regression on 100 features. Memory is the peak of the whole process tree,
including the caller's arrays. Overhead is the wall time during which no model fits or predicts.
"""

import argparse
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import harness
import joblib
import numpy as np
import pandas as pd
import psutil
import pyarrow
import pyarrow.csv
from sklearn.linear_model import LogisticRegression

import leakmeter

SCRIPT = Path(__file__).absolute()
SOURCES = ["arrays", "parquet", "csv"]
TINY_DEFAULTS = {"rows": [300], "sources": ["csv"]}


def generate_set(total_row_count: int, seed: int):
    """Return the features and labels of one of the two equally large sets."""
    rng, row_count = np.random.default_rng(seed), total_row_count // 2
    features = rng.normal(size=(row_count, 100))
    return features, (features[:, :10].sum(axis=1) + rng.normal(0, 3, row_count) > 0) * 1


def instrument_models(intervals: list[tuple[float, float]]) -> None:
    """Record each fit and prediction in this process. Time in workers counts as overhead."""

    def instrument_method(method):
        def call_instrumented(*arguments):
            start_time = time.monotonic()
            result = method(*arguments)
            intervals.append((start_time, time.monotonic()))
            return result

        return call_instrumented

    for name in ("fit", "predict_proba"):
        setattr(LogisticRegression, name, instrument_method(getattr(LogisticRegression, name)))


def compute_union_length(intervals: list[tuple[float, float]]) -> float:
    total, max_end = 0.0, 0.0
    for start, end in sorted(intervals):
        total += max(0, end - max(start, max_end))
        max_end = max(max_end, end)
    return total


def run_audit(row_count: int, source: str) -> None:
    sets = [generate_set(row_count, seed) for seed in (0, 1)] if source == "arrays" else None
    instrument_models(intervals := [])
    start_time = time.monotonic()
    if sets:
        leakmeter.audit(joblib.load("model.joblib"), *sets, out="report")
    else:
        flags = f"--members 0.{source} --non-members 1.{source}"
        sys.argv[1:] = f"audit model.joblib --trust-pickle {flags} --out report".split()
        with suppress(SystemExit):
            runpy.run_module("leakmeter", run_name="__main__")
    seconds = time.monotonic() - start_time
    verdict = leakmeter.Report.load("report").verdict
    print(f"{seconds:.1f} s, overhead {seconds - compute_union_length(intervals):.1f} s, {verdict}")


def write_inputs(row_count: int, source: str, directory: Path) -> None:
    joblib.dump(LogisticRegression().fit(*generate_set(row_count, 0)), directory / "model.joblib")
    if source == "arrays":
        return
    for seed in (0, 1):
        features, labels = generate_set(row_count, seed)
        table = pd.DataFrame(features).add_prefix("x").assign(y=labels)
        if source == "csv":
            pyarrow.csv.write_csv(pyarrow.table(table), directory / f"{seed}.csv")
        else:
            table.to_parquet(directory / f"{seed}.parquet")


def measure_audit(row_count: int, source: str, directory: Path) -> str:
    write_inputs(row_count, source, directory)
    command = [sys.executable, SCRIPT, "--child", source, "--rows", str(row_count)]
    peak_bytes = 0
    with psutil.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as child:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = (child, *child.children(recursive=True))
                total_bytes = sum(process.memory_info().rss for process in processes)
                peak_bytes = max(peak_bytes, total_bytes)
            time.sleep(0.05)
        return f"{child.stdout.read().splitlines()[-1]}, {peak_bytes / 2**30:.2f} GiB"


def main() -> None:
    parser = harness.create_parser(__doc__, reads_data=False)
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = harness.parse_arguments(parser, tiny_defaults=TINY_DEFAULTS)
    if arguments.child:
        run_audit(arguments.rows[0], arguments.child)
        return
    for row_count in arguments.rows:
        for source in arguments.sources:
            with tempfile.TemporaryDirectory() as directory:
                measurements = measure_audit(row_count, source, Path(directory))
            print(f"{row_count:,} rows from {source}: {measurements}", flush=True)


if __name__ == "__main__":
    main()
