"""Kill each long-running command at a random time, rerun it, and compare with a baseline run.

    python benchmarks/kills.py [--kills 20] [--jobs classifier,rag] [--seed 0]
                               [--signal KILL|TERM|INT | --fill SMALL_DISK]

Each run is forked from a process that has imported the libraries, so no signal arrives during
imports. The signal's time is uniform in the CPU time of the baseline run. With --fill, the runs
write to a file system of a few MiB, such as a tmpfs, which is filled up to a random free space.
The output directory starts with an earlier report and unrelated user files. The exit status is 1
if any check fails.
"""

import contextlib
import importlib
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import harness
import psutil
from kill_jobs import JOBS, REQUEST_LOG

from leakmeter import cli
from leakmeter.runtime.cache import CACHE_DIRECTORY_NAME

FORK_CONTEXT = multiprocessing.get_context("fork")
OUTPUT_DIRECTORY = Path("disk", "out")
INITIAL_STATE_DIRECTORY = Path("initial")
LOG_PATH = Path("log")
USER_FILES = (Path("notes.txt"), Path(CACHE_DIRECTORY_NAME, "user.npz"))
TINY_DEFAULTS = {"kills": 1, "jobs": ["classifier"]}


@dataclass
class RunResult:
    exit_code: int
    cpu_seconds: float
    request_count: int
    cache_write_count: int


def run_child(command_line, cache_write_count, module_list_path):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore SIGINT.
    log_descriptor = os.open(LOG_PATH, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)

    def count_cache_writes(event, arguments):
        if event == "os.rename" and Path(arguments[1]).parent.name == CACHE_DIRECTORY_NAME:
            cache_write_count.value += 1

    sys.addaudithook(count_cache_writes)
    sys.argv = ["leakmeter", *command_line.split(), "--out", str(OUTPUT_DIRECTORY)]
    try:
        cli.main()
    finally:
        if module_list_path:
            module_list_path.write_text("\n".join(sys.modules))


def run_command(
    command_line, signal_after_seconds=None, signal_number=signal.SIGKILL, module_list_path=None
):
    """Run a command, and signal its process group after `signal_after_seconds` of CPU time."""
    cache_write_count = FORK_CONTEXT.RawValue("i")
    start_request_count, start_seconds = REQUEST_LOG.stat().st_size, get_children_cpu_seconds()
    process = FORK_CONTEXT.Process(
        target=run_child, args=(command_line, cache_write_count, module_list_path)
    )
    process.start()
    if signal_after_seconds is not None:
        monitor = psutil.Process(process.pid)
        while sum(monitor.cpu_times()[:2]) <= signal_after_seconds and process.is_alive():
            time.sleep(0.003)
        if process.is_alive():
            os.killpg(process.pid, signal_number)
    process.join()
    time.sleep(0.1)  # A server may still be reading a request.
    return RunResult(
        process.exitcode,
        get_children_cpu_seconds() - start_seconds,
        REQUEST_LOG.stat().st_size - start_request_count,
        cache_write_count.value,
    )


def get_children_cpu_seconds():
    return sum(os.times()[2:4])


