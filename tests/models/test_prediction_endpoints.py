"""Prediction endpoints, tested against a mock server that injects faults."""

import time

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from extraction_targets import make_classification_data, train_logistic_model, train_regression_tree
from loopback_servers import JsonHandler, run_mock_server
from sample_tables import make_forest, make_noisy_splits

import leakmeter
from leakmeter.model_extraction.inputs import MAX_REPEAT_QUERIES
from leakmeter.models.classifier.cached_target import CACHE_VERIFICATION_ROW_COUNT
from leakmeter.runtime import http

SAMPLE = make_classification_data()[0]
API_KEY = "a-very-secret-key"


class PredictionHandler(JsonHandler):
    def do_GET(self):
        self.reply(200, self.server.metadata)

    def do_POST(self):
        server, body = self.server, self.body()
        rows = np.array(server.decode_request(body), dtype=float).reshape(-1, server.feature_count)
        with server.lock:
            server.requests.append((time.monotonic(), self.headers, body))
            fault = server.faults.get(len(server.requests), server.default_fault)
            fault = 413 if len(rows) > server.max_row_count else fault
            if fault not in (401, 413, 429):
                server.received_rows += map(tuple, rows)
        if isinstance(fault, int):
            headers = [("Retry-After", server.retry_after), ("Location", "/elsewhere")]
            return self.reply(fault, {"error": self.headers["Authorization"]}, headers)
        if fault == "slow":
            time.sleep(0.6)
        predictions = server.predict(rows)
        predictions = {"nan": predictions * np.nan, "short": predictions[1:]}.get(
            fault, predictions
        ).tolist()
        if fault is None:
            server.answered_rows += map(tuple, rows)
        padding = " " * 200_000 if fault == "huge" else ""
        return self.reply(200, server.encode_response(predictions) | {"padding": padding})


def run_prediction_server():
    """Serve an MLflow-style endpoint. `faults` maps one-based request numbers to faults."""
    return run_mock_server(
        PredictionHandler, requests=[], received_rows=[], answered_rows=[], faults={},
        default_fault=None, retry_after=0, max_row_count=10**6, feature_count=5, metadata={},
        path="/invocations", predict=train_logistic_model().predict_proba,
        decode_request=lambda body: body["inputs"],
        encode_response=lambda predictions: {"predictions": predictions},
    )  # fmt: skip


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(http, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(http, "MAX_RESPONSE_BYTES", 100_000)
    monkeypatch.setenv("LEAKMETER_API_KEY", API_KEY)
    with run_prediction_server() as server:
        yield server


@pytest.fixture(scope="module")
def uninterrupted_run():
    """The result and the request count of extracting a regression tree without faults."""
    with run_prediction_server() as server:
        server.predict = train_regression_tree(40).predict
        return run_extraction(server, 500).result, len(server.requests)


def run_extraction(server, budget=40, data=SAMPLE, **options):
    # Only the "slow" fault gets a short timeout, since CPU contention could also trigger one.
    timeout = 0.3 if "slow" in (server.default_fault, *server.faults.values()) else 60
    options = {"rate": 5000, "check_queries": 100, "timeout": timeout} | options
    return leakmeter.extract(server.root + server.path, data, budget, **options)


@pytest.mark.parametrize("fault", [429, 500, 503, "slow", "nan", "short"])
def test_transient_fault_is_retried(fault, server):
    server.faults = {1: fault, 6: fault}
    assert run_extraction(server).result.finding == "exact"
    assert len(server.received_rows) <= 40 + 100


@pytest.mark.parametrize(
    ("fault", "code", "expected_detail", "request_count"),
    [
        (429, "retries-exhausted", "status 429", 5),
        (500, "retries-exhausted", "status 500", 10),
        ("slow", "retries-exhausted", "Timeout", 5),
        ("nan", "retries-exhausted", "NaN", 5),
        ("short", "retries-exhausted", "0 rows for 1", 5),
        ("huge", "response-too-large", "MiB", 1),
        (401, "unauthorized", "LEAKMETER_API_KEY", 1),
        (307, "request-rejected", "307", 2),
    ],
)
def test_persistent_fault_is_reported_without_the_api_key(
    fault, code, expected_detail, request_count, server
):
    server.default_fault = fault
    server.decode_request = lambda body: body.get("inputs") or body["dataframe_split"]["data"]
    with raises_code(code) as error_info:
        run_extraction(server)
    assert len(server.requests) == request_count
    assert expected_detail in str(error_info.value)
    assert API_KEY not in str(error_info.value)


@pytest.mark.parametrize("fault_interval", [3, 4, 7])
def test_rows_of_failed_requests_count_against_the_budget(fault_interval, server):
    server.predict = train_regression_tree(40).predict
    server.faults = dict.fromkeys(range(6, 500, fault_interval), 500)
    result = run_extraction(server, 300).result
    assert len(server.answered_rows) < len(server.received_rows) <= 300 + 100
    assert result.spending.queries + result.spending.check_queries == len(server.received_rows)


def test_retry_after_rate_and_batch_size_are_respected(server):
    server.faults, server.retry_after = {2: 429}, 0.4
    run_extraction(server, rate=50, batch_size=10)
    timestamps, headers, bodies = zip(*server.requests, strict=True)
    assert timestamps[2] - timestamps[1] >= 0.4
    assert timestamps[-1] - timestamps[2] >= 0.8 * (len(timestamps) - 3) / 50
    assert max(len(body["inputs"]) for body in bodies) == 10
    assert headers[0]["User-Agent"].startswith("leakmeter/")


def test_batch_size_is_halved_after_status_413(server):
    server.max_row_count = 7
    assert run_extraction(server).result.finding == "exact"


@pytest.mark.parametrize(
    "failing_request_index", [2, 4, -9 - MAX_REPEAT_QUERIES, -2 - MAX_REPEAT_QUERIES]
)
def test_resumed_extraction_repeats_only_verification_rows(
    failing_request_index, uninterrupted_run, server, tmp_path, capsys
):
    server.predict, server.path = train_regression_tree(40).predict, "/invocations?key=hush"
    expected, request_count = uninterrupted_run
    server.faults = {range(request_count)[failing_request_index] + 1: 401}
    with raises_code("request-rejected"):
        run_extraction(server, 500, out=tmp_path)
    (log_path,) = tmp_path.glob(".leakmeter-cache/*")
    assert not log_path.stat().st_mode & 0o077
    with log_path.open("a") as file:
        file.write('\n0123456789abcdef {"keys": [1, 2')  # A line that a kill truncated.

    report = run_extraction(server, 500, out=tmp_path)
    assert len(server.answered_rows) <= 500 + 100 + CACHE_VERIFICATION_ROW_COUNT
    # Each run repeats its first row in a request for probabilities.
    assert (
        len(server.answered_rows) - len(set(server.answered_rows))
        <= 2 + CACHE_VERIFICATION_ROW_COUNT + MAX_REPEAT_QUERIES
    )
    assert report.result.fidelity.min_agreement == pytest.approx(
        expected.fidelity.min_agreement, abs=0.05
    )
    assert "Reusing" in capsys.readouterr().err
    assert not log_path.exists()
    assert "hush" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("template", "decode_request", "encode_response", "response_path"),
    [
        (
            '{"instances": "$rows"}',
            lambda body: body["instances"],
            lambda predictions: {"out": predictions},
            "out",
        ),
        (
            {"v": 2, "batch": "$records"},
            lambda body: [list(record.values()) for record in body["batch"]],
            lambda predictions: {
                "r": [{"id": 7, "p": {"yes": p, "no": q}} for q, p in predictions]
            },
            "r",
        ),
        (
            '{"x": "$row"}',
            lambda body: [body["x"]],
            lambda predictions: {"r": {"score": predictions[0][1]}},
            "r.score",
        ),
    ],
)
def test_custom_json_api_is_queried_through_templates(
    template, decode_request, encode_response, response_path, server
):
    server.decode_request, server.encode_response, server.path = (
        decode_request,
        encode_response,
        "/score/",
    )
    report = run_extraction(server, request=template, reply=response_path)
    assert report.surrogate.predict_proba(SAMPLE) == pytest.approx(
        train_logistic_model().predict_proba(SAMPLE)
    )


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({}, "unknown-prediction-protocol"),
        ({"request": '{"inputs": ""}'}, "invalid-row-placeholders"),
        ({"request": "{inputs"}, "invalid-request-template"),
        ({"request": '{"inputs": "$rows"}', "reply": "a["}, "invalid-response-path"),
        ({"request": '{"inputs": "$rows"}', "reply": "wrong"}, "retries-exhausted"),
    ],
)
def test_invalid_template_is_rejected(options, code, server):
    server.path = "/score"
    with raises_code(code):
        run_extraction(server, **options)


