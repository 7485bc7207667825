"""Results on a GPU match those on the CPU. These tests are skipped without CUDA."""

import copy
from contextlib import contextmanager

import numpy as np
import peft
import pytest
import tiny_language
import tiny_vision
import torch
from dask_cluster import run_dask_cluster
from sample_tables import get_attack_statuses, get_metrics, make_noisy_splits
from torch import nn

import leakmeter
from leakmeter.attacks import load_attack_catalog
from leakmeter.models.language.auxiliary import AuxiliaryModels

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
TEXT_SPLITS = tiny_language.MEMBERS, tiny_language.NON_MEMBERS
PAIR_SPLITS = tiny_vision.MEMBERS, tiny_vision.NON_MEMBERS
TABLE_SPLITS = make_noisy_splits(200)


def get_completed_attack_ids(report):
    assert not report.result.get_attacks_by_status("failed")
    return {attack.id for attack in report.result.get_attacks_by_status("ran")}


def assert_metrics_match(actual, expected, tolerance=0.03, skipped_ids=frozenset()):
    """Compare verdicts and AUCs, since fitted and sampled scores amplify rounding differences."""
    assert (actual.verdict, get_completed_attack_ids(actual)) == (
        expected.verdict,
        get_completed_attack_ids(expected) - skipped_ids,
    )
    aucs = [
        {
            attack_id: get_metrics(report, attack_id).auc.value
            for attack_id in get_completed_attack_ids(actual)
        }
        for report in (actual, expected)
    ]
    assert aucs[0] == pytest.approx(aucs[1], abs=tolerance)


@contextmanager
def assert_gpu_used():
    initial_allocation_count = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    yield
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > initial_allocation_count + 10


@pytest.fixture
def limit_gpu_memory(monkeypatch):
    """Return a function that limits the reported GPU memory to a multiple of a model's size."""

    def set_limit(model, memory_ratio):
        free_bytes = {0: memory_ratio * model.get_memory_footprint(), "cpu": 2**34}
        monkeypatch.setattr("leakmeter.models.networks.devices.get_max_memory", lambda: free_bytes)

    return set_limit


def audit_texts(model_directory, auxiliary_models, attacks, **options):
    options |= {
        "reference": model_directory / "base",
        "helpers": auxiliary_models,
        "neighbors": 3,
        "references": 4,
    }
    return leakmeter.audit(model_directory / "tuned", *TEXT_SPLITS, attacks=attacks, **options)


def test_all_language_attacks_match_the_cpu_and_are_reproducible(
    language_directory, auxiliary_models
):
    with assert_gpu_used():
        actual = audit_texts(language_directory, auxiliary_models, ["all"])
    expected = audit_texts(language_directory, auxiliary_models, ["all"], device="cpu")
    assert len(get_completed_attack_ids(actual)) > len(load_attack_catalog("language")) / 2
    np.testing.assert_allclose(actual.scores["reference"], expected.scores["reference"], atol=1e-4)
    assert_metrics_match(actual, expected)
    assert audit_texts(language_directory, auxiliary_models, ["all"]).scores.equals(actual.scores)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_matches_float32(language_directory, auxiliary_models, dtype):
    attacks = "reference,min-k,recall,neighborhood,lira"
    assert_metrics_match(
        *(
            audit_texts(language_directory, auxiliary_models, attacks, dtype=name)
            for name in (dtype, "float32")
        )
    )


@pytest.mark.parametrize(
    ("memory_ratio", "skipped_ids"), [(0.1, set()), (1, {"lira", "spv", "wel-align"})]
)
def test_language_model_larger_than_gpu_memory_is_audited(
    language_directory, auxiliary_models, limit_gpu_memory, memory_ratio, skipped_ids
):
    """If no layer fits in GPU memory, the model runs on the CPU and no attack is skipped."""
    expected = audit_texts(language_directory, auxiliary_models, ["all"])
    limit_gpu_memory(tiny_language.get_tuned_model(), memory_ratio)
    assert_metrics_match(
        audit_texts(language_directory, auxiliary_models, ["all"]),
        expected,
        skipped_ids=skipped_ids,
    )


@pytest.mark.parametrize("memory_ratio", [1, 9])
def test_peft_adapter_matches_the_cpu(language_directory, tmp_path, limit_gpu_memory, memory_ratio):
    base = type(tiny_language.get_base_model()).from_pretrained(language_directory / "base")
    adapter = peft.get_peft_model(base, peft.LoraConfig(r=32, target_modules="all-linear"))
    tiny_language.save_model(
        tiny_language.train_model(adapter, tiny_language.MEMBERS, 20), tmp_path
    )
    limit_gpu_memory(base, memory_ratio)
    attacks = "reference,min-k,lira" if memory_ratio > 1 else "reference,min-k"
    options = {"attacks": attacks, "references": 4}
    actual, expected = (
        leakmeter.audit(tmp_path, *TEXT_SPLITS, device=device, **options)
        for device in (None, "cpu")
    )
    assert actual.verdict == "leak"
    assert_metrics_match(actual, expected)


