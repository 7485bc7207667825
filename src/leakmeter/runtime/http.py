"""An HTTP client for one JSON API, with a budget, a rate limit, retries and redaction."""

import base64
import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.client import responses
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import httpx2
import tenacity

from leakmeter.errors import DEBUG_HINT_PREFIX, InputError, is_debug_enabled, summarize_error
from leakmeter.runtime.query_cache import QueryBudget, QueryCache

MIN_SECRET_LENGTH = 8
"""A shorter secret, such as the key "EMPTY", would also match ordinary response text."""
MAX_REQUEST_ATTEMPTS = 5
INITIAL_BACKOFF_SECONDS = 0.5
RETRY_AFTER_LIMIT_SECONDS = 120
MAX_RESPONSE_BYTES = 64 * 2**20
RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
UNPROCESSED_STATUSES = (401, 403, 408, 413, 429, 503)
"""The statuses which imply that the request did not reach the model."""
_SECRET_PARAMETER_PATTERN = re.compile("(?i)key|token|secret|pass|auth|sig|code|cred")
_ERROR_KEYWORD_PATTERN = re.compile(
    "max_completion_tokens|max_tokens|logprobs|temperature|context length|missing inputs"
    "|enforce schema|shape|features|unknown categories|not found|does not exist|quota"
)


@dataclass(frozen=True)
class RequestLimits:
    """Limits on the requests to one server.

    Attributes:
        budget: The maximum number of requests, including retries.
        rate: The maximum number of requests per second.
        jobs: The maximum number of concurrent requests.
        timeout: The maximum duration of a request, in seconds.
    """

    budget: int = 100_000
    rate: float = 50
    jobs: int = 4
    timeout: float = 120


