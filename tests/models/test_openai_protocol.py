"""The selection of the API key, and the parsing of echoed log-probabilities."""

import httpx2
import pytest

from leakmeter.models.language.endpoint import parse_echo_response
from leakmeter.models.serving.openai import _select_api_key

pytestmark = pytest.mark.unit
API_KEY = "sk-a-very-secret-key"


@pytest.mark.parametrize(
    ("origin", "expected_key"),
    [
        ("https://api.openai.com", API_KEY),
        ("http://api.openai.com", None),
        ("http://127.0.0.1", API_KEY),
        ("https://models.example", None),
    ],
)
def test_openai_api_key_is_selected_only_for_openai_and_loopback(origin, expected_key, monkeypatch):
    for name in ("LEAKMETER_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    assert _select_api_key(httpx2.URL(f"{origin}/v1")) == expected_key


@pytest.mark.parametrize(
    "tokens",
    [
        ["<s>", "Hi", " ", "\ufffd", "\ufffd", " you", "!"],
        ["<|begin_of_text|>", "Hi", "\u0120", "\u00c3", "\u00bc", "\u0120you", "!"],
        ["<s>", " Hi", " ", "bytes:\\xc3", "bytes:\\xbc", " you", "!"],
    ],
)
def test_token_offsets_are_independent_of_the_servers_token_encoding(tokens):
    logprobs = {"tokens": tokens, "token_logprobs": [None, -1, -1, -9999, -1, -1, -1]}
    arrays = parse_echo_response({"choices": [{"logprobs": logprobs}]}, "Hi ü you")
    assert (list(arrays["start"]), list(arrays["end"])) == ([0, 2, 3, 3, 4], [2, 3, 4, 4, 8])
    assert min(arrays["log_p"]) == -40


@pytest.mark.parametrize(
    ("tokens", "expected_ends"), [(["Hi", " you", "!"], [6]), (["<s>", "Hi", " you"], [2, 6])]
)
def test_response_may_omit_the_start_token_or_the_generated_token(tokens, expected_ends):
    logprobs = {"tokens": tokens, "token_logprobs": [None, -1, -1]}
    response = {"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens": 3}}
    assert list(parse_echo_response(response, "Hi you")["end"]) == expected_ends
