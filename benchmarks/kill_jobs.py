"""A small job for each long-running command.

Each `prepare_*` context manager writes its inputs into the working directory, starts any server
that the job needs, and yields the command line.
"""

from contextlib import contextmanager
from pathlib import Path

import harness  # noqa: F401 (adds tests/support to sys.path)
import joblib
import numpy as np
import pandas as pd
import rag_systems
import sample_tables
from loopback import serve_json

REQUEST_LOG = Path("requests")
"""Grows by one byte for each request that a server receives."""
TABLE_FLAGS = "model.joblib --trust-pickle --members train.csv --non-members test.csv"
TEXT_FLAGS = "--members train.jsonl --non-members held-out.jsonl"


def log_request():
    with REQUEST_LOG.open("ab") as file:
        file.write(b".")


def serve_predictions(predict):
    return serve_json(
        lambda request: {"predictions": predict(request["inputs"]).tolist()}, log_request
    )


def write_tables(row_count):
    members = sample_tables.make_people_table(row_count)
    model = sample_tables.make_people_pipeline(sample_tables.make_forest())
    joblib.dump(model.fit(*sample_tables.split_features_and_labels(members)), "model.joblib")
    members.to_csv("train.csv", index=False)
    sample_tables.make_people_table(row_count, seed=1).to_csv("test.csv", index=False)


def write_texts(members, non_members):
    for name, texts in (("train.jsonl", members), ("held-out.jsonl", non_members)):
        pd.DataFrame({"text": texts}).to_json(name, orient="records", lines=True)


@contextmanager
def prepare_classifier_audit():
    write_tables(1500)
    yield f"audit {TABLE_FLAGS} --jobs 2"


@contextmanager
def prepare_language_audit():
    import tiny_language

    tiny_language.save_model(tiny_language.get_tuned_model(), "tuned")
    tiny_language.save_model(tiny_language.get_base_model(), "base")
    write_texts(tiny_language.MEMBERS[:40], tiny_language.NON_MEMBERS[:40])
    attacks = "loss,reference,lowercase,samia,lira"
    yield f"audit tuned {TEXT_FLAGS} --reference base --references 4 --attacks {attacks}"


@contextmanager
def prepare_endpoint_audit():
    import tiny_language
    from snapshot_models import make_completion_responder

    tiny_language.save_model(tiny_language.get_tuned_model(), "tuned")
    write_texts(tiny_language.MEMBERS[:60], tiny_language.NON_MEMBERS[:60])
    with serve_json(make_completion_responder("tuned"), log_request) as url:
        yield f"audit {url}/v1 {TEXT_FLAGS} --rate 5000"


@contextmanager
def prepare_rag_audit():
    write_texts(rag_systems.STORED_DOCUMENTS, rag_systems.HELD_OUT_DOCUMENTS)
    system = rag_systems.RetrievalSystem()
    with serve_json(lambda request: {"answer": system(request["query"])}, log_request) as url:
        yield f'audit {url}/ask {TEXT_FLAGS} --request {{"query":"$question"}} --rate 5000'


@contextmanager
def prepare_multimodal_audit():
    import tiny_vision
    from snapshot_models import write_image_pairs

    tiny_vision.save_model(tiny_vision.get_tuned_model("llava"), "tuned")
    tiny_vision.save_model(tiny_vision.get_base_model("llava"), "base")
    write_image_pairs(Path("train"), tiny_vision.MEMBERS[:20])
    write_image_pairs(Path("held-out"), tiny_vision.NON_MEMBERS[:20])
    attacks = "loss,reference,m4i-metric"
    yield f"audit tuned --members train --non-members held-out --reference base --attacks {attacks}"


@contextmanager
def prepare_memorization():
    import tiny_language

    import leakmeter

    write_texts(tiny_language.MEMBERS, tiny_language.NON_MEMBERS)
    path = leakmeter.canaries("train.jsonl", out="planted", repeats=[1, 8], count=2, seed=0).data
    texts = pd.read_json(path, lines=True)["text"].tolist()
    base_model = tiny_language.get_base_model()
    tiny_language.save_model(tiny_language.train_model(base_model, texts, 30), "tuned")
    tiny_language.save_model(base_model, "base")
    yield f"memorization tuned --members {path} --non-members held-out.jsonl --reference base"


@contextmanager
def prepare_extraction():
    from extraction_targets import make_classification_data, train_regression_tree

    np.savez("sample.npz", X=make_classification_data()[0])
    with serve_predictions(train_regression_tree(40).predict) as url:
        limits = "--budget 2000 --check-queries 100 --batch-size 20 --rate 5000 --jobs 1"
        yield f"extract {url}/invocations --data sample.npz {limits}"


@contextmanager
def prepare_inversion():
    from extraction_targets import make_face_images
    from sklearn.neural_network import MLPClassifier

    images, labels = make_face_images()
    np.savez("sample.npz", X=images, y=labels)
    model = MLPClassifier(30, max_iter=1000, random_state=0).fit(images, labels)
    with serve_predictions(model.predict_proba) as url:
        limits = "--budget 2400 --batch-size 10 --rate 5000 --jobs 1"
        yield f"invert {url}/invocations --data sample.npz {limits}"


@contextmanager
def prepare_defense_search():
    write_tables(300)
    yield f"defend {TABLE_FLAGS} --references 4 --max-accuracy-loss 0.05 --jobs 1"


JOBS = {
    "classifier": prepare_classifier_audit,
    "language": prepare_language_audit,
    "endpoint": prepare_endpoint_audit,
    "rag": prepare_rag_audit,
    "multimodal": prepare_multimodal_audit,
    "memorization": prepare_memorization,
    "extract": prepare_extraction,
    "invert": prepare_inversion,
    "defend": prepare_defense_search,
}
