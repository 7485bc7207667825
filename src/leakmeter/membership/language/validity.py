"""The validity checks of a language model. Only `stable-outputs` makes further queries."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from scipy.stats import sem

from leakmeter.core.result import (
    ValidityCheck,
    ValidityCheckId,
    VerdictReason,
    fail_model_fit,
    fail_training_set,
)
from leakmeter.data.texts.messages import MEDIA_COUNT_KEY
from leakmeter.errors import format_count_with_noun, format_name_list
from leakmeter.membership.language.inputs import LanguageAuditInputs
from leakmeter.membership.language.signals import (
    PairedTokenScores,
    aggregate_other_texts,
    count_records_with_ngram,
    get_vocabulary_size,
)
from leakmeter.membership.language.stability import check_language_model_stability
from leakmeter.membership.validity import has_better_member_fit
from leakmeter.models.token_scores import TokenScores

UNIGRAM_MARGIN_NATS = 0.5
"""Per token. On uniformly random text, even a perfect model only equals a unigram model."""
MAX_UNKNOWN_TOKEN_FRACTION = 0.05
MIN_MEAN_GAIN_NATS = 0.002
"""Per token. Rounding alone can give a copy of the reference a smaller gain."""
MAX_OVERCONFIDENCE = 0.1
MAX_PREDICTED_SPECIFIC_TOKEN_FRACTION = 0.5
MIN_SPECIFIC_TOKEN_COUNT = 100
MIN_MEAN_Z_SCORE = 3

_INPUT_MISMATCH_REMEDY = (
    "Check that the model is the fine-tuned one, that --members holds its training records as "
    "training read them, and that the tokenizer and --template are those of training."
)
_CHAT_TEMPLATE_REMEDY = "Give the tokenizer whose chat template training used as --tokenizer."


def run_language_model_checks(inputs: LanguageAuditInputs) -> list[ValidityCheck]:
    """Return the parts of the validity checks that an audit and a memorization test share."""
    return [
        check_language_model_fit(inputs),
        *check_language_model_stability(inputs),
        *check_language_training_set(inputs),
        *check_language_content_coverage(inputs),
    ]


def check_language_model_fit(inputs: LanguageAuditInputs) -> ValidityCheck:
    """Check that the model predicts the members' responses as well as a unigram model does.

    If no record is a known member, all records are used.
    """
    check_id = ValidityCheckId.MODEL_FIT
    if inputs.response_scores is None or inputs.record_scores is None:
        return ValidityCheck.create_not_applicable(
            check_id, "the server gives no log-probabilities", "the server runs the right model"
        )
    tokens, record_tokens = inputs.response_scores.target, inputs.record_scores.target
    is_tested = inputs.dataset.is_member[tokens.runs.segment_ids] | ~inputs.dataset.is_member.any()
    loss = -tokens["log_p"][is_tested].mean()
    unigram_log_probs = estimate_unigram_log_probs(tokens, get_vocabulary_size(inputs.model))
    unigram_loss = -unigram_log_probs[is_tested].mean()
    unknown_token_id = getattr(inputs.model.tokenizer, "unk_token_id", None)
    unknown_fraction = np.mean(record_tokens["id"] == unknown_token_id)
    measured = (
        f"the loss on the members is {loss:.2f} nats per token, against {unigram_loss:.2f} for "
        "token frequencies alone"
    )
    if unknown_fraction > MAX_UNKNOWN_TOKEN_FRACTION:
        measured = f"the tokenizer maps {unknown_fraction:.0%} of the tokens to its unknown token"
    elif not np.ptp(record_tokens["log_p"]):
        measured = "every token has the same log-probability"
    elif loss <= unigram_loss + UNIGRAM_MARGIN_NATS:
        return ValidityCheck.create_passed(check_id, measured)
    return fail_model_fit(measured, _INPUT_MISMATCH_REMEDY)


def check_language_training_set(inputs: LanguageAuditInputs) -> list[ValidityCheck]:
    """Check that the model was trained on records like the members, and not on the non-members.

    A model that memorized no individual record looks the same whichever set it was trained on,
    so that remains an assumption.
    """
    check_id = ValidityCheckId.TRAINING_SET
    assumption = "the model was trained on the members, and not on the non-members"
    responses, records = inputs.response_scores, inputs.record_scores
    if responses is None or records is None or not inputs.dataset.is_member.any():
        return [
            ValidityCheck.create_not_applicable(
                check_id, "there are no log-probabilities of known members", assumption
            )
        ]
    checks = [
        ValidityCheck.create_not_applicable(check_id, "no test of it applies", assumption),
        _check_member_gain(responses, records, inputs.rejected_scores, inputs.dataset.is_member),
        # Preference tuning does not maximize likelihood, so it need not be calibrated.
        None if inputs.rejected_scores else _check_calibration(responses, inputs.dataset.is_member),
        _check_non_member_predictions(records, inputs.dataset.is_non_member),
    ]
    return [check for check in checks if check is not None]


def check_language_content_coverage(inputs: LanguageAuditInputs) -> list[ValidityCheck]:
    """Check that all of each record was scored, in the format that training used."""
    check_id = ValidityCheckId.CONTENT_COVERAGE
    assumptions = []
    if any(split.unused_columns for split in inputs.corpus.splits.values()):
        assumptions.append("training read none of the ignored columns")
    if any(text.fields for text in inputs.texts) and inputs.config.template is None:
        assumptions.append("leakage from the other text fields is detectable in the scored order")
    return [
        ValidityCheck.create_passed(check_id, "every turn and text field was scored", *assumptions),
        *(
            ValidityCheck.create_failed(check_id, VerdictReason.UNSCORED_CONTENT, measured, remedy)
            for measured, remedy in _find_unscored_content(inputs)
        ),
        *_check_template(inputs),
    ]


def check_language_reference(inputs: LanguageAuditInputs) -> ValidityCheck:
    """Check that a reference exists and was not trained on the members.

    Without such a reference, the attacks miss most of a leak.
    """
    records, responses = inputs.record_scores, inputs.response_scores
    if records is None or records.reference is None:
        return ValidityCheck.create_failed(
            ValidityCheckId.ATTACK_COVERAGE,
            VerdictReason.NO_REFERENCE,
            "the attacks that compare log-probabilities with a reference did not run",
            "Audit the weights, or a server such as vLLM that scores given text."
            if records is None
            else "Pass --reference: the model from before fine-tuning.",
        )
    outcomes = {
        has_better_member_fit(inputs.dataset, pair.reference.mean_log_probs)
        for pair in (records, responses)
        if pair and pair.reference
    }
    if True in outcomes:
        return fail_training_set(
            "the reference fits the members better than the non-members",
            "Give a --reference that never saw the members, and non-members of the same kind.",
        )
    check_id = ValidityCheckId.TRAINING_SET
    assumption = "the reference never saw the members"
    if None in outcomes:
        return ValidityCheck.create_not_applicable(
            check_id, "testing the reference needs both members and non-members", assumption
        )
    return ValidityCheck.create_passed(
        check_id, "the reference fits the members no better than the non-members", assumption
    )


def estimate_unigram_log_probs(tokens: TokenScores, vocabulary_size: int) -> np.ndarray:
    """Return each token's log-probability under the Witten-Bell counts of the other records."""
    ids, runs = tokens["id"], tokens.runs
    type_count = len(np.unique(ids))
    _, other_counts = aggregate_other_texts(runs, ids, tokens["log_p"])
    other_totals = len(ids) - runs.lengths[runs.segment_ids]
    return np.log((other_counts + type_count / vocabulary_size) / (other_totals + type_count))


