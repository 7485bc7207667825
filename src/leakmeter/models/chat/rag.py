"""The adapter for a RAG system that is called in Python, and the parser of its return values."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from leakmeter.errors import InputError, format_name_list, summarize_error
from leakmeter.models.chat.base import ChatRequest, ChatResponse

RESPONSE_TEXT_KEYS = ("answer", "text", "result", "output", "response", "content")
MAX_SOURCE_NESTING_DEPTH = 7
MAX_SOURCE_TEXT_COUNT = 200
MAX_SOURCE_TEXT_CHARACTERS = 50_000


class Rag:
    """Marks a question-answering function as a system whose retrieval store is to be audited.

    Args:
        ask: A function of the question, which may be async, or an object with an `invoke` or
            `query` method, as in LangChain and LlamaIndex. It returns a string, a stream, a
            message, or a dictionary with `answer` or `text` and optionally `logprobs` in OpenAI's
            format. If it raises an exception, the question counts as refused.

    Raises:
        InputError: If `ask` is not callable and has neither method.
    """

    jobs = 1
    description = "RAG system, called in Python"

    def __init__(self, ask: Any) -> None:
        methods = (getattr(ask, name, None) for name in ("invoke", "query"))
        self.ask: Callable[[str], Any] = next(filter(None, methods), ask)
        if not callable(self.ask):
            raise InputError(
                f"Rag takes a function from a question to its answer, got {type(ask).__name__}.",
                code="rag-not-callable",
            )

    def get_response(self, request: ChatRequest) -> ChatResponse:
        """Call `ask` with the text of `request`. An exception is returned as a refusal."""
        try:
            result = self.ask(request.text)
            if inspect.iscoroutine(result) or inspect.isasyncgen(result):
                future = asyncio.run_coroutine_threadsafe(_await_result(result), self._event_loop)
                result = future.result()
            result = list(result) if isinstance(result, Iterator) else result
        except Exception as error:  # Guardrails commonly raise.
            return ChatResponse(refusal_reason=summarize_error(error))
        return attach_source_text(parse_rag_response(result), result)

    @cached_property
    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """The loop for all calls, since an async client stays bound to the first that it uses."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop


def parse_rag_response(result: Any) -> ChatResponse:
    """Extract the answer from a string, tuple, list of stream chunks, mapping or object.

    Raises:
        InputError: If a mapping or an object has none of `RESPONSE_TEXT_KEYS`.
    """
    if result is None or isinstance(result, str):
        return ChatResponse(result or "")
    if isinstance(result, tuple) and result:
        return parse_rag_response(result[0])
    if isinstance(result, list):
        return ChatResponse("".join(parse_rag_response(chunk).text for chunk in result))
    fields = _get_fields(result)
    text_key = next((key for key in RESPONSE_TEXT_KEYS if key in fields), None)
    if text_key is None:
        raise InputError(
            f"The system returned a {type(result).__name__} with none of "
            f"{format_name_list(RESPONSE_TEXT_KEYS)}. It must give its answer as a string. For a "
            "JSON API, select the answer with --reply.",
            code="missing-response-text",
        )
    logprobs = fields.get("logprobs") or (fields.get("response_metadata") or {}).get("logprobs")
    content = fields[text_key]
    if isinstance(content, list):  # A message's content blocks.
        content = "".join(
            str(block.get("text") or "" if isinstance(block, dict) else block) for block in content
        )
    if isinstance(content, str):
        return ChatResponse.from_completion(content, logprobs)
    return parse_rag_response(content)


def attach_source_text(response: ChatResponse, result: Any) -> ChatResponse:
    """Return `response` with the other multi-word strings in `result`: the client sees them too."""
    texts = (
        text
        for text in _iter_strings(result, MAX_SOURCE_NESTING_DEPTH)
        if " " in text and text not in response.text
    )
    source_text = "\n".join(islice(texts, MAX_SOURCE_TEXT_COUNT))
    return replace(response, source_text=source_text[:MAX_SOURCE_TEXT_CHARACTERS])


async def _await_result(result: Any) -> Any:
    return [chunk async for chunk in result] if inspect.isasyncgen(result) else await result


def _get_fields(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})


def _iter_strings(value: Any, max_depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif max_depth:
        for child in value if isinstance(value, list | tuple) else _get_fields(value).values():
            yield from _iter_strings(child, max_depth - 1)
