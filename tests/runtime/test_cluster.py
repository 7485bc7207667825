"""A Dask cluster without a shared disk gives the same scores as a local run."""

import datetime
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import dask
import joblib
import numpy as np
import peft
import pytest
import tiny_language
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from dask_cluster import run_dask_cluster
from error_codes import raises_code
from loopback_servers import find_free_port
from sample_tables import make_forest, make_noisy_splits
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import leakmeter
from leakmeter.runtime.cluster import connect_to_cluster
from leakmeter.runtime.context import ProgressReporter
from leakmeter.runtime.executors import ParallelBackend

pytestmark = pytest.mark.usefixtures("stub_html")
SPLITS = make_noisy_splits(300)
MODEL = make_forest().fit(*SPLITS[0])
TEXT_SPLITS = tiny_language.MEMBERS, tiny_language.NON_MEMBERS
AUDIT_COMMAND = "audit model.joblib --trust-pickle --members train.csv --non-members test.csv"
TRAINING_JOB = ("tuple", None)
"""How `instrument_worker` records a reference model's job, which is a seed and a mask."""
PRELOADED_MODULES = (
    "leakmeter.defense_search.classifier",
    "leakmeter.membership.classifier.family",
    "leakmeter.membership.language.family",
    "transformers.models.llama.modeling_llama",
    "peft",
)
KILLED_CLIENT_SCRIPT = """
import os, sys
from leakmeter.runtime.cluster import connect_to_cluster
from leakmeter.runtime.context import ProgressReporter

with connect_to_cluster(sys.argv[1], ProgressReporter()) as executor:
    executor.share_object(records := ["record"])
    list(executor.map(len, {"a": records, "b": records}, None))
    print("ready", flush=True)
    input()
"""


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workers")
    with run_dask_cluster(directory, 2, preloaded_modules=PRELOADED_MODULES) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.fill(2)
    shared_cluster.client.run(instrument_worker)
    return shared_cluster


@pytest.fixture
def executor(cluster):
    with connect_to_cluster(cluster.client, ProgressReporter()) as executor:
        yield executor


def run_jobs(executor, function, jobs):
    """Return the result of each of `jobs`, in their order."""
    results = dict(executor.map(function, dict(enumerate(jobs)), ParallelBackend.THREADS))
    return [results[index] for index in range(len(jobs))]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def count_stored_objects(cluster):
    """Count the scheduler's and the workers' tasks, and the payloads that workers keep alive."""

    def count_on_worker(dask_worker):
        payloads = sys.modules["leakmeter.runtime.cluster"]._WORKER_PAYLOADS
        return len(dask_worker.data) + len(dask_worker.state.tasks) + len(payloads)

    task_count = cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    return task_count + sum(cluster.client.run(count_on_worker).values())


def kill_worker(cluster, pid):
    worker_count = len(cluster.client.nthreads())
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(cluster.client.nthreads()) < worker_count)


def instrument_worker():
    """On a worker, record the type and shape of each received object, and each opened path."""
    import sys

    from leakmeter.runtime import cluster as module
    from leakmeter.runtime.serialization import deserialize_object

    def record_object(content, shared_objects):
        pair = deserialize_object(content, shared_objects)
        for value in pair:  # An object and its initializer, or a function and its job.
            module.received_objects.append((type(value).__name__, getattr(value, "shape", None)))
        return pair

    def record_path(event, arguments):
        if event == "open":
            module.opened_paths.add(str(arguments[0]))

    is_instrumented = hasattr(module, "opened_paths")
    module.received_objects, module.opened_paths = [], set()
    module.deserialize_object = record_object
    if not is_instrumented:
        sys.addaudithook(record_path)


instrument_worker.__module__ = "__main__"  # Dask pickles the functions of __main__ by value.


def fetch_worker_records(cluster, name):
    """Return a copy of each worker's record, since Dask's threads extend it during the transfer."""
    records = cluster.client.run(
        lambda: list(getattr(importlib.import_module("leakmeter.runtime.cluster"), name))
    )
    return list(records.values())


def count_received_objects(cluster, type_and_shape):
    return [
        received.count(type_and_shape)
        for received in fetch_worker_records(cluster, "received_objects")
    ]


def list_opened_paths(cluster, directory):
    records = fetch_worker_records(cluster, "opened_paths")
    return [path for paths in records for path in paths if str(directory) in path]


def train_forest(X, y, seed):
    return make_forest().set_params(random_state=seed).fit(X, y)


def halve_features(features):
    return features / 2


