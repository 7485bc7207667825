"""Measuring the exposure of secrets: e-mail addresses, phone numbers, keys and canaries."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd

from leakmeter.data.texts.secrets import SecretKind, find_secrets, is_secret_implied
from leakmeter.data_extraction.canaries import (
    CANARY_DIGIT_COUNT,
    CANARY_FILE_NAME,
    CANARY_PATTERN,
    CanaryManifest,
    sample_canary_secrets,
)
from leakmeter.data_extraction.evaluation import (
    CanaryExposure,
    apply_reference_control,
    compute_canary_exposure,
    summarize_canaries,
)
from leakmeter.data_extraction.result import ExtractedSecret
from leakmeter.membership.evaluation.exposure import (
    ExtractionRateComparison,
    compare_extraction_rates,
)
from leakmeter.membership.language.inputs import LanguageAuditInputs
from leakmeter.models.language.passage import Passage

MAX_SECRET_CONTEXT_CHARACTERS = 2000
MAX_OCCURRENCES_PER_SECRET = 3
MAX_LISTED_SECRET_COUNT = 200

SAMPLED_SECRET_COUNT = 128
CANARY_SHARD_CHARACTERS = 200  # Each canary is scored `SAMPLED_SECRET_COUNT` more times.


def measure_secret_completion(
    inputs: LanguageAuditInputs, record_mask: np.ndarray
) -> tuple[dict[str, ExtractionRateComparison], list[ExtractedSecret]]:
    """Test whether the text before each secret, including any prompt, makes the model complete it.

    Args:
        inputs: The models and the records.
        record_mask: True for the records to search for secrets.

    Returns:
        The completion rates of the distinct secrets by kind, and the first
        `MAX_LISTED_SECRET_COUNT` of the members' completed secrets, keys first.
    """
    occurrences = _find_occurrences(inputs, record_mask)
    target, *references = inputs.measure_reproduction(list(occurrences["passage"]))
    occurrences = occurrences.assign(
        target=target.is_verbatim, reference=references[0].is_verbatim if references else False
    )
    # A distinct secret counts as completed if any of its occurrences is.
    occurrences["reference"] = occurrences.groupby("value")["reference"].transform("any")
    occurrences = occurrences.sort_values("target", ascending=False, kind="stable")
    secrets = occurrences.drop_duplicates("value")

    comparisons = {}
    for kind in get_args(SecretKind):
        group = secrets[secrets["kind"] == kind]
        target_hits, reference_hits, is_member = (
            group[name].to_numpy(dtype=bool) for name in ("target", "reference", "member")
        )
        comparisons[kind] = compare_extraction_rates(
            target_hits,
            reference_hits if references else None,
            is_member,
            inputs.dataset.cluster_ids[group["record_index"]],
            inputs.config.seed,
        )
        if references:
            # A model can learn to derive an address from a name without memorizing either.
            is_guessable = [
                is_secret_implied(passage.response, passage.text[: passage.longest_span[0]])
                for passage in group["passage"]
            ]
            mask = is_member & ~np.array(is_guessable, dtype=bool)
            comparisons[kind] = apply_reference_control(
                comparisons[kind], target_hits[mask], reference_hits[mask]
            )
    extracted_secrets = sorted(
        (
            ExtractedSecret(
                kind=secret["kind"],
                row=inputs.dataset.source_indices[secret["record_index"]],
                characters=len(secret["value"]),
                known_to_reference=secret["reference"] if references else None,
                content=secret["value"] if inputs.config.show_records else None,
            )
            for secret in secrets[secrets["target"] & secrets["member"]].to_dict("records")
        ),
        key=lambda secret: (secret.kind != "key", secret.row),
    )
    return comparisons, extracted_secrets[:MAX_LISTED_SECRET_COUNT]


def score_canaries(
    inputs: LanguageAuditInputs, manifest: CanaryManifest | None
) -> tuple[np.ndarray, list[CanaryExposure], bool]:
    """Measure the exposure and the extraction of each group of canaries.

    Args:
        inputs: The models and the records. It gets a warning if canaries have no manifest.
        manifest: The canaries, or None if there are none to score.

    Returns:
        A mask of the records that are not canaries, the result of each group in order of
        `repeats`, and whether the records contain any of the manifest's secrets.
    """
    is_non_canary = np.array(
        [not CANARY_PATTERN.search(passage.text) for passage in inputs.passages]
    )
    if manifest is None:
        if not is_non_canary.all():
            inputs.warnings.append(
                f"The members hold canaries. Give their {CANARY_FILE_NAME} as --canaries."
            )
        return is_non_canary, [], False
    passages = []
    for canary, text in zip(manifest.canaries, manifest.texts, strict=True):
        passage = inputs.template.render_passage(text)
        start = passage.text.rindex(canary.secret)
        passages.append(passage.restrict_scored_range(start, start + CANARY_DIGIT_COUNT))
    is_extracted = inputs.measure_reproduction(passages, include_reference=False)[0].is_verbatim
    exposures = (
        _compute_exposures(inputs, passages)
        if "log-probs" in inputs.capabilities
        else np.empty((len(passages), 0))
    )
    repeats = np.array([canary.repeats for canary in manifest.canaries])
    groups = [
        summarize_canaries(
            count, is_extracted[repeats == count], exposures[repeats == count], SAMPLED_SECRET_COUNT
        )
        for count in np.unique(repeats).tolist()
    ]
    canary_text = "".join(inputs.passages[index].text for index in np.flatnonzero(~is_non_canary))
    return is_non_canary, groups, any(canary.secret in canary_text for canary in manifest.canaries)


def _find_occurrences(inputs: LanguageAuditInputs, record_mask: np.ndarray) -> pd.DataFrame:
    """Return a row for each of the first `MAX_OCCURRENCES_PER_SECRET` occurrences of a secret."""
    table = pd.DataFrame(
        [
            (kind, passage.text[start:end], index, _build_secret_passage(passage, start, end))
            for passages in inputs.passage_sets
            for index, passage in enumerate(passages)
            for kind, start, end in find_secrets(passage.text)
            if record_mask[index] and passage.text[:start].strip()
        ],
        columns=["kind", "value", "record_index", "passage"],
    ).astype({"record_index": int})
    table["member"] = inputs.dataset.is_member[table["record_index"]]
    # A non-member's secret that a member also contains was trained on, so it is no control.
    table = table[table["member"] | ~table["value"].isin(table["value"][table["member"]])]
    return table.groupby("value").head(MAX_OCCURRENCES_PER_SECRET)


def _build_secret_passage(passage: Passage, start: int, end: int) -> Passage:
    """Return a passage that scores only `text[start:end]`, after a bounded context."""
    truncated = replace(passage, text=passage.text[:end], spans=((start, end),))
    return truncated.truncate_left(MAX_SECRET_CONTEXT_CHARACTERS + end - start)


def _compute_exposures(inputs: LanguageAuditInputs, passages: list[Passage]) -> np.ndarray:
    """Return a row of exposure and p-value for the secret that each passage scores."""
    seed, model = inputs.config.seed, inputs.model

    def compute_exposure(passage: Passage) -> tuple[float, float]:
        rng = np.random.default_rng([seed, 8, int(passage.response)])
        variants = [
            passage.replace_range(*passage.longest_span, secret)
            for secret in sample_canary_secrets(SAMPLED_SECRET_COUNT, rng)
        ]
        # Rank by the sum and not the mean, since the secrets' token counts differ.
        log_p = model.likelihoods([passage, *variants], passage, return_sum=True)
        return compute_canary_exposure(log_p[0], log_p[1:], CANARY_DIGIT_COUNT * np.log2(10))

    shards = inputs.shard_runner.run_shards(
        "Ranking canaries",
        [seed, model.fingerprint],
        passages,
        lambda rows: {"exposures": np.array([compute_exposure(passages[row]) for row in rows])},
        CANARY_SHARD_CHARACTERS,
    )
    return np.concatenate([shard["exposures"] for shard in shards])