def test_kserve_metadata_determines_input_names_and_types(server):
    server.path = "/v2/models/m/versions/3/infer"
    datatypes = dict(zip("abcde", ["INT32", *["FP32"] * 4], strict=True))
    server.metadata = {
        "inputs": [
            {"name": name, "datatype": datatype, "shape": [-1, 1]}
            for name, datatype in datatypes.items()
        ]
    }
    server.decode_request = lambda body: np.transpose([tensor["data"] for tensor in body["inputs"]])
    server.encode_response = lambda predictions: {
        "outputs": [
            {
                "name": "label",
                "datatype": "INT64",
                "shape": [len(predictions)],
                "data": [0] * len(predictions),
            },
            {"name": "p", "datatype": "FP32", "shape": [len(predictions), 2], "data": predictions},
        ]
    }
    table = pd.DataFrame(SAMPLE, columns=list("ABCDE")).round({"A": 0}).assign(income="high")
    assert run_extraction(server, data=table.iloc[:, ::-1]).result.finding == "exact"
    sent_tensors = server.requests[-1][2]["inputs"]
    assert {tensor["name"]: tensor["datatype"] for tensor in sent_tensors} == datatypes
    assert {type(value) for value in sent_tensors[0]["data"]} == {int}


def test_resumed_audit_equals_a_local_audit(server, tmp_path, disable_tree_proxies, stub_html):
    splits = make_noisy_splits(200)
    model = make_forest().fit(*splits[0])
    server.predict, server.feature_count, server.faults = model.predict_proba, 10, {3: 401}
    options = {"attacks": ["loss"], "rate": 5000, "out": tmp_path}
    with raises_code("request-rejected"):
        leakmeter.audit(server.root + server.path, *splits, **options)
    report = leakmeter.audit(server.root + server.path, *splits, **options)
    assert report.scores.equals(leakmeter.audit(model, *splits, attacks=["loss"]).scores)
    stability_query_count = 24
    assert len(server.answered_rows) == 400 + CACHE_VERIFICATION_ROW_COUNT + stability_query_count