def write_certificate(path):
    """Write a self-signed certificate and its private key to `path`."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=cluster"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    encoding, encryption = serialization.Encoding.PEM, serialization.NoEncryption()
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(encoding)
        + key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, encryption)
    )


def test_cli_report_equals_local_report_and_records_are_sent_once(
    cluster, working_directory, run_cli
):
    assert run_cli(f"{AUDIT_COMMAND} --out local --jobs 1")[0] == 0
    assert run_cli(f"{AUDIT_COMMAND} --out remote --scheduler {cluster.address}")[0] == 0
    for name in ("records.csv", "report.json"):
        assert Path("remote", name).read_bytes() == Path("local", name).read_bytes()
    assert count_received_objects(cluster, ("DataFrame", (600, 4))) == [1, 1]
    assert sum(count_received_objects(cluster, TRAINING_JOB)) == 8
    assert not list_opened_paths(cluster, working_directory)


def test_workers_hold_no_data_after_an_audit(cluster):
    leakmeter.audit(MODEL, *SPLITS, attacks="lira", references=4, scheduler=cluster.client)
    wait_until(lambda: count_stored_objects(cluster) == 0)


def test_cluster_holds_no_data_after_the_client_is_killed(cluster):
    command = [sys.executable, "-c", KILLED_CLIENT_SCRIPT, cluster.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        assert count_stored_objects(cluster) > 0
        process.kill()
    wait_until(lambda: count_stored_objects(cluster) == 0)


def test_loaded_object_is_freed_when_its_sharing_scope_ends(cluster, executor):
    def store_weak_reference(array):
        sys.modules["leakmeter"].array_reference = weakref.ref(array)

    with executor.open_sharing_scope():
        executor.share_object(array := np.ones(3))
        run_jobs(executor, store_weak_reference, [array, array])
    wait_until(
        lambda: all(
            cluster.client.run(lambda: sys.modules["leakmeter"].array_reference() is None).values()
        )
    )


def test_each_worker_gets_jobs_and_runs_one_at_a_time(cluster, executor):
    def time_job(_):
        start_time = time.monotonic()
        time.sleep(0.05)
        return os.getpid(), start_time, time.monotonic()

    # Two concurrent calls give each worker a job for both of its threads.
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: run_jobs(executor, time_job, [0, 1]), range(2)))
    assert [len({pid for pid, _, _ in jobs}) for jobs in results] == [2, 2]
    for (pid, _, end_time), (next_pid, start_time, _) in pairwise(sorted(chain(*results))):
        assert pid != next_pid or end_time <= start_time


def test_shared_objects_stay_loaded_when_dask_drops_idle_replicas(cluster, executor):
    def has_no_replicated_key():
        cluster.client.amm.run_once()
        return all(len(workers) == 1 for workers in cluster.client.who_has().values())

    executor.share_object(weights := np.ones(2**18))
    executor.share_object(
        model := {"weights": weights, "loads": []}, lambda m: m["loads"].append(1)
    )
    for _ in range(2):
        results = run_jobs(executor, lambda m: (m["weights"].sum(), m["loads"]), [model, model])
        assert results == [(2**18, [1])] * 2
        wait_until(has_no_replicated_key)
    assert count_received_objects(cluster, ("ndarray", weights.shape)) == [1, 1]


def test_defend_equals_local_search_and_returns_the_users_classes(cluster, tmp_path):
    model = make_pipeline(FunctionTransformer(halve_features), make_forest(4)).fit(*SPLITS[0])
    local, remote = (
        leakmeter.defend(
            model, *SPLITS, references=4, max_accuracy_loss=0.05, scheduler=scheduler, jobs=1
        )
        for scheduler in (None, cluster.address)
    )
    assert remote.to_dict() == local.to_dict()
    assert sum(count_received_objects(cluster, ("DefenseConfig", None))) > 10
    # Plain pickle rejects a by-value copy of `halve_features`.
    joblib.dump(remote.recommended, tmp_path / "recommended.joblib")
    features = SPLITS[1][0]
    np.testing.assert_array_equal(
        remote.recommended.predict_proba(features), local.recommended.predict_proba(features)
    )


def test_sharded_language_audit_loads_each_model_once_per_worker(
    cluster, language_directory, auxiliary_models, monkeypatch
):
    monkeypatch.setattr("leakmeter.membership.language.shards.LARGE_SHARD_CHARACTERS", 900)
    arguments = language_directory / "tuned", *(texts[:12] for texts in TEXT_SPLITS)
    options = {
        "attacks": "reference,min-k,recall,neighborhood,lira",
        "reference": language_directory / "base",
        "helpers": auxiliary_models,
        "neighbors": 2,
        "references": 2,
    }
    local, remote = (
        leakmeter.audit(*arguments, scheduler=scheduler, **options)
        for scheduler in (None, cluster.address)
    )
    assert remote.scores.equals(local.scores)
    assert remote.to_dict() == local.to_dict()
    assert count_received_objects(cluster, ("LlamaForCausalLM", None)) == [2, 2]
    assert not list_opened_paths(cluster, language_directory)
    assert not list_opened_paths(cluster, auxiliary_models["mask"])


def test_peft_model_is_picklable_after_a_local_run(cluster):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = tiny_language.with_tokenizer(
        peft.get_peft_model(tiny_language.build_untrained_model(), config)
    )
    local, remote = (
        leakmeter.memorization(model, *TEXT_SPLITS, scheduler=scheduler)
        for scheduler in (None, cluster.address)
    )
    assert remote.scores.equals(local.scores)


def test_model_saved_on_a_worker_is_returned_to_the_client(cluster, language_directory):
    base_model, tokenizer = tiny_language.get_base_model(), tiny_language.build_tokenizer()

    def train_model(texts, seed, directory):
        base_model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return directory

    report = leakmeter.defend(
        language_directory / "tuned",
        *TEXT_SPLITS,
        reference=language_directory / "base",
        train=train_model,
        settings={"directory": ["worker-only"]},
        max_accuracy_loss=0.5,
        scheduler=cluster.address,
    )
    assert [candidate.status for candidate in report.result.candidates] == ["attacked"] * 2
    assert (cluster.directory / "worker-only").is_dir()
    assert not Path("worker-only").exists()


def test_error_in_a_remote_job_is_reported_with_its_type(cluster):
    with raises_code("train-function-failed") as error_info:
        leakmeter.audit(MODEL, *SPLITS, train=lambda *_: 1 / 0, scheduler=cluster.address)
    assert "ZeroDivisionError" in str(error_info.value)


def test_failed_job_cancels_the_running_ones(cluster, executor, tmp_path):
    def fail_or_block(index):
        if index == 0:
            raise ZeroDivisionError
        wait_until((tmp_path / "done").exists, timeout=60)

    with pytest.raises(ZeroDivisionError):
        run_jobs(executor, fail_or_block, [0, 1])
    wait_until(lambda: not any(cluster.client.processing().values()))
    (tmp_path / "done").touch()


def test_unpicklable_job_is_rejected(cluster):
    lock = threading.Lock()
    with raises_code("job-not-picklable"):
        leakmeter.audit(MODEL, *SPLITS, train=lambda *_: lock, scheduler=cluster.address)


@pytest.mark.parametrize("is_checked_on_joining", [True, False])
def test_worker_with_another_package_version_is_rejected(
    is_checked_on_joining, cluster, tmp_path, monkeypatch
):
    """Dask can move a job to a new worker before the client has seen that worker."""
    (metadata_directory := tmp_path / "scikit_learn-0.1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: scikit-learn\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    if not is_checked_on_joining:
        monkeypatch.setattr(cluster.client, "run", lambda *_, **__: {})
    with raises_code("worker-version-mismatch") as error_info:
        leakmeter.audit(MODEL, *SPLITS, scheduler=cluster.client)
    error_info.match(r"scikit-learn .*\b0\.1\b")


def test_worker_without_leakmeter_is_rejected_and_stays_alive(cluster, executor):
    hide_leakmeter = "import sys; sys.modules['leakmeter.runtime.cluster'] = None"
    pid = cluster.add_worker("--preload", hide_leakmeter)
    cluster.client.wait_for_workers(3)
    with raises_code("worker-version-mismatch") as error_info:
        run_jobs(executor, abs, [-1, -2, -3])
    assert "leakmeter" in str(error_info.value)
    assert pid in cluster.client.run(os.getpid).values()
    kill_worker(cluster, pid)


def test_library_missing_on_the_workers_is_named(cluster, tmp_path, monkeypatch):
    (site_directory := tmp_path / "site-packages").mkdir()
    (site_directory / "client_only.py").write_text("def copy_rows(rows): return rows.copy()")
    monkeypatch.syspath_prepend(site_directory)
    transformer = FunctionTransformer(importlib.import_module("client_only").copy_rows)
    model = make_pipeline(transformer, make_forest()).fit(*SPLITS[0])
    with raises_code("worker-missing-library") as error_info:
        leakmeter.audit(model, *SPLITS, scheduler=cluster.address)
    assert "client_only" in str(error_info.value)


def test_new_worker_gets_a_job_while_the_others_are_busy(cluster, executor, tmp_path):
    def wait_for_three_workers(_):
        (tmp_path / str(os.getpid())).touch()
        wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
        return os.getpid()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_jobs, executor, wait_for_three_workers, range(3))
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        pid = cluster.add_worker()
        assert future.result()[2] == pid
    kill_worker(cluster, pid)


def test_jobs_and_shared_objects_survive_the_loss_of_all_workers(cluster, executor):
    old_pids = set(cluster.client.run(os.getpid).values())
    executor.share_object(model := {"weights": [3, 4], "loads": []}, lambda m: m["loads"].append(1))

    def get_weight_or_kill_worker(index):
        if os.getpid() in old_pids:
            os.kill(os.getpid(), signal.SIGKILL)
        return model["weights"][index % 2], id(model), len(model["loads"])

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_jobs, executor, get_weight_or_kill_worker, range(3))
        wait_until(lambda: not cluster.client.nthreads())
        cluster.add_worker()
        weights, model_ids, load_counts = zip(*future.result(), strict=True)
    assert (weights, len(set(model_ids)), load_counts) == ((3, 4, 3), 1, (1, 1, 1))


def test_job_of_a_killed_worker_runs_on_another(cluster, capsys):
    killed_pid = min(cluster.client.run(os.getpid).values())

    def train_or_kill_worker(X, y, seed):
        from leakmeter.runtime import cluster as module

        if os.getpid() == killed_pid and module.received_objects.count(TRAINING_JOB) == 2:
            os.kill(killed_pid, signal.SIGKILL)
        time.sleep(0.3)  # Ensures that each worker receives several jobs.
        return train_forest(X, y, seed)

    report = leakmeter.audit(
        MODEL, *SPLITS, attacks="lira", train=train_or_kill_worker, scheduler=cluster.address
    )
    assert "was lost" in capsys.readouterr().err
    assert len(cluster.client.nthreads()) == 1
    expected = leakmeter.audit(MODEL, *SPLITS, attacks="lira", train=train_forest, jobs=1)
    assert report.scores.equals(expected.scores)


def test_unreachable_scheduler_exits_with_status_2(working_directory, run_cli, monkeypatch):
    monkeypatch.setattr("leakmeter.runtime.cluster.SCHEDULER_CONNECT_TIMEOUT_SECONDS", 0.2)
    status, _, stderr = run_cli(f"{AUDIT_COMMAND} --scheduler tcp://127.0.0.1:{find_free_port()}")
    assert status == 2
    assert stderr.endswith("[scheduler-unreachable]\n")


def test_scheduler_is_rejected_for_a_rag_audit_before_connecting(monkeypatch):
    monkeypatch.setattr("leakmeter.runtime.cluster.SCHEDULER_CONNECT_TIMEOUT_SECONDS", 0.2)
    with raises_code("option-not-applicable") as error_info:
        leakmeter.audit(
            leakmeter.Rag(str), *TEXT_SPLITS, scheduler=f"tcp://127.0.0.1:{find_free_port()}"
        )
    assert "scheduler" in str(error_info.value)


def test_tls_cluster_runs_jobs_and_reports_lost_workers_and_scheduler(tmp_path, monkeypatch):
    write_certificate(pem_path := tmp_path / "cluster.pem")
    for name in ("CA_FILE", "SCHEDULER__CERT", "WORKER__CERT", "CLIENT__CERT"):
        monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{name}", str(pem_path))
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    monkeypatch.setattr("leakmeter.runtime.cluster.WORKER_WAIT_TIMEOUT_SECONDS", 0.2)
    tls_settings = {
        f"distributed.comm.tls.{name}": str(pem_path) for name in ("ca-file", "client.cert")
    }
    with (
        dask.config.set(tls_settings),
        run_dask_cluster(tmp_path, 1, "tls") as cluster,
        connect_to_cluster(cluster.address, ProgressReporter()) as executor,
    ):
        assert run_jobs(executor, abs, [-1, -2]) == [1, 2]
        with raises_code("workers-died"):
            run_jobs(executor, os._exit, [1])
        with raises_code("no-workers"):
            run_jobs(executor, abs, [1])
        cluster.fill(1)
        with raises_code("scheduler-disconnected"):  # During a job.
            run_jobs(executor, partial(os.kill, cluster.scheduler_pid), [signal.SIGKILL])
        with raises_code("scheduler-disconnected"):  # Before a job.
            run_jobs(executor, abs, [1])