def is_mean_above(values: np.ndarray, threshold: float) -> bool:
    """Return whether the mean exceeds `threshold` by `MIN_MEAN_Z_SCORE` standard errors."""
    return len(values) > 1 and bool(values.mean() - MIN_MEAN_Z_SCORE * sem(values) > threshold)


def _check_member_gain(
    responses: PairedTokenScores,
    records: PairedTokenScores,
    rejected: PairedTokenScores | None,
    is_member: np.ndarray,
) -> ValidityCheck | None:
    """Check that fine-tuning raised the members' likelihood, or their reward margin."""
    if not responses.has_same_tokens:  # An unrelated reference may be the better model of the two.
        return None
    gains = [pair.runs.mean(pair.gain)[is_member] for pair in (responses, records)]
    if rejected is not None:
        gains.append(gains[0] - rejected.runs.mean(rejected.gain)[is_member])
    if significant_gains := [gain for gain in gains if is_mean_above(gain, MIN_MEAN_GAIN_NATS)]:
        return ValidityCheck.create_passed(
            ValidityCheckId.TRAINING_SET,
            f"the model gains {significant_gains[0].mean():.3f} nats per token on the members "
            "over its reference",
        )
    return fail_training_set(
        "the model fits the members no better than its reference does "
        f"({gains[0].mean():+.3f} nats per token)",
        f"{_INPUT_MISMATCH_REMEDY} Give the model from before fine-tuning as --reference.",
    )


