"""Loading and running local language models."""

import copy
import json
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import tiny_language
import torch
import transformers
from error_codes import raises_code
from tiny_language import MEMBERS, NON_MEMBERS

import leakmeter
from leakmeter.membership.validity import REPEAT_QUERY_COUNT
from leakmeter.models.language import fine_tuning, prefix_cache, scoring
from leakmeter.models.language.local import LocalLanguageModel
from leakmeter.models.language.passage import Passage
from leakmeter.models.networks import devices

PASSAGES = [Passage.from_text(text) for text in tiny_language.make_sentences(6, 7, lengths=(3, 30))]
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"word_embed_proj_dim": 32, "ffn_dim": 64},
    "bloom": {},
    "gemma2": {
        "final_logit_softcapping": 0.1,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "sliding_window": 8,
    },
    "cohere": {"logit_scale": 4.0},
    "qwen2": {"num_key_value_heads": 2},
}


@pytest.fixture(scope="module")
def expected_scores():
    """The scores of the default attacks on the tuned model, with its base as the reference."""
    return tiny_language.run_audit().scores


def wrap_network(model, **options):
    return LocalLanguageModel(model, tiny_language.build_tokenizer(), "a model", **options)


def compute_token_log_probs(model, passage):
    ids = tiny_language.build_tokenizer()(passage.text)["input_ids"]
    return tiny_language.compute_expected_log_probs(model, ids)[np.arange(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_token_scores_and_prefix_cache_match_a_direct_forward_pass(architecture):
    model = tiny_language.build_untrained_model(
        architecture, initializer_range=0.2, **ARCHITECTURES[architecture]
    )
    expected = np.concatenate([compute_token_log_probs(model, passage) for passage in PASSAGES])
    assert wrap_network(model).score_tokens(PASSAGES)["log_p"] == pytest.approx(expected, abs=1e-4)
    original = PASSAGES[0]
    variants = [
        original,
        *(
            original.replace_range(match.start(), match.end(), "bu")
            for match in original.word_matches[::3]
        ),
        PASSAGES[1],
    ]
    expected = [compute_token_log_probs(model, variant).mean() for variant in variants]
    for shared_prefix in (None, original):
        assert wrap_network(model).likelihoods(variants, shared_prefix) == pytest.approx(
            expected, abs=1e-4
        )
    assert prefix_cache.supports_prefix_cache(wrap_network(model)) == (
        architecture not in ("bloom", "gemma2")
    )


def test_scores_do_not_depend_on_batches_padding_or_blocks(monkeypatch, auxiliary_models):
    attacks = (
        "loss,min-k-plus-plus,max-renyi,info-rmia,wbc,ez,noisy-neighbors,neighborhood,lowercase"
    )
    splits = [tiny_language.make_sentences(12, seed, lengths=(2, 60)) for seed in (4, 5)]
    options = {"attacks": attacks, "helpers": auxiliary_models, "neighbors": 3}
    expected = tiny_language.run_audit(None, *splits, **options).scores.drop(columns="headline")
    monkeypatch.setitem(scoring.LOGIT_BLOCK_ELEMENTS_BY_DEVICE, "cpu", 7000)
    monkeypatch.setitem(scoring.REDUCTION_CHUNK_ELEMENTS_BY_DEVICE, "cpu", 2000)
    actual = tiny_language.run_audit(None, *splits, batch_tokens=1, **options).scores.drop(
        columns="headline"
    )
    assert actual.to_numpy(float) == pytest.approx(expected.to_numpy(float), abs=2e-4)


def test_onednn_matmul_gives_equal_fine_tuning_results(monkeypatch):
    model, log_probs = tiny_language.build_untrained_model("gpt2"), []
    for threshold in (10**9, 1):
        monkeypatch.setattr(devices, "MIN_ONEDNN_ROW_COUNT", threshold)
        monkeypatch.setattr(devices, "MIN_ONEDNN_WEIGHT_COUNT", threshold)
        tuned_model = fine_tuning.fine_tune_language_model(
            wrap_network(model), PASSAGES, seed=0, learning_rate=1e-3
        )
        log_probs.append(tuned_model.score_tokens(PASSAGES)["log_p"])
    assert log_probs[0] == pytest.approx(log_probs[1], abs=1e-3)


def test_long_text_is_scored_in_windows_to_its_end():
    passage = Passage.from_text(" ".join(MEMBERS[:4]))
    ids = tiny_language.build_tokenizer()(passage.text)["input_ids"]
    starts = [max(0, index // 8 * 8 - 8) for index in range(len(ids))]
    expected = [
        tiny_language.compute_expected_log_probs(
            tiny_language.get_tuned_model(), ids[starts[index] : index + 1]
        )[-1, ids[index]]
        for index in range(1, len(ids))
    ]
    tokens = wrap_network(tiny_language.get_tuned_model(), context_length=16).score_tokens(
        [passage]
    )
    assert tokens["log_p"] == pytest.approx(expected, abs=1e-4)
    assert tokens["end"][-1] == len(passage.text)


def test_batch_size_is_reduced_after_out_of_memory(expected_scores):
    model = copy.deepcopy(tiny_language.get_tuned_model())

    def raise_on_large_batch(_, inputs):
        if inputs[0].numel() > 100:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with model.get_input_embeddings().register_forward_pre_hook(raise_on_large_batch):
        assert tiny_language.run_audit(model).scores["loss"].to_numpy() == pytest.approx(
            expected_scores["loss"], abs=1e-5
        )
        with raises_code("out-of-memory"):
            tiny_language.run_audit(
                model, [" ".join(MEMBERS[index : index + 8]) for index in range(10)]
            )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_scores_are_close_to_float32(language_directory, dtype, expected_scores):
    report = leakmeter.audit(
        language_directory / "tuned",
        MEMBERS,
        NON_MEMBERS,
        reference=language_directory / "base",
        dtype=dtype,
    )
    assert report.verdict == "leak"
    assert 0 < np.abs(report.scores["loss"] - expected_scores["loss"]).max() < 0.1


def test_directory_object_and_pipeline_give_equal_scores(language_directory, expected_scores):
    network = transformers.AutoModelForCausalLM.from_pretrained(
        language_directory / "tuned"
    ).train()
    pipeline = transformers.pipeline("text-generation", language_directory / "tuned")
    for model in (
        language_directory / "tuned",
        str(language_directory / "tuned"),
        network,
        pipeline,
    ):
        assert leakmeter.audit(
            model, MEMBERS, NON_MEMBERS, reference=language_directory / "base"
        ).scores.equals(expected_scores)
    assert network.training


@pytest.fixture(scope="module")
def adapter(language_directory):
    base = transformers.AutoModelForCausalLM.from_pretrained(language_directory / "base")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    model = tiny_language.train_model(model, MEMBERS, 15, rate=1e-2)
    model.save_pretrained(language_directory / "adapter")
    return model


def test_adapter_uses_its_base_model_as_the_reference(
    language_directory, adapter, auxiliary_models
):
    expected = tiny_language.run_audit(
        copy.deepcopy(adapter).merge_and_unload(), attacks="reference"
    )
    for model in (language_directory / "adapter", adapter):
        report = leakmeter.audit(model, MEMBERS, NON_MEMBERS, attacks="reference,wel-align")
        assert report.verdict == "leak"
        assert report.scores["reference"].to_numpy() == pytest.approx(
            expected.scores["reference"], abs=1e-4
        )
    small_splits = MEMBERS[:10], NON_MEMBERS[:10]
    full_report = leakmeter.audit(
        adapter, *small_splits, attacks="all", helpers=auxiliary_models, neighbors=2, references=2
    )
    assert not full_report.result.get_attacks_by_status("failed")


def test_adapter_loaded_by_transformers_uses_its_base_model_as_the_reference(
    language_directory, adapter
):
    model = transformers.AutoModelForCausalLM.from_pretrained(language_directory / "adapter")
    actual, expected = (
        leakmeter.audit(source, MEMBERS, NON_MEMBERS, attacks="reference")
        for source in (model, adapter)
    )
    assert actual.scores["reference"].to_numpy() == pytest.approx(
        expected.scores["reference"], abs=1e-4
    )


def test_cache_key_includes_the_active_adapter(adapter, tmp_path, stub_html):
    model = copy.deepcopy(adapter)
    model.add_adapter("clean", peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    for name in ("clean", "default"):
        model.set_adapter(name)
        report = leakmeter.audit(model, MEMBERS, NON_MEMBERS, out=tmp_path)
        assert (report.verdict == "leak") == (name == "default")


def test_adapter_incompatible_with_its_base_model_is_rejected(
    language_directory, adapter, tmp_path
):
    directory = shutil.copytree(language_directory / "adapter", tmp_path / "adapter")
    config = json.loads((directory / "adapter_config.json").read_text())
    deeper_base_path = tiny_language.save_model(
        tiny_language.build_untrained_model(num_hidden_layers=3), tmp_path / "deeper"
    )
    config |= {"base_model_name_or_path": str(deeper_base_path), "target_modules": ["q_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    with raises_code("unreadable-adapter"):
        leakmeter.audit(directory, MEMBERS, NON_MEMBERS)


def test_large_model_is_fine_tuned_with_lora(monkeypatch):
    monkeypatch.setattr(fine_tuning, "MAX_LANGUAGE_FULL_TUNING_PARAMETERS", 0)
    tuned_model = fine_tuning.fine_tune_language_model(
        wrap_network(tiny_language.get_base_model()), PASSAGES, seed=0, learning_rate=1e-3
    )
    assert isinstance(tuned_model.network.module, peft.PeftModel)
    assert (
        tuned_model.likelihoods(PASSAGES).mean()
        > wrap_network(tiny_language.get_base_model()).likelihoods(PASSAGES).mean()
    )


def test_reference_with_another_tokenizer_is_compared_per_byte():
    tokenizer = tiny_language.build_tokenizer(size=300)
    reference_model = tiny_language.build_untrained_model(vocab_size=len(tokenizer))
    report = tiny_language.run_audit(
        reference=(reference_model, tokenizer), attacks="reference,learned"
    )
    ids = tokenizer(MEMBERS[0])["input_ids"]
    reference_log_prob = tiny_language.compute_expected_log_probs(reference_model, ids)[
        np.arange(len(ids) - 1), ids[1:]
    ].sum()
    target_log_prob = compute_token_log_probs(
        tiny_language.get_tuned_model(), Passage.from_text(MEMBERS[0])
    ).sum()
    assert report.scores["reference"][0] == pytest.approx(
        (target_log_prob - reference_log_prob) / len(MEMBERS[0]), rel=1e-4
    )
    with raises_code("attack-unavailable") as error_info:
        tiny_language.run_audit(reference=(reference_model, tokenizer), attacks="wbc")
    assert "same tokenizer" in str(error_info.value)


def test_added_tokens_do_not_disable_token_level_attacks():
    tokenizer = copy.deepcopy(tiny_language.build_tokenizer())
    model = copy.deepcopy(tiny_language.get_tuned_model())
    tokenizer.add_tokens(["<note>"])
    model.resize_token_embeddings(len(tokenizer))
    splits = [[f"{text} <note>" for text in texts] for texts in (MEMBERS, NON_MEMBERS)]
    report = leakmeter.audit(
        (model, tokenizer),
        *splits,
        reference=tiny_language.with_tokenizer(tiny_language.get_base_model()),
    )
    assert {"wbc", "info-rmia"} <= set(report.scores)


def test_checkpoint_without_a_tokenizer_uses_the_references_tokenizer(language_directory, tmp_path):
    tiny_language.get_tuned_model().save_pretrained(tmp_path)
    report = leakmeter.audit(tmp_path, MEMBERS, NON_MEMBERS, reference=language_directory / "base")
    assert report.verdict == "leak"
    with raises_code("missing-tokenizer"):
        leakmeter.audit(tmp_path, MEMBERS, NON_MEMBERS)


def test_source_that_is_not_a_usable_causal_model_is_rejected(auxiliary_models, tmp_path):
    base_model = tiny_language.get_base_model()
    headless_path = tiny_language.save_model(base_model.model, tmp_path / "headless")
    pickled_path = tiny_language.save_model(base_model, tmp_path / "pickled")
    (pickled_path / "model.safetensors").unlink()
    torch.save(base_model.state_dict(), pickled_path / "pytorch_model.bin")
    for source, code in [
        (tmp_path, "missing-model-config"),
        (auxiliary_models["mask"], "not-a-causal-model"),
        (headless_path, "missing-weights"),
        (pickled_path, "untrusted-pickle"),
        (tmp_path / "absent", "model-not-found"),
    ]:
        with raises_code(code):
            leakmeter.audit(source, MEMBERS, NON_MEMBERS)


def test_second_audit_reuses_cached_token_scores_of_the_same_model(tmp_path, stub_html):
    pairs = tiny_language.make_preference_pairs(12, 1), tiny_language.make_preference_pairs(12, 2)
    tiny_language.run_audit(None, *pairs, attacks="loss,lowercase", out=tmp_path)
    with (
        tiny_language.record_forward_shapes(tiny_language.get_tuned_model()) as target_shapes,
        tiny_language.record_forward_shapes(tiny_language.get_base_model()) as reference_shapes,
    ):
        second_report = tiny_language.run_audit(
            None, *pairs, attacks="loss,lowercase,info-rmia", out=tmp_path
        )
    assert [row_count for row_count, token_count in target_shapes if token_count > 1] == [
        1
    ] * REPEAT_QUERY_COUNT
    assert reference_shapes == []
    assert second_report.scores.equals(
        tiny_language.run_audit(None, *pairs, attacks="loss,lowercase,info-rmia").scores
    )
    other_model = tiny_language.train_model(tiny_language.get_tuned_model(), NON_MEMBERS, 1)
    other_report = tiny_language.run_audit(other_model, *pairs, attacks="loss", out=tmp_path)
    assert not np.allclose(other_report.scores["loss"], second_report.scores["loss"])


def test_attack_catalog_loads_without_the_language_extra_and_audit_names_it(language_directory):
    script = f"""
import sys
sys.modules["transformers"] = None
import leakmeter.attacks
assert "wbc" in leakmeter.attacks.load_attack_catalog("language") and "torch" not in sys.modules
leakmeter.audit({str(language_directory / "tuned")!r}, {MEMBERS!r}, {NON_MEMBERS!r})
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "[language] extra" in process.stderr.splitlines()[-1]
