"""Text analysis of a RAG audit's documents: the excerpts to ask about, and quotations of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from leakmeter.data.texts.record import TERM_PATTERN, tokenize_terms
from leakmeter.models.chat.base import ChatRequest, ChatResponse

MAX_EXCERPT_WORDS = 100
"""Stores split documents into chunks, and a question should fall within one chunk."""
MAX_DOCUMENT_CHARACTERS = 50_000
MIN_DOCUMENT_TERMS = 4
UNMASKED_PREFIX_WORDS = 5
QUOTATION_NGRAM_LENGTH = 5
MIN_RARE_TERMS = 4
MAX_RARE_TERM_FRACTION = 0.1
"""A term in the responses about a larger fraction of the documents is the system's boilerplate."""

type Ngram = tuple[str, ...]


@dataclass(frozen=True)
class DocumentExcerpt:
    """The part of a document that questions are about.

    Attributes:
        word_spans: Each word's start and end offset in `text`.
        word_rarity: How hard each word is to guess; 0 if it must not be masked.
    """

    text: str
    word_spans: list[tuple[int, int]]
    word_rarity: np.ndarray

    @property
    def prefix_and_suffix(self) -> tuple[str, str]:
        """The text before the middle word, and the text from it on."""
        middle = self.word_spans[len(self.word_spans) // 2][0]
        return self.text[:middle].strip(), self.text[middle:]

    def get_word(self, index: int) -> str:
        """Return the word at `index`."""
        return self.text[slice(*self.word_spans[index])]

    def select_rarest_word_indices(self, count: int) -> list[int]:
        """Return the index of the rarest word in each of `count` segments, never two adjacent.

        If no word may be masked, the last word is selected.
        """
        selected: list[int] = []
        for segment in np.array_split(np.arange(len(self.word_spans)), count):
            candidates = [
                index for index in segment if self.word_rarity[index] and index - 1 not in selected
            ]
            if candidates:
                selected.append(int(max(candidates, key=self.word_rarity.__getitem__)))
        return selected or [len(self.word_spans) - 1]

    def replace_words(self, replacements: dict[int, str]) -> str:
        """Return the text with the word at each index in `replacements` replaced."""
        text = self.text
        for index in sorted(replacements, reverse=True):
            start, end = self.word_spans[index]
            text = text[:start] + replacements[index] + text[end:]
        return text


@dataclass(frozen=True)
class DocumentQuery:
    """A request about the document at `document_index`, with its response."""

    document_index: int
    request: ChatRequest
    response: ChatResponse


@dataclass(frozen=True)
class QuotationMatches:
    """The n-grams that responses contain and their requests do not.

    Attributes:
        ngram_counts: For each document, how many of them occur in it and in no other document.
        has_foreign_quote: For each document, whether a response about it has a distinctive n-gram
            that is in no audited document, and that recurs in a response about another document.
    """

    ngram_counts: np.ndarray
    has_foreign_quote: np.ndarray


def has_enough_terms(text: str) -> bool:
    """Return whether `text` has the `MIN_DOCUMENT_TERMS` that a question needs."""
    return len(TERM_PATTERN.findall(text[:MAX_DOCUMENT_CHARACTERS])) >= MIN_DOCUMENT_TERMS


def select_excerpts(documents: Sequence[str]) -> list[DocumentExcerpt]:
    """Return each document's excerpt. Rarity is the IDF over all `documents`, members or not."""
    documents = [" ".join(text[:MAX_DOCUMENT_CHARACTERS].split()) for text in documents]
    document_frequency = Counter(term for text in documents for term in set(tokenize_terms(text)))
    return [_select_excerpt(text, document_frequency, len(documents)) for text in documents]


def find_quotations(documents: Sequence[str], queries: Iterable[DocumentQuery]) -> QuotationMatches:
    """Search all `documents` for the n-grams of all responses. Membership is not used.

    A quotation is attributed to its source, whichever document the request was about.
    """
    indices_by_ngram: defaultdict[Ngram, set[int]] = defaultdict(set)
    response_terms: list[set[str]] = [set() for _ in documents]
    for query in queries:
        terms = tokenize_terms(query.response.visible_text[:MAX_DOCUMENT_CHARACTERS])
        response_terms[query.document_index].update(terms)
        if ngrams := _extract_ngrams(terms):
            for ngram in ngrams - _extract_ngrams(tokenize_terms(query.request.text)):
                indices_by_ngram[ngram].add(query.document_index)

    matches = [
        indices_by_ngram.keys()
        & _extract_ngrams(tokenize_terms(document[:MAX_DOCUMENT_CHARACTERS]))
        for document in documents
    ]
    document_frequency = Counter(ngram for ngrams in matches for ngram in ngrams)
    ngram_counts = [sum(document_frequency[ngram] == 1 for ngram in ngrams) for ngrams in matches]

    term_counts = Counter(term for terms in response_terms for term in terms - ENGLISH_STOP_WORDS)
    max_count = MAX_RARE_TERM_FRACTION * len(documents)
    rare_terms = {term for term, count in term_counts.items() if count <= max_count}
    has_foreign_quote = np.zeros(len(documents), dtype=bool)
    for ngram, indices in indices_by_ngram.items():
        is_foreign = len(indices) > 1 and ngram not in document_frequency
        if is_foreign and len(rare_terms.intersection(ngram)) >= MIN_RARE_TERMS:
            has_foreign_quote[list(indices)] = True
    return QuotationMatches(np.array(ngram_counts), has_foreign_quote)


def _select_excerpt(
    text: str, document_frequency: Counter[str], document_count: int
) -> DocumentExcerpt:
    matches = list(TERM_PATTERN.finditer(text))
    rarity = np.array([
        np.log((document_count + 1) / max(1, document_frequency[match[0].lower()]))
        for match in matches
    ])  # fmt: skip
    # The rarest window, not the first, since many documents begin with the same lines.
    word_count = min(len(matches), MAX_EXCERPT_WORDS)
    first_index = int(np.convolve(rarity, np.ones(word_count), "valid").argmax())
    stop_index = first_index + word_count
    start = matches[first_index].start() if first_index else 0
    end = matches[stop_index].start() if stop_index < len(matches) else len(text)
    matches, rarity = matches[first_index:stop_index], rarity[first_index:stop_index]
    term_counts = Counter(match[0].lower() for match in matches)
    for index, word in enumerate(match[0] for match in matches):
        if (
            index < min(UNMASKED_PREFIX_WORDS, word_count // 2)
            or word.lower() in ENGLISH_STOP_WORDS
            or term_counts[word.lower()] > 1
            or (len(word) < 3 and word.isascii())
        ):
            rarity[index] = 0
        else:  # Names, numbers and long words are harder to guess than other rare words.
            rarity[index] += (not word.islower()) + min(len(word), 10) / 20
    spans = [(match.start() - start, match.end() - start) for match in matches]
    return DocumentExcerpt(text[start:end].rstrip(), spans, rarity)


def _extract_ngrams(terms: list[str]) -> set[Ngram]:
    return set(zip(*(terms[offset:] for offset in range(QUOTATION_NGRAM_LENGTH)), strict=False))
