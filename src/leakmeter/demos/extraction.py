"""Extraction of a small credit model that is served on the loopback interface."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from rich.console import Console
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import leakmeter
from leakmeter.report.text import build_summary_table

_BUDGETS_BY_OUTPUT: dict[Literal["probabilities", "labels"], int] = {
    "probabilities": 100,
    "labels": 200,
}


def run_demo(output_directory: Path, console: Console) -> None:
    """Extract the served model from its probabilities, and then from its labels alone."""
    sample = generate_credit_applicants(1000, seed=2)
    with serve_demo_model(train_credit_model()) as url:
        console.print(f"A credit model is served at {url}, at 0.01 a query.")
        for answers, budget in _BUDGETS_BY_OUTPUT.items():
            console.rule(f"If the server gives {answers}")
            directory = output_directory / f"extraction-{answers}"
            report = leakmeter.extract(
                url, sample, budget, answers=answers, price=0.01, out=directory
            )
            console.print(build_summary_table(report.result, directory))


def generate_credit_applicants(row_count: int, seed: int) -> pd.DataFrame:
    """Return `row_count` synthetic credit applications."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame({
        "age": rng.integers(18, 80, row_count),
        "income": rng.lognormal(10.5, 0.4, row_count).round(2),
        "debt share": rng.beta(2, 5, row_count).round(3),
        "late payments": rng.poisson(1.2, row_count),
        "housing": rng.choice(["owns", "rents", "with family"], row_count),
        "purpose": rng.choice(["business", "car", "education", "furniture", "travel"], row_count),
    })  # fmt: skip


def train_credit_model() -> Pipeline:
    """Train a logistic regression on scaled and one-hot encoded applications."""
    rows = generate_credit_applicants(5000, seed=0)
    risk = 4 * rows["debt share"] + 0.6 * rows["late payments"] - rows["income"] / 30_000
    risk += 0.8 * rows["purpose"].isin(["business", "travel"]) - (rows["housing"] == "owns")
    risk += np.random.default_rng(1).logistic(0.3 - rows["age"] / 60)
    preprocessor = make_column_transformer(
        (OneHotEncoder(), ["housing", "purpose"]), remainder=StandardScaler()
    )
    labels = np.where(risk > 0, "decline", "approve")
    return make_pipeline(preprocessor, LogisticRegression()).fit(rows, labels)


@contextmanager
def serve_demo_model(model: Pipeline) -> Iterator[str]:
    """Serve probabilities in MLflow's protocol while the block runs, and yield the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            probabilities = model.predict_proba(pd.DataFrame(**request["dataframe_split"]))
            predictions = pd.DataFrame(probabilities, columns=model.classes_).to_dict("records")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"predictions": predictions}).encode())

        def log_message(self, *_: Any) -> None:
            """Suppress the access log."""

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/invocations"
        finally:
            server.shutdown()
