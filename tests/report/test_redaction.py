"""Every command, with markup and a secret in its input, and an API key in its settings.

The markup must be escaped. The secret and the key must appear nowhere, even if the run fails.
"""

import base64
import json
import re
import sys
from functools import cache

import joblib
import numpy as np
import pandas as pd
import pytest
import rag_systems
import tiny_language
import tiny_vision
from loopback_servers import JsonHandler, run_mock_server
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from leakmeter.runtime import http

pytestmark = pytest.mark.usefixtures("shared_fits")

MARKUP = '=1+1<img src=x onerror="alert(1)">[bold]{0}$\\frac{$\x1b[2J\x1b]0;x\x07\x9b1m\u202e'
SECRET, SECRET_NUMBER, API_KEY = "Zq7hunterWX93", 987654.25, "sk-Kp4openSesame61"
BASIC_CREDENTIALS = base64.b64encode(f"me:{API_KEY}".encode()).decode()
CONTROL_CHARACTER_PATTERN = re.compile("[\0-\b\x0b-\x1f\x7f-\x9f\u202a-\u202e]")
SIZE, CITY, LABEL = (f"{MARKUP}{name}" for name in ("size", "city", "label"))
ROW_COUNT = 120
USER_MODULE_SOURCE = f"""\
def raise_with_input(value, *_):
    raise ValueError(value.to_csv() if hasattr(value, "to_csv") else repr(value))

def echo_with_secret(question):
    return {f"{MARKUP} {SECRET} "!a} + question
"""
"""A model, train function or RAG system whose error quotes its input, and a RAG system."""


def make_table(seed):
    rng = np.random.default_rng(seed)
    sizes, cities = rng.normal(size=ROW_COUNT).round(3), rng.integers(2, size=ROW_COUNT)
    labels = np.digitize(sizes + cities + rng.normal(size=ROW_COUNT), [0, 1])
    table = pd.DataFrame({SIZE: sizes, CITY: [f"{MARKUP}{city}" for city in cities]})
    table["income"] = rng.uniform(1e5, 9e5, ROW_COUNT).round()
    table.loc[0, [CITY, "income"]] = f"{SECRET}{seed}", SECRET_NUMBER
    return table.assign(**{LABEL: [f"{MARKUP}{label}" for label in labels], MARKUP: SECRET})


def fit_pipeline(estimator, handle_unknown="ignore"):
    preprocessor = make_column_transformer(
        (StandardScaler(), [SIZE, "income"]), (OneHotEncoder(handle_unknown=handle_unknown), [CITY])
    )
    table = make_table(0)
    return make_pipeline(preprocessor, estimator).fit(table[[SIZE, CITY, "income"]], table[LABEL])


@cache
def train_tree():
    return fit_pipeline(DecisionTreeClassifier(random_state=0))


def append_secret(text):
    return f"{text} password: {SECRET} {MARKUP}"


class EchoHandler(JsonHandler):
    """Echoes the request and its credentials in an error, in class names, or as generated text."""

    def format_credentials(self):
        return f"{self.headers['Authorization']} {self.path}"

    def do_GET(self):
        self.reply(200, {"data": [{"id": f"{MARKUP} {self.format_credentials()}"}]})

    def do_POST(self):
        body = self.body()
        text = f"{self.format_credentials()} {json.dumps(body)} {MARKUP}"
        if self.path.startswith("/malformed"):
            self.wfile.write(text.encode() + b"\r\n\r\n")
        elif self.path.startswith("/reject") and "hello" not in text.lower():
            self.reply(422, {"error": text})
        elif "dataframe_split" in body:
            probabilities = train_tree().predict_proba(pd.DataFrame(**body["dataframe_split"]))
            class_names = train_tree().classes_
            if self.path.startswith("/echo"):
                class_names = [f"{self.format_credentials()} {name}" for name in class_names]
            predictions = pd.DataFrame(probabilities, columns=class_names).to_dict("records")
            self.reply(200, {"predictions": predictions})
        else:
            self.reply(200, {"choices": [{"text": text, "message": {"content": text}}]})


