"""Forward passes over token windows, and the per-token statistics computed from them.

Next-token distributions are reduced in blocks, so that few of them are in memory at once.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from leakmeter.errors import InputError
from leakmeter.models.language.network import CausalNetwork, InferenceRunner, TokenWindow
from leakmeter.models.language.passage import Passage
from leakmeter.models.token_scores import TokenScores
from leakmeter.stats.ragged import RaggedIndex

# Logits are computed in blocks large enough for a fast matrix product, and reduced in chunks that
# fit in the CPU cache. Below 32 MiB, the allocator reuses a block instead of mapping new pages.
# On an accelerator, both should be large.
LOGIT_BLOCK_ELEMENTS_BY_DEVICE = {"cpu": 7 * 2**20, "other": 2**26}
REDUCTION_CHUNK_ELEMENTS_BY_DEVICE = {"cpu": 2**20, "other": 2**26}
# Relative to the largest logit. Below it, exp would return subnormal numbers, which are slow.
MIN_SHIFTED_LOGIT = -60.0
MIN_LOG_PROB = -1e4

MAX_HIDDEN_STATE_LAYERS = 8
MAX_ATTENTION_TOKENS = 256


def compute_token_log_probs(
    network: CausalNetwork, hidden: torch.Tensor, ids: np.ndarray
) -> torch.Tensor:
    """Return the log-probability of each of `ids`, given the row of `hidden` that predicts it."""
    block_rows, chunk_rows = _get_chunk_row_counts(hidden.device, network.vocabulary_size)
    block_count = max(1, math.ceil(len(ids) / block_rows))
    id_blocks = network.to_input_tensor(ids)[:, None].tensor_split(block_count)
    log_probs = [
        logits.log_softmax(1).gather(1, chunk_ids)[:, 0]
        for states, block_ids in zip(hidden.tensor_split(block_count), id_blocks, strict=True)
        for logits, chunk_ids in zip(
            network.compute_logits(states).split(chunk_rows),
            block_ids.split(chunk_rows),
            strict=True,
        )
    ]
    return torch.cat(log_probs).clamp(min=MIN_LOG_PROB)


def compute_distribution_statistics(
    networks: Sequence[CausalNetwork], hidden: Sequence[torch.Tensor], token_ids: np.ndarray
) -> list[dict[str, torch.Tensor]]:
    """Compute the per-token statistics of `TokenScores` for a model and an optional reference.

    Args:
        networks: The model, and then the reference if there is one.
        hidden: For each network, the hidden states that predict the scored tokens.
        token_ids: The scored tokens.

    Returns:
        For each model, its statistics by name. With a reference, the first has "divergence".
    """
    block_rows, chunk_rows = _get_chunk_row_counts(hidden[0].device, networks[0].vocabulary_size)
    sums: list[dict[str, list[torch.Tensor]]] = [defaultdict(list) for _ in networks]
    cross_terms = []
    for start in range(0, len(token_ids), block_rows):
        rows = slice(start, start + block_rows)
        blocks = [
            network.compute_logits(states[rows])
            for network, states in zip(networks, hidden, strict=True)
        ]
        device = blocks[0].device
        for model_sums, logits, network in zip(sums, blocks, networks, strict=True):
            ids = network.to_input_tensor(token_ids[rows, None])
            model_sums["token_logit"].append(logits.gather(1, ids)[:, 0].to(device))
        blocks = [logits.to(device) for logits in blocks]
        for chunks in zip(*(logits.split(chunk_rows) for logits in blocks), strict=True):
            for model_sums, logits in zip(sums, chunks, strict=True):
                weights = _accumulate_sums(logits, model_sums)
            if len(chunks) > 1:  # `weights` are the reference's, and `chunks` are now shifted.
                width = min(chunk.shape[1] for chunk in chunks)
                cross_terms.append(torch.linalg.vecdot(weights[:, :width], chunks[0][:, :width]))
    totals = [
        {name: torch.cat(values) for name, values in model_sums.items()} for model_sums in sums
    ]
    statistics = [_compute_statistics_from_sums(**model_totals) for model_totals in totals]
    if len(totals) > 1:
        expected_log_p = torch.cat(cross_terms) / totals[1]["exp_sum"] + statistics[0]["best"]
        statistics[0]["divergence"] = statistics[1]["mean"] - expected_log_p
    return statistics


def aggregate_window_log_probs(
    windows: Sequence[TokenWindow],
    log_probs: Sequence[np.ndarray],
    passage_count: int,
    *,
    return_sum: bool = False,
) -> np.ndarray:
    """Combine the log-probabilities of each passage's windows.

    Args:
        windows: The windows of all passages.
        log_probs: The log-probabilities of each window's scored tokens.
        passage_count: The number of passages, including those without a window.
        return_sum: Whether to return the sum instead of the mean.

    Returns:
        One value per passage, or NaN for a passage with no scored token.
    """
    passage_indices = np.array([window.passage_index for window in windows], dtype=int)
    totals = np.bincount(
        passage_indices, [values.sum(dtype=float) for values in log_probs], passage_count
    )
    counts = np.bincount(passage_indices, [len(values) for values in log_probs], passage_count)
    return totals / np.where(counts > 0, 1 if return_sum else counts, np.nan)


def compute_token_scores(
    models: Sequence[InferenceRunner], passages: Sequence[Passage]
) -> list[TokenScores]:
    """Return each model's `TokenScores`, from one pass over the first model's tokenization."""
    windows = models[0].build_windows(passages)
    if not windows:
        return [TokenScores({"counts": np.zeros(len(passages), dtype=int)})] * len(models)
    networks = [model.network for model in models]

    def run_batch(indices: list[int]) -> list[list[dict[str, np.ndarray]]]:
        batch = [windows[index] for index in indices]
        hidden, state_sums = zip(
            *(_run_forward_pass(network, batch) for network in networks), strict=True
        )
        statistics = compute_distribution_statistics(networks, hidden, _get_scored_ids(batch))
        arrays_by_model = [
            {name: _split_by_window(values, batch) for name, values in tensors.items()}
            | {"states": sums}
            for tensors, sums in zip(statistics, state_sums, strict=True)
        ]
        return [
            [{name: values[row] for name, values in arrays.items()} for arrays in arrays_by_model]
            for row in range(len(batch))
        ]

    results = models[0].run_in_batches([len(window.token_ids) for window in windows], run_batch)
    return [_merge_windows(windows, arrays, len(passages)) for arrays in zip(*results, strict=True)]


def compute_window_log_probs(
    model: InferenceRunner, windows: Sequence[TokenWindow], noise_scale: float = 0, seed: int = 0
) -> list[np.ndarray]:
    """Compute the log-probabilities of each window's scored tokens.

    Args:
        model: The model.
        windows: The windows to score.
        noise_scale: The standard deviation of Gaussian noise on the input embeddings, relative to
            their root mean square. 0 adds none.
        seed: The seed of the noise.

    Returns:
        One array per window.
    """
    network = model.network
    embedding_layer = network.module.get_input_embeddings()

    def run_batch(indices: list[int]) -> list[np.ndarray]:
        batch = [windows[index] for index in indices]

        def add_noise(_layer: Any, _ids: Any, embeddings: torch.Tensor) -> torch.Tensor:
            for row, window in zip(embeddings, batch, strict=True):
                unpadded = row[: len(window.token_ids) - 1]
                # Seeded by the text, so that its noise does not depend on its batch.
                rng = np.random.default_rng([seed, zlib.crc32(window.token_ids.tobytes())])
                noise = torch.from_numpy(rng.standard_normal(unpadded.shape, dtype=np.float32))
                unpadded += (
                    noise.to(unpadded) * noise_scale * unpadded.float().square().mean().sqrt()
                )
            return embeddings

        with embedding_layer.register_forward_hook(add_noise if noise_scale else lambda *_: None):
            hidden, _ = network.compute_hidden_states(
                network.pad_batch([window.token_ids[:-1] for window in batch])
            )
        log_probs = compute_token_log_probs(
            network, _select_predicting_states(hidden, batch), _get_scored_ids(batch)
        )
        return _split_by_window(log_probs, batch)

    return model.run_in_batches([len(window.token_ids) for window in windows], run_batch)


def compute_attention_statistics(
    model: InferenceRunner, passages: Sequence[Passage]
) -> list[np.ndarray]:
    """Return the mean, median, 5th and 95th percentile of each head's concentration, per passage.

    Concentration is the sum of a log a over a row of attention weights, divided by log n. A uniform
    row of n weights has the sum -log n, so the result does not depend on the row's length.
    """
    network, windows = model.network, model.build_windows(passages)
    window_counts = np.bincount([window.passage_index for window in windows])
    windows = [
        _truncate_for_attention(windows[index]) for index in RaggedIndex(window_counts).starts
    ]

    def run_batch(indices: list[int]) -> list[np.ndarray]:
        ids = network.pad_batch([windows[index].token_ids for index in indices])
        layers = network.compute_hidden_states(ids, output_attentions=True)[1].attentions
        sums = torch.cat(
            [torch.xlogy(weights.float(), weights.float()).sum(-1) for weights in layers], dim=1
        )
        concentrations = (
            heads[:, windows[index].scored_indices] / np.log(windows[index].scored_indices + 1)
            for heads, index in zip(sums.cpu().numpy()[..., -ids.shape[1] :], indices, strict=True)
        )
        return [
            np.append(values.mean(axis=1), np.percentile(values, (50, 5, 95), axis=1))
            for values in concentrations
        ]

    previous_implementation = network.module.config._attn_implementation
    network.module.set_attn_implementation("eager")  # Fused kernels return no weights.
    try:
        return model.run_in_batches([len(window.token_ids) for window in windows], run_batch)
    finally:
        network.module.set_attn_implementation(previous_implementation)


def _get_chunk_row_counts(device: torch.device, vocabulary_size: int) -> list[int]:
    """Return the number of rows in a block of logits, and in a chunk of its reduction."""
    return [
        max(1, element_counts.get(device.type, element_counts["other"]) // vocabulary_size)
        for element_counts in (LOGIT_BLOCK_ELEMENTS_BY_DEVICE, REDUCTION_CHUNK_ELEMENTS_BY_DEVICE)
    ]


def _accumulate_sums(logits: torch.Tensor, sums: dict[str, list[torch.Tensor]]) -> torch.Tensor:
    """Shift `logits` in place to a maximum of 0, append their sums, and return exp(logits)."""
    max_logit = logits.amax(1, keepdim=True)
    weights = logits.sub_(max_logit).clamp_(min=MIN_SHIFTED_LOGIT).mul(0.5).exp_()
    sums["max_logit"].append(max_logit[:, 0])
    sums["sqrt_exp_sum"].append(weights.sum(1))
    sums["exp_sum"].append(weights.square_().sum(1))
    weighted_logits = weights * logits
    sums["first_moment"].append(weighted_logits.sum(1))
    sums["second_moment"].append(weighted_logits.mul_(logits).sum(1))
    return weights


def _compute_statistics_from_sums(
    token_logit: torch.Tensor,
    max_logit: torch.Tensor,
    sqrt_exp_sum: torch.Tensor,
    exp_sum: torch.Tensor,
    first_moment: torch.Tensor,
    second_moment: torch.Tensor,
) -> dict[str, torch.Tensor]:
    max_log_p = -exp_sum.log()
    mean_logit = first_moment / exp_sum
    variance = second_moment / exp_sum - mean_logit**2
    return {
        "log_p": (token_logit - max_logit + max_log_p).clamp(min=MIN_LOG_PROB),
        "top": token_logit == max_logit,
        "best": max_log_p,
        "mean": mean_logit + max_log_p,
        "deviation": variance.clamp(min=1e-6).sqrt(),
        "renyi": 2 * sqrt_exp_sum.log() + max_log_p,
    }


def _select_predicting_states(hidden: torch.Tensor, windows: Sequence[TokenWindow]) -> torch.Tensor:
    """Return the hidden state before each scored token, concatenated over `windows`."""
    return torch.cat(
        [states[window.scored_indices - 1] for states, window in zip(hidden, windows, strict=True)]
    )


def _get_scored_ids(windows: Sequence[TokenWindow]) -> np.ndarray:
    return np.concatenate([window.token_ids[window.scored_indices] for window in windows])


def _split_by_window(values: torch.Tensor, windows: Sequence[TokenWindow]) -> list[np.ndarray]:
    if not values.isfinite().all():
        raise InputError(
            "The model's output is NaN or infinite. Try --dtype float32.", code="non-finite-output"
        )
    boundaries = np.cumsum([len(window.scored_indices) for window in windows[:-1]], dtype=int)
    return np.split(values.cpu().numpy(), boundaries)


def _run_forward_pass(
    network: CausalNetwork, batch: Sequence[TokenWindow]
) -> tuple[torch.Tensor, np.ndarray]:
    """Return the states that predict the scored tokens, and each layer's state sum over them."""
    ids = network.pad_batch([window.token_ids for window in batch])
    hidden, outputs = network.compute_hidden_states(ids, output_hidden_states=True)
    scored_mask = np.zeros((len(batch), 1, ids.shape[1]), dtype=np.float32)
    for row, window in zip(scored_mask, batch, strict=True):
        row[0, window.scored_indices] = 1
    layers = outputs.hidden_states[1:]
    layer_indices = np.linspace(0, len(layers) - 1, MAX_HIDDEN_STATE_LAYERS).round().astype(int)
    width = min(768, hidden.shape[-1])
    sums = []
    for index in np.unique(layer_indices):
        states = layers[index][:, -ids.shape[1] :].float()
        total = torch.from_numpy(scored_mask).to(states.device) @ states
        sums.append(torch.nn.functional.adaptive_avg_pool1d(total.cpu(), width))
    return _select_predicting_states(hidden, batch), torch.cat(sums, dim=1).numpy()


