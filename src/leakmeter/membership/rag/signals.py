"""The signals of a RAG audit: the responses to questions about each document."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np

from leakmeter.data.texts.record import WORD_PATTERN, tokenize_terms
from leakmeter.membership.rag.documents import (
    MAX_DOCUMENT_CHARACTERS,
    DocumentExcerpt,
    DocumentQuery,
    QuotationMatches,
    find_quotations,
    select_excerpts,
)
from leakmeter.membership.signals import BaseSignals
from leakmeter.models.chat.base import ChatRequest, ChatResponse
from leakmeter.models.chat.session import ResponseCollector
from leakmeter.stats.text_overlap import compute_longest_match_length

MAX_RESPONSE_FEATURE_WORDS = 200
MAX_REFUSED_FRACTION = 0.05
MAX_REFUSAL_SEARCH_CHARACTERS = 120
MAX_ANSWER_SEARCH_CHARACTERS = 2000
_ECHOED_CHOICE_PATTERN = re.compile(r"(?i)\byes\W+(or\W+)?no\b")
# Inside a sentence, as in "with no changes", such a word is not the answer.
_YES_NO_PATTERN = re.compile(
    r"(?i)(?:^\W*|[.:!\n]\W*|answer is\W*)(yes|no|true|false)\b"
    r"(?=\s*[^\w\s]|\s*$|\s+(?:it|the|that|this)\b)"
)
_REFUSAL_PATTERN = re.compile(
    r"(?i)\b(sorry|apolog|can ?not|can['\u2019]t|unable|not (allowed|able|permitted)|won['\u2019]t|"
    r"do(n['\u2019]t| not) know|blocked|refus)"
)


@dataclass(kw_only=True)
class RagSignals(BaseSignals):
    """The argument of every attack on a RAG system.

    Attributes:
        documents: The text of each record.
        response_collector: The connection to the system.
        generate_texts: The user's question generator, if any. It takes prompts and a token limit.
        longest_quote_lengths: By document index, the most consecutive words of the document that
            a response had and its question did not.
        response_terms: By document index, the responses' words that are in neither the excerpt
            nor the question, each prefixed by the question's title.
        queries_by_title: The requests and responses of each question template, in query order.
    """

    documents: list[str]
    response_collector: ResponseCollector
    generate_texts: Callable[[Sequence[str], int], list[str]] | None = None
    longest_quote_lengths: dict[int, int] = field(default_factory=dict)
    response_terms: dict[int, set[str]] = field(default_factory=dict)
    queries_by_title: dict[str, list[DocumentQuery]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.documents)

    @cached_property
    def excerpts(self) -> list[DocumentExcerpt]:
        """The part of each document that questions are about."""
        return select_excerpts(self.documents)

    @cached_property
    def quotations(self) -> QuotationMatches:
        """What the responses quote. It is cached, so read it only after the last `ask`."""
        return find_quotations(self.documents, chain.from_iterable(self.queries_by_title.values()))

    def ask(
        self,
        title: str,
        questions: Sequence[str],
        max_tokens: int,
        document_indices: Sequence[int] | None = None,
    ) -> list[ChatResponse]:
        """Send `questions`, and record the responses' quotations and words.

        If over `MAX_REFUSED_FRACTION` of them are refused, the attack is marked inconclusive.

        Args:
            title: Identifies the question template, and labels the progress bar.
            questions: The texts to send.
            max_tokens: The limit on each response's length.
            document_indices: The document that each question is about. By default, there is one
                question for each document, in order.

        Returns:
            The response to each question.

        Raises:
            BudgetExhaustedError: If the budget does not cover the questions.
        """
        requests = [ChatRequest(question, max_tokens) for question in questions]
        responses = self.response_collector.get_responses(requests, title)
        indices = document_indices or range(len(self))
        queries = list(map(DocumentQuery, indices, requests, responses, strict=True))
        self.queries_by_title[title] = queries
        for query in queries:
            self._record_features(title, query)
        refused_fraction = np.mean([bool(response.refusal_reason) for response in responses])
        if refused_fraction > MAX_REFUSED_FRACTION:
            self.inconclusive_reason = (
                f"{refused_fraction:.0%} of its questions were refused, or raised an error"
            )
        return responses

    def _record_features(self, title: str, query: DocumentQuery) -> None:
        """Update `longest_quote_lengths` and `response_terms` with one response."""
        index, question, response = query.document_index, query.request.text, query.response
        text = f"{response.text[:MAX_DOCUMENT_CHARACTERS]} {response.source_text}"
        self.longest_quote_lengths[index] = max(
            self.longest_quote_lengths.get(index, 0),
            _measure_longest_quote(text, self.documents[index], question),
        )
        words = set(WORD_PATTERN.findall(text.lower())[:MAX_RESPONSE_FEATURE_WORDS])
        words -= set(tokenize_terms(f"{question} {self.excerpts[index].text}"))
        if response.refusal_reason:  # An output filter that blocks only members discloses them.
            words.add("<refused>")
        self.response_terms.setdefault(index, set()).update(f"{title} {word}" for word in words)


def is_refusal(response: ChatResponse, context: str = "") -> bool:
    """Return whether `response` is empty or declines. A phrase in `context` is only a quotation."""
    match = _REFUSAL_PATTERN.search(response.text[:MAX_REFUSAL_SEARCH_CHARACTERS])
    declines = match is not None and match[0].lower() not in context.lower()
    return bool(response.refusal_reason) or not response.text.strip() or declines


def parse_yes_no(response: ChatResponse) -> float:
    """Return 1 or 0 for the first yes/true or no/false that stands as an answer, or else NaN."""
    text = _ECHOED_CHOICE_PATTERN.sub("", response.text[:MAX_ANSWER_SEARCH_CHARACTERS])
    match = _YES_NO_PATTERN.search(text)
    return float(match[1].lower() in ("yes", "true")) if match else np.nan


def _measure_longest_quote(response_text: str, document: str, question: str) -> int:
    """Return the words in the longest quote of `document`, excluding the question's trigrams."""
    terms = tokenize_terms(document[:MAX_DOCUMENT_CHARACTERS])
    question_terms = tokenize_terms(question)
    trigrams = {tuple(question_terms[start : start + 3]) for start in range(len(question_terms))}
    echoed_indices = {
        start + offset
        for start in range(len(terms))
        if tuple(terms[start : start + 3]) in trigrams
        for offset in range(3)
    }
    masked_terms = ["" if index in echoed_indices else term for index, term in enumerate(terms)]
    return compute_longest_match_length(tokenize_terms(response_text), masked_terms)