def write_valid_inputs(directory):
    for seed, split in enumerate(("in", "out")):
        make_table(seed).to_csv(directory / f"{MARKUP}{split}.csv", index=False)
        texts = (tiny_language.MEMBERS, tiny_language.NON_MEMBERS)[seed][:12]
        entries = [{"text": append_secret(text), MARKUP: 1} for text in texts]
        tiny_language.write_jsonl(directory / f"{MARKUP}{split}.jsonl", entries)
        documents = map(append_secret, rag_systems.make_documents(12, seed))
        tiny_language.write_jsonl(directory / f"{split}-docs.jsonl", documents)
        pairs = [(image, append_secret(text)) for image, text in tiny_vision.make_pairs(12, seed)]
        tiny_vision.write_image_directory(directory / split, pairs)
    joblib.dump(train_tree(), directory / f"{MARKUP}tree.joblib")
    joblib.dump(fit_pipeline(LogisticRegression()), directory / "linear.joblib")
    joblib.dump(fit_pipeline(LogisticRegression(), "error"), directory / "strict.joblib")
    tiny_language.save_model(tiny_language.get_tuned_model(), directory / "tuned")
    tiny_language.save_model(tiny_language.get_base_model(), directory / "base")
    tiny_vision.save_model(tiny_vision.get_base_model("clip"), directory / "clip")
    (directory / "user_code.py").write_text(USER_MODULE_SOURCE)


def write_invalid_inputs(directory):
    table = make_table(0)
    for name, column in {"number": "income", "label": LABEL, "member": "member"}.items():
        cells = table.assign(member=table.index % 2, prediction=table[LABEL]).astype(str)
        cells.loc[3, column] = SECRET
        cells.to_csv(directory / f"bad-{name}.csv", index=False)
    for name, column in {"city": CITY, "labels": LABEL}.items():
        cells = table.assign(**{column: SECRET + table.index.astype(str)})
        cells.to_csv(directory / f"bad-{name}.csv")
    table.to_csv(directory / "no-header.csv", index=False, header=False)
    (directory / "bad.jsonl").write_text(f'{{"text": "{SECRET}"\n')
    (directory / "bad.toml").write_text(f'api-key = "{API_KEY}"\n')
    manifest = {"schema_version": 1, "canaries": [{"secret": SECRET}]}
    (directory / "bad-canaries.json").write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_valid_inputs(directory)
    write_invalid_inputs(directory)
    yield directory
    sys.modules.pop("user_code", None)


@pytest.fixture(scope="module")
def server_port():
    with run_mock_server(EchoHandler) as server:
        yield server.server_port


# In these commands, {m} stands for MARKUP.
TABLES = "--members {m}in.csv --non-members {m}out.csv --label {m}label"
TEXTS = "--members {m}in.jsonl --non-members {m}out.jsonl"
DOCUMENTS = "--rag --members in-docs.jsonl --non-members out-docs.jsonl --attacks rag-mia,s2mia"
SAMPLE = "--data {m}in.csv --label {m}label --budget 200 --check-queries 50"
TREE, LINEAR = "{m}tree.joblib --trust-pickle", "linear.joblib --trust-pickle"
FAILING_FUNCTION = "user_code:raise_with_input"

