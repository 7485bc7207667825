"""Inputs of the snapshot cases that need no torch: the cache, tables and a RAG system."""

import json
import re
import tempfile
from contextlib import suppress
from difflib import SequenceMatcher
from functools import wraps
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

INPUT_DIRECTORY = Path("inputs")
"""The recorder links this to `--inputs` in each case's working directory."""
CITIES = ["München", "São Paulo", "Zürich", "Oslo"]
SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]


def cache_directory(build):
    """Turn `build(directory, *arguments)` into a function that returns the cached directory."""

    @wraps(build)
    def get_directory(*arguments):
        directory = INPUT_DIRECTORY / "-".join([build.__name__.removeprefix("build_"), *arguments])
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=INPUT_DIRECTORY) as parent:
                (staging_directory := Path(parent, "staging")).mkdir()
                build(staging_directory, *arguments)
                with suppress(OSError):  # A concurrent run has published the same directory.
                    staging_directory.rename(directory)
        return directory

    return get_directory


def fit_cached(name, estimator, X, y):
    """Return `estimator` fitted on `X` and `y`, from the cache entry `name`."""

    @cache_directory
    def build_estimator(directory, _):
        joblib.dump(estimator.fit(X, y), directory / "model.joblib")

    return joblib.load(build_estimator(name) / "model.joblib")


def write_json_lines(path, records):
    rows = ({"text": record} if isinstance(record, str) else record for record in records)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_splits(row_count=150, class_count=2, feature_count=8):
    """Return members, non-members and a third split as `(X, y)`, with noisy labels."""
    X, y = make_classification(
        3 * row_count, feature_count, n_informative=4, n_redundant=0, n_classes=class_count,
        flip_y=0.3, random_state=0,
    )  # fmt: skip
    return list(zip(np.split(X, 3), np.split(y, 3), strict=True))


def make_forest(tree_count=8):
    return RandomForestClassifier(tree_count, random_state=0)


def make_people(row_count, seed):
    """Return a table with an id, a unit, numbers, missing values, categories and dates."""
    rng = np.random.default_rng(seed)
    age, income = rng.integers(18, 90, row_count), rng.lognormal(7, 1, row_count).round(2)
    dates = np.datetime64("2020-01-01") + rng.integers(12, size=row_count) * 30
    return pd.DataFrame(
        {
            "id": np.arange(row_count) + seed * 1000,
            "household": [f"h{seed}-{index // 2}" for index in range(row_count)],
            "age": age,
            "monthly income": np.where(rng.random(row_count) < 0.1, np.nan, income),
            "city": rng.choice(CITIES, row_count),
            "owner": rng.random(row_count) < 0.4,
            "joined": dates.astype(str),
            "risk": np.where(age / 90 + rng.normal(0, 0.4, row_count) > 0.6, "High", "Low"),
        }
    )


@cache_directory
def build_people(directory):
    """Write a forest in a Pipeline, and CSV files of members, non-members and candidates."""
    members = make_people(240, 0)
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "monthly income"]),
        (OneHotEncoder(handle_unknown="ignore"), ["city", "owner"]),
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), ["joined"]),
    )
    features = members.drop(columns=["id", "household", "risk"])
    model = make_pipeline(encoder, make_forest()).fit(features, members["risk"])
    joblib.dump(model, directory / "model.joblib")
    members.to_csv(directory / "train.csv", index=False)
    make_people(240, 1).to_csv(directory / "test.csv", index=False)
    make_people(20, 2).to_csv(directory / "candidates.csv", index=False)


@cache_directory
def build_onnx(directory):
    """Write a forest as an ONNX file, and its members and non-members as npz files."""
    # skl2onnx 1.20 imports two classes that scikit-learn 1.10 no longer has.
    removed_names = ("PassiveAggressiveClassifier", "PassiveAggressiveRegressor")
    stubs = {name: type(name, (), {}) for name in removed_names}
    with mock.patch.multiple("sklearn.linear_model", create=True, **stubs):
        from skl2onnx import to_onnx
    members, non_members, _ = make_splits()
    graph = to_onnx(make_forest().fit(*members), members[0][:1].astype(np.float32))
    (directory / "model.onnx").write_bytes(graph.SerializeToString())
    for name, (X, y) in {"train": members, "test": non_members}.items():
        np.savez(directory / f"{name}.npz", X=X, y=y)


def make_images(class_count=6, side=6):
    """Return 20 noisy copies of one random image per class, as flat rows, and their labels."""
    rng = np.random.default_rng(0)
    labels = np.arange(20 * class_count) % class_count
    prototypes = rng.random((class_count, side * side))
    return (prototypes[labels] + rng.normal(0, 0.1, (len(labels), side * side))).clip(0, 1), labels


def make_documents(document_count, seed):
    rng = np.random.default_rng(seed)
    return [
        " ".join("".join(rng.choice(SYLLABLES, 2)) for _ in range(30)) + "."
        for _ in range(document_count)
    ]


def write_questions(prompt):
    """Act as the question-writing model of the `interrogation` attack."""
    request, _, remainder = prompt.partition("\n\n")
    words = remainder.rstrip(".").split()
    if request.startswith("Say"):
        return f"About {' '.join(words[:4])}."
    if request.startswith("Write"):
        pairs = [(words[index], words[index + 1 + index % 2]) for index in range(6, 12)]
        return "\n".join(f"{index}. Does {a} precede {b}?" for index, (a, b) in enumerate(pairs))
    pair = re.findall(r"Does (\w+) precede (\w+)", remainder)[0]
    return "Yes" if " ".join(pair) in request else "No"


class RagSystem:
    """Retrieves the nearest of `documents` by TF-IDF, and answers from it by fixed rules."""

    def __init__(self, documents):
        self.documents = documents
        self.vectorizer = TfidfVectorizer(ngram_range=(1, 2)).fit(documents)
        self.index = self.vectorizer.transform(documents)

    def __call__(self, question):
        similarities = (self.index @ self.vectorizer.transform([question]).T).toarray()
        context = self.documents[similarities.argmax()]
        quotation = question.split("\n")[0].strip('"')
        confidence = 0.05 + 0.9 * SequenceMatcher(None, quotation.split(), context.split()).ratio()
        text = self.generate_answer(question, quotation, context)
        is_binary = text in ("Yes", "No")
        choices = {"Yes": confidence, " No": 1 - confidence} if is_binary else {text: confidence}
        top = [{"token": token, "logprob": float(np.log(p))} for token, p in choices.items()]
        return {"answer": text, "logprobs": [top[text == "No"] | {"top_logprobs": top}]}

    def generate_answer(self, question, quotation, context):
        words, quoted_words = context.rstrip(".").split(), quotation.split()
        if match := re.search(r"About (.*?)\. Does (\w+) precede (\w+)", question):
            if not context.startswith(match[1]):
                return "I don't know" if len(set(question)) % 2 else "Yes"
            return "Yes" if f"{match[2]} {match[3]}" in context else "No"
        if "Yes or No" in question:
            return "Yes" if quotation in context else "No"
        aligned_words = list(zip(quoted_words, words, strict=False))
        if "____" in question:
            return next(word for quoted, word in aligned_words if "____" in quoted)
        if "[Mask_1]" in question:
            return "\n".join(
                f"{quoted.rstrip('.')}: {word}"
                for quoted, word in aligned_words
                if "Mask" in quoted
            )
        return " ".join(words[len(quoted_words) :])
