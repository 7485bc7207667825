"""Testing whether a model generates the scored span of a passage, given the text before it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from leakmeter.membership.language.shards import ShardRunner
from leakmeter.membership.language.signals import count_records_with_ngram
from leakmeter.models.language.base import LanguageModel, SamplingConfig
from leakmeter.models.language.passage import Passage
from leakmeter.models.token_scores import TokenScores
from leakmeter.stats.ragged import RaggedIndex

PREFIX_TOKEN_COUNT = SUFFIX_TOKEN_COUNT = 50
MIN_SUFFIX_TOKENS = 10
WORDS_PER_TOKEN = 0.8
GENERATION_MARGIN_TOKENS = 24
BOILERPLATE_NGRAM_LENGTH = 4
BOILERPLATE_FRACTION = 0.02
MIN_BOILERPLATE_RECORDS = 10


@dataclass(frozen=True)
class ReproductionResult:
    """Whether a model reproduces some spans of text. Each array has an entry per span.

    Attributes:
        is_tested: Whether the span is long enough to test.
        is_verbatim: Whether greedy decoding generates it exactly.
        log_p: Its log-probability at temperature 1, if the model gives log-probabilities.
    """

    is_tested: np.ndarray
    is_verbatim: np.ndarray
    log_p: np.ndarray | None = None

    @classmethod
    def from_token_scores(
        cls, tokens: TokenScores, token_mask: np.ndarray, min_token_count: int
    ) -> ReproductionResult:
        """Test a span of each text. Greedy decoding generates it if every token is the top one.

        Args:
            tokens: The scores of the texts' tokens.
            token_mask: True for the tokens of the spans.
            min_token_count: The length below which a span is not tested.
        """
        if not tokens["counts"].any():
            return cls(tokens["counts"] > 0, tokens["counts"] > 0, np.zeros(len(tokens["counts"])))
        is_tested = tokens.runs.sum(token_mask) >= min_token_count
        is_verbatim = is_tested & (tokens.runs.sum(token_mask & ~tokens["top"]) == 0)
        return cls(is_tested, is_verbatim, tokens.runs.sum(tokens["log_p"] * token_mask))

    def merge_spans(self, first_indices: np.ndarray) -> ReproductionResult:
        """Return the maximum over each group of consecutive spans, given each group's start."""
        log_p = self._tested_log_p
        return ReproductionResult(
            np.logical_or.reduceat(self.is_tested, first_indices),
            np.logical_or.reduceat(self.is_verbatim, first_indices),
            None if log_p is None else np.maximum.reduceat(log_p, first_indices),
        )

    def __or__(self, other: ReproductionResult) -> ReproductionResult:
        """Return the elementwise maximum of two results for the same records."""
        left, right = self._tested_log_p, other._tested_log_p
        return ReproductionResult(
            self.is_tested | other.is_tested,
            self.is_verbatim | other.is_verbatim,
            None if left is None or right is None else np.maximum(left, right),
        )

    @property
    def _tested_log_p(self) -> np.ndarray | None:
        return None if self.log_p is None else np.where(self.is_tested, self.log_p, -np.inf)


def measure_suffix_reproduction(
    tokens: TokenScores, passages: Sequence[Passage]
) -> ReproductionResult:
    """Test up to `SUFFIX_TOKEN_COUNT` tokens after each prompt.

    A text without a prompt gets its first `PREFIX_TOKEN_COUNT` tokens as the prefix, or its first
    half if that is shorter.
    """
    is_prompted = [bool(passage.response_spans) and passage.spans[0][0] > 0 for passage in passages]
    return _measure_suffixes(tokens, np.array(is_prompted))


def measure_window_reproduction(tokens: TokenScores) -> ReproductionResult:
    """Test whether any `SUFFIX_TOKEN_COUNT` consecutive tokens follow from the text before them."""
    top_counts, is_window = tokens.runs.compute_window_sums(tokens["top"], SUFFIX_TOKEN_COUNT)
    return ReproductionResult(
        tokens.runs.lengths >= SUFFIX_TOKEN_COUNT,
        tokens.runs.sum(is_window & (top_counts == SUFFIX_TOKEN_COUNT)) > 0,
    )


def measure_context_reproduction(
    tokens: TokenScores, passages: Sequence[Passage]
) -> tuple[ReproductionResult, ReproductionResult]:
    """Test each turn and field outside the responses.

    Boilerplate, such as a shared system prompt, is excluded: it is no single record's content.

    Returns:
        The results of the suffix test and of the window test, with an entry per record.
    """
    record_counts = count_records_with_ngram(tokens, BOILERPLATE_NGRAM_LENGTH)
    is_boilerplate = record_counts > _get_boilerplate_threshold(len(passages))
    context = tokens.select_tokens(~tokens["response"] & ~is_boilerplate)
    token_counts = []
    for index, passage in enumerate(passages):
        # A record without context gets one empty span.
        starts = [start for start, _ in passage.context_spans[1:]]
        span_indices = np.searchsorted(starts, context["end"][context.runs.get_slice(index)])
        token_counts.append(np.bincount(span_indices, minlength=len(starts) + 1))
    span_tokens = TokenScores(context.arrays | {"counts": np.concatenate(token_counts)})
    first_indices = RaggedIndex(np.array([len(counts) for counts in token_counts])).starts
    suffixes = _measure_suffixes(span_tokens, np.zeros(len(span_tokens.runs), dtype=bool))
    windows = measure_window_reproduction(span_tokens)
    return suffixes.merge_spans(first_indices), windows.merge_spans(first_indices)