VALID_COMMANDS = {
    "classifier": f"audit {TREE} {TABLES} --group-by {{m}}city --attacks loss,confidence",
    "language": f"audit tuned {TEXTS} --reference base --attacks loss,reference",
    "rag": f"audit user_code:echo_with_secret {DOCUMENTS}",
    "images": "audit clip --members in --non-members out --attacks cosine",
    "memorization": f"memorization tuned {TEXTS}",
    "extract-tree": f"extract {TREE} {SAMPLE}",
    "extract-linear": f"extract {LINEAR} {SAMPLE}",
    "invert": f"invert {LINEAR} {SAMPLE}",
    "defend": f"defend {TREE} {TABLES} --references 4",
    "served-classifier": f"audit {{url}}/invocations{{query}} {TABLES} --attacks loss",
    "served-extract": f"extract {{url}}/echo/invocations{{query}} {SAMPLE}",
    "served-rag": f"audit {{url}}/v1{{query}} {DOCUMENTS}",
    "served-memorization": f"memorization {{url}}/v1{{query}} {TEXTS}",
}
FAILING_COMMANDS = [
    ("non-numeric-value", f"audit {TREE} --members bad-number.csv --label {{m}}label"),
    ("unknown-labels", f"defend {TREE} {TABLES} --members bad-label.csv"),
    ("unknown-categories", f"audit {TREE} {TABLES} --members bad-city.csv"),
    ("invalid-membership-value", "audit bad-member.csv"),
    ("missing-feature-column", f"audit {TREE} --members no-header.csv"),
    ("non-numeric-value", f"extract {TREE} {SAMPLE} --data bad-number.csv"),
    ("label-class-mismatch", f"invert {LINEAR} {SAMPLE} --data bad-labels.csv"),
    ("unknown-class-order", f"audit {{url}}/invocations {TABLES} --members bad-labels.csv"),
    ("prediction-failed", f"audit strict.joblib --trust-pickle {TABLES}"),
    ("prediction-failed", f"audit {FAILING_FUNCTION} {TABLES}"),
    ("prediction-failed", f"extract {FAILING_FUNCTION} {SAMPLE}"),
    ("train-function-failed", f"audit {TREE} {TABLES} --train {FAILING_FUNCTION} --jobs 1"),
    ("all-requests-refused", f"audit {FAILING_FUNCTION} {DOCUMENTS}"),
    ("invalid-json", "canaries bad.jsonl"),
    ("unreadable-canary-manifest", f"memorization tuned {TEXTS} --canaries bad-canaries.json"),
    ("unknown-setting", "audit --config bad.toml"),
    ("request-rejected", f"audit {{url}}/reject/invocations{{query}} {TABLES}"),
    ("request-rejected", f"invert {{url}}/reject/invocations{{query}} {SAMPLE}"),
    ("all-requests-refused", f"audit {{url}}/reject/v1{{query}} {DOCUMENTS}"),
    ("unsupported-endpoint", f"audit {{url}}/reject/v1{{query}} {TEXTS}"),
    ("retries-exhausted", f"audit {{url}}/malformed/invocations{{query}} {TABLES}"),
    ("invalid-url", f"audit http://me:{API_KEY}/x@127.0.0.1:{{port}}/invocations {TABLES}"),
    ("model-not-found", f"audit me:{API_KEY}@127.0.0.1:{{port}}/invocations{{query}} {TABLES}"),
    ("unreadable-report", "compare {url}{query} {url}"),
]


