"""The signals that attacks on a language model read. Costly ones are computed on first use."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from typing import TYPE_CHECKING

import numpy as np

from leakmeter.data.dataset import RecordDataset
from leakmeter.membership.language.shards import (
    SMALL_SHARD_CHARACTERS,
    ShardRunner,
    get_passage_contents,
)
from leakmeter.membership.signals import BaseSignals
from leakmeter.models.language.auxiliary import (
    AuxiliaryModels,
    FineTuningTrainer,
    TextFunctionTrainer,
)
from leakmeter.models.language.base import LanguageModel, is_local_model
from leakmeter.models.language.passage import Passage
from leakmeter.models.token_scores import TokenScores
from leakmeter.models.training import ReferenceTrainingJob, train_reference_models
from leakmeter.runtime.cache import OutputCache
from leakmeter.stats.ragged import RaggedIndex

if TYPE_CHECKING:
    from leakmeter.models.language.local import LocalLanguageModel

DEFAULT_ENDPOINT_VOCABULARY_SIZE = 50_000
"""An endpoint does not report its vocabulary size, which only affects smoothing."""
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

DEFAULT_NEIGHBOR_COUNT = 25


@dataclass(frozen=True)
class PairedTokenScores:
    """The target's token scores, and the reference's if there is a reference."""

    target: TokenScores
    reference: TokenScores | None = None

    @classmethod
    def from_responses(
        cls,
        model: LanguageModel,
        reference: LanguageModel | None,
        passages: Sequence[Passage],
        shard_runner: ShardRunner,
    ) -> PairedTokenScores:
        """Score the spans of `passages`, in a joint pass if the models share a vocabulary."""
        if reference is not None and have_same_vocabulary(model, reference):
            return cls(*shard_runner.score_passages([model, reference], passages))
        scorers = filter(None, (model, reference))
        return cls(*(shard_runner.score_passages([scorer], passages)[0] for scorer in scorers))

    @classmethod
    def from_whole_records(
        cls,
        model: LanguageModel,
        reference: LanguageModel | None,
        passages: Sequence[Passage],
        shard_runner: ShardRunner,
    ) -> PairedTokenScores:
        """Score each whole record in one pass, and add the token mask `response`."""
        pair = cls.from_responses(
            model, reference, [passage.include_context() for passage in passages], shard_runner
        )
        return cls(*(_mark_responses(tokens, passages) for tokens in pair.token_scores))

    @property
    def token_scores(self) -> list[TokenScores]:
        """The target's scores, followed by the reference's if there are any."""
        return [self.target] if self.reference is None else [self.target, self.reference]

    @property
    def has_context(self) -> bool:
        """Whether a pair from `from_whole_records` has tokens outside the responses."""
        return not all(
            tokens["response"].all() for tokens in self.token_scores if "response" in tokens
        )

    @property
    def runs(self) -> RaggedIndex:
        """The index that groups the target's tokens by passage."""
        return self.target.runs

    @property
    def is_scored(self) -> np.ndarray:
        """Whether both models scored at least one token of each passage."""
        return np.all([tokens["counts"] > 0 for tokens in self.token_scores], axis=0)

    @cached_property
    def has_same_tokens(self) -> bool:
        """Whether over 95% of the token counts are equal. An added marker may change a few."""
        return self.reference is not None and bool(
            np.mean(self.target["counts"] == self.reference["counts"]) > 0.95
        )

    @cached_property
    def gain(self) -> np.ndarray:
        """Each token's log-probability under the target, minus that under the reference."""
        assert self.reference is not None
        return self.target["log_p"] - self.reference.align_tokens(self.target)["log_p"]

    def select_responses(self) -> PairedTokenScores:
        """Return the response tokens of a pair from `from_whole_records`."""
        if not self.has_context:
            return self
        return PairedTokenScores(
            *(tokens.select_tokens(tokens["response"]) for tokens in self.token_scores)
        )

    def select_rows(self, indices: np.ndarray) -> PairedTokenScores:
        """Return the scores of the passages at `indices`."""
        return PairedTokenScores(*(tokens.select_texts(indices) for tokens in self.token_scores))


def have_same_vocabulary(model: LanguageModel, reference: LanguageModel) -> bool:
    """Return whether both models are local and assign the same ids to tokens."""
    return (
        is_local_model(model) and is_local_model(reference) and model.shares_vocabulary(reference)
    )


def get_vocabulary_size(model: LanguageModel) -> int:
    """Return the size of the model's vocabulary, or a typical size for an endpoint."""
    return DEFAULT_ENDPOINT_VOCABULARY_SIZE if model.tokenizer is None else len(model.tokenizer)


