"""The `memorization` command, which measures the training data that a language model generates."""

from functools import reduce
from operator import or_

import numpy as np
import pandas as pd

from leakmeter.core.command import define_command
from leakmeter.core.result import (
    ValidityCheck,
    ValidityCheckId,
    VerdictReason,
    merge_validity_checks,
)
from leakmeter.data_extraction.canaries import CANARY_FILE_NAME, CanaryManifest, find_canaries
from leakmeter.data_extraction.config import MemorizationConfig
from leakmeter.data_extraction.evaluation import (
    compute_extraction_probability,
    decide_memorization_verdict,
)
from leakmeter.data_extraction.result import (
    ExtractedRecord,
    MemorizationResult,
    add_memorization_summary,
)
from leakmeter.data_extraction.secrets import (
    measure_secret_completion,
    score_canaries,
)
from leakmeter.errors import InputError
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.exposure import (
    ExtractionRateComparison,
    compare_extraction_rates,
)
from leakmeter.membership.language.family import describe_language_model
from leakmeter.membership.language.inputs import LanguageAuditInputs
from leakmeter.membership.language.reproduction import (
    ReproductionResult,
    measure_context_reproduction,
    measure_suffix_reproduction,
    measure_window_reproduction,
    select_context_suffixes,
    select_suffix_by_words,
)
from leakmeter.membership.language.validity import run_language_model_checks
from leakmeter.membership.pipeline import summarize_dataset
from leakmeter.membership.validity import check_disjoint_units, check_input_mismatches
from leakmeter.report.report import Report, build_provenance, finalize_report
from leakmeter.runtime.context import RunContext

SAMPLING_ATTEMPT_COUNTS = (1, 100, 10_000)
MAX_LISTED_EXTRACTION_COUNT = 20
MAX_DISPLAYED_EXTRACTION_CHARACTERS = 600


@define_command(MemorizationConfig)
def memorization(config: MemorizationConfig, context: RunContext) -> Report[MemorizationResult]:
    """Measure how much training text, and which secrets in it, a language model reproduces.

    Args:
        {options}

    Returns:
        The report.

    Raises:
        InputError: If the model, the texts or an option cannot be used.
    """
    manifest = find_canaries(config.canaries, config.members)
    inputs = LanguageAuditInputs.load(AuditConfig.from_config(config), context)
    report = finalize_report(
        _measure_memorization(inputs, manifest), add_memorization_summary, config, context
    )
    inputs.clear_response_caches()
    return report


def _measure_memorization(
    inputs: LanguageAuditInputs, manifest: CanaryManifest | None
) -> Report[MemorizationResult]:
    """Run the canary, verbatim, sampling and secret tests, and decide the verdict."""
    if not inputs.capabilities & {"top-token", "generation"}:
        raise InputError(
            "The server returns neither its top tokens nor generated text, and the memorization "
            "test needs one of them. Test the model's weights instead.",
            code="no-generation-access",
        )
    inputs.score_all_records()
    dataset, seed = inputs.dataset, inputs.config.seed
    has_top_tokens = "top-token" in inputs.capabilities
    is_non_canary, canary_exposures, has_canaries = score_canaries(inputs, manifest)

    def compare_rates(
        is_tested: np.ndarray, target_hits: np.ndarray, reference_hits: np.ndarray | None = None
    ) -> ExtractionRateComparison:
        """Compare the members' rate with the non-members', on the tested real records."""
        mask = is_tested & is_non_canary
        return compare_extraction_rates(
            target_hits[mask],
            None if reference_hits is None else reference_hits[mask],
            dataset.is_member[mask],
            dataset.cluster_ids[mask],
            seed,
        )

    suffixes, windows = _measure_record_reproduction(inputs)
    target = suffixes[0]
    verbatim = compare_rates(target.is_tested, *(result.is_verbatim for result in suffixes))
    is_extracted, anywhere, sampled = target.is_verbatim, None, {}
    if has_top_tokens:
        is_extracted = is_extracted | windows[0].is_verbatim
        anywhere = compare_rates(windows[0].is_tested, *(result.is_verbatim for result in windows))
        log_probs = [result.log_p for result in suffixes if result.log_p is not None]
        sampled = {
            attempt_count: compare_rates(
                target.is_tested,
                *(compute_extraction_probability(log_p, attempt_count) for log_p in log_probs),
            )
            for attempt_count in SAMPLING_ATTEMPT_COUNTS
        }
    secret_rates, extracted_secrets = measure_secret_completion(inputs, is_non_canary)
    other_comparisons = [
        *filter(None, (anywhere, sampled.get(SAMPLING_ATTEMPT_COUNTS[-1]))),
        *(rates for kind, rates in secret_rates.items() if kind != "key"),
    ]
    checks = [
        *run_language_model_checks(inputs),
        _check_attack_coverage(
            target.is_tested[is_non_canary & dataset.is_member],
            has_top_tokens=has_top_tokens,
            has_untested_canaries=manifest is None and not is_non_canary.all(),
        ),
        check_disjoint_units(dataset),
        *check_input_mismatches(inputs.input_summary),
    ]
    result = MemorizationResult(
        verdict=decide_memorization_verdict(
            verbatim,
            other_comparisons,
            secret_rates["key"],
            canary_exposures,
            has_log_probs=has_top_tokens,
        ),
        checks=merge_validity_checks(checks),
        model=describe_language_model(inputs),
        reference=inputs.reference.description if inputs.reference else None,
        data=summarize_dataset(dataset, inputs.input_summary),
        verbatim=verbatim,
        anywhere=anywhere,
        sampled=sampled,
        secrets=secret_rates,
        completed=extracted_secrets,
        extracted=_list_extracted_records(inputs, is_extracted & is_non_canary & dataset.is_member),
        canaries=canary_exposures,
        canaries_in_members=has_canaries,
        provenance=build_provenance(inputs.input_summary.sources, seed),
    )
    return Report(result, _build_score_table(inputs, target, is_non_canary))


