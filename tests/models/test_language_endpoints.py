"""OpenAI-compatible endpoints: a mock with vLLM's echo format and faults, and a real server."""

import json
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny_language
from error_codes import raises_code
from loopback_servers import JsonHandler, find_free_port, run_mock_server, run_server_process
from tiny_language import MEMBERS, NON_MEMBERS

import leakmeter
from leakmeter.core.attacks import Need
from leakmeter.membership.language import shards
from leakmeter.membership.language.stability import SENTINEL_COUNT
from leakmeter.membership.validity import REPEAT_QUERY_COUNT
from leakmeter.models.language import endpoint
from leakmeter.models.language.passage import Passage
from leakmeter.runtime import http

SPLITS = MEMBERS[:20], NON_MEMBERS[:20]
PROBE_REQUEST_COUNT = 4
API_KEY = "sk-a-very-secret-key"


@cache
def compute_log_probs(model, ids):
    return tiny_language.compute_expected_log_probs(model, ids)


class CompletionHandler(JsonHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, body = self.server, self.body()
        with server.lock:
            server.requests.append((time.monotonic(), self.headers, body))
            is_probe = endpoint.COMPLETION_PROBE_TEXT[:20] in json.dumps(body)
            fault = server.faults.pop(0) if server.faults and not is_probe else server.default_fault
            ids = tiny_language.build_tokenizer()(body.get("prompt", ""))["input_ids"]
            response = (
                self.build_echo_response(ids, body)
                if body.get("echo") and len(ids) <= server.max_token_count
                else None
            )
        if fault == "slow":
            time.sleep(1)
        if isinstance(fault, int):
            headers = [("Retry-After", server.retry_after), ("Location", "/elsewhere")]
            self.reply(fault, {"error": self.headers["Authorization"]}, headers)
        elif "messages" in body and server.chat:
            self.reply(200, {"choices": [{"message": {"content": server.chat(body["messages"])}}]})
        elif response is None:
            self.reply(400 if "prompt" in body else 404, {"error": "too long, or not offered"})
        else:
            if fault == "short":
                logprobs = response["choices"][0]["logprobs"]
                logprobs |= {name: values[:-4] for name, values in logprobs.items()}
                response["usage"]["prompt_tokens"] -= 4
            self.reply(200, response, cut=50 if fault == "cut" else 0)

    def build_echo_response(self, ids, body):
        is_probe = body["prompt"].startswith(endpoint.COMPLETION_PROBE_TEXT)
        model = tiny_language.get_tuned_model() if is_probe else self.server.select_model()
        distributions = compute_log_probs(model, (*ids, 0))
        ids = [*ids, int(distributions[-1].argmax())]
        distributions = np.roll(distributions, self.server.log_prob_shift, axis=0)
        tokens = [tiny_language.build_tokenizer().decode([token]) for token in ids]
        token_log_probs = [
            distribution[token] for distribution, token in zip(distributions, ids[1:], strict=True)
        ]
        top_log_probs = [
            {"best": distribution.max(), token: log_prob}
            for distribution, token, log_prob in zip(
                distributions, tokens[1:], token_log_probs, strict=True
            )
        ]
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [None, *token_log_probs],
            "top_logprobs": [None, *top_log_probs],
        }
        usage = {"prompt_tokens": len(ids) - 1, "completion_tokens": 1}
        return {
            "choices": [{"text": body["prompt"] + tokens[-1], "logprobs": logprobs}],
            "usage": usage,
        }


