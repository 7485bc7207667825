"""Tiny models, files, variables and servers, under the names that the docs' examples use.

A directory with the name of a hub model is loaded instead of it, so nothing is downloaded.
"""

import json
import random
import shutil
from functools import cache

import joblib
import numpy as np
import pandas as pd
import skops.io
import tiny_language
import tiny_vision
import torch
import transformers
from extraction_targets import make_classification_data, make_face_images
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.language_models import ParrotFakeChatModel
from loopback_servers import JsonHandler, run_mock_server
from rag_systems import RetrievalSystem
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import leakmeter

COLUMNS = ["age", "hours", "gains", "debt"]
X, y = make_classification_data(len(COLUMNS), 2, 200)
TRAIN_SPLIT, TEST_SPLIT = (X[:100], y[:100]), (X[100:], y[100:])
# RetrievalSystem requires documents of equal length.
MEMBER_TEXTS, NON_MEMBER_TEXTS = (
    [" ".join(text.split()[:20]) for text in texts[:20]]
    for texts in (tiny_language.MEMBERS, tiny_language.NON_MEMBERS)
)
MEMBER_PAIRS, NON_MEMBER_PAIRS = tiny_vision.MEMBERS[:10], tiny_vision.NON_MEMBERS[:10]
APP_SOURCE = f"from rag_systems import RetrievalSystem\nask = RetrievalSystem({MEMBER_TEXTS})\n"
TRAINING_SOURCE = """\
from sklearn.tree import DecisionTreeClassifier
def fit(X, y, seed, **settings):
    return DecisionTreeClassifier(random_state=seed, **settings).fit(X, y)
"""


def build_tree():
    return DecisionTreeClassifier(max_leaf_nodes=12, random_state=0)


def build_network():
    return torch.nn.Linear(len(COLUMNS), 2)


def write_table_files(directory):
    train, test = (
        pd.DataFrame(features, columns=COLUMNS).assign(income=labels)
        for features, labels in (TRAIN_SPLIT, TEST_SPLIT)
    )
    model = build_tree().fit(train[COLUMNS], train.income)
    joblib.dump(model, directory / "model.joblib")
    skops.io.dump(model, directory / "model.skops")
    (directory / "training.py").write_text(TRAINING_SOURCE)
    predictions = pd.concat([train.assign(member=1), test.assign(member=0)])
    predictions["probability"] = model.predict_proba(predictions[COLUMNS])[:, 1]
    predictions = predictions.rename(columns={"income": "label"})
    tables = {"train": train, "test": test, "sample": test[COLUMNS], "predictions": predictions}
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv", index=False)
    faces, person_ids = make_face_images()
    np.savez(directory / "faces.npz", X=faces, y=person_ids)
    skops.io.dump(LogisticRegression().fit(faces, person_ids), directory / "faces.skops")
    leakmeter.audit(model, train, test, attacks="loss").save(directory / "last-release")
    shutil.copytree(directory / "last-release", directory / "this-release")


def write_text_files(directory):
    for name in ("tuned", "my-tuned-model"):
        tiny_language.save_model(tiny_language.get_tuned_model(), directory / name)
    for name in ("base", "gpt2", "BASE", "EleutherAI/pythia-70m"):
        tiny_language.save_model(tiny_language.get_base_model(), directory / name)
    splits = {"train": MEMBER_TEXTS, "stored": MEMBER_TEXTS, "held-out": NON_MEMBER_TEXTS}
    for name, texts in splits.items():
        tiny_language.write_jsonl(directory / f"{name}.jsonl", texts)
        (directory / name).mkdir()
        for index, text in enumerate(texts):
            (directory / name / f"{index}.txt").write_text(text)
    (directory / "app.py").write_text(APP_SOURCE)
    embedder_directory = tiny_language.save_auxiliary_models(directory / "helpers")["embed"]
    shutil.copytree(embedder_directory, directory / "sentence-transformers/all-MiniLM-L6-v2")
    config = transformers.T5Config(
        vocab_size=len(tiny_language.build_tokenizer()), d_model=16, d_kv=8, d_ff=16, num_layers=1,
        num_heads=2, decoder_start_token_id=0,
    )  # fmt: skip
    generator = transformers.T5ForConditionalGeneration(config)
    tiny_language.save_model(generator, directory / "google/flan-t5-small")


@cache
def train_dual_encoder():
    return tiny_vision.train_model("siglip", MEMBER_PAIRS, steps=5)


