"""The speedup of two Dask workers over one, and the overhead of a job and of a transfer.

The scheduler and the workers are processes on loopback, and each worker has one thread.
"""

import os
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import harness
import numpy as np
from cases import CASES, select_rows
from dask_cluster import run_dask_cluster

import leakmeter
from leakmeter.runtime.cluster import connect_to_cluster
from leakmeter.runtime.context import ProgressReporter
from leakmeter.runtime.executors import ParallelBackend

FULL_DEFAULTS = {
    "max_row_count": None, "reference_count": 16, "empty_job_count": 500, "shared_mebibytes": 1024,
}  # fmt: skip
TINY_DEFAULTS = {
    "max_row_count": 120, "reference_count": 2, "empty_job_count": 5, "shared_mebibytes": 1,
    "parts": ["references"],
}  # fmt: skip


def time_call(function: Callable, *arguments, **keywords) -> tuple[object, float]:
    start_time = time.monotonic()
    return function(*arguments, **keywords), time.monotonic() - start_time


def train_case_model(name: str, arguments: Namespace) -> tuple:
    """Return the model, members and non-members of the case `name`."""
    dataset = CASES[name].sample_records(arguments.data_directory, 0)
    indices = np.arange(len(dataset[1]))[: arguments.max_row_count]
    sets = [select_rows(dataset, indices[offset::2]) for offset in (0, 1)]
    return CASES[name].create_model(0).fit(*sets[0]), *sets


def create_reference_workload(arguments: Namespace) -> Callable:
    inputs, count = train_case_model("check-ins-mlp", arguments), arguments.reference_count
    return lambda **options: leakmeter.audit(*inputs, references=count, **options).scores.to_dict()


def create_defense_workload(arguments: Namespace) -> Callable:
    inputs = train_case_model("adult-forest", arguments)
    return lambda **options: leakmeter.defend(*inputs, **options).to_dict()


def create_text_workload(arguments: Namespace) -> Callable:
    from text_cases import TextCases

    cases = TextCases.from_arguments(arguments)
    sets = [texts[:340] for texts in cases.load_wikitext_sets()]  # Two shards.
    model, base = cases.get_tuned_model("pythia-70m"), cases.get_base_model("pythia-70m")
    return lambda **options: leakmeter.audit(
        model, *sets, reference=base, **options
    ).scores.to_dict()


WORKLOADS = {
    "references": create_reference_workload,
    "defenses": create_defense_workload,
    "texts": create_text_workload,
}
PRELOADED_MODULES = {
    "references": ["leakmeter.membership.classifier.family"],
    "defenses": ["leakmeter.defense_search.classifier"],
    "texts": ["leakmeter.membership.language.family", "peft"],
}
"""What the workers import before they start, to keep that time out of each workload's."""


def print_overhead(address: str, empty_job_count: int, shared_mebibytes: int) -> None:
    with connect_to_cluster(address, ProgressReporter()) as executor:

        def time_jobs(function: Callable, job_count: int) -> float:
            jobs = dict.fromkeys(range(job_count), 0)
            return time_call(list, executor.map(function, jobs, ParallelBackend.THREADS))[1]

        time_jobs(abs, 2)  # Warm-up.
        milliseconds = 1000 * time_jobs(abs, empty_job_count) / empty_job_count
        print(f"Empty job on one worker: {milliseconds:.1f} ms")
        array = np.random.default_rng(0).random(shared_mebibytes * 2**20 // 8)
        executor.share_object(array)
        first, second = (time_jobs(lambda index: array[index], 1) for _ in range(2))
        print(f"Job on {shared_mebibytes} MiB of shared data: {first:.2f} s, then {second:.2f} s")


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--parts", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    if os.environ.get("OMP_NUM_THREADS") != "1":
        sys.exit(
            "Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, so that a worker uses one core."
        )
    workloads = {name: WORKLOADS[name](arguments) for name in arguments.parts}
    expected_results, timings = {}, {}
    for name, run_workload in workloads.items():
        expected_results[name], seconds = time_call(run_workload, jobs=1, quiet=True)
        timings[name] = [seconds]
    modules = [module for name in workloads for module in PRELOADED_MODULES[name]]
    with (
        tempfile.TemporaryDirectory() as directory,
        run_dask_cluster(Path(directory), 1, preloaded_modules=modules) as cluster,
    ):
        print_overhead(cluster.address, arguments.empty_job_count, arguments.shared_mebibytes)
        for worker_count in (1, 2):
            cluster.fill(worker_count)
            for name, run_workload in workloads.items():
                result, seconds = time_call(run_workload, scheduler=cluster.address, quiet=True)
                assert result == expected_results[name], f"{name} differs on {worker_count} workers"
                timings[name].append(seconds)
    print("| Workload | One core, no cluster: s | One worker | Two workers | Speedup |")
    for name, (local, one_worker, two_workers) in timings.items():
        speedup = one_worker / two_workers
        print(f"| {name} | {local:.1f} | {one_worker:.1f} | {two_workers:.1f} | {speedup:.2f} |")


if __name__ == "__main__":
    main()
