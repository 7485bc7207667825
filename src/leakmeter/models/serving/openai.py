"""The base class of OpenAI-compatible endpoints: base URL, API key, model name and probing."""

import os
import re
from collections.abc import Callable
from typing import Any

import httpx2

from leakmeter.errors import InputError, format_name_list
from leakmeter.runtime.http import (
    JsonHttpClient,
    RequestLimits,
    RequestRejectedError,
    RetriesExhaustedError,
    RetryableRequestError,
    get_api_key,
    parse_url,
)

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class OpenAIEndpoint:
    """A model on an OpenAI-compatible server.

    Args:
        address: The base URL or a completions URL. Its fragment may name the model.
        model_name: The served model. By default, the fragment or the server's only model.
        request_limits: The budget, rate, concurrency and timeout.
        default_model: The model name to send if the server lists none.

    Raises:
        InputError: If the model is ambiguous, or the server requires a key or redirects.
    """

    def __init__(
        self,
        address: str,
        model_name: str | None,
        request_limits: RequestLimits,
        default_model: str | None = None,
    ) -> None:
        url = parse_url(address)
        url = url.copy_with(path=re.sub("(/chat)?/completions$", "", url.path.rstrip("/")) or "/v1")
        self.client = JsonHttpClient(url, _select_api_key(url), request_limits)
        self._probe_errors: list[str] = []
        self._model_name = model_name or url.fragment or self._fetch_model_name(default_model)
        self.description = f"{self._model_name} at {self.client.redacted_url}"
        self._probe_errors.clear()

    def _fetch_model_name(self, default_model: str | None) -> str:
        names = self._probe_feature(
            "/models", None, lambda payload: [str(model["id"]) for model in payload["data"]]
        )
        if not names and default_model:
            return default_model
        if not names or len(names) > 1:
            choices = f" It offers {format_name_list(names)}." if names else ""
            raise InputError(
                f"Name the model at {self.client.redacted_url} with --served-model, or after a # "
                f"in the URL.{choices}",
                code="ambiguous-served-model",
            )
        return names[0]

    def _probe_feature[Result](
        self, path: str, body: Any, parse_response: Callable[[Any], Result]
    ) -> Result | None:
        """Return the parsed response, or add to `_probe_errors` and return None if unsupported."""
        try:
            # Parsed outside `send_request`, so that an unexpected format is not retried.
            return parse_response(self.client.send_request(path, body, lambda payload: payload))
        except RequestRejectedError as error:
            error.raise_if_unauthorized()
            if error.status < 400:
                raise InputError(f"{error} Give the final URL.", code="redirected") from None
            self._probe_errors.append(str(error))
        except RetriesExhaustedError as error:
            if error.cause != "status 500":  # llama-server rejects `echo` with status 500.
                raise
            self._probe_errors.append(f"{self.client.redacted_url} answered 500.")
        except RetryableRequestError, LookupError, TypeError:
            self._probe_errors.append(f"{self.client.redacted_url} is not OpenAI-compatible.")
        return None

    def _build_unsupported_error(self) -> InputError:
        """Return the error for a server that failed every probe."""
        return InputError(
            f"{self._probe_errors[0]} Check the URL and --served-model.",
            code="unsupported-endpoint",
        )


def _select_api_key(url: httpx2.URL) -> str | None:
    """Return the key for `url`.

    OPENAI_API_KEY goes only to OpenAI over TLS, to loopback, or to the host of OPENAI_BASE_URL.
    """
    trusted_hosts = (*_LOOPBACK_HOSTS, httpx2.URL(os.environ.get("OPENAI_BASE_URL", "")).host)
    is_trusted = url.host in trusted_hosts or (url.scheme, url.host) == ("https", "api.openai.com")
    return get_api_key(os.environ.get("OPENAI_API_KEY") if is_trusted else None)