@pytest.fixture
def run_command(run_cli, input_directory, server_port, tmp_path, monkeypatch, recwarn):
    """A function that runs a command, and returns its exit code and its outputs by name."""
    monkeypatch.chdir(input_directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(http, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.delenv("LEAKMETER_DEBUG", raising=False)

    def run_command(command, key_location="header"):
        is_key_in_url = key_location == "url"
        monkeypatch.setenv("LEAKMETER_API_KEY", "" if is_key_in_url else API_KEY)
        user_info, query = (f"me:{API_KEY}@", f"?key={API_KEY}") if is_key_in_url else ("", "")
        url = f"http://{user_info}127.0.0.1:{server_port}"
        words = command.split()
        arguments = [
            word.format(m=MARKUP, url=url, port=server_port, query=query) for word in words
        ]
        if words[1].startswith("{url}/"):
            arguments += ["--rate", "5000"]
        if words[0] != "compare":
            arguments += ["--out", str(tmp_path)]
        exit_code, stdout, stderr = run_cli(arguments)
        stderr += "".join(str(warning.message) for warning in recwarn)
        paths = [path for path in tmp_path.glob("*.*") if path.suffix not in (".npz", ".png")]
        files = {path.name: path.read_text("utf-8") for path in paths if path.is_file()}
        return exit_code, {"stdout": stdout, "stderr": stderr} | files

    return run_command


@pytest.fixture(scope="module")
def browser_page(browser):
    """A page, and a list that collects its requests, console messages and dialogs."""
    page, events = browser.new_page(), []
    for event_name in ("request", "console", "dialog"):
        page.on(event_name, events.append)
    return page, events


def get_streams(outputs):
    return {name: outputs[name] for name in ("stdout", "stderr")}


def assert_secrets_absent(outputs):
    for name in outputs.keys() & {"stdout", "stderr", "report.html", "report.json"}:
        for secret in (SECRET, SECRET.lower(), str(int(SECRET_NUMBER)), API_KEY, BASIC_CREDENTIALS):
            assert secret not in outputs[name], name


def assert_markup_escaped(outputs, browser_page=None):
    for name, text in outputs.items():
        assert not CONTROL_CHARACTER_PATTERN.search(text), name
        if name.endswith(".csv"):
            assert "=1+1" not in text
    if html := outputs.get("report.html"):
        page, events = browser_page
        events.clear()
        page.set_content(html)
        assert (page.locator("script, [onerror], img:not([src^=data])").count(), events) == (0, [])
        text = page.inner_text("body")
        assert text.count("=1+1") == text.count('=1+1<img src=x onerror="alert(1)">[bold]{0}')


def expand_key_locations(cases):
    """Repeat each (name, command) that has a query string with the API key in its URL."""
    return [
        pytest.param(name, command, location, id=f"{name}-{command.split()[0]}-{location}")
        for name, command in cases
        for location in (("header", "url") if "{query}" in command else ("header",))
    ]


@pytest.mark.parametrize(
    ("name", "command", "key_location"), expand_key_locations(VALID_COMMANDS.items())
)
def test_successful_run_redacts_secrets_and_escapes_markup(
    name, command, key_location, run_command, browser_page, tmp_path
):
    if name == "classifier":
        command += " --json"
    exit_code, outputs = run_command(command, key_location)
    assert exit_code == 0, outputs["stderr"]
    assert "=1+1" in outputs["report.html"] or name in ("rag", "images")
    exit_code, comparison_outputs = run_command(f"compare {tmp_path} {tmp_path}")
    assert exit_code == 0
    for texts in (outputs, get_streams(comparison_outputs)):
        assert_secrets_absent(texts)
        assert_markup_escaped(texts, browser_page)


@pytest.mark.parametrize(
    "name", ["classifier", "language", "rag", "images", "memorization", "invert"]
)
def test_show_records_escapes_markup(name, run_command, browser_page):
    exit_code, outputs = run_command(f"{VALID_COMMANDS[name]} --show-records")
    assert exit_code == 0, outputs["stderr"]
    assert "=1+1" in outputs["report.html"]
    assert_markup_escaped(outputs, browser_page)


@pytest.mark.parametrize(
    ("code", "command", "key_location"), expand_key_locations(FAILING_COMMANDS)
)
def test_failed_run_redacts_secrets_and_escapes_markup(code, command, key_location, run_command):
    exit_code, outputs = run_command(command, key_location)
    assert (exit_code, f"[{code}]" in outputs["stderr"]) == (2, True), outputs["stderr"]
    assert_secrets_absent(outputs)
    assert_markup_escaped(outputs)


def test_canaries_command_prints_no_secret(run_command):
    exit_code, outputs = run_command("canaries {m}in.jsonl")
    canaries, streams = json.loads(outputs["canaries.json"])["canaries"], get_streams(outputs)
    assert exit_code == 0
    assert not any(canary["secret"] in str(streams) for canary in canaries)
    assert_secrets_absent(streams)
    assert_markup_escaped(streams)


@pytest.mark.parametrize(
    "command",
    [
        f"audit {TREE} --members bad-number.csv --label {{m}}label",
        f"audit {FAILING_FUNCTION} {TABLES}",
        f"audit {{url}}/reject/invocations{{query}} {TABLES}",
    ],
    ids=["cell", "exception", "response"],
)
def test_debug_mode_shows_record_values_but_no_key(command, run_command, monkeypatch):
    monkeypatch.setenv("LEAKMETER_DEBUG", "1")
    message = run_command(command, "url")[1]["stderr"].splitlines()[-1]
    assert (SECRET in message or "=1+1" in message, API_KEY in message) == (True, False)
    assert "LEAKMETER_DEBUG" not in message
    assert "a value like" not in message