def _merge_windows(
    windows: Sequence[TokenWindow],
    window_arrays: Sequence[dict[str, np.ndarray]],
    passage_count: int,
) -> TokenScores:
    passage_indices = [window.passage_index for window in windows]
    window_counts = [len(window.scored_indices) for window in windows]
    counts = np.bincount(passage_indices, window_counts, passage_count).astype(int)
    states = np.zeros((passage_count, *window_arrays[0]["states"].shape), dtype=np.float32)
    for index, arrays in zip(passage_indices, window_arrays, strict=True):
        states[index] += arrays["states"] / counts[index]
    start, end = np.concatenate([window.offsets for window in windows]).T
    per_token = {
        name: np.concatenate([arrays[name] for arrays in window_arrays])
        for name in window_arrays[0]
        if name != "states"
    }
    ids = _get_scored_ids(windows).astype(np.int32)
    return TokenScores(
        per_token | {"id": ids, "start": start, "end": end, "counts": counts, "states": states}
    )


def _truncate_for_attention(window: TokenWindow) -> TokenWindow:
    """Keep the first scored tokens and some context, since attention is quadratic in length."""
    start = max(0, window.scored_indices[0] - MAX_ATTENTION_TOKENS // 2)
    scored_indices = (
        window.scored_indices[window.scored_indices < start + MAX_ATTENTION_TOKENS] - start
    )
    return replace(
        window,
        token_ids=window.token_ids[start : start + scored_indices[-1] + 1],
        scored_indices=scored_indices,
    )
