"""Real MLflow and MLServer servers, which `make test-outside` installs in .venv-servers."""

import json
import os
import subprocess
from pathlib import Path

import joblib
import pytest
from error_codes import raises_code
from extraction_targets import make_classification_data, train_logistic_model
from loopback_servers import find_free_port, run_server_process
from sample_tables import (
    make_people_pipeline,
    make_people_table,
    split_features_and_labels,
    train_people_model,
)
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

import leakmeter

pytestmark = pytest.mark.outside
SERVER_BIN_DIRECTORY = Path(__file__).parents[2] / ".venv-servers/bin"
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PATH": f"{SERVER_BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
}
TABLE = make_people_table(seed=2).dropna().query("city != 'None'")
CREDIT_MODEL = make_people_pipeline(LogisticRegression()).fit(
    *split_features_and_labels(make_people_table())
)
MLFLOW_SAVE_SCRIPT = """
import sys, joblib, mlflow.sklearn
from mlflow.models import infer_signature
model, rows = joblib.load("inputs.joblib")
mlflow.sklearn.save_model(
    model, "model", signature=infer_signature(rows), pyfunc_predict_fn=sys.argv[1],
    pip_requirements=[], serialization_format="cloudpickle",
)
"""


@pytest.fixture(scope="module")
def mlserver_url(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("mlserver"), find_free_port()
    settings = {"host": "127.0.0.1", "http_port": port, "grpc_port": find_free_port()}
    settings |= {"metrics_endpoint": None, "parallel_workers": 0}
    (directory / "settings.json").write_text(json.dumps(settings))
    svm = LinearSVC().fit(*make_classification_data())
    models = {
        "credit": CREDIT_MODEL,
        "forest": train_people_model(),
        "array": train_logistic_model(5, 3),
        "svm": svm,
    }
    for name, model in models.items():
        (directory / name).mkdir()
        joblib.dump(model, directory / name / "model.joblib")
        model_settings = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel"}
        model_settings["parameters"] = {"uri": "./model.joblib"}
        (directory / name / "model-settings.json").write_text(json.dumps(model_settings))
    base_url = f"http://127.0.0.1:{port}/v2"
    with run_server_process(
        [SERVER_BIN_DIRECTORY / "mlserver", "start", "."],
        f"{base_url}/models/svm/ready",
        directory / "log",
    ):
        yield f"{base_url}/models"


def prepare_mlflow_server(directory, model, rows, method_name):
    """Save `model`, and return its base URL and a context manager that runs the server."""
    joblib.dump((model, rows), directory / "inputs.joblib")
    save_command = [SERVER_BIN_DIRECTORY / "python", "-c", MLFLOW_SAVE_SCRIPT, method_name]
    subprocess.run(save_command, cwd=directory, check=True, env=os.environ | ENVIRONMENT)
    port = find_free_port()
    serve_arguments = (
        f"models serve -m model --env-manager local --host 127.0.0.1 --port {port}".split()
    )
    base_url = f"http://127.0.0.1:{port}"
    return base_url, run_server_process(
        [SERVER_BIN_DIRECTORY / "mlflow", *serve_arguments],
        f"{base_url}/ping",
        directory / "log",
        **ENVIRONMENT,
    )


def test_extraction_requests_probabilities_from_mlserver(mlserver_url, working_directory, run_cli):
    TABLE.to_csv("sample.csv", index=False)
    status, output, _ = run_cli(
        f"extract {mlserver_url}/credit --data sample.csv --label risk --budget 50"
    )
    assert (status, output.split()[:2]) == (0, ["EXACT", "COPY"])
    assert "gives probabilities to any client" in output
    surrogate = leakmeter.Surrogate.load("leakmeter-extraction/copy.npz")
    assert surrogate.predict_proba(TABLE) == pytest.approx(CREDIT_MODEL.predict_proba(TABLE))
    assert list(surrogate.predict(TABLE)) == list(CREDIT_MODEL.predict(TABLE))


def test_mlserver_array_and_label_only_models_are_extracted(mlserver_url):
    report = leakmeter.extract(f"{mlserver_url}/array/infer", make_classification_data()[0], 20)
    assert report.result.finding == "exact"
    result = leakmeter.extract(
        f"{mlserver_url}/svm", make_classification_data()[0], 80, rate=500
    ).result
    assert (result.model.gives, result.finding, result.data.notices) == ("labels", "close", [])


def test_mlserver_audit_equals_a_local_audit(mlserver_url):
    splits = [split_features_and_labels(make_people_table(seed=seed)) for seed in (0, 1)]
    attacks = ["loss", "label-only"]
    report = leakmeter.audit(f"{mlserver_url}/forest", *splits, attacks=attacks)
    assert report.scores.equals(
        leakmeter.audit(train_people_model(), *splits, attacks=attacks).scores
    )
    assert "gives probabilities to any client" in " ".join(report.result.warnings)


def test_unknown_mlserver_model_is_rejected(mlserver_url):
    with raises_code("request-rejected") as error_info:
        leakmeter.extract(f"{mlserver_url}/other", make_classification_data()[0], 20)
    assert "404" in str(error_info.value)


def test_mlflow_model_with_a_column_signature_and_labels_is_extracted_and_audited(tmp_path):
    features, labels = split_features_and_labels(TABLE)
    base_url, server = prepare_mlflow_server(tmp_path, CREDIT_MODEL, features, "predict")
    with server:
        report = leakmeter.extract(base_url, (features, labels), 120, rate=500)
        audit_report = leakmeter.audit(
            f"{base_url}/invocations",
            split_features_and_labels(make_people_table()),
            split_features_and_labels(make_people_table(seed=1)),
        )
    assert (report.result.model.gives, report.result.data.notices) == ("labels", [])
    assert (report.surrogate.predict(features) == CREDIT_MODEL.predict(features)).mean() > 0.98
    assert audit_report.result.model.on_members == CREDIT_MODEL.score(
        *split_features_and_labels(make_people_table())
    )


def test_mlflow_model_with_a_tensor_signature_and_probabilities_is_extracted(tmp_path):
    base_url, server = prepare_mlflow_server(
        tmp_path, train_logistic_model(5, 3), make_classification_data()[0], "predict_proba"
    )
    with server:
        report = leakmeter.extract(f"{base_url}/invocations", make_classification_data()[0], 20)
    assert report.result.finding == "exact"
