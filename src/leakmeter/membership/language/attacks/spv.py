"""SPV-MIA: probabilistic variation, calibrated with a self-prompted reference model."""

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.membership.language.attacks import text_reference_attack
from leakmeter.membership.language.shards import UNLIMITED_SHARD_CHARACTERS
from leakmeter.membership.language.signals import TextSignals
from leakmeter.models.language.base import LanguageModel, SamplingConfig
from leakmeter.models.language.passage import Passage

SPV_VARIANT_COUNT = 10
SPV_PROMPT_WORDS = 12  # About the paper's 16 tokens.
MAX_SPV_PROMPTS = 2000


@text_reference_attack(
    "spv",
    paper="Fu et al. 2024",
    needs=[Need.LOG_PROBS, Need.GENERATION, Need.OTHER_MODEL, Need.OTHER_WEIGHTS],
    assumes="a text, the model's probabilities and generations, and the base model",
    cost=(
        f"fine-tuning the reference on generated text, and {SPV_VARIANT_COUNT} more passes of "
        "each model"
    ),
    extra_queries=SPV_VARIANT_COUNT + 1,
    passes=40,
    wants=["tuning"],
)
def score_spv(signals: TextSignals) -> np.ndarray:
    """The mean token probability's margin over its variants', minus the reference's margin.

    A masked language model fills the variants' spans, where the paper uses T5.
    """

    def score_text(row: int, reference: LanguageModel) -> float:
        passage = signals.passages[row]
        variants = signals.helpers.generate_mask_filled_variants(passage, SPV_VARIANT_COUNT)
        variant_likelihoods = signals.compute_variant_likelihoods(variants, np.array([row]))
        return compute_probabilistic_variation(
            np.append(signals.tokens.mean_log_probs[row], variant_likelihoods)
        ) - compute_probabilistic_variation(reference.likelihoods([passage, *variants]))

    def compute_scores(rows: np.ndarray) -> np.ndarray:
        reference = train_self_prompted_reference(signals)
        return np.array([score_text(row, reference) for row in rows])

    return signals.cached(
        "Self-prompting a reference",
        compute_scores,
        [passage.text for passage in signals.public_passages or ()],
        shard_characters=UNLIMITED_SHARD_CHARACTERS,
        helpers=["mask"],
    )


def compute_probabilistic_variation(likelihoods: np.ndarray) -> float:
    """Return the first text's geometric mean token probability, minus the mean of the others'."""
    original, *variants = np.exp(np.nan_to_num(likelihoods, nan=likelihoods[0]))
    return float(original - np.mean(variants))


def train_self_prompted_reference(signals: TextSignals) -> LanguageModel:
    """Fine-tune the reference on the target's continuations of prefixes of public texts.

    Without `corpus`, the prefixes come from the audited texts, regardless of their membership.
    """
    passages = (signals.public_passages or signals.passages)[: min(len(signals), MAX_SPV_PROMPTS)]
    prompts = [
        passage.build_generation_prompt(
            min(passage.word_matches[:SPV_PROMPT_WORDS][-1].end(), passage.midpoint_offset)
        )
        for passage in passages
    ]
    max_tokens = min(112, int(signals.tokens["counts"].mean()))
    continuations = signals.model.generate(
        prompts, SamplingConfig(max_tokens, temperature=1, seed=signals.seed)
    )
    generated_passages = [
        Passage.from_text(continuation, prompt.text)
        for prompt, (continuation,) in zip(prompts, continuations, strict=True)
    ]
    return signals.fine_tune_reference(generated_passages, signals.seed)