def count_records_with_ngram(tokens: TokenScores, length: int) -> np.ndarray:
    """Return, for each token, the number of records that contain the n-gram ending at it."""
    runs, ids = tokens.runs, tokens["id"].astype(np.uint64) + np.uint64(1)
    hashes, positions = np.zeros(len(ids), dtype=np.uint64), runs.segment_positions
    for offset in range(length):
        hashes = hashes * _HASH_MULTIPLIER + np.roll(ids, offset) * (positions >= offset)
    ngram_indices = np.unique(hashes, return_inverse=True)[1]
    record_counts = np.bincount(ngram_indices, runs.mark_first_occurrences(ngram_indices))
    return record_counts.astype(int)[ngram_indices]


def aggregate_other_texts(
    runs: RaggedIndex, keys: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, per token, the shrunken mean and the count of its key's values in other texts."""
    key_ids = np.unique(keys, return_inverse=True)[1]
    key_text_ids = np.unique(key_ids << 32 | runs.segment_ids, return_inverse=True)[1]
    counts = np.bincount(key_ids)[key_ids] - np.bincount(key_text_ids)[key_text_ids]
    totals = np.bincount(key_ids, values)[key_ids] - np.bincount(key_text_ids, values)[key_text_ids]
    return totals / (counts + 2), counts


@dataclass(kw_only=True)
class TextSignals(BaseSignals):
    """The argument of every attack on a language model.

    Attributes:
        passages: The texts, rendered as in training. Of a preference pair, the chosen response.
        model: The target model.
        reference: A model that was not trained on the texts, if there is one.
        response_scores: Both models' scores of the response tokens. None if `model` only generates.
        record_scores: The scores of whole records, from the same pass. For plain texts, they equal
            `response_scores`.
        rejected_scores: The scores of the rejected responses of preference pairs.
        public_passages: Other texts from the same distribution, if `corpus` was given.
        user_trainer: Calls the user's `train` function, if that was given.
        train_cache: The cache of the outputs of the models that `user_trainer` trains.
        shadow_model_count: The number of shadow models, for attacks that train several.
        neighbor_count: The number of perturbed copies of each text.
        helpers: The auxiliary models that fill masks, embed and paraphrase.
    """

    passages: list[Passage]
    model: LanguageModel
    reference: LanguageModel | None = None
    response_scores: PairedTokenScores | None = None
    record_scores: PairedTokenScores | None = None
    rejected_scores: PairedTokenScores | None = None
    public_passages: list[Passage] | None = None
    user_trainer: TextFunctionTrainer | None = None
    train_cache: OutputCache = field(default_factory=OutputCache)
    shadow_model_count: int = 8
    neighbor_count: int = DEFAULT_NEIGHBOR_COUNT
    helpers: AuxiliaryModels = field(default_factory=AuxiliaryModels)
    _neighbors_by_row: dict[int, list[Passage]] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.passages)

    @property
    def local_model(self) -> LocalLanguageModel:
        """`model`, for attacks that declare `Need.WEIGHTS`."""
        assert is_local_model(self.model)
        return self.model

    @property
    def pair(self) -> PairedTokenScores:
        """`response_scores`, for attacks that declare `Need.LOG_PROBS`."""
        assert self.response_scores is not None
        return self.response_scores

    @property
    def record_pair(self) -> PairedTokenScores:
        """Like `pair`, but including prompts, tool results and other fields."""
        return self.record_scores or self.pair

    @property
    def tokens(self) -> TokenScores:
        """The target's scores of the response tokens."""
        return self.pair.target

    @cached_property
    def scored_bytes(self) -> list[bytes]:
        """The scored spans of each text, concatenated and encoded as UTF-8."""
        return [
            "".join(passage.text[start:end] for start, end in passage.spans).encode()
            for passage in self.passages
        ]

    @cached_property
    def byte_counts(self) -> np.ndarray:
        """The length of each item of `scored_bytes`."""
        return np.array([len(text) for text in self.scored_bytes])

    @cached_property
    def compressed_byte_counts(self) -> np.ndarray:
        """The length of each item of `scored_bytes` after zlib compression."""
        return np.array([len(zlib.compress(text)) for text in self.scored_bytes])

    @cached_property
    def neighbor_likelihood_gaps(self) -> np.ndarray:
        """Each text's mean log-probability minus each neighbor's, with a row per text."""

        def compute_gaps(row: int) -> np.ndarray:
            return self.tokens.mean_log_probs[row] - self.compute_variant_likelihoods(
                self.get_neighbors(row), np.array([row]), self.passages[row]
            )

        return self.cached(
            "Scoring neighbors",
            lambda rows: np.stack([compute_gaps(row) for row in rows]),
            self.neighbor_count,
            helpers=["mask"],
        )

    def cached(
        self,
        title: str,
        compute: Callable[[np.ndarray], np.ndarray],
        *settings: object,
        shard_characters: int = SMALL_SHARD_CHARACTERS,
        helpers: Sequence[str] = (),
    ) -> np.ndarray:
        """Apply `compute` to all texts in shards, locally or on a cluster, and cache the results.

        Args:
            title: The label of the progress bar, and part of the cache key.
            compute: Takes the row indices of a shard, and returns an array with a row for each.
            *settings: Whatever else determines the result, for the cache key.
            shard_characters: The approximate number of characters in a shard.
            helpers: The roles of the auxiliary models that `compute` uses. A cluster worker
                receives no others.

        Returns:
            The concatenated results, in the order of `passages`.
        """
        scores = self.response_scores, self.record_scores, self.rejected_scores
        for shared_object in (self.passages, *scores, self.public_passages):
            self.executor.share_object(shared_object)
        for role in helpers if self.executor.is_remote else ():
            self.helpers.preload_model(role)
        shard_runner = ShardRunner(self.create_job_runner(self.cache), self.model, self.reference)
        shards = shard_runner.run_shards(
            title,
            [self._cache_key, settings],
            self.passages,
            lambda rows: {"values": compute(rows)},
            shard_characters,
        )
        return np.concatenate([shard["values"] for shard in shards])

    def compute_shadow_likelihoods(self, train_masks: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Train a shadow model for each mask, and return its mean log-probability of each text."""
        job = ReferenceTrainingJob(
            self.user_trainer or self._fine_tuning_trainer,
            RecordDataset.from_records(self.passages),
            partial(_compute_likelihoods, self.passages),
            shared_objects=[self.passages],
        )
        contents = get_passage_contents(self.passages, range(len(self)))
        key = ascii([self._cache_key, contents, [mask.tobytes() for mask in train_masks]])
        cache = self.train_cache if self.user_trainer else self.cache
        result = train_reference_models(
            job,
            train_masks,
            self.seed,
            self.create_job_runner(cache.with_namespace(sha256(key.encode()).hexdigest()[:32])),
            model_description="shadow",
            tolerate_failures=False,
        )
        return [outputs["values"] for outputs in result.outputs]

    def compute_variant_likelihoods(
        self, variants: Sequence[Passage], rows: np.ndarray, shared_prefix: Passage | None = None
    ) -> np.ndarray:
        """Return the target's mean log-probability of modified texts.

        Args:
            variants: The modified texts. One with no scored token gets its original's value.
            rows: The index of each variant's original, or one index for all of them.
            shared_prefix: A passage whose common prefix with `variants` may be evaluated once.
        """
        likelihoods = self.model.likelihoods(variants, shared_prefix)
        return np.where(np.isnan(likelihoods), self.tokens.mean_log_probs[rows], likelihoods)

    def get_neighbors(self, row: int) -> list[Passage]:
        """Return the perturbed copies of the text at `row`. All attacks get the same ones."""
        if row not in self._neighbors_by_row:
            self._neighbors_by_row[row] = self.helpers.generate_neighbors(
                self.passages[row], self.neighbor_count
            )
        return self._neighbors_by_row[row]

    def fine_tune_reference(self, passages: Sequence[Passage], seed: int) -> LanguageModel:
        """Return a copy of the reference that is fine-tuned on `passages` for two epochs."""
        dataset = RecordDataset.from_records(passages)
        return self._fine_tuning_trainer.train_model(dataset, seed=seed, thread_count=None)

    @property
    def _fine_tuning_trainer(self) -> FineTuningTrainer:
        assert is_local_model(self.reference)
        return FineTuningTrainer(self.reference)

    @property
    def _cache_key(self) -> list[object]:
        fingerprints = [model.fingerprint for model in (self.model, self.reference) if model]
        return [self.seed, fingerprints, self.helpers.model_names]


def _mark_responses(tokens: TokenScores, passages: Sequence[Passage]) -> TokenScores:
    is_response = np.ones(tokens["counts"].sum(), dtype=bool)
    for index, passage in enumerate(passages):
        if passage.context_spans and tokens["counts"][index]:
            span = tokens.runs.get_slice(index)
            mask = passage.compute_scored_mask(tokens["start"][span], tokens["end"][span])
            # If the response has no scored token, the rest of the record must still be audited.
            is_response[span] = mask if mask.any() else True
    return TokenScores(tokens.arrays | {"response": is_response})


def _compute_likelihoods(
    passages: Sequence[Passage], model: LanguageModel
) -> dict[str, np.ndarray]:
    return {"values": model.likelihoods(passages)}
