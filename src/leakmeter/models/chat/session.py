"""Collecting a chat target's responses concurrently, within a budget and with a cache."""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, NamedTuple

from leakmeter.data.texts.record import tokenize_terms
from leakmeter.errors import BudgetExhaustedError, InputError
from leakmeter.models.chat.base import ChatRequest, ChatResponse, ChatTarget
from leakmeter.models.chat.endpoints import ChatEndpoint, JsonChatEndpoint
from leakmeter.models.chat.rag import Rag
from leakmeter.models.config import ModelConfig
from leakmeter.models.sources import is_url
from leakmeter.runtime.context import ProgressReporter, RunContext
from leakmeter.runtime.fingerprint import compute_object_fingerprint
from leakmeter.runtime.query_cache import QueryBudget, QueryCache, ResponseLog
from leakmeter.stats.text_overlap import compute_rouge_n

MAX_COMPARED_CHARACTERS = 4000
MAX_VERIFIED_RESPONSES = 32
MAX_VERIFIED_FRACTION = 0.25


class _LoggedQuery(NamedTuple):
    """A log entry. A request with an image is not logged, so its `request` is None."""

    request: ChatRequest | None
    response: ChatResponse


class ResponseCollector:
    """Sends each distinct request to a chat target once.

    Attributes:
        target: The queried system.
        responses_by_key: The responses that this run has used, by request hash.
        first_error: The first exception from the target. Every later request raises it again.
    """

    def __init__(
        self, target: ChatTarget, log: ResponseLog, query_budget: int, progress: ProgressReporter
    ) -> None:
        self.target = target
        self.responses_by_key: dict[str, ChatResponse] = {}
        self.first_error: BaseException | None = None
        self._cache = QueryCache[str, _LoggedQuery](log, _decode_batch)
        self._budget = QueryBudget(query_budget)
        self._progress = progress

    @property
    def query_count(self) -> int:
        """The number of distinct requests, plus the validity checks' repeats."""
        return self._budget.used

    @property
    def remaining_queries(self) -> int:
        """The unspent budget. For a server, probes and retries count too."""
        if isinstance(self.target, ChatEndpoint | JsonChatEndpoint):
            return min(self._budget.remaining, self.target.client.budget.remaining)
        return self._budget.remaining

    def get_responses(self, requests: Sequence[ChatRequest], title: str = "") -> list[ChatResponse]:
        """Return the response to each of `requests`.

        Args:
            requests: The requests. Those that were sent before are not sent again.
            title: The label of a progress bar. If empty, none is shown.

        Raises:
            BudgetExhaustedError: If the budget does not cover all new requests.
        """
        keys = [_hash_request(request) for request in requests]
        new_requests = {
            key: request
            for key, request in zip(keys, requests, strict=True)
            if key not in self.responses_by_key
        }
        self._budget.require(len(new_requests))
        progress = self._progress if title else ProgressReporter(quiet=True)
        with progress.show_bar(title, len(new_requests)) as advance:

            def collect_and_advance(key: str) -> None:
                self._collect_response(key, new_requests[key])
                advance()

            if self.target.jobs == 1:  # The user's code may be bound to the calling thread.
                list(map(collect_and_advance, new_requests))
            else:
                with ThreadPoolExecutor(self.target.jobs) as executor:
                    list(executor.map(collect_and_advance, new_requests))
        return [self.responses_by_key[key] for key in keys]

    def query_uncached(self, request: ChatRequest) -> ChatResponse:
        """Send `request` again, within the budget, neither reading nor writing the cache."""
        if self.remaining_queries <= 0:
            raise BudgetExhaustedError
        self._budget.spend()
        return self.target.get_response(request)

    def discard_stale_responses(self) -> None:
        """Discard an interrupted run's responses unless the target reproduces a sample of them.

        Neither a URL nor a function's code shows that the store or the model behind it changed.
        The sample is not in `query_count`, so that a resumed audit gives the same report.
        """
        resumed = self._cache.resumed_responses
        requests = {key: query.request for key, query in resumed.items() if query.request}
        keys = list(requests)

        def is_reproduced(indices: list[int]) -> bool:
            return all(
                compute_response_similarity(
                    resumed[key].response, self.target.get_response(requests[key])
                )
                >= 1
                for key in (keys[index] for index in indices)
            )

        sample_size = min(MAX_VERIFIED_RESPONSES, math.ceil(MAX_VERIFIED_FRACTION * len(keys)))
        self._cache.verify_resumed_responses(keys, sample_size, is_reproduced, self._progress)

    def require_any_response(self) -> None:
        """Raise `InputError` if every request was refused or raised an exception."""
        reasons = [response.refusal_reason for response in self.responses_by_key.values()]
        if reasons and all(reasons):
            raise InputError(
                f"The system answered none of {len(reasons):,} questions ({reasons[0]}). Check "
                "that it works.",
                code="all-requests-refused",
            )

    def clear_cache(self) -> None:
        """Delete the log. `responses_by_key` is unaffected."""
        self._cache.clear()

    def _collect_response(self, key: str, request: ChatRequest) -> None:
        if self.first_error:
            raise self.first_error
        try:
            resumed = self._cache.resumed_responses.get(key)
            response = resumed.response if resumed else self.target.get_response(request)
            self.responses_by_key[key] = response
            self._budget.spend()
            # A refusal may be a transient fault, so a resumed run sends that request again.
            if not resumed and not response.refusal_reason:
                request_fields = None if request.image_url else asdict(request)
                self._cache.log_batch([key], [(request_fields, asdict(response))])
        except BaseException as error:
            self.first_error = self.first_error or error
            raise