def _check_calibration(responses: PairedTokenScores, is_member: np.ndarray) -> ValidityCheck | None:
    """Check that the model is not much more overconfident on the members than the reference.

    Maximum likelihood leaves a model calibrated on its training data, however it overfits. A
    model that memorized other records, or these in another format, is overconfident on them.
    """
    if "best" not in responses.target:
        return None
    # The probability of each position's top token, minus 1 if that token is correct.
    overconfidence, *reference_overconfidence = (
        tokens.runs.mean(np.exp(tokens["best"]) - tokens["top"])[is_member]
        for tokens in responses.token_scores
        if "best" in tokens
    )
    baseline = max([0.0, *(values.mean() for values in reference_overconfidence)])
    if not is_mean_above(overconfidence, baseline + MAX_OVERCONFIDENCE):
        return ValidityCheck.create_passed(
            ValidityCheckId.TRAINING_SET,
            "its top-token confidence on the members differs from its accuracy by "
            f"{overconfidence.mean():+.2f}",
        )
    return fail_training_set(
        f"the model's top-token confidence on the members is {overconfidence.mean():.2f} above its "
        "accuracy, as if it had memorized other records, or these in another format",
        _INPUT_MISMATCH_REMEDY,
    )


def _check_non_member_predictions(
    records: PairedTokenScores, is_non_member: np.ndarray
) -> ValidityCheck | None:
    """Check that the model cannot predict the tokens that are specific to a non-member.

    A token is specific if no other record has its 4-gram, it cannot be copied from earlier in
    the record, and its probability under the reference is below 0.1.
    """
    if records.reference is None:
        return None
    tokens = records.target
    is_specific = (
        is_non_member[tokens.runs.segment_ids]
        & (tokens["log_p"] - records.gain < np.log(0.1))
        & tokens.runs.mark_first_occurrences(tokens["id"])
        & (count_records_with_ngram(tokens, 4) == 1)
    )
    fractions = [
        np.mean(tokens["log_p"][mask] > np.log(0.5))
        # Training may have computed the loss on the responses only.
        for mask in (is_specific, is_specific & tokens["response"])
        if mask.sum() >= MIN_SPECIFIC_TOKEN_COUNT
    ]
    if not fractions:
        return None
    measured = f"the model predicts {max(fractions):.0%} of the tokens specific to a non-member"
    if max(fractions) <= MAX_PREDICTED_SPECIFIC_TOKEN_FRACTION:
        return ValidityCheck.create_passed(ValidityCheckId.TRAINING_SET, measured)
    return fail_training_set(
        f"{measured}, as if it had been trained on both sets",
        "Give non-members that training never read. If the responses follow from their prompts, "
        "give a --reference that was tuned for the same task on other records.",
    )


def _find_unscored_content(inputs: LanguageAuditInputs) -> Iterator[tuple[str, str]]:
    """Yield a description and a remedy for each kind of content that was not scored."""
    key_sets = [passage.dropped_keys for passages in inputs.passage_sets for passage in passages]
    if dropped_counts := Counter(key for keys in key_sets for key in sorted(keys)):
        yield (
            f"the template omits {format_name_list(dropped_counts, 3)} from "
            f"{format_count_with_noun(sum(map(bool, key_sets)), 'text')}",
            f"{_CHAT_TEMPLATE_REMEDY} If training omitted that content too, remove it from the "
            "records.",
        )
    if any(text.rejected for text in inputs.texts) and not inputs.has_preference_pairs:
        yield (
            "rejected responses were not scored, since not all records are preference pairs",
            "Audit the preference pairs and the other records separately.",
        )
    if field_names := inputs.corpus.unscored_fields:
        yield (
            f"the members' text in {format_name_list(field_names, 3)} was not scored: "
            "another input lacks it",
            "Give every input the same columns, or remove those that training never read.",
        )
    chats = (text.messages for text in inputs.texts if text.chat and MEDIA_COUNT_KEY in text.chat)
    if media_count := sum(any(MEDIA_COUNT_KEY in message for message in chat) for chat in chats):
        yield (
            f"the parts that are not text in {format_count_with_noun(media_count, 'record')} "
            "were not scored",
            "Audit images as pairs of an image and a text. If training never read those parts, "
            "remove them from the records.",
        )


def _check_template(inputs: LanguageAuditInputs) -> Iterator[ValidityCheck]:
    """Check that the user gave the template, or that the records are chats with a chat template."""
    if inputs.prompt_template is None:
        return
    check_id, reason = ValidityCheckId.CONTENT_COVERAGE, VerdictReason.GUESSED_TEMPLATE
    if inputs.template.is_guessed:
        yield ValidityCheck.create_failed(
            check_id, reason, "the chat template is unknown", _CHAT_TEMPLATE_REMEDY
        )
    elif inputs.config.template is not None or any(text.chat for text in inputs.texts):
        source = "the tokenizer's" if inputs.config.template is None else "the one given"
        yield ValidityCheck.create_passed(
            check_id,
            f"the template is {source}",
            "training used the prompt template that was scored, and no other",
        )
    else:
        # A model also predicts well under a merely similar template, but leaks less under it.
        escaped_template = inputs.prompt_template.replace("\n", "\\n")
        yield ValidityCheck.create_failed(
            check_id,
            reason,
            "the prompt template is a guess",
            "Give the prompt template that training used as --template. If the guess is right, "
            f'that is --template "{escaped_template}".',
        )
