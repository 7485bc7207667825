"""The time and memory of a language model audit, compared with plain forward passes."""

import argparse
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import harness
import numpy as np
import psutil
import torch
from text_cases import PASSAGE_WORD_COUNT, TextCases, load_model, load_passages
from tiny_models import select_auxiliary_models
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import leakmeter
from leakmeter.models.language.auxiliary import AuxiliaryModels
from leakmeter.models.language.local import LocalLanguageModel
from leakmeter.models.language.passage import Passage
from leakmeter.models.networks.devices import use_onednn_matmul

MODEL_NAME = "distilgpt2"
FULL_DEFAULTS = {"neighbor_count": 25, "memory_text_counts": [1000, 10_000]}
TINY_DEFAULTS = {
    "neighbor_count": 2,
    "memory_text_counts": [24],
    "parts": ["audit", "prefix-cache"],
}


def time_call(function: Callable, *arguments, **keywords) -> float:
    start_time = time.monotonic()
    function(*arguments, **keywords)
    return time.monotonic() - start_time


def run_forward_passes(models, tokenizer, texts, batch_size: int, *, use_onednn=False) -> None:
    """Compute only the logits of `texts`, in batches sorted by length."""
    sorted_texts = sorted(texts, key=lambda text: len(tokenizer(text).input_ids))
    matmul_context = (
        use_onednn_matmul(models[0].device, models[0].parameters()) if use_onednn else nullcontext()
    )
    with torch.inference_mode(), matmul_context:
        for start in range(0, len(sorted_texts), batch_size):
            batch = sorted_texts[start : start + batch_size]
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            for model in models:
                model(**inputs.to(model.device), use_cache=False).logits[0, 0, 0].item()


def measure_audit(cases: TextCases, _arguments: Namespace) -> None:
    model, tokenizer = load_model(cases.get_tuned_model(MODEL_NAME))
    base_model, _ = load_model(cases.get_base_model(MODEL_NAME))
    sets = [texts[:250] for texts in cases.load_wikitext_sets()]
    texts = sets[0] + sets[1]
    time_passes = partial(time_call, run_forward_passes, [model, base_model], tokenizer)
    batch_size = min((1, 4, 16), key=partial(time_passes, texts[:32]))
    plain_seconds = time_passes(texts, batch_size)
    onednn_seconds = time_passes(texts, batch_size, use_onednn=True)
    with tempfile.TemporaryDirectory() as directory:
        run_audit = partial(
            leakmeter.audit, (model, tokenizer), *sets, reference=base_model, out=directory
        )
        audit_seconds, forward_calls = time_call(run_audit), []
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: forward_calls.append(1))
        cached_seconds = time_call(run_audit)
    print(
        f"Forward passes in batches of {batch_size}: {plain_seconds:.1f} s; "
        f"with oneDNN: {onednn_seconds:.1f} s\n"
        f"Audit and report: {audit_seconds:.1f} s, {audit_seconds / plain_seconds:.2f} and "
        f"{audit_seconds / onednn_seconds:.2f} times those\n"
        f"Cached audit: {cached_seconds:.1f} s, {len(forward_calls)} forward passes"
    )


def measure_prefix_cache(cases: TextCases, arguments: Namespace) -> None:
    model = LocalLanguageModel(*load_model(cases.get_base_model(MODEL_NAME)), MODEL_NAME)
    members, non_members = cases.load_wikitext_sets()
    passages = [Passage.from_text(text) for text in members[:40]]
    prefix, auxiliary_models = "\n".join(non_members[:10]) + "\n", AuxiliaryModels()
    # Each group is a list of variants and the passage with which they share a prefix.
    groups_by_attack = {
        "recall": [([passage.prepend_text(prefix) for passage in passages], Passage(prefix, ()))],
        "neighborhood": [
            (auxiliary_models.generate_neighbors(passage, arguments.neighbor_count), passage)
            for passage in passages[:15]
        ],
    }
    model.likelihoods(passages[:1], passages[0])  # Warm-up.
    for attack_id, groups in groups_by_attack.items():
        start_time = time.monotonic()
        expected = model.likelihoods([variant for variants, _ in groups for variant in variants])
        uncached_seconds, start_time = time.monotonic() - start_time, time.monotonic()
        actual = np.concatenate([model.likelihoods(*group) for group in groups])
        cached_seconds = time.monotonic() - start_time
        print(
            f"{attack_id}: {uncached_seconds:.1f} s uncached, {cached_seconds:.1f} s cached, "
            f"{uncached_seconds / cached_seconds:.2f}x, "
            f"maximum difference {np.abs(expected - actual).max():.0e}"
        )