def open_chat_session(
    model: Any, model_config: ModelConfig, context: RunContext
) -> ResponseCollector:
    """Connect to a system that answers text requests.

    Args:
        model: A URL, a `Rag`, or anything that `Rag` accepts.
        model_config: The request template, served model name and request limits.
        context: Its output directory holds the log, unless `model` has no fingerprint.

    Raises:
        InputError: If `model` is not callable, or the server fails a probe.
    """
    limits = model_config.request_limits
    target: JsonChatEndpoint | ChatEndpoint | Rag
    log_key: str | None
    if is_url(model) and model_config.request is not None:
        target = JsonChatEndpoint(model, model_config.request, model_config.reply, limits)
        log_key = f"{model} {model_config.request} {model_config.reply}"
    elif is_url(model):
        target = ChatEndpoint(model, model_config.served_model, limits, context.seed)
        log_key = f"{model} {target.description} {context.seed}"
    else:
        target = Rag(model.ask if isinstance(model, Rag) else model)
        target.description = getattr(model, "description", target.description)
        target.jobs = model_config.jobs or 1
        fingerprint = compute_object_fingerprint(target.ask) if context.output_directory else None
        log_key = fingerprint.digest if fingerprint else None
    return ResponseCollector(
        target, ResponseLog(context.output_directory, log_key), limits.budget, context.progress
    )


def compute_response_similarity(first: ChatResponse, second: ChatResponse) -> float:
    """Return the F1 of the two responses' terms: 1 for equal responses, including empty ones."""
    first_terms, second_terms = _extract_terms(first), _extract_terms(second)
    return 1.0 if first_terms == second_terms else compute_rouge_n(first_terms, second_terms, 1)


def _extract_terms(response: ChatResponse) -> list[str]:
    # Metadata terms with digits, such as timestamps and request ids, change with every request.
    source_terms = tokenize_terms(response.source_text[:MAX_COMPARED_CHARACTERS])
    text_terms = tokenize_terms(response.text[:MAX_COMPARED_CHARACTERS])
    return [*text_terms, *filter(str.isalpha, source_terms)]


def _decode_batch(batch: list[Any]) -> list[_LoggedQuery]:
    return [
        _LoggedQuery(ChatRequest(**request) if request else None, ChatResponse(**response))
        for request, response in batch
    ]


def _hash_request(request: ChatRequest) -> str:
    """Return the cache key. Its format is fixed: `provenance.inputs.model.sha256` depends on it."""
    key = (
        f"Question(text={request.text!a}, tokens={request.max_tokens!a}, "
        f"temperature={request.temperature!a}, draw={request.sample_index!a}, "
        f"image_id={request.image_id!a})"
    )
    return hashlib.sha256(key.encode()).hexdigest()[:32]