def select_context_suffixes(passages: Sequence[Passage]) -> list[Passage]:
    """Apply `select_suffix_by_words` to each record's longest non-boilerplate turn or field."""
    counts = Counter(
        passage.text[start:end] for passage in passages for start, end in passage.context_spans
    )
    suffixes = []
    for passage in passages:
        spans = tuple(
            (start, end)
            for start, end in passage.context_spans
            if counts[passage.text[start:end]] <= _get_boilerplate_threshold(len(passages))
        )
        context = replace(passage, spans=spans, response_spans=())
        suffixes.append(select_suffix_by_words(context) if spans else context)
    return suffixes


def select_suffix_by_words(passage: Passage) -> Passage:
    """Approximate the span of `measure_suffix_reproduction` in words, for an unknown tokenizer."""
    words = passage.word_matches
    is_prompted = passage.response_spans and passage.longest_span[0]
    start = 0 if is_prompted else min(int(PREFIX_TOKEN_COUNT * WORDS_PER_TOKEN), len(words) // 2)
    suffix_words = words[start : start + int(SUFFIX_TOKEN_COUNT * WORDS_PER_TOKEN)]
    if len(suffix_words) < MIN_SUFFIX_TOKENS * WORDS_PER_TOKEN:
        return passage.restrict_scored_range(0, 0)
    return passage.restrict_scored_range(suffix_words[0].start(), suffix_words[-1].end())


def measure_reproduction(
    model: LanguageModel,
    passages: Sequence[Passage],
    shard_runner: ShardRunner,
    *,
    use_token_scores: bool,
) -> ReproductionResult:
    """Test whether `model` generates the scored span of each passage.

    Args:
        model: The model to test.
        passages: Passages with one scored span each, or none if they are not to be tested.
        shard_runner: Runs and caches the queries.
        use_token_scores: Whether to read the top tokens of one forward pass instead of generating.

    Returns:
        An entry for each passage.
    """
    if not passages:
        return ReproductionResult(np.zeros(0, dtype=bool), np.zeros(0, dtype=bool))
    if use_token_scores:
        (tokens,) = shard_runner.score_passages([model], passages)
        return ReproductionResult.from_token_scores(
            tokens, np.ones(tokens["counts"].sum(), dtype=bool), min_token_count=1
        )
    is_tested = np.array([bool(passage.spans) for passage in passages])

    def compute_shard(rows: np.ndarray) -> dict[str, np.ndarray]:
        is_verbatim = np.zeros(len(rows), dtype=bool)
        if tested_passages := [passages[row] for row in rows[is_tested[rows]]]:
            is_verbatim[is_tested[rows]] = _generate_and_match(model, tested_passages)
        return {"verbatim": is_verbatim}

    shards = shard_runner.run_shards(
        "Generating continuations", model.fingerprint, passages, compute_shard
    )
    return ReproductionResult(is_tested, np.concatenate([shard["verbatim"] for shard in shards]))


def _generate_and_match(model: LanguageModel, passages: Sequence[Passage]) -> list[bool]:
    """Return whether each greedy continuation contains the scored span, ignoring whitespace."""
    prompts = [passage.build_generation_prompt(passage.longest_span[0]) for passage in passages]
    max_length = min(max(len(passage.response) for passage in passages), 3 * SUFFIX_TOKEN_COUNT)
    continuations = model.generate(
        # A space belongs to the token after it, so a prompt must not end with one.
        [replace(prompt, text=prompt.text.rstrip(" ")) for prompt in prompts],
        SamplingConfig(max_length + GENERATION_MARGIN_TOKENS),
    )
    # The span may start anywhere, since a chat model may add a preamble.
    return [
        "".join(passage.response.split()) in "".join(continuation.split())
        for passage, (continuation,) in zip(passages, continuations, strict=True)
    ]


def _measure_suffixes(tokens: TokenScores, is_prompted: np.ndarray) -> ReproductionResult:
    runs = tokens.runs
    prefix_lengths = np.where(is_prompted, 0, np.minimum(PREFIX_TOKEN_COUNT, runs.lengths // 2))
    offsets = runs.segment_positions - prefix_lengths[runs.segment_ids]
    is_suffix = (offsets >= 0) & (offsets < SUFFIX_TOKEN_COUNT)
    return ReproductionResult.from_token_scores(tokens, is_suffix, MIN_SUFFIX_TOKENS)


def _get_boilerplate_threshold(record_count: int) -> float:
    """Return how many records may share a text before it counts as boilerplate."""
    return max(MIN_BOILERPLATE_RECORDS, BOILERPLATE_FRACTION * record_count)
