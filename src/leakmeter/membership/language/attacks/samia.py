"""SaMIA: sampled continuations of a member overlap more with its true suffix."""

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.data.texts.record import WORD_PATTERN
from leakmeter.membership.language.attacks import text_attack
from leakmeter.membership.language.signals import TextSignals
from leakmeter.models.language.base import SamplingConfig
from leakmeter.models.language.passage import GenerationPrompt, Passage
from leakmeter.stats.text_overlap import count_shared_ngrams

SAMIA_SAMPLE_COUNT = 10
MAX_SAMIA_SUFFIX_WORDS = 64
TOKENS_PER_WORD = 1.25


@text_attack(
    "samia",
    paper="Kaneko et al. 2024",
    needs=[Need.GENERATION],
    assumes="a text, and what the model generates after its first half",
    cost=f"{SAMIA_SAMPLE_COUNT} generations for each text",
    knowledge="black",
    extra_queries=SAMIA_SAMPLE_COUNT,
    fallback=True,
    passes=20,
)
def score_samia(signals: TextSignals) -> np.ndarray:
    """The mean unigram recall of the second half, or of the response, in sampled continuations."""

    def compute_shard(rows: np.ndarray) -> np.ndarray:
        prompts, suffixes = zip(*(_split_passage(signals.passages[i]) for i in rows), strict=True)
        max_word_count = max(len(WORD_PATTERN.findall(suffix)) for suffix in suffixes)
        sampling = SamplingConfig(
            round(TOKENS_PER_WORD * max_word_count) + 1, SAMIA_SAMPLE_COUNT, 1, signals.seed
        )
        continuations = signals.model.generate(list(prompts), sampling)
        return np.array(list(map(_compute_mean_recall, suffixes, continuations, strict=True)))

    return signals.cached("Sampling continuations", compute_shard)


def compute_unigram_recall(expected: str, generated: str) -> float:
    """Return the fraction of the words of `expected` in `generated`, with clipped counts."""
    shared_count, _, expected_count = count_shared_ngrams(
        WORD_PATTERN.findall(generated.lower()), WORD_PATTERN.findall(expected.lower()), 1
    )
    return shared_count / max(1, expected_count)


def _compute_mean_recall(suffix: str, continuations: list[str]) -> float:
    """Return the mean unigram recall, with each continuation truncated to the suffix's length."""
    word_count = len(WORD_PATTERN.findall(suffix))
    texts = (" ".join(WORD_PATTERN.findall(text)[:word_count]) for text in continuations)
    return float(np.mean([compute_unigram_recall(suffix, text) for text in texts]))


def _split_passage(passage: Passage) -> tuple[GenerationPrompt, str]:
    """Return the prompt and the suffix: the response, or else the second half of the text."""
    start = passage.longest_span[0] or passage.midpoint_offset
    words = [word for word in passage.word_matches if word.start() >= start]
    end = words[:MAX_SAMIA_SUFFIX_WORDS][-1].end()
    return passage.build_generation_prompt(start), passage.text[start:end]