@pytest.fixture
def server(monkeypatch):
    """A mock server. `faults` is a queue with an entry for each request that is not a probe."""
    tiny_language.get_tuned_model()
    monkeypatch.setattr(http, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setenv("LEAKMETER_API_KEY", API_KEY)
    with run_mock_server(
        CompletionHandler, requests=[], faults=[], default_fault=None, retry_after=0,
        max_token_count=250, log_prob_shift=0, chat=None, models=["tiny"],
        select_model=tiny_language.get_tuned_model,
    ) as server:  # fmt: skip
        server.url = f"{server.root}/v1"
        yield server


def run_audit(server, splits=SPLITS, **options):
    return leakmeter.audit(server.url, *splits, **{"rate": 1000} | options)


def test_echoed_log_probs_give_the_local_scores(server, tmp_path):
    splits = [*SPLITS[0], "Grüße 你好 " + MEMBERS[30], "a"], SPLITS[1]
    report = run_audit(
        server,
        splits,
        reference=tiny_language.with_tokenizer(tiny_language.get_base_model()),
        out=tmp_path,
    )
    local_report = tiny_language.run_audit(None, *splits)
    for name in ("loss", "min-k", "reference", "wbc", "ez"):
        assert report.scores[name].to_numpy() == pytest.approx(local_report.scores[name], abs=1e-4)
    notes = {attack.id: attack.note for attack in report.result.attacks}
    assert notes["min-k-plus-plus"] == Need.WEIGHTS.value
    assert notes["samia"] == Need.GENERATION.value
    assert (report.verdict, report.result.data.too_short) == ("leak", 1)
    assert all(
        headers["Authorization"] == f"Bearer {API_KEY}" and "leakmeter" in headers["User-Agent"]
        for _, headers, _ in server.requests
    )
    assert not any(API_KEY in path.read_text() for path in tmp_path.iterdir())


def test_preference_pairs_and_multi_pass_attacks_give_the_local_scores(server, auxiliary_models):
    splits = tiny_language.make_preference_pairs(10, 1), tiny_language.make_preference_pairs(10, 2)
    options = {
        "attacks": "premia-pair,neighborhood,lowercase",
        "helpers": auxiliary_models,
        "neighbors": 2,
    }
    actual = run_audit(
        server,
        splits,
        reference=tiny_language.with_tokenizer(tiny_language.get_base_model()),
        **options,
    ).scores
    expected = tiny_language.run_audit(None, *splits, **options).scores
    assert actual.iloc[:, 3:].to_numpy() == pytest.approx(expected.iloc[:, 3:].to_numpy(), abs=1e-3)


def test_text_over_the_servers_context_length_is_scored_in_windows(server):
    server.max_token_count, text = 40, " ".join(MEMBERS[:5])
    model = endpoint.RemoteLanguageModel(server.url, None, http.RequestLimits(rate=1000), None)
    tokens = model.score_tokens([Passage.from_text(text)])
    assert len(tokens["id"]) == len(tiny_language.build_tokenizer()(text)["input_ids"]) - 1
    assert list(tokens["start"][1:]) == list(tokens["end"][:-1])


@pytest.mark.parametrize("fault", [429, 500, "slow", "cut", "short"])
def test_transient_fault_is_retried_and_persistent_fault_raises(server, fault):
    expected = run_audit(server, attacks="loss").scores
    server.faults, timeout = [fault] * 4, 0.5 if fault == "slow" else 60
    assert run_audit(server, attacks="loss", timeout=timeout).scores.equals(expected)
    server.faults, server.requests = [fault] * 1000, []
    with raises_code("retries-exhausted"):
        run_audit(server, attacks="loss", timeout=timeout, jobs=1)
    assert len(server.faults) == 995


def test_retry_after_and_rate_are_respected(server):
    server.faults, server.retry_after = [429], 0.4
    run_audit(server, attacks="loss", jobs=1)
    assert (
        server.requests[PROBE_REQUEST_COUNT + 1][0] - server.requests[PROBE_REQUEST_COUNT][0] >= 0.4
    )
    server.requests = []
    run_audit(server, attacks="loss", rate=40)
    assert server.requests[-1][0] - server.requests[0][0] > 0.9 * (len(server.requests) - 1) / 40


def test_request_budget_is_never_exceeded(server):
    with raises_code("budget-too-small") as error_info:
        run_audit(server, budget=30)
    assert "40 requests" in str(error_info.value)
    assert len(server.requests) == PROBE_REQUEST_COUNT
    server.faults, server.requests = [500, None] * 50, []
    with raises_code("budget-exhausted"):
        run_audit(server, budget=50, jobs=1)
    assert len(server.requests) == 49  # The 50th request is the GET that lists the models.
    server.faults = []
    attacks = {
        attack.id: attack for attack in run_audit(server, budget=112, attacks="all").result.attacks
    }
    assert (attacks["lowercase"].status, attacks["lowercase"].note) == ("ran", None)
    assert attacks["neighborhood"].skip_cause == "over-budget"


def test_interrupted_audit_resumes_and_completed_audit_deletes_its_responses(
    server, tmp_path, monkeypatch, stub_html
):
    monkeypatch.setattr(shards, "SMALL_SHARD_CHARACTERS", 1000)
    server.faults = [None] * 30 + [500] * 5
    with raises_code("retries-exhausted"):
        run_audit(server, out=tmp_path, jobs=1)
    for expected_count in (40 - (30 - SENTINEL_COUNT), 40):
        server.requests = []
        run_audit(server, out=tmp_path)
        assert (
            len(server.requests)
            == expected_count + PROBE_REQUEST_COUNT + SENTINEL_COUNT + REPEAT_QUERY_COUNT
        )


def test_logged_responses_of_another_model_at_the_same_url_are_discarded(
    server, tmp_path, monkeypatch, stub_html
):
    monkeypatch.setattr(shards, "SMALL_SHARD_CHARACTERS", 1000)
    expected = run_audit(server).scores
    server.faults, server.select_model = [None] * 38 + [500] * 5, tiny_language.get_base_model
    with raises_code("retries-exhausted"):
        run_audit(server, out=tmp_path, jobs=1)
    server.select_model = tiny_language.get_tuned_model
    assert run_audit(server, out=tmp_path).scores.equals(expected)


@pytest.mark.parametrize("fault", ["swapped midway", "random replica", "no budget"])
def test_failed_stable_outputs_check_deletes_the_logged_responses(
    server, tmp_path, fault, stub_html
):
    models = tiny_language.get_base_model(), tiny_language.get_tuned_model()
    rng = np.random.default_rng(0)
    server.select_model = {
        "swapped midway": lambda: models[len(server.requests) > 36],
        "random replica": lambda: models[rng.integers(2)],
        "no budget": tiny_language.get_tuned_model,
    }[fault]
    report = run_audit(server, out=tmp_path, jobs=1, budget=52 if fault == "no budget" else None)
    assert "stable-outputs" in [check.id for check in report.result.failed_checks]
    server.select_model = tiny_language.get_tuned_model
    assert run_audit(server, out=tmp_path).scores.equals(run_audit(server).scores)


@pytest.mark.parametrize(
    ("status", "code", "expected_detail"),
    [
        (401, "unauthorized", "LEAKMETER_API_KEY"),
        (307, "redirected", "307"),
        (404, "unsupported-endpoint", "404"),
        (500, "unsupported-endpoint", "500"),
    ],
)
def test_rejected_request_is_reported_without_the_api_key(server, status, code, expected_detail):
    server.default_fault = status
    with raises_code(code) as error_info:
        run_audit(server)
    assert expected_detail in str(error_info.value)
    assert API_KEY not in str(error_info.value)


def test_log_probs_shifted_by_one_token_are_rejected(server):
    server.log_prob_shift = 1
    with raises_code("unsupported-endpoint") as error_info:
        run_audit(server)
    assert "misplaced" in str(error_info.value)


def test_chat_only_server_can_confirm_but_not_rule_out_memorization(server):
    server.max_token_count, secret = 0, "sk-9fQ2xL7vB3mZ8kT1wR5y"
    records = [
        {"prompt": f"Question {index}?", "completion": f"Use {secret}{index}"}
        for index in range(20)
    ]

    def complete_memorized_text(messages):
        prefix = messages[-1]["content"].removeprefix(endpoint.CONTINUATION_INSTRUCTION)
        memorized_texts = [
            *SPLITS[0],
            *(record["prompt"] + record["completion"] for record in records[:10]),
        ]
        return "Sure: " + next(
            (text[len(prefix) :] for text in memorized_texts if text.startswith(prefix)), ""
        )

    server.chat = complete_memorized_text
    counts = leakmeter.memorization(server.url, *SPLITS, rate=1000).result.verbatim
    assert (counts.members.hits, counts.non_members.hits) == (20, 0)
    counts = leakmeter.memorization(
        server.url, records[:10], records[10:], rate=1000
    ).result.secrets["key"]
    assert (counts.members.hits, counts.non_members.hits) == (10, 0)
    server.chat = lambda _: None
    report = leakmeter.memorization(
        server.url, tiny_language.make_sentences(300, 11), SPLITS[1], rate=1000
    )
    assert (report.verdict, report.check("extracted=0.01").exit_code) == ("inconclusive", 3)


def test_served_model_is_required_if_the_server_has_several(server):
    server.models = ["one", "two"]
    with raises_code("ambiguous-served-model") as error_info:
        run_audit(server)
    assert "'one', 'two'" in str(error_info.value)
    run_audit(server, served_model="two", attacks="loss")
    assert {body["model"] for _, _, body in server.requests} == {"two"}


@pytest.fixture(scope="module")
def real_server_url(tmp_path_factory):
    directory = tiny_language.save_model(
        tiny_language.get_memorizing_model(), tmp_path_factory.mktemp("served") / "tuned", chat=True
    )
    port = find_free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", directory]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    with run_server_process(command, f"http://127.0.0.1:{port}/health", directory / "log"):
        yield f"http://127.0.0.1:{port}/v1"


@pytest.mark.outside
def test_real_generation_only_server_is_audited(real_server_url):
    result = leakmeter.audit(real_server_url, *SPLITS).result
    assert [attack.id for attack in result.get_attacks_by_status("ran")] == ["samia"]
    assert "log-probabilities" in next(
        attack.note for attack in result.attacks if attack.id == "loss"
    )
    assert result.headline.figures.auc.value > 0.75
    counts = leakmeter.memorization(real_server_url, *SPLITS).result.verbatim
    assert counts.members.hits >= 15
    assert counts.non_members.hits == 0
    chats = [
        [
            [{"role": "user", "content": text[:20]}, {"role": "assistant", "content": text[20:]}]
            for text in texts
        ]
        for texts in SPLITS
    ]
    assert leakmeter.memorization(real_server_url, *chats).result.verbatim.members.of == 20
