"""Chat targets behind HTTP: OpenAI's protocol, or any JSON API that takes a question."""

from collections.abc import Callable
from typing import Any

from leakmeter.data.files import iter_strings
from leakmeter.errors import InputError
from leakmeter.models.chat.base import ChatRequest, ChatResponse
from leakmeter.models.chat.rag import attach_source_text, parse_rag_response
from leakmeter.models.serving.openai import OpenAIEndpoint
from leakmeter.models.serving.request_templates import (
    compile_response_path,
    parse_request_template,
    substitute_placeholders,
)
from leakmeter.runtime.http import (
    JsonHttpClient,
    RequestLimits,
    RequestRejectedError,
    RetryableRequestError,
    get_api_key,
    parse_url,
)

CHAT_PROBE_PROMPT = "Say hello."
MAX_REASONING_TOKENS = 2000
CONTENT_FILTER_STATUSES = (400, 403, 406, 422, 451)
"""The statuses with which content filters reject a single request."""
_PARAMETER_SETS = (
    {"max_tokens", "temperature", "seed", "logprobs", "top_logprobs"},
    {"max_tokens", "temperature", "seed"},
    {"max_completion_tokens"},
)


class ChatEndpoint(OpenAIEndpoint):
    """An OpenAI-compatible chat server, probed for the request parameters that it accepts."""

    def __init__(
        self, address: str, model_name: str | None, request_limits: RequestLimits, seed: int = 0
    ) -> None:
        super().__init__(address, model_name, request_limits, default_model="default")
        self.jobs = request_limits.jobs
        self._seed = seed
        self._reasoning_tokens = 0
        for parameter_names in _PARAMETER_SETS:
            self._parameter_names = parameter_names
            body = self._build_body(ChatRequest(CHAT_PROBE_PROMPT))
            if response := self._probe_feature("/chat/completions", body, parse_chat_completion):
                # A reasoning model spends the probe's few tokens before it starts to answer.
                if not response.text.strip() or "<think>" in response.text:
                    self._reasoning_tokens = MAX_REASONING_TOKENS
                return
        raise self._build_unsupported_error()

    def get_response(self, request: ChatRequest) -> ChatResponse:
        """Send `request`. A content filter's rejection is returned as a refusal."""
        return _send_or_refuse(
            self.client, "/chat/completions", self._build_body(request), parse_chat_completion
        )

    def _build_body(self, request: ChatRequest) -> dict[str, Any]:
        content: str | list[Any] = request.text
        if request.image_url:
            content = [
                {"type": "image_url", "image_url": {"url": request.image_url}},
                {"type": "text", "text": request.text},
            ]
        parameters = {
            "max_tokens": request.max_tokens + self._reasoning_tokens,
            "max_completion_tokens": request.max_tokens + MAX_REASONING_TOKENS,
            "temperature": request.temperature,
            "seed": (self._seed + request.sample_index) % 2**31,
            "logprobs": True,
            "top_logprobs": 5,
        }
        return {
            "model": self._model_name,
            "messages": [{"role": "user", "content": content}],
            **{name: value for name, value in parameters.items() if name in self._parameter_names},
        }


class JsonChatEndpoint:
    """A JSON API that takes a question.

    Args:
        address: The URL to POST to.
        request_template: JSON that contains "$question", as text, a file or an object.
        response_path: A JMESPath expression for the answer. None selects the whole response.
        request_limits: The budget, rate, concurrency and timeout.

    Raises:
        InputError: If the template lacks "$question", or a probe has nothing at `response_path`.
    """

    def __init__(
        self,
        address: str,
        request_template: Any,
        response_path: str | None,
        request_limits: RequestLimits,
    ) -> None:
        self._template = parse_request_template(request_template)
        self._select_answer = compile_response_path(response_path or "@")
        if "$question" not in iter_strings(self._template):
            raise InputError(
                """--request must hold "$question", as in '{"query": "$question"}'. Use single """
                "quotes, so that the shell does not expand it.",
                code="missing-question-placeholder",
            )
        self.client = JsonHttpClient(parse_url(address), get_api_key(), request_limits)
        self.jobs = request_limits.jobs
        self.description = f"JSON API at {self.client.redacted_url}"
        probe_body = self._build_body(CHAT_PROBE_PROMPT)
        if self.client.send_request("", probe_body, self._select_answer) is None:
            raise InputError(
                f"The response of {self.client.redacted_url} has nothing at {response_path!r}. "
                "Check --reply.",
                code="response-path-not-found",
            )

    def get_response(self, request: ChatRequest) -> ChatResponse:
        """Send the text of `request`. A content filter's rejection is returned as a refusal."""
        return _send_or_refuse(self.client, "", self._build_body(request.text), self._parse_payload)

    def _build_body(self, question: str) -> Any:
        return substitute_placeholders(self._template, {"$question": question})

    def _parse_payload(self, payload: Any) -> ChatResponse:
        return attach_source_text(parse_rag_response(self._select_answer(payload)), payload)


def parse_chat_completion(payload: Any) -> ChatResponse:
    """Return the first choice of a chat completion, or raise `RetryableRequestError`."""
    try:
        choice = payload["choices"][0]
        if choice["message"].get("refusal") or choice.get("finish_reason") == "content_filter":
            return ChatResponse(refusal_reason="a content filter")
        return attach_source_text(
            ChatResponse.from_completion(choice["message"]["content"], choice.get("logprobs")),
            payload,
        )
    except LookupError, TypeError, AttributeError:
        raise RetryableRequestError("the response contains no text") from None


def _send_or_refuse(
    client: JsonHttpClient, path: str, body: Any, parse_response: Callable[[Any], ChatResponse]
) -> ChatResponse:
    """Send a request, and convert a status in `CONTENT_FILTER_STATUSES` to a refusal."""
    try:
        return client.send_request(path, body, parse_response)
    except RequestRejectedError as error:
        if error.status not in CONTENT_FILTER_STATUSES:
            raise
        return ChatResponse(refusal_reason=f"status {error.status}")
