"""The per-token statistics of a model, and the protocol of the models that compute them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from leakmeter.stats.ragged import RaggedIndex

PER_TEXT_ARRAY_NAMES = ("counts", "states")


@dataclass(frozen=True)
class TokenScores:
    """Per-token statistics of many texts, as flat arrays by name.

    An endpoint provides only the first four arrays, and possibly `top` and `best`. A
    vision-language model provides `log_p`.

    | Name | For each scored token |
    |---|---|
    | `id` | Its index in the vocabulary |
    | `start`, `end` | Its character offsets in the passage |
    | `log_p` | Its log-probability |
    | `top` | Whether it is the most likely token |
    | `best` | The log-probability of the most likely token |
    | `mean`, `deviation` | The mean and standard deviation of log p over the vocabulary, under p |
    | `renyi` | The Renyi entropy of order 1/2 of the next-token distribution |
    | `divergence` | KL(reference, model), if both share a vocabulary |
    | `response` | In the shared pass, whether it is part of a response |

    Two arrays have one entry per text: `counts` is its number of scored tokens, and `states` its
    mean hidden state in each probed layer.
    """

    arrays: dict[str, np.ndarray]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    @cached_property
    def runs(self) -> RaggedIndex:
        """The index that maps each text to its range of tokens."""
        return RaggedIndex(self["counts"])

    @cached_property
    def mean_log_probs(self) -> np.ndarray:
        """Each text's mean log-probability."""
        return self.runs.mean(self["log_p"])

    @classmethod
    def concatenate(cls, batches: Sequence[TokenScores]) -> TokenScores:
        """Concatenate the arrays common to `batches`. One with no tokens needs only `counts`."""
        nonempty = [batch for batch in batches if batch["counts"].any()] or batches
        names = [name for name in nonempty[0].arrays if all(name in batch for batch in nonempty)]

        def get_array(batch: TokenScores, name: str) -> np.ndarray:
            if name in batch:
                return batch[name]
            row_count = len(batch["counts"]) if name in PER_TEXT_ARRAY_NAMES else 0
            return np.zeros((row_count, *nonempty[0][name].shape[1:]), nonempty[0][name].dtype)

        return cls(
            {name: np.concatenate([get_array(batch, name) for batch in batches]) for name in names}
        )

    def select_texts(self, text_indices: np.ndarray) -> TokenScores:
        """Return the scores of the texts at `text_indices`, in that order."""
        token_indices = self.runs.get_flat_indices(text_indices)
        return TokenScores(
            {
                name: values[text_indices if name in PER_TEXT_ARRAY_NAMES else token_indices]
                for name, values in self.arrays.items()
            }
        )

    def select_tokens(self, mask: np.ndarray) -> TokenScores:
        """Return the tokens for which `mask` is true. A text may be left with none."""
        arrays = {
            name: values if name in PER_TEXT_ARRAY_NAMES else values[mask]
            for name, values in self.arrays.items()
        }
        return TokenScores(arrays | {"counts": self.runs.sum(mask).astype(int)})

    def align_tokens(self, other: TokenScores) -> TokenScores:
        """Redistribute each text's `log_p` over its token count in `other`, keeping its total."""
        if np.array_equal(self["counts"], other["counts"]):
            return self
        steps = (self.runs.lengths / other.runs.lengths)[other.runs.segment_ids]
        totals = np.append(0, self["log_p"].cumsum(dtype=float))
        before, after = (
            np.interp(
                self.runs.starts[other.runs.segment_ids] + positions * steps,
                np.arange(len(totals)),
                totals,
            )
            for positions in (other.runs.segment_positions, other.runs.segment_positions + 1)
        )
        per_text = {name: self[name] for name in PER_TEXT_ARRAY_NAMES if name in self}
        return TokenScores(per_text | {"counts": other["counts"], "log_p": after - before})


class TokenScorer[Batch](Protocol):
    """A model that assigns probabilities to given tokens, with or without an image."""

    def score_tokens(self, batch: Batch, /) -> TokenScores:
        """Compute every available statistic of each scored token.

        Args:
            batch: The texts, in the form that the model takes.

        Returns:
            The statistics, in the order of `batch`. They include at least `counts` and `log_p`.
        """