class RequestRejectedError(InputError):
    """The server returned a `status` that a retry would not change."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message, code="request-rejected")
        self.status = status
        self.is_unprocessed = status in UNPROCESSED_STATUSES

    def raise_if_unauthorized(self) -> None:
        """Raise an `InputError` that asks for an API key if `status` is 401 or 403."""
        if self.status in (401, 403):
            raise InputError(
                f"{self} Put its key in LEAKMETER_API_KEY.", code="unauthorized"
            ) from None


class RetriesExhaustedError(InputError):
    """Every attempt at a request failed. `cause` describes the last failure."""

    def __init__(self, redacted_url: str, cause: str) -> None:
        super().__init__(
            f"{redacted_url} failed {MAX_REQUEST_ATTEMPTS} times in a row ({cause}). Check the "
            "server, or lower --rate. Run the same command again to resume.",
            code="retries-exhausted",
        )
        self.cause = cause


class RetryableRequestError(Exception):
    """A possibly transient failure, such as an overloaded server or a truncated response."""

    def __init__(
        self, message: str, retry_after_seconds: float = 0, *, is_unprocessed: bool = False
    ) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds
        self.is_unprocessed = is_unprocessed


class JsonHttpClient:
    """Sends JSON requests to one server, and never follows a redirect.

    A credential that the server echoes is redacted, except in generated text: there it may be a
    memorized key, and reports show such text only on request.

    Args:
        url: The base URL.
        api_key: The bearer token, if any.
        request_limits: The budget, rate and timeout.
        returns_generated_text: Whether successful POST responses contain generated text.

    Attributes:
        budget: Counts every attempt, and every response that is replayed from `cache`.
        cache: If set, an interrupted run's responses are replayed from it, and new ones are
            logged. New ones are not held in memory, since they are large and rarely repeat.
    """

    def __init__(
        self,
        url: httpx2.URL,
        api_key: str | None,
        request_limits: RequestLimits,
        *,
        returns_generated_text: bool = True,
    ) -> None:
        self.request_limits = request_limits
        self.budget = QueryBudget(request_limits.budget, "requests")
        self.cache: QueryCache[str, Any] | None = None
        self._secrets = _list_secrets(url, api_key)
        self.redacted_url = self._redact(
            str(url.copy_with(userinfo=b"", query=None, fragment=None))
        )
        self._url = url
        self._returns_generated_text = returns_generated_text
        self._rate_limit_lock = threading.Lock()
        self._next_start_time = 0.0
        headers = {"User-Agent": f"leakmeter/{version('leakmeter')} (privacy audit)"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        self._session = httpx2.Client(headers=headers, timeout=request_limits.timeout)

    def send_request[Result](
        self,
        path: str,
        body: object,
        parse_response: Callable[[Any], Result],
        attempt_context: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Result:
        """Send a request, with retries and exponential backoff.

        Args:
            path: Appended to the base URL's path.
            body: The JSON body of a POST, or None for a GET.
            parse_response: Converts the decoded JSON. It may raise `RetryableRequestError`.
            attempt_context: Returns a context manager that is entered for each attempt.

        Returns:
            The result of `parse_response`.

        Raises:
            RequestRejectedError: If the status is neither a success nor retryable.
            RetriesExhaustedError: If `MAX_REQUEST_ATTEMPTS` attempts failed.
            BudgetExhaustedError: If the budget does not cover another attempt.
        """
        if self.cache:
            key = hashlib.sha256(json.dumps([path, body]).encode()).hexdigest()[:32]
            if key in self.cache.resumed_responses:
                self.budget.record_replay()
                return parse_response(self.cache.resumed_responses[key])

        def attempt_request() -> tuple[Any, Result]:
            with attempt_context():
                payload = self._fetch_json(path, body)
                return payload, parse_response(payload)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(RetryableRequestError),
            stop=tenacity.stop_after_attempt(MAX_REQUEST_ATTEMPTS),
            wait=_compute_retry_delay,
            reraise=True,
        )
        try:
            payload, result = retrying(attempt_request)
        except RetryableRequestError as error:
            raise RetriesExhaustedError(self.redacted_url, str(error)) from None
        if self.cache:
            self.cache.log_batch([key], [payload])
        return result

    @contextmanager
    def bypass_cache(self) -> Iterator[None]:
        """Send every request in the block to the server, and log none of the responses."""
        cache, self.cache = self.cache, None
        try:
            yield
        finally:
            self.cache = cache

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def _fetch_json(self, path: str, body: object) -> Any:
        self.budget.spend()
        self._wait_for_rate_limit()
        response, content = self._download_response(path, body)
        status = response.status_code
        if status in RETRYABLE_STATUSES:
            raise RetryableRequestError(
                f"status {status}",
                _parse_retry_after(response.headers.get("Retry-After", "")),
                is_unprocessed=status in UNPROCESSED_STATUSES,
            )
        text = content.decode("utf-8-sig", errors="replace")
        if body is None or not self._returns_generated_text or not response.is_success:
            text = self._redact(text)
        if not response.is_success:
            detail = (
                "a redirect, which is never followed"
                if response.is_redirect
                else _summarize_error_body(text)
            )
            status_line = f"{status} {responses.get(status, '')}".strip()
            raise RequestRejectedError(
                status, f"{self.redacted_url} answered {status_line} ({detail})."
            )
        try:
            return json.loads(text)
        except ValueError, RecursionError:
            raise RetryableRequestError("the response is not valid JSON") from None

    def _download_response(self, path: str, body: object) -> tuple[httpx2.Response, bytearray]:
        url = self._url.copy_with(path=self._url.path.rstrip("/") + path) if path else self._url
        content = bytearray()
        deadline = time.monotonic() + self.request_limits.timeout
        try:
            with self._session.stream(
                "GET" if body is None else "POST", url, json=body
            ) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise InputError(
                            f"A response from {self.redacted_url} is over 64 MiB.",
                            code="response-too-large",
                        )
                    if time.monotonic() > deadline:
                        raise RetryableRequestError("the response took longer than --timeout")
        except httpx2.RequestError as error:
            is_unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            # A protocol error quotes the bytes that the server sent.
            cause = summarize_error(error, redact=isinstance(error, httpx2.ProtocolError))
            raise RetryableRequestError(self._redact(cause), is_unprocessed=is_unsent) from None
        return response, content

    def _wait_for_rate_limit(self) -> None:
        with self._rate_limit_lock:
            start_time = max(self._next_start_time, time.monotonic())
            self._next_start_time = start_time + 1 / self.request_limits.rate
        time.sleep(max(0, start_time - time.monotonic()))


def parse_url(address: str) -> httpx2.URL:
    """Parse `address`. Raise `InputError`, without quoting it, if its host or port is invalid."""
    with suppress(httpx2.InvalidURL, ValueError):  # The message may quote part of a password.
        if (url := httpx2.URL(address)).host and (url.port or 0) < 2**16:
            return url
    raise InputError(
        "The URL cannot be parsed. Write it as http://127.0.0.1:8000/path. In a password, write / "
        "as %2F, ? as %3F and # as %23.",
        code="invalid-url",
    )


def get_api_key(default: str | None = None) -> str | None:
    """Return the bearer token in LEAKMETER_API_KEY, or else `default`."""
    api_key = (os.environ.get("LEAKMETER_API_KEY") or default or "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise InputError(
            "The API key in the environment contains characters that are not printable ASCII.",
            code="invalid-api-key",
        )
    return api_key or None


def _list_secrets(url: httpx2.URL, api_key: str | None) -> list[str]:
    """Return each credential verbatim, URL-encoded and JSON-escaped, longest first."""
    query_secrets = [
        value for name, value in url.params.multi_items() if _SECRET_PARAMETER_PATTERN.search(name)
    ]
    basic_auth_token = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    encoded_secrets = {
        encoded_secret
        for secret in (api_key, url.password or url.username, basic_auth_token, *query_secrets)
        if secret and len(secret) >= MIN_SECRET_LENGTH
        for encoded_secret in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1])
    }
    return sorted(encoded_secrets, key=len, reverse=True)


def _summarize_error_body(body: str) -> str:
    """Return only known keywords of an error response, since it often quotes the request."""
    if is_debug_enabled():
        return " ".join(body.split())[:2000]
    keywords = ", ".join(dict.fromkeys(_ERROR_KEYWORD_PATTERN.findall(body.lower())))
    hint = f"{DEBUG_HINT_PREFIX} its response"
    return f"it mentions: {keywords}; {hint}" if keywords else hint


def _compute_retry_delay(state: tenacity.RetryCallState) -> float:
    """Return the exponential backoff in seconds, or the server's Retry-After if that is longer."""
    error = state.outcome and state.outcome.exception()
    retry_after = error.retry_after_seconds if isinstance(error, RetryableRequestError) else 0
    return max(tenacity.wait_exponential(INITIAL_BACKOFF_SECONDS)(state), retry_after)


def _parse_retry_after(header: str) -> float:
    """Return the delay in a Retry-After header, which is a number of seconds or a date."""
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        seconds = parsedate_to_datetime(header).timestamp() - time.time()
    with suppress(ValueError):
        seconds = float(header)
    if seconds > RETRY_AFTER_LIMIT_SECONDS:
        raise InputError(
            f"The server's Retry-After asks for a pause of {seconds:.0f} s, over the limit of "
            f"{RETRY_AFTER_LIMIT_SECONDS} s. Run the command again after that.",
            code="retry-after-too-long",
        )
    return seconds