def write_image_files(directory):
    tiny_vision.save_model(train_dual_encoder(), directory / "tuned")
    for name in ("BASE", "google/siglip-base-patch16-224"):
        tiny_vision.save_model(tiny_vision.get_base_model("siglip"), directory / name)
    tiny_vision.write_image_directory(directory / "train", MEMBER_PAIRS)
    tiny_vision.write_image_directory(directory / "held-out", NON_MEMBER_PAIRS)


def build_default_namespace():
    """Return the variables of the examples on tables and texts."""
    return {
        "X_train": TRAIN_SPLIT[0], "y_train": TRAIN_SPLIT[1],
        "X_test": TEST_SPLIT[0], "y_test": TEST_SPLIT[1],
        "X": X, "y": y, "model": build_tree().fit(*TRAIN_SPLIT),
        "report": leakmeter.Report.load("last-release"),
        "torch": torch, "net": build_network(), "build_network": build_network,
        "BASE": "./base", "tuned": "./tuned",
        "texts_in": MEMBER_TEXTS, "texts_out": NON_MEMBER_TEXTS,
        "stored": MEMBER_TEXTS, "held_out": NON_MEMBER_TEXTS, "ask": RetrievalSystem(MEMBER_TEXTS),
        "embeddings": DeterministicFakeEmbedding(size=8), "chat_model": ParrotFakeChatModel(),
    }  # fmt: skip


def build_image_namespace():
    """Return the variables of the examples on image-text pairs."""
    model, processor = train_dual_encoder()
    return {
        "model": model,
        "processor": processor,
        "base": tiny_vision.get_base_model("siglip")[0],
        "pairs_in": MEMBER_PAIRS,
        "pairs_out": NON_MEMBER_PAIRS,
    }


def build_echo_response(prompt):
    """Return the tuned model's completion of one token, with `prompt` echoed as vLLM does."""
    tokenizer = tiny_language.build_tokenizer()
    ids = tokenizer(prompt)["input_ids"]
    rows = tiny_language.compute_expected_log_probs(tiny_language.get_tuned_model(), [*ids, 0])
    ids.append(int(rows[-1].argmax()))
    tokens = [tokenizer.decode([token_id]) for token_id in ids]
    scores = rows[np.arange(len(rows)), ids[1:]]
    top_scores = [
        {"best": row.max(), token: score}
        for row, token, score in zip(rows, tokens[1:], scores, strict=True)
    ]
    log_probs = {
        "tokens": tokens,
        "token_logprobs": [None, *scores],
        "top_logprobs": [None, *top_scores],
    }
    return {
        "choices": [{"text": prompt + tokens[-1], "logprobs": log_probs}],
        "usage": {"prompt_tokens": len(rows), "completion_tokens": 1},
    }


class ExampleHandler(JsonHandler):
    """Serves a language model, a RAG system and a classifier, chosen by the request's fields."""

    def do_GET(self):
        self.reply(200, {"data": [{"id": "tiny"}]})

    def do_POST(self):
        body, ask, predict = self.body(), self.server.ask, self.server.classifier.predict_proba
        match body:
            case {"prompt": prompt, "echo": True}:
                with self.server.lock:
                    response = build_echo_response(prompt)
            case {"messages": [*_, {"content": question}]}:
                response = {"choices": [{"message": {"content": ask(question)}}]}
            case {"query": question}:
                response = {"data": {"answer": ask(question)}}
            case {"instances": rows}:
                response = {"predictions": [{"scores": row} for row in predict(rows).tolist()]}
            case {"dataframe_split": {"data": rows}}:
                response = {"predictions": predict(rows).tolist()}
            case {"inputs": tensors}:
                columns = [np.reshape(tensor["data"], tensor["shape"]) for tensor in tensors]
                probabilities = predict(np.column_stack(columns))
                output = {"name": "p", "datatype": "FP64", "shape": probabilities.shape}
                response = {"outputs": [output | {"data": probabilities.tolist()}]}
            case _:
                return self.reply(400, {"error": "unsupported request"})
        return self.reply(200, response)


def run_default_server():
    classifier = LogisticRegression().fit(*TRAIN_SPLIT)
    return run_mock_server(ExampleHandler, ask=RetrievalSystem(MEMBER_TEXTS), classifier=classifier)


class CaptionHandler(ExampleHandler):
    """Serves random captions, which depend only on the request."""

    def do_POST(self):
        rng = random.Random(json.dumps(self.body()))
        caption = " ".join(rng.choices(tiny_vision.WORDS, k=5))
        self.reply(200, {"choices": [{"message": {"content": caption}}]})


def run_image_server():
    return run_mock_server(CaptionHandler)