def print_peak_memory(cases: TextCases, text_count: int) -> None:
    _, tokenizer = load_model(cases.get_base_model(MODEL_NAME))
    model, reference = (
        GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2)).eval() for _ in range(2)
    )
    words = " ".join(load_passages(cases.data_directory, "valid", "test")).split()
    rng = np.random.default_rng(0)
    starts = rng.choice(len(words) - PASSAGE_WORD_COUNT, text_count, replace=False)
    texts = [" ".join(words[start : start + PASSAGE_WORD_COUNT]) for start in starts]
    inputs = (model, tokenizer), texts[::2], texts[1::2]
    run_audit, start_bytes = leakmeter.audit, psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, Linux's peak resident size.
    with tempfile.TemporaryDirectory() as directory:
        seconds = time_call(run_audit, *inputs, reference=reference, out=directory, quiet=True)
    peak_bytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    gibibytes = (peak_bytes - start_bytes) / 2**30
    print(f"{text_count:,} texts: {seconds:.0f} s, {gibibytes:.2f} GiB in addition to the models")


def measure_memory(cases: TextCases, arguments: Namespace) -> None:
    """Run `print_peak_memory` in a new process for each text count."""
    command = [sys.executable, __file__, "--tiny" if cases.is_tiny else cases.data_directory]
    for text_count in arguments.memory_text_counts:
        subprocess.run([*command, "--text-count", str(text_count)], check=True)


def measure_accelerator(cases: TextCases, _arguments: Namespace) -> None:
    """Audit two models of a billion parameters. Random weights do not change the timings."""
    if (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        print("No accelerator is available.")
        return
    _, tokenizer = load_model(cases.get_base_model(MODEL_NAME))
    config = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
        num_attention_heads=32, num_key_value_heads=8,
    )  # fmt: skip
    with device:
        models = [LlamaForCausalLM(config).bfloat16().eval() for _ in range(2)]
    sets = cases.load_wikitext_sets()
    run_forward_passes(models, tokenizer, sets[0][:64], 64)  # The first call loads the kernels.
    for batch_size in (1, 64, 256):
        seconds = time_call(run_forward_passes, models, tokenizer, sets[0] + sets[1], batch_size)
        print(f"Forward passes in batches of {batch_size}: {seconds:.1f} s")
    inputs = (models[0], tokenizer), *sets
    with tempfile.TemporaryDirectory() as directory:
        for name, output_directory in (("Audit", None), ("Audit and saved report", directory)):
            start_time = time.monotonic()
            leakmeter.audit(*inputs, reference=models[1], out=output_directory)
            print(f"{name}: {time.monotonic() - start_time:.1f} s")


PARTS = {
    "audit": measure_audit,
    "prefix-cache": measure_prefix_cache,
    "memory": measure_memory,
    "accelerator": measure_accelerator,
}


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--text-count", type=int, help=argparse.SUPPRESS)
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    cases = TextCases.from_arguments(arguments)
    if arguments.text_count:
        print_peak_memory(cases, arguments.text_count)
        return
    with select_auxiliary_models(is_tiny=arguments.tiny):
        for name in arguments.parts:
            PARTS[name](cases, arguments)


if __name__ == "__main__":
    main()
