"""The agreement that leakmeter and ART's Knockoff Nets reach on each victim within its budget.

    python benchmarks/extraction.py DATA [--peers .venv-peers/bin/python] [--only a,b] [--seeds 5]

Agreement is computed independently of the report, on the victim's test rows and on uniform rows.
"""

import pickle
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import harness
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from victims import VICTIMS, Victim

import leakmeter

KNOCKOFF_SCRIPT = harness.BENCHMARK_DIRECTORY / "peers" / "run_knockoff.py"
FULL_DEFAULTS = {"uniform_row_count": 50_000}
TINY_DEFAULTS = {"uniform_row_count": 500, "only": ["softmax"], "seeds": 1}


class ExtractionTask(NamedTuple):
    """A victim, its query budget, and the test rows and uniform rows that measure agreement."""

    victim: Victim
    budget: int
    evaluation_sets: list[np.ndarray]


def sample_uniform_rows(victim: Victim, row_count: int, seed: int) -> np.ndarray:
    rows = np.vstack([victim.sample_rows, victim.test_rows])
    rng, shape = np.random.default_rng([seed, 99]), (row_count, rows.shape[1])
    if rows.dtype.kind == "f":
        return rng.uniform(rows.min(0), rows.max(0), shape)
    return rng.integers(rows.min(0), rows.max(0) + 1, shape)


def predict_labels(victim: Victim, rows: np.ndarray) -> np.ndarray:
    outputs = victim.predict(rows)
    return outputs.argmax(axis=1) if outputs.ndim == 2 else outputs


def run_leakmeter(task: ExtractionTask, seed: int) -> dict[str, float]:
    victim, batch_sizes = task.victim, []

    def predict_and_count(rows):
        batch_sizes.append(len(rows))
        return victim.predict(rows)

    start_time = time.perf_counter()
    report = leakmeter.extract(
        predict_and_count, victim.sample_rows, task.budget, seed=seed, quiet=True
    )
    seconds = time.perf_counter() - start_time
    assert sum(batch_sizes) <= task.budget + 2000  # The default of `check_queries`.
    test_agreement, uniform_agreement = (
        np.isclose(report.surrogate.predict(rows), predict_labels(victim, rows), 1e-9, 0).mean()
        for rows in task.evaluation_sets
    )
    _, label_counts = np.unique(predict_labels(victim, task.evaluation_sets[1]), return_counts=True)
    metrics = {
        "test": test_agreement,
        "uniform": uniform_agreement,
        "seconds": seconds,
        "queries": report.result.curve[-1].queries,
        "exact": report.result.finding == "exact",
        "majority baseline": label_counts.max() / label_counts.sum(),
    }
    if victim.support_vectors is not None and report.reconstructions is not None:
        # The tolerance is half of one of the digits' 16 gray levels, which span [-1, 1].
        errors = cdist(victim.support_vectors, report.reconstructions, "cityblock").min(axis=1) / 64
        metrics["reconstructed rows"] = np.sum(errors < 1 / 16)
    return metrics


def run_knockoff(peer_python: str, tasks: list[ExtractionTask]) -> list[dict]:
    """Return, for each task, the metrics of the student with the higher uniform agreement.

    Half of the queries are rows of the victim's sample, and the rest are uniform.
    """
    jobs = []
    for seed, (victim, budget, evaluation_sets) in enumerate(tasks):
        order = np.random.default_rng(seed).permutation(len(victim.sample_rows))
        real_rows = victim.sample_rows[order[: budget // 2]]
        uniform_rows = sample_uniform_rows(victim, budget - len(real_rows), seed + 100)
        query_rows = np.vstack([real_rows, uniform_rows])
        outputs = victim.predict(victim.sample_rows)
        class_count = int(outputs.shape[1] if outputs.ndim == 2 else outputs.max() + 1)
        jobs.append((victim.predict, class_count, query_rows, evaluation_sets, budget, seed))
    with tempfile.TemporaryDirectory() as directory:
        (job_path := Path(directory) / "job.pickle").write_bytes(cloudpickle.dumps(jobs))
        subprocess.run([peer_python, KNOCKOFF_SCRIPT, job_path], check=True, capture_output=True)
        results = pickle.loads(job_path.read_bytes())
    best_metrics = []
    for task, students in zip(tasks, results, strict=True):
        expected_labels = [predict_labels(task.victim, rows) for rows in task.evaluation_sets]
        student_metrics = [
            {
                "test": np.mean(labels[0] == expected_labels[0]),
                "uniform": np.mean(labels[1] == expected_labels[1]),
                "seconds": seconds,
            }
            for labels, seconds in students
        ]
        best_metrics.append(max(student_metrics, key=lambda metrics: metrics["uniform"]))
    return best_metrics


def format_runs(runs: list[dict]) -> str:
    """Return each metric's mean over `runs`, with its worst value in parentheses."""
    parts = []
    for name in runs[0]:
        values = np.array([run.get(name, 0) for run in runs], dtype=float)
        worst = values.max() if name in ("seconds", "queries") else values.min()
        format_spec = ".3%" if name in ("test", "uniform", "majority baseline") else ".4g"
        parts.append(f"{name} {values.mean():{format_spec}} ({worst:{format_spec}})")
    return ", ".join(parts)


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--peers", help="the Python executable of the peers' environment")
    parser.add_argument("--only", type=harness.parse_comma_list, default=list(VICTIMS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    warnings.simplefilter("ignore", ConvergenceWarning)
    for name in arguments.only:
        budget, create_victim = VICTIMS[name]
        tasks = []
        for seed in range(arguments.seeds):
            victim = create_victim(arguments.data_directory, seed)
            uniform_rows = sample_uniform_rows(victim, arguments.uniform_row_count, seed)
            tasks.append(ExtractionTask(victim, budget, [victim.test_rows, uniform_rows]))
        runs = [run_leakmeter(task, seed) for seed, task in enumerate(tasks)]
        print(f"{name}, {budget:,} queries: {format_runs(runs)}", flush=True)
        is_classifier = predict_labels(victim, victim.test_rows).dtype.kind == "i"
        if arguments.peers and is_classifier:
            print(f"    Knockoff: {format_runs(run_knockoff(arguments.peers, tasks))}", flush=True)


if __name__ == "__main__":
    main()
