"""A Dask scheduler and its workers, as processes on loopback."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import distributed
from loopback_servers import find_free_port

import leakmeter

ENVIRONMENT = {
    "PYTHONPATH": str(Path(leakmeter.__file__).parent.parent),
    # These diagnostics use CPU time even while the cluster is idle.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
}
# Imports take most of a new process's time, so every process is forked from one that has done them.
# That one holds none of the client's state. It kills its children when its stdin is closed.
FORK_SERVER_SCRIPT = """
import gc, importlib, json, os, signal, sys

gc.disable()
import distributed.cli.dask_scheduler, distributed.cli.dask_worker, leakmeter.runtime.cluster
for name in sys.argv[1:]:
    importlib.import_module(name)
gc.freeze()
gc.enable()
child_pids = []
for line in sys.stdin:
    role, *arguments = json.loads(line)
    if (pid := os.fork()) == 0:
        os.dup2(2, 1)
        sys.modules[f"distributed.cli.dask_{role}"].main(arguments)
    child_pids.append(pid)
    print(pid, flush=True)
for pid in child_pids:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
"""


class DaskCluster:
    """Starts a scheduler and workers through a process that runs `FORK_SERVER_SCRIPT`."""

    def __init__(self, directory, fork_server, protocol):
        self.directory, self._fork_server = directory, fork_server
        self.address = f"{protocol}://127.0.0.1:{find_free_port()}"
        self.scheduler_pid = self._start_process("scheduler", "--host", self.address)
        self.client = distributed.Client(self.address, timeout=120, set_as_default=False)

    def add_worker(self, *options):
        """Start a worker with two threads, and return its process id."""
        return self._start_process(
            "worker", self.address, "--host", "127.0.0.1", "--no-nanny", "--nthreads", "2",
            "--memory-limit", "0", *options,
        )  # fmt: skip

    def fill(self, worker_count):
        """Start workers until there are `worker_count`, and wait for them to connect."""
        for _ in range(worker_count - len(self.client.nthreads())):
            self.add_worker()
        self.client.wait_for_workers(worker_count, timeout=120)

    def _start_process(self, *arguments):
        arguments += "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        print(json.dumps(arguments), file=self._fork_server.stdin, flush=True)
        return int(self._fork_server.stdout.readline())


@contextmanager
def run_dask_cluster(directory, worker_count, protocol="tcp", preloaded_modules=()):
    """Yield a `DaskCluster` with a connected `client`, and kill its processes on exit.

    The processes run in `directory`, from which they cannot import the tests.
    """
    with ExitStack() as stack:
        fork_server = subprocess.Popen(
            [sys.executable, "-c", FORK_SERVER_SCRIPT, *preloaded_modules],
            cwd=directory,
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context((directory / "dask.log").open("ab")),
            text=True,
        )
        cluster = DaskCluster(directory, stack.enter_context(fork_server), protocol)
        stack.enter_context(cluster.client)
        cluster.fill(worker_count)
        yield cluster
