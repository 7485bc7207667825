"""A language model on an OpenAI-compatible server, scored through echoed prompts."""

import hashlib
import re
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched, product
from typing import Any

import numpy as np

from leakmeter.models.language.base import ModelCapability, SamplingConfig
from leakmeter.models.language.passage import GenerationPrompt, Passage
from leakmeter.models.serving.openai import OpenAIEndpoint
from leakmeter.models.token_scores import TokenScores
from leakmeter.runtime.http import RequestLimits, RequestRejectedError, RetryableRequestError

COMPLETION_PROBE_TEXT = "The sun rises in the east and sets in the"
CONTINUATION_INSTRUCTION = "Continue this text word for word. Write only what comes next.\n\n"
DEFAULT_ENDPOINT_CONTEXT_LENGTH = 2048
MIN_SPLIT_CHARACTERS = 64
MIN_ECHO_LOG_PROB = -40.0
"""vLLM writes -9999 for a probability of 0, which would dominate any mean unless clipped."""
PROMPT_TOO_LONG_STATUSES = (400, 413, 422)
_WHITESPACE_MARKERS = str.maketrans({"\u0120": " ", "\u2581": " ", "\u010a": "\n", "\u0109": "\t"})


class RemoteLanguageModel(OpenAIEndpoint):
    """A `LanguageModel` on a server, whose capabilities are probed once.

    Args:
        address: The server's URL. Its fragment may name the model.
        model_name: The served model. By default, the fragment or the server's only model.
        request_limits: The budget, rate, concurrency and timeout.
        context_length: In tokens. None selects `DEFAULT_ENDPOINT_CONTEXT_LENGTH`.

    Raises:
        InputError: If the server neither generates text nor returns log-probabilities.
    """

    tokenizer = None

    def __init__(
        self,
        address: str,
        model_name: str | None,
        request_limits: RequestLimits,
        context_length: int | None,
    ) -> None:
        super().__init__(address, model_name, request_limits)
        self.query_count = 0
        self.context_length = context_length or DEFAULT_ENDPOINT_CONTEXT_LENGTH
        self._max_tokens_parameter = "max_tokens"
        probe_scores = self._probe_log_probs()
        self.supports_chat = self._probe_generation(use_chat=True)
        self._supports_completions = self._probe_generation(use_chat=False)
        if not self.supports_chat and "max_completion_tokens" in " ".join(self._probe_errors):
            # OpenAI's newer models accept only this parameter.
            self._max_tokens_parameter = "max_completion_tokens"
            self.supports_chat = self._probe_generation(use_chat=True)
        is_supported: dict[ModelCapability, bool] = {
            "generation": self.supports_chat or self._supports_completions,
            "log-probs": probe_scores is not None,
            "top-token": probe_scores is not None and "top" in probe_scores,
        }
        self.capabilities = frozenset(name for name in is_supported if is_supported[name])
        if not self.capabilities:
            raise self._build_unsupported_error()
        log_probs = probe_scores["log_p"].round(1).tolist() if probe_scores else None
        self.fingerprint = hashlib.sha256(repr([self.description, log_probs]).encode()).hexdigest()

    def score_tokens(self, passages: Sequence[Passage]) -> TokenScores:
        """Return the scores of each passage's scored tokens."""
        return TokenScores.concatenate(self._map_concurrently(self._score_passage, passages))

    def likelihoods(
        self,
        passages: Sequence[Passage],
        shared_prefix: Passage | None = None,
        *,
        return_sum: bool = False,
    ) -> np.ndarray:
        """Implement `LanguageModel.likelihoods`. `shared_prefix` saves nothing on a server."""
        values = np.full(len(passages), np.nan)
        for index, scores in enumerate(self._map_concurrently(self._score_passage, passages)):
            if token_count := scores["counts"][0]:
                values[index] = scores.mean_log_probs[0] * (token_count if return_sum else 1)
        return values

    def generate(
        self, generation_prompts: Sequence[GenerationPrompt], sampling: SamplingConfig
    ) -> list[list[str]]:
        """Return `sampling.sample_count` continuations of each prompt, one request for each."""

        def generate_sample(job: tuple[GenerationPrompt, int]) -> str:
            prompt, sample_index = job
            # The server knows its chat template, so a chat request is better than a guessed one.
            use_chat = not self._supports_completions or bool(
                self.supports_chat and prompt.previous_messages and prompt.is_template_guessed
            )
            sample_config = replace(sampling, seed=(sampling.seed + sample_index) % 2**31)
            path, body = self._build_generation_request(prompt, sample_config, use_chat)
            return self.client.send_request(path, body, _parse_generated_text)

        jobs = list(product(generation_prompts, range(sampling.sample_count)))
        texts = self._map_concurrently(generate_sample, jobs)
        return list(map(list, batched(texts, sampling.sample_count, strict=True)))

    def _probe_log_probs(self) -> dict[str, np.ndarray] | None:
        """Return the probe text's token scores, or None if they are missing or misaligned.

        The token that the server generates greedily must be the likeliest when it is echoed. Some
        servers are off by one for models without a start token, which would hide any leak.
        """

        def probe_echo(text: str) -> tuple[dict[str, np.ndarray] | None, str]:
            return self._probe_feature(
                "/completions",
                self._build_echo_body(text),
                lambda reply: (parse_echo_response(reply, text), _parse_generated_text(reply)),
            ) or (None, "")

        scores, continued_text = probe_echo(COMPLETION_PROBE_TEXT)
        if scores and "top" in scores and len(continued_text) > len(COMPLETION_PROBE_TEXT):
            continued_scores, _ = probe_echo(continued_text)
            if (
                continued_scores
                and continued_scores["start"][-1] == len(COMPLETION_PROBE_TEXT)
                and not continued_scores["top"][-1]
            ):
                self._probe_errors.append(
                    f"{self.client.redacted_url} returns misplaced log-probabilities."
                )
                return None
        return scores

    def _probe_generation(self, *, use_chat: bool) -> bool:
        passage = Passage.from_text(COMPLETION_PROBE_TEXT)
        prompt = passage.build_generation_prompt(len(COMPLETION_PROBE_TEXT) // 2)
        path, body = self._build_generation_request(prompt, SamplingConfig(4), use_chat)
        return self._probe_feature(path, body, _parse_generated_text) is not None

    def _map_concurrently[Item](
        self, query: Callable[[Item], Any], items: Sequence[Item]
    ) -> list[Any]:
        """Apply `query` to `items` in threads. After an exception, no further query starts."""
        self.query_count += len(items)
        has_failed = threading.Event()

        def query_unless_failed(item: Item) -> Any:
            try:
                return None if has_failed.is_set() else query(item)
            except BaseException:
                has_failed.set()
                raise

        with ThreadPoolExecutor(self.client.request_limits.jobs) as executor:
            return list(executor.map(query_unless_failed, items))

    def _score_passage(self, passage: Passage) -> TokenScores:
        text = passage.text[: max((end for _, end in passage.spans), default=0)]
        if not text.strip():
            return TokenScores({"counts": np.zeros(1, dtype=int)})
        scores = TokenScores.concatenate(self._score_span(passage, 0, len(text)))
        is_scored = passage.compute_scored_mask(scores["start"], scores["end"])
        return TokenScores(
            scores.select_tokens(is_scored).arrays | {"counts": np.array([is_scored.sum()])}
        )

    def _score_span(self, passage: Passage, start: int, end: int) -> list[TokenScores]:
        """Score the characters from `start` to `end`. Bisect the span if it is too long."""
        text = passage.text
        # Prepend about the span's length as context, from a word boundary; at most twice that.
        offset = max(0, text.rfind(" ", 0, max(0, 2 * start - end))) if start else 0
        offset = max(offset, start - 2 * (end - start))
        prompt = text[offset:end]
        try:
            arrays = self.client.send_request(
                "/completions",
                self._build_echo_body(prompt, passage.has_chat_template),
                lambda payload: parse_echo_response(payload, prompt),
            )
        except RequestRejectedError as error:
            if error.status not in PROMPT_TOO_LONG_STATUSES or end - start < MIN_SPLIT_CHARACTERS:
                raise
            middle = (start + end) // 2
            middle = max(text.rfind(" ", middle - MIN_SPLIT_CHARACTERS // 4, middle), 0) or middle
            return self._score_span(passage, start, middle) + self._score_span(passage, middle, end)
        arrays |= {name: arrays[name] + offset for name in ("start", "end")}
        arrays = {name: values[arrays["end"] > start] for name, values in arrays.items()}
        return [TokenScores(arrays | {"counts": np.array([len(arrays["id"])])})]

    def _build_echo_body(self, text: str, has_chat_template: bool = False) -> dict[str, Any]:
        # `max_tokens` is 1, because some servers take 0 to mean no limit.
        parameters = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        if has_chat_template:  # The text has a start token already, and vLLM would add a second.
            parameters["add_special_tokens"] = False
        return {"model": self._model_name, "prompt": text, **parameters}

    def _build_generation_request(
        self, prompt: GenerationPrompt, sampling: SamplingConfig, use_chat: bool
    ) -> tuple[str, dict[str, Any]]:
        """Return the path and the body of a request for one continuation."""
        body = {
            "model": self._model_name,
            "temperature": sampling.temperature,
            "seed": sampling.seed,
        }
        text = prompt.text[-2 * self.context_length :]
        max_tokens = sampling.max_tokens
        if not use_chat:
            return "/completions", body | {"prompt": text or "\n", "max_tokens": max_tokens}
        # A chat response cannot be prefilled: the model writes all of it, or is told to continue.
        if prompt.previous_messages:
            max_tokens += prompt.response_prefix_length // 2
        instruction = {"role": "user", "content": CONTINUATION_INSTRUCTION + text}
        return "/chat/completions", body | {
            "messages": prompt.previous_messages or [instruction],
            self._max_tokens_parameter: max_tokens,
        }


def parse_echo_response(payload: Any, text: str) -> dict[str, np.ndarray]:
    """Return the `TokenScores` arrays for the tokens of `text` that have a log-probability.

    Args:
        payload: The response to a completions request with `echo` and `logprobs`.
        text: That request's prompt.

    Raises:
        RetryableRequestError: If the response does not cover the whole prompt.
    """
    try:
        logprobs = payload["choices"][0]["logprobs"]
        # vLLM lists the generated token too. llama-cpp-python omits either it or the start token.
        listed_count = len(logprobs["tokens"])
        prompt_count = (payload.get("usage") or {}).get("prompt_tokens") or listed_count - 1
        token_count = min(listed_count, prompt_count)
        tokens = logprobs["tokens"][:token_count]
        log_p = np.array(logprobs["token_logprobs"][:token_count], dtype=float)
        top_entries = (logprobs.get("top_logprobs") or [])[:token_count]
        max_log_p = np.array(
            [max(entry.values()) if entry else np.nan for entry in top_entries], dtype=float
        )
        starts, ends = _compute_token_spans(tokens, text)
    except LookupError, TypeError, ValueError, AttributeError:
        raise RetryableRequestError("the response has no log-probabilities of the prompt") from None
    if len(log_p) != token_count or token_count < prompt_count - 1 or np.isnan(log_p[1:]).any():
        raise RetryableRequestError("the response lacks some of the prompt's tokens")
    arrays = {
        "id": np.array(
            [zlib.crc32(token.encode(errors="replace")) >> 1 for token in tokens], dtype=np.int32
        ),
        "start": starts,
        "end": ends,
        "log_p": log_p.clip(MIN_ECHO_LOG_PROB, 0),
    }
    if len(max_log_p) == token_count and not np.isnan(max_log_p[1:]).any():
        arrays |= {"top": log_p >= max_log_p, "best": max_log_p}
    is_scored = ~np.isnan(log_p) & (starts < len(text))
    return {name: values[is_scored] for name, values in arrays.items()}


def _compute_token_spans(tokens: list[str], text: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's start and end offset in `text`.

    The response's `text_offset` is unusable, since it counts start tokens and the names of byte
    tokens. Tokens that do not occur literally, such as the bytes of one character, share the span
    up to the next token that does.
    """
    spans = np.zeros((len(tokens), 2), dtype=np.int32)
    unmatched_indices: list[int] = []
    cursor = unmatched_length = 0
    for index, token in enumerate(tokens):
        decoded_token = token.translate(_WHITESPACE_MARKERS)
        for variant in filter(None, (token, decoded_token, decoded_token.strip())):
            start = text.find(variant, cursor, cursor + len(variant) + 1 + unmatched_length)
            if start >= 0:
                spans[unmatched_indices] = cursor, start
                spans[index] = start if unmatched_indices else cursor, start + len(variant)
                cursor = start + len(variant)
                unmatched_indices, unmatched_length = [], 0
                break
        else:
            unmatched_indices.append(index)
            unmatched_length += len(token) + 1
    spans[unmatched_indices] = cursor, len(text)
    remainder = text[cursor:]
    if len(re.sub(r"\s", "", remainder)) > unmatched_length or (
        remainder.isascii() and remainder.strip()
    ):
        raise RetryableRequestError("the response does not echo the whole prompt")
    return spans[:, 0], spans[:, 1]


def _parse_generated_text(payload: Any) -> str:
    try:
        choice = payload["choices"][0]
        return str(choice["text"] if "text" in choice else choice["message"]["content"] or "")
    except LookupError, TypeError:
        raise RetryableRequestError("the response contains no text") from None