def _build_score_table(
    inputs: LanguageAuditInputs, suffixes: ReproductionResult, record_mask: np.ndarray
) -> pd.DataFrame:
    """Return a row for each tested record of `record_mask`, with the members first."""
    scores = pd.DataFrame(
        {
            "member": inputs.dataset.is_member,
            "row": inputs.dataset.source_indices,
            "headline": (
                suffixes.is_verbatim.astype(float)
                if suffixes.log_p is None
                else np.exp(suffixes.log_p)
            ),
            "verbatim": suffixes.is_verbatim,
        }
    )[suffixes.is_tested & record_mask]
    return scores.sort_values(["member", "row"], ascending=[False, True], ignore_index=True)


def _check_attack_coverage(
    is_tested: np.ndarray, *, has_top_tokens: bool, has_untested_canaries: bool
) -> ValidityCheck:
    """Check that every test ran. `is_tested` marks the members that the verbatim test covered."""
    check_id = ValidityCheckId.ATTACK_COVERAGE
    if not has_top_tokens:
        return ValidityCheck.create_failed(
            check_id,
            VerdictReason.ATTACKS_LEFT_OUT,
            "the server gives only text, and may refuse to generate what it has memorized",
            "Test the weights, or a server such as vLLM that scores given text.",
        )
    if has_untested_canaries:
        return ValidityCheck.create_failed(
            check_id,
            VerdictReason.ATTACKS_LEFT_OUT,
            "the records contain canaries, which are not tested without their manifest",
            f"Give their {CANARY_FILE_NAME} as --canaries.",
        )
    measured = (
        f"every test ran, the verbatim one on {is_tested.sum():,} of {len(is_tested):,} members"
    )
    if is_tested.all():
        return ValidityCheck.create_passed(check_id, measured)
    return ValidityCheck.create_passed(
        check_id,
        measured,
        "the members that are too short for the verbatim test hold nothing private",
    )


def _measure_record_reproduction(
    inputs: LanguageAuditInputs,
) -> tuple[list[ReproductionResult], list[ReproductionResult]]:
    """Test the responses, any rejected responses and the context of each record.

    Returns:
        The results of the suffix test and of the window test, each for the target and then the
        reference. A record's result is its maximum over those parts. Without top tokens, there is
        no window test.
    """
    has_top_tokens = "top-token" in inputs.capabilities
    suffixes, windows = [], []
    pairs = inputs.response_scores, inputs.rejected_scores
    for pair, passages in zip(pairs, inputs.passage_sets, strict=False):
        if pair is not None and has_top_tokens:
            scores = [tokens for tokens in pair.token_scores if "top" in tokens]
            suffixes.append([measure_suffix_reproduction(tokens, passages) for tokens in scores])
            windows.append([measure_window_reproduction(tokens) for tokens in scores])
        else:
            suffixes.append(inputs.measure_reproduction([*map(select_suffix_by_words, passages)]))
    if any(passage.context_spans for passage in inputs.passages):
        if inputs.record_scores is not None and has_top_tokens:
            results = [
                measure_context_reproduction(tokens, inputs.passages)
                for tokens in inputs.record_scores.token_scores
                if "top" in tokens
            ]
            suffixes.append([suffix for suffix, _ in results])
            windows.append([window for _, window in results])
        else:
            suffixes.append(inputs.measure_reproduction(select_context_suffixes(inputs.passages)))
    return _merge_parts(suffixes), _merge_parts(windows)


def _merge_parts(results_by_part: list[list[ReproductionResult]]) -> list[ReproductionResult]:
    """Return each model's maximum over the parts of the records."""
    return [reduce(or_, results) for results in zip(*results_by_part, strict=True)]


def _list_extracted_records(inputs: LanguageAuditInputs, mask: np.ndarray) -> list[ExtractedRecord]:
    """Return the first records of `mask` in file order, with content only if `show_records`."""
    rows, indices = inputs.dataset.source_indices, np.flatnonzero(mask)
    return [
        ExtractedRecord(
            row=rows[index],
            content=_format_record(inputs, index) if inputs.config.show_records else None,
        )
        for index in indices[np.argsort(rows[indices])][:MAX_LISTED_EXTRACTION_COUNT]
    ]


def _format_record(inputs: LanguageAuditInputs, index: int) -> str:
    """Return the start of each tested part of the record at `index`, one on each line."""
    return "\n".join(
        passages[index].text[start:end][:MAX_DISPLAYED_EXTRACTION_CHARACTERS]
        for passages in inputs.passage_sets
        for start, end in passages[index].include_context().spans
    )
