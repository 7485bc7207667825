"""Audits of RAG systems behind a chat API or a JSON API."""

import time

import pytest
from error_codes import raises_code
from loopback_servers import JsonHandler, run_mock_server
from rag_systems import HELD_OUT_DOCUMENTS, STORED_DOCUMENTS, RetrievalSystem, generate_questions
from sample_tables import get_attack_statuses

import leakmeter
from leakmeter.membership.validity import REPEAT_QUERY_COUNT
from leakmeter.runtime import http

JSON_API_OPTIONS = {
    "request": '{"query": {"text": "$question"}}',
    "reply": "data.text",
    "rag": None,
}


class RagHandler(JsonHandler):
    """Serves `server.system`. `server.faults` maps request numbers to HTTP statuses."""

    def do_GET(self):
        self.reply(404, {})

    def do_POST(self):
        server, body = self.server, self.body()
        question = body["query"]["text"] if "query" in body else body["messages"][0]["content"]
        with server.lock:
            server.questions.append(question)
            server.active_count += 1
            server.max_active_count = max(server.max_active_count, server.active_count)
            status = server.faults.get(len(server.questions), 200)
        time.sleep(0.003)
        with server.lock:
            server.active_count -= 1
        if ("logprobs" in body and not server.has_log_probs) or server.blocked_text in question:
            status = 400
        if status != 200:
            return self.reply(status, {"error": "no"})
        is_probe = "hello" in question
        response = {"answer": "Hi", "logprobs": []} if is_probe else server.system(question)
        if "query" in body:
            return self.reply(200, {"data": {"text": response["answer"]}})
        log_probs = {"content": response["logprobs"]} if body.get("logprobs") else None
        choice = {"message": {"content": response["answer"]}, "logprobs": log_probs}
        return self.reply(200, {"choices": [choice]})


def run_rag_server(system):
    return run_mock_server(
        RagHandler,
        system=system,
        questions=[],
        active_count=0,
        max_active_count=0,
        faults={},
        has_log_probs=True,
        blocked_text="\0",
    )


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(http, "INITIAL_BACKOFF_SECONDS", 0.001)
    with run_rag_server(RetrievalSystem(logprobs=True)) as server:
        yield server


def run_audit(server, document_count=20, **options):
    splits = STORED_DOCUMENTS[:document_count], HELD_OUT_DOCUMENTS[:document_count]
    return leakmeter.audit(f"{server.root}/v1", *splits, **{"rag": True, "rate": 5000} | options)


@pytest.mark.parametrize("has_log_probs", [True, False])
def test_chat_server_audit_retries_and_limits_concurrency(has_log_probs, server):
    server.has_log_probs, server.faults = has_log_probs, {9: 429, 30: 500}
    report = run_audit(server, jobs=3)
    assert report.verdict == "leak"
    assert get_attack_statuses(report)["rag-mia-log-p"] == ("ran" if has_log_probs else "skipped")
    assert 1 < server.max_active_count <= 3


def test_rejected_template_makes_only_its_attack_inconclusive(server):
    server.blocked_text = "context"
    report = run_audit(server)
    assert (report.verdict, get_attack_statuses(report)["rag-mia"]) == ("leak", "inconclusive")


def test_request_count_stays_within_budget(server):
    run_audit(server, budget=130)
    assert 120 < len(server.questions) <= 130


def test_retries_that_exhaust_budget_skip_last_attack(server):
    server.faults = dict.fromkeys(range(10, 200, 20), 503)
    assert get_attack_statuses(run_audit(server, budget=203))["mba"] == "skipped"
    assert len(server.questions) == 203 - 1  # One request listed the models.


def test_interrupted_audit_reuses_verified_responses(server, tmp_path):
    server.faults = {100: 401}
    with raises_code("request-rejected") as error_info:
        run_audit(server, out=tmp_path)
    error_info.match("401")
    assert run_audit(server, out=tmp_path).verdict == "leak"
    # 40 documents cost 200 questions. A quarter of the about 100 saved responses are verified.
    assert len(set(server.system.asked)) == 200
    assert len(server.system.asked) == pytest.approx(200 + 25 + REPEAT_QUERY_COUNT, abs=1)
    assert not (tmp_path / ".leakmeter-cache").exists()


def test_json_api_audit_uses_served_question_generator(server):
    def generate_response(prompt):
        return {"answer": generate_questions(prompt), "logprobs": []}

    with run_rag_server(generate_response) as generator_server:
        helpers = {"questions": f"{generator_server.root}/v1"}
        report = run_audit(server, 12, helpers=helpers, **JSON_API_OPTIONS)
    assert (report.verdict, get_attack_statuses(report)["interrogation"]) == ("leak", "ran")


def test_wrong_response_path_is_rejected(server):
    with raises_code("response-path-not-found"):
        run_audit(server, **JSON_API_OPTIONS | {"reply": "answer"})
