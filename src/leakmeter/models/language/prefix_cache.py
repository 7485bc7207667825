"""Scoring many windows that share a prefix, with one forward pass over that prefix.

The prefix's keys and values are cached. The remaining tokens of each window, its suffix, are packed
with other suffixes into rows. The attention mask lets a suffix attend only to itself and to its own
part of the prefix.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from leakmeter.models.language import scoring
from leakmeter.models.language.network import CausalNetwork, InferenceRunner, TokenWindow

PACKED_ROW_TOKEN_COUNT = 192  # Attention over a packed row grows with its length squared.


def compute_log_probs_with_prefix_cache(
    model: InferenceRunner, prefix_ids: np.ndarray, windows: Sequence[TokenWindow]
) -> list[np.ndarray]:
    """Compute the log-probabilities of each window's scored tokens.

    Args:
        model: A model for which `supports_prefix_cache` is true.
        prefix_ids: The tokens to cache. Each window may share any number of them.
        windows: The windows to score.

    Returns:
        One array per window.
    """
    network = model.network
    hidden, outputs = network.compute_hidden_states(
        network.to_input_tensor(prefix_ids)[None], use_cache=True
    )
    forks = np.array(
        [_find_fork_position(prefix_ids, window.token_ids) for window in windows], dtype=int
    )
    shared_indices = [
        window.scored_indices[window.scored_indices <= fork]
        for window, fork in zip(windows, forks, strict=True)
    ]
    positions = np.unique(np.concatenate([*shared_indices, [1]]))
    prefix_log_probs = np.zeros(len(prefix_ids), dtype=np.float32)
    prefix_log_probs[positions] = scoring.compute_token_log_probs(
        network, hidden[0, positions - 1], prefix_ids[positions]
    ).numpy(force=True)

    suffix_lengths = np.array([len(window.token_ids) - 1 for window in windows], dtype=int) - forks
    # Batches have equal sizes, since a small last batch would take nearly as long as a full one.
    batch_count = max(1, round(suffix_lengths.sum() / model.batch_tokens))
    batch_ids = (suffix_lengths.cumsum() - 1) * batch_count // max(1, suffix_lengths.sum())
    log_probs = []
    for batch_id in np.unique(batch_ids):
        indices = np.flatnonzero(batch_ids == batch_id).tolist()
        suffixes = _score_suffixes(
            network,
            outputs["cache"],
            len(prefix_ids),
            [windows[index] for index in indices],
            forks[indices],
        )
        log_probs += [
            np.append(prefix_log_probs[shared_indices[index]], suffix_log_probs)
            for index, suffix_log_probs in zip(indices, suffixes, strict=True)
        ]
    return log_probs


def supports_prefix_cache(model: InferenceRunner) -> bool:
    """Return whether scoring with a prefix cache reproduces ordinary scoring on a test input.

    That requires the model to honor position ids, a 4D attention mask and a cache.
    """
    config = model.network.module.config.get_text_config()
    # A short test sequence cannot detect sliding-window attention.
    if any(getattr(config, name, None) for name in ("sliding_window", "window_size")):
        return False
    prefix_ids = np.arange(3, 11)
    variants = [np.where(prefix_ids == token, 2, prefix_ids) for token in (4, 7, 9)]
    windows = [TokenWindow(0, ids, np.arange(1, 8), np.empty(0)) for ids in variants]
    try:
        cached_log_probs = compute_log_probs_with_prefix_cache(model, prefix_ids, windows)
    except RuntimeError, ValueError, TypeError, AttributeError, LookupError:
        return False
    tolerance = 5e-3 if model.network.module.dtype == torch.float32 else 0.2
    return np.allclose(
        cached_log_probs, scoring.compute_window_log_probs(model, windows), atol=tolerance
    )


def _find_fork_position(prefix_ids: np.ndarray, token_ids: np.ndarray) -> int:
    """Return the first position whose prediction the cached prefix does not provide."""
    length = min(len(prefix_ids), len(token_ids) - 1)
    return max(0, int(np.append(prefix_ids[:length] == token_ids[:length], False).argmin()) - 1)


def _pack_suffixes(lengths: Sequence[int], prefix_length: int) -> list[tuple[int, int]]:
    """Return each suffix's row and start offset, balancing the lengths of the rows."""
    # Each row needs its own copy of the cache, so a long prefix calls for long rows.
    row_count = round(sum(lengths) / max(PACKED_ROW_TOKEN_COUNT, prefix_length))
    row_lengths = [0] * max(1, min(len(lengths), row_count))
    slots = {}
    for index in np.argsort(lengths)[::-1].tolist():
        row = row_lengths.index(min(row_lengths))
        slots[index] = row, row_lengths[row]
        row_lengths[row] += lengths[index]
    return [slots[index] for index in range(len(lengths))]


def _score_suffixes(
    network: CausalNetwork,
    cache: Any,
    prefix_length: int,
    windows: Sequence[TokenWindow],
    forks: np.ndarray,
) -> list[np.ndarray]:
    """Return the log-probabilities of the scored tokens after each window's fork position."""
    suffixes = [window.token_ids[fork:-1] for window, fork in zip(windows, forks, strict=True)]
    rows, starts = np.array(_pack_suffixes([len(suffix) for suffix in suffixes], prefix_length)).T
    width = max(start + len(suffix) for start, suffix in zip(starts, suffixes, strict=True))
    # Padding has suffix id 0, and attends only to padding.
    ids, positions, suffix_ids, shared_lengths = np.zeros(
        (4, rows.max() + 1, width), dtype=np.int64
    )
    for index, (suffix, fork) in enumerate(zip(suffixes, forks, strict=True)):
        cells = rows[index], slice(starts[index], starts[index] + len(suffix))
        ids[cells], positions[cells] = suffix, fork + np.arange(len(suffix))
        suffix_ids[cells], shared_lengths[cells] = index + 1, fork
    is_visible = np.dstack(
        [
            np.arange(prefix_length) < shared_lengths[..., None],
            np.tril(suffix_ids[:, None] == suffix_ids[..., None]),
        ]
    )
    mask = torch.zeros(is_visible.shape, dtype=network.module.dtype)
    mask.masked_fill_(torch.from_numpy(~is_visible), torch.finfo(mask.dtype).min)
    cache = copy.deepcopy(cache)
    cache.batch_repeat_interleave(len(ids))
    hidden, _ = network.compute_hidden_states(
        network.to_input_tensor(ids),
        attention_mask=mask[:, None].to(network.device),
        position_ids=torch.from_numpy(positions).to(network.device),
        use_cache=True,
        cache=cache,
    )
    scored_indices = [
        window.scored_indices[window.scored_indices > fork]
        for window, fork in zip(windows, forks, strict=True)
    ]
    states = [
        hidden[row, start + indices - 1 - fork]
        for row, start, indices, fork in zip(rows, starts, scored_indices, forks, strict=True)
    ]
    scored_ids = [
        window.token_ids[indices] for window, indices in zip(windows, scored_indices, strict=True)
    ]
    log_probs = scoring.compute_token_log_probs(
        network, torch.cat(states), np.concatenate(scored_ids)
    ).numpy(force=True)
    return np.split(
        log_probs, np.cumsum([len(indices) for indices in scored_indices[:-1]], dtype=int)
    )