def read_files(directory, pattern="*"):
    paths = (path for path in directory.rglob(pattern) if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def read_visible_files():
    files = read_files(OUTPUT_DIRECTORY)
    return {path: content for path, content in files.items() if not str(path).startswith(".")}


def read_output_state():
    """Return all output files. Cache entries hold timings, so only their names are compared."""
    return {
        path: None if path.parts[0] == CACHE_DIRECTORY_NAME and path not in USER_FILES else content
        for path, content in read_files(OUTPUT_DIRECTORY).items()
    }


def reset_output_directory():
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    shutil.copytree(INITIAL_STATE_DIRECTORY, OUTPUT_DIRECTORY)


def create_initial_state(command_line):
    """Write the earlier report and the user files, and import every module of the command."""
    REQUEST_LOG.touch()
    module_list_path = Path("modules")
    if run_command(f"{command_line} --seed 1", module_list_path=module_list_path).exit_code:
        sys.exit(LOG_PATH.read_text())
    for name in module_list_path.read_text().split():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    shutil.rmtree(OUTPUT_DIRECTORY / CACHE_DIRECTORY_NAME, ignore_errors=True)
    (OUTPUT_DIRECTORY / CACHE_DIRECTORY_NAME).mkdir()
    for path in USER_FILES:
        (OUTPUT_DIRECTORY / path).write_text("user content")
    shutil.move(OUTPUT_DIRECTORY, INITIAL_STATE_DIRECTORY)


def run_with_signal(signal_number, command_line, baseline, rng):
    return run_command(command_line, rng.uniform(0, baseline.cpu_seconds), signal_number)


def run_on_full_disk(command_line, _baseline, rng):
    free_bytes = rng.randrange(sum(map(len, read_files(INITIAL_STATE_DIRECTORY).values())) * 2)
    filler_path = OUTPUT_DIRECTORY.with_name("filler")
    filler_path.write_bytes(bytes(shutil.disk_usage(OUTPUT_DIRECTORY).free - free_bytes))
    result = run_command(command_line)
    filler_path.unlink()
    return result


def measure_recovery(command_line, trial_count, rng, run_with_fault, expected_exit_codes):
    """Interrupt and rerun a command `trial_count` times.

    Returns:
        The cells of the job's table row, and whether every check passed.
    """
    create_initial_state(command_line)
    reset_output_directory()
    old_report, baseline = read_visible_files(), run_command(command_line)
    new_report, expected_state = read_visible_files(), read_output_state()
    assert baseline.exit_code == 0, LOG_PATH.read_text()
    assert old_report != new_report
    intact_flags, equal_flags, repeated_request_counts = [], [], []
    cached_count = recomputed_count = 0
    while len(equal_flags) < trial_count:
        reset_output_directory()
        interrupted = run_with_fault(command_line, baseline, rng)
        if interrupted.exit_code == 0:  # It finished before the fault.
            continue
        log, report = LOG_PATH.read_text(), read_visible_files()
        is_clean_exit = interrupted.exit_code in expected_exit_codes and "Traceback" not in log
        intact_flags.append(is_clean_exit and report in (old_report, new_report))
        if not intact_flags[-1]:
            print(f"Exit code {interrupted.exit_code}:", *report, log, file=sys.stderr)
        entry_count = len(read_files(OUTPUT_DIRECTORY / CACHE_DIRECTORY_NAME, "*.*.npz"))
        rerun, state = run_command(command_line), read_output_state()
        equal_flags.append(rerun.exit_code == 0 and state == expected_state)
        if not equal_flags[-1]:
            changed_paths = {path for path, _ in state.items() ^ expected_state.items()}
            heading = f"Interrupted at {interrupted.cpu_seconds:.2f} s:"
            print(heading, *changed_paths, LOG_PATH.read_text(), file=sys.stderr)
        if report != new_report:  # A finished run deletes its cached server responses.
            cached_count += entry_count
            recomputed_count += entry_count + rerun.cache_write_count - baseline.cache_write_count
            repeated_request_counts.append(
                interrupted.request_count + rerun.request_count - baseline.request_count
            )
    max_repeated_count = max(repeated_request_counts, default=0)
    cells = [
        f"{baseline.cpu_seconds:.1f} s",
        f"{sum(intact_flags)} of {trial_count}",
        f"{sum(equal_flags)} of {trial_count}",
        f"{cached_count - recomputed_count} of {cached_count}"
        if baseline.cache_write_count
        else "",
        f"{max_repeated_count} of {baseline.request_count}" if baseline.request_count else "",
    ]
    return cells, all(intact_flags) and all(equal_flags) and not recomputed_count


def host_job(prepare_job, connection):
    """Send a job's command line, and keep its servers running until `connection` receives."""
    with contextlib.redirect_stdout(sys.stderr), prepare_job() as command_line:
        connection.send(command_line)
        connection.recv()


def main():
    parser = harness.create_parser(__doc__, reads_data=False)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--jobs", type=harness.parse_comma_list, default=list(JOBS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--signal", choices=["KILL", "TERM", "INT"], default="KILL")
    parser.add_argument("--fill", type=lambda name: Path(name).resolve())
    arguments = harness.parse_arguments(parser, tiny_defaults=TINY_DEFAULTS)
    if arguments.fill:
        run_with_fault, exit_codes = run_on_full_disk, [2]
    else:
        signal_number = signal.Signals[f"SIG{arguments.signal}"]
        run_with_fault = partial(run_with_signal, signal_number)
        exit_codes = [-signal_number, 128 + signal_number]
    print(
        "| Job | CPU time | Report intact | Equal after the rerun "
        "| Cache entries reused | Maximum requests repeated |\n" + "|---" * 6 + "|",
        flush=True,
    )
    failure_count = 0
    for name in arguments.jobs:
        with (
            tempfile.TemporaryDirectory() as working_directory,
            tempfile.TemporaryDirectory(dir=arguments.fill) as disk_directory,
            contextlib.chdir(working_directory),
        ):
            OUTPUT_DIRECTORY.parent.symlink_to(disk_directory)
            connection, child_connection = FORK_CONTEXT.Pipe()
            host = FORK_CONTEXT.Process(
                target=host_job, args=(JOBS[name], child_connection), daemon=True
            )
            host.start()
            child_connection.close()
            rng = random.Random(arguments.seed)
            cells, has_passed = measure_recovery(
                connection.recv(), arguments.kills, rng, run_with_fault, exit_codes
            )
            connection.send("stop")
            host.join()
        print(f"| {' | '.join([name, *cells])} |", flush=True)
        failure_count += not has_passed
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
