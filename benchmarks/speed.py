"""A default audit of the Adult forest, compared with SACRO-ML's LiRA and ART's black-box attack.

Each tool runs alone, in a new process and a temporary directory. "process" is its total CPU time,
including workers; "call" excludes Python's startup, imports and file loading.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import harness
import joblib
import numpy as np
import pandas as pd
from cases import CASES

import leakmeter
from leakmeter.stats.roc import RocCurve

EXECUTABLE = Path(sys.executable).with_name("leakmeter")
PEER_SCRIPT = harness.BENCHMARK_DIRECTORY / "peers" / "run_membership_attack.py"
AUDIT_ARGUMENTS = "audit model.joblib --trust-pickle --members train.csv --non-members test.csv"
API_SCRIPT = """
import time, joblib, pandas, leakmeter.report.html
from leakmeter import audit
model, tables = joblib.load("model.joblib"), map(pandas.read_csv, ["train.csv", "test.csv"])
sets = [(table.drop(columns="income"), table["income"]) for table in tables]
start_time = time.process_time()
audit(model, *sets, out="api-output")
print(time.process_time() - start_time)
"""
FULL_DEFAULTS = {"case_name": "adult-forest", "help_run_count": 10}
TINY_DEFAULTS = {"case_name": "adult-tree", "help_run_count": 1, "seeds": 1}


def time_process(command: list, directory: Path) -> tuple[dict[str, float], str]:
    """Run `command` in `directory`, and return its timings and standard output."""
    before, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    process = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"process CPU s": cpu_seconds, "wall s": time.monotonic() - start_time}, process.stdout


def compute_roc_metrics(scores, is_member) -> dict[str, float]:
    curve = RocCurve(np.asarray(scores), np.asarray(is_member))
    return {
        "AUC": curve.auc,
        "TPR@1%": curve.compute_tpr_at_fpr(0.01),
        "TPR@0.1%": curve.compute_tpr_at_fpr(0.001),
    }


def compare_tools(arguments: Namespace, seed: int, directory: Path) -> list[dict]:
    case = CASES[arguments.case_name]
    features, labels = case.sample_records(arguments.data_directory, seed)
    table, member_count = features.assign(income=(labels == ">50K") * 1), len(labels) // 2
    table[:member_count].to_csv(directory / "train.csv", index=False)
    table[member_count:].to_csv(directory / "test.csv", index=False)
    model = case.create_model(seed).fit(features[:member_count], table.income[:member_count])
    joblib.dump(model, directory / "model.joblib")

    timings, _ = time_process([EXECUTABLE, *AUDIT_ARGUMENTS.split()], directory)
    timings["call CPU s"] = float(time_process([sys.executable, "-c", API_SCRIPT], directory)[1])
    scores = leakmeter.Report.load(directory / "leakmeter-report").scores
    rows = [{"tool": "leakmeter"} | compute_roc_metrics(scores.headline, scores.member) | timings]
    if arguments.peers:
        for peer in ("sacroml", "art"):
            timings, _ = time_process([arguments.peers.absolute(), PEER_SCRIPT, peer], directory)
            peer_output = json.loads((directory / "peer.json").read_bytes())
            scores, is_member, timings["call CPU s"] = peer_output
            rows.append({"tool": peer} | compute_roc_metrics(scores, is_member) | timings)
    return rows


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument(
        "peers", type=Path, nargs="?",
        help="the Python executable of the peers' environment; without it, only leakmeter runs",
    )  # fmt: skip
    parser.add_argument("--seeds", type=int, default=3)
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    rows = []
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as directory:
            rows += compare_tools(arguments, seed, Path(directory))
    table = pd.DataFrame(rows)
    print(table.round(3).to_string(), "\n\nMeans")
    print(table.groupby("tool", sort=False).mean().round(3).to_string())
    help_seconds = [
        time_process([EXECUTABLE, "--help"], Path.cwd())[0]["wall s"]
        for _ in range(arguments.help_run_count)
    ]
    print(f"\nleakmeter --help: median {np.median(help_seconds):.2f} s of {len(help_seconds)}")


if __name__ == "__main__":
    main()