def test_memorization_matches_the_cpu(tmp_path):
    tiny_language.save_model(tiny_language.get_memorizing_model(), tmp_path)
    with assert_gpu_used():
        actual, expected = (
            leakmeter.memorization(tmp_path, *TEXT_SPLITS, device=device)
            for device in (None, "cpu")
        )
    assert actual.verdict == "leak"
    assert actual.scores["verbatim"].equals(expected.scores["verbatim"])


def test_batch_size_is_reduced_after_cuda_out_of_memory():
    model = tiny_language.build_untrained_model(intermediate_size=2**15).cuda()
    expected = tiny_language.run_audit(model, attacks="loss", reference=None)
    torch.cuda.empty_cache()
    initial_oom_count = torch.cuda.memory_stats()["num_ooms"]
    max_byte_count = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(max_byte_count / torch.cuda.mem_get_info()[1])
    try:
        actual = tiny_language.run_audit(model, attacks="loss", reference=None)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > initial_oom_count
    np.testing.assert_allclose(actual.scores["loss"], expected.scores["loss"], atol=1e-4)


def test_cluster_workers_use_the_gpu_and_match_a_local_run(
    language_directory, auxiliary_models, tmp_path
):
    attacks = "reference,recall,neighborhood,lira"
    with run_dask_cluster(tmp_path, 2) as cluster:
        actual = audit_texts(
            language_directory, auxiliary_models, attacks, device="cuda", scheduler=cluster.address
        )
        assert any(cluster.client.run(torch.cuda.max_memory_allocated).values())
    assert actual.scores.equals(audit_texts(language_directory, auxiliary_models, attacks).scores)


@pytest.mark.parametrize("memory_ratio", [0.5, 9])
@pytest.mark.parametrize("kind", ["clip", "llava", "blip"])
def test_multimodal_audit_matches_the_cpu(
    kind, memory_ratio, tmp_path, limit_gpu_memory, monkeypatch
):
    monkeypatch.setattr(
        AuxiliaryModels, "generate_paraphrases", lambda _, texts: [text[::-1] for text in texts]
    )
    tuned_path = tiny_vision.save_model(tiny_vision.get_tuned_model(kind), tmp_path / "tuned")
    base = tiny_vision.save_model(tiny_vision.get_base_model(kind), tmp_path / "base")
    match_path = tiny_vision.save_model(tiny_vision.get_tuned_model("clip"), tmp_path / "match")
    options = {"reference": base, "helpers": {"match": match_path}, "attacks": ["all"]}
    limit_gpu_memory(tiny_vision.get_tuned_model(kind)[0], memory_ratio)
    with assert_gpu_used():
        actual = leakmeter.audit(tuned_path, *PAIR_SPLITS, **options)
    assert actual.verdict == "leak"
    expected = leakmeter.audit(tuned_path, *PAIR_SPLITS, device="cpu", **options)
    shadow_attack_ids = {
        name
        for name, attack in load_attack_catalog("multimodal").items()
        if "shadow" in attack.wants
    }
    assert_metrics_match(
        actual,
        expected,
        tolerance=0.1,
        skipped_ids=shadow_attack_ids if memory_ratio < 1 else set(),
    )


def train_network(features, labels, seed):
    """Train with torch's global generator and ignore `seed`, as users' functions often do."""
    network = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Dropout(0.05), nn.Linear(64, 2)).cuda()
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    features, labels = torch.as_tensor(features).float().cuda(), torch.as_tensor(labels).cuda()
    for _ in range(120):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(features), labels).backward()
        optimizer.step()
    return network


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    return train_network(*TABLE_SPLITS[0], 0)


def test_gpu_training_is_reproducible_and_restores_the_rng_state(classifier):
    splits = [tuple(torch.as_tensor(array).cuda() for array in split) for split in TABLE_SPLITS]
    rng_state = torch.cuda.get_rng_state()
    first = leakmeter.audit(classifier, *splits, train=train_network, references=4)
    assert torch.cuda.get_rng_state().equal(rng_state)
    torch.cuda.manual_seed(1)
    assert leakmeter.audit(classifier, *splits, train=train_network, references=4).scores.equals(
        first.scores
    )
    assert (first.verdict, get_attack_statuses(first)["learned"]) == ("leak", "ran")


def test_defend_completes_and_restores_the_rng_state(classifier, tmp_path):
    rng_state = torch.cuda.get_rng_state()
    report = leakmeter.defend(
        classifier, *TABLE_SPLITS, train=train_network, references=4, out=tmp_path
    )
    assert "failed" not in {candidate.status for candidate in report.result.candidates}
    assert torch.cuda.get_rng_state().equal(rng_state)


def test_white_box_inversion_matches_the_cpu(classifier):
    models = classifier, copy.deepcopy(classifier).cpu()
    actual, expected = (leakmeter.invert(model, TABLE_SPLITS[0], 1) for model in models)
    assert actual.result.attack == "white-box"
    assert np.corrcoef(actual.reconstructions.ravel(), expected.reconstructions.ravel())[0, 1] > 0.9


def test_extraction_verdict_matches_the_cpu(classifier):
    models = classifier, copy.deepcopy(classifier).cpu()
    actual, expected = (leakmeter.extract(model, TABLE_SPLITS[1][0], 500) for model in models)
    assert actual.verdict == expected.verdict
