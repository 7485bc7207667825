"""The base class and the controls of the families whose records hold text."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import NearestNeighbors

from leakmeter.core.result import ValidityCheck, ValidityCheckId, VerdictReason
from leakmeter.data.dataset import DatasetSplit
from leakmeter.data.texts.loading import Corpus, load_corpus
from leakmeter.data.texts.record import WORD_PATTERN
from leakmeter.errors import format_name_list
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation.controls import AttackScores, MembershipSplit
from leakmeter.membership.family import MembershipFamily
from leakmeter.membership.inputs import build_data_config, get_record_sources
from leakmeter.membership.signals import BaseSignals
from leakmeter.stats.crossfit import cross_fit, cross_fit_linear_probe, rank_within_folds

MAX_DISPLAYED_CHARACTERS = 1200
MAX_TFIDF_CHARACTERS = 20_000
MAX_NEIGHBOR_SEARCH_TEXT_COUNT = 10_000
MIN_PROSE_WORDS = 4
MIN_DISTINCT_TEXTS, MIN_DISTINCT_FRACTION = 5, 0.05
"""A field with fewer distinct texts is categorical, such as a license."""


class TextFamily[FamilySignals: BaseSignals](MembershipFamily[FamilySignals]):
    """A family whose blind control and nearest neighbors are computed from each record's text."""

    is_two_sided = True

    @cached_property
    def tfidf_features(self) -> sparse.csr_matrix:
        """The TF-IDF matrix of each record's whole text."""
        return compute_tfidf_features(map(str, self.dataset.records))

    def find_nearest_neighbors(self) -> np.ndarray | None:
        if len(self.signals) > MAX_NEIGHBOR_SEARCH_TEXT_COUNT:
            return None
        neighbor_count = min(24, len(self.signals) - 1)
        search = NearestNeighbors(n_neighbors=neighbor_count, metric="cosine")
        return search.fit(self.tfidf_features).kneighbors(return_distance=False)


def load_single_text_corpus(config: AuditConfig, read_records: Callable[..., Any]) -> Corpus:
    """Read records that have one text each, for a family that runs in this process only.

    Raises:
        InputError: If the records cannot be read, or an option does not apply to such a family.
    """
    config.reject_options(["prompt_column", "completion_column"], "language models")
    return load_corpus(
        get_record_sources(config),
        build_data_config(config),
        partial(read_records, text_column=config.text_column),
    )


def compute_tfidf_features(texts: Iterable[str]) -> sparse.csr_matrix:
    """Return the TF-IDF matrix of the unigrams and bigrams of `texts`, punctuation included."""
    vectorizer = HashingVectorizer(
        token_pattern=WORD_PATTERN.pattern,
        lowercase=False,
        ngram_range=(1, 2),
        alternate_sign=False,
        norm=None,
    )
    counts = vectorizer.transform(text[:MAX_TFIDF_CHARACTERS] for text in texts)
    # Drop n-grams with document frequency 1, but keep at least one column.
    is_shared = np.bincount(counts.indices, minlength=counts.shape[1]) > 1
    is_shared[0] = True
    return TfidfTransformer(sublinear_tf=True).fit_transform(counts[:, is_shared])


def compute_text_statistic_scores(texts: Sequence[bytes]) -> dict[str, AttackScores]:
    """Return each text's length and zlib compression ratio, as controls."""
    lengths = np.array([len(text) for text in texts])
    ratios = np.array([len(zlib.compress(text)) for text in texts]) / lengths
    return {"length": AttackScores(lengths), "compressibility": AttackScores(ratios)}


def compute_blind_baseline_scores(
    features: Any, split: MembershipSplit, name: str = "blind"
) -> dict[str, AttackScores]:
    """Return the scores of a cross-fitted membership classifier that sees only the records.

    Args:
        features: A dense or sparse matrix with a row for each record.
        split: The labels and the folds.
        name: The id of the control.

    Returns:
        The scores under `name`, or an empty dictionary if `split` has too few records.
    """
    if not split.has_enough_records:
        return {}

    def score_fold(train_indices: np.ndarray, test_indices: np.ndarray) -> np.ndarray:
        model = RidgeClassifier().fit(features[train_indices], split.is_member[train_indices])
        return model.decision_function(features[test_indices])

    scores = cross_fit(score_fold, split.is_held_out, split.is_compared)
    return {name: AttackScores(rank_within_folds(scores, split.is_held_out), cross_fitted=True)}


def compute_probe_scores(
    features: np.ndarray, split: MembershipSplit, *, reads_content: bool = True
) -> AttackScores:
    """Return the control scores of a cross-fitted linear probe on a reference's `features`."""
    scores = cross_fit_linear_probe(features, split.is_member, split.is_held_out, split.is_compared)
    return AttackScores(scores, cross_fitted=True, reads_content=reads_content)


def check_text_fields(corpus: Corpus) -> ValidityCheck:
    """Fail `content-coverage` if an unused field of `corpus` holds record-specific text."""
    unscored_fields = dict.fromkeys(
        name
        for split in corpus.splits.values()
        for name in split.unused_columns
        if _is_prose_column(split, name)
    )
    if not unscored_fields:
        return ValidityCheck.create_passed(
            ValidityCheckId.CONTENT_COVERAGE, "no unused field holds text"
        )
    return ValidityCheck.create_failed(
        ValidityCheckId.CONTENT_COVERAGE,
        VerdictReason.UNSCORED_CONTENT,
        f"the text in {format_name_list(unscored_fields, 3)} was not scored",
        "If the model was given that text, put it in the scored field, or name it with "
        "--text-column. Remove the fields that the model was not given.",
    )


def _is_prose_column(split: DatasetSplit, name: str) -> bool:
    assert split.source_table is not None
    values = split.source_table[name].dropna().astype(str)
    texts = {value for value in values if len(value.split()) >= MIN_PROSE_WORDS}
    return len(texts) >= max(MIN_DISTINCT_TEXTS, MIN_DISTINCT_FRACTION * len(split))
