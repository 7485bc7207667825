"""Detecting a language model that changed or is randomized, by repeating queries uncached."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from leakmeter.core.result import ValidityCheck, ValidityCheckId, fail_stable_outputs
from leakmeter.data.texts.record import Text
from leakmeter.errors import BudgetExhaustedError
from leakmeter.membership.language.shards import ShardRunner
from leakmeter.membership.validity import select_repeat_indices
from leakmeter.models.language.base import LanguageModel
from leakmeter.models.language.endpoint import RemoteLanguageModel
from leakmeter.models.language.passage import Passage
from leakmeter.models.token_scores import TokenScorer, TokenScores
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import ProgressReporter

if TYPE_CHECKING:
    from leakmeter.membership.language.inputs import LanguageAuditInputs

MAX_REPEAT_REQUEST_COUNT = 30
"""No further record is repeated after this many requests. A long text may need several."""
SENTINEL_COUNT = 4
MAX_SENTINEL_CHARACTERS = 400
SENTINEL_TOLERANCE_NATS = 0.02
"""Per token. It is strict, since a mismatch only discards the cache."""
MIN_STABILITY_TOLERANCE_NATS = 0.002
MAX_STABILITY_TOLERANCE_NATS = 0.15
"""Per token. Half-precision rounding depends on the batch, and stays below this."""
GAIN_TOLERANCE_FRACTION = 0.25
"""Attacks use the gain over the reference, so the tolerance is a fraction of its mean magnitude."""


def has_server_changed(server: LanguageModel, texts: Sequence[Text], cache: OutputCache) -> bool:
    """Return whether `server` scores a few sentinel texts differently than in an earlier run.

    Args:
        server: The model. Without log-probabilities, it counts as unchanged.
        texts: The texts that the sentinels are selected from.
        cache: Stores the sentinels' scores. It is cleared if they have changed.
    """
    if cache.directory is None or "log-probs" not in server.capabilities:
        return False
    sentinels = texts[:: max(1, len(texts) // SENTINEL_COUNT)][:SENTINEL_COUNT]
    passages = [Passage.from_text(str(text)[:MAX_SENTINEL_CHARACTERS]) for text in sentinels]
    log_probs = _score_log_probs(server, passages)
    sentinel_cache = cache.with_namespace(f"sentinels-{server.fingerprint[:32]}")
    cached = sentinel_cache.load(0)
    has_changed = (
        cached is not None
        and _compute_mean_difference(cached["log_p"], log_probs) > SENTINEL_TOLERANCE_NATS
    )
    if has_changed:
        cache.clear()
    if has_changed or cached is None:
        sentinel_cache.save(0, {"log_p": log_probs})
    return has_changed


def check_language_model_stability(inputs: LanguageAuditInputs) -> list[ValidityCheck]:
    """Score a few records again, one at a time, with the model and with a served reference."""
    scores = inputs.record_scores
    if scores is None:
        return [
            ValidityCheck.create_not_applicable(
                ValidityCheckId.STABLE_OUTPUTS,
                "the server gives no log-probabilities to compare",
                "the same model answered every request",
            )
        ]
    tolerance = MAX_STABILITY_TOLERANCE_NATS
    if scores.reference is not None:
        scaled_gain = GAIN_TOLERANCE_FRACTION * np.abs(scores.gain).mean()
        tolerance = float(
            np.clip(scaled_gain, MIN_STABILITY_TOLERANCE_NATS, MAX_STABILITY_TOLERANCE_NATS)
        )
    # The first pass ran in the corpus's order, not in the dataset's.
    query_order = np.argsort(inputs.dataset.records.indices, kind="stable")
    indices = query_order[select_repeat_indices(len(query_order), inputs.config.seed)]
    checks = [_check_model(inputs, inputs.model, "model", scores.target, indices, tolerance)]
    if scores.reference is not None and inputs.reference in inputs.servers:
        checks.append(
            _check_model(
                inputs, inputs.reference, "reference", scores.reference, indices, tolerance
            )
        )
    return checks


def _check_model(
    inputs: LanguageAuditInputs,
    model: LanguageModel,
    role: str,
    original_scores: TokenScores,
    indices: np.ndarray,
    tolerance: float,
) -> ValidityCheck:
    """Check that `model` reproduces `original_scores` at `indices`. If not, clear the caches."""
    passages = [inputs.passages[index].include_context() for index in indices]
    try:
        repeated_log_probs = _score_uncached(inputs.shard_runner, model, passages)
    except BudgetExhaustedError:
        return fail_stable_outputs(
            f"the budget left too few requests to query the {role} again",
            f"Raise --budget by {len(indices)}.",
        )
    differences = np.array([
        _compute_mean_difference(
            original_scores["log_p"][original_scores.runs.get_slice(index)], log_probs
        )
        for index, log_probs in zip(indices, repeated_log_probs, strict=False)
    ])  # fmt: skip
    if not (changed_count := int(np.sum(differences > tolerance))):
        return ValidityCheck.create_passed(
            ValidityCheckId.STABLE_OUTPUTS,
            f"{len(differences)} records got the same log-probabilities from the {role} again, "
            f"within {differences.max():.2g} nats per token",
        )
    inputs.clear_response_caches()
    return fail_stable_outputs(
        f"{changed_count} of {len(differences)} records got other log-probabilities from the "
        f"{role} when queried again, by over {tolerance:.2g} nats per token",
        "Audit one fixed model: no added noise, dropout, fallback model or deployment during "
        "the run. If it runs in half precision, try float32.",
    )


def _score_uncached(
    shard_runner: ShardRunner, model: LanguageModel, passages: list[Passage]
) -> list[np.ndarray]:
    """Return the log-probabilities of as many `passages` as `MAX_REPEAT_REQUEST_COUNT` allows."""
    client = model.client if isinstance(model, RemoteLanguageModel) else None

    def score_individually(job_passages: list[Passage]) -> dict[str, np.ndarray]:
        initial_count = client.budget.used if client else 0
        outputs = {}
        for index, passage in enumerate(job_passages):
            if client and client.budget.used - initial_count >= MAX_REPEAT_REQUEST_COUNT:
                break
            outputs[str(index)] = _score_log_probs(model, [passage])
        return outputs

    job_runner = replace(
        shard_runner.job_runner, cache=OutputCache(), progress=ProgressReporter(quiet=True)
    )
    with client.bypass_cache() if client else nullcontext():
        (outputs,) = replace(shard_runner, job_runner=job_runner).run_jobs(
            "Repeating queries", score_individually, [(0, passages)]
        )
    return [outputs[str(index)] for index in range(len(outputs))]


def _score_log_probs(model: TokenScorer[Sequence[Passage]], passages: list[Passage]) -> np.ndarray:
    return model.score_tokens(passages).arrays.get("log_p", np.zeros(0))


def _compute_mean_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean absolute difference, or infinity if the shapes differ."""
    if first.shape != second.shape:
        return np.inf
    return float(np.abs(first - second).sum() / max(1, len(first)))
