"""Synthetic inputs of any size for every command. No attack or reader was tuned on them.

Each `prepare_*` function writes its files into the working directory, and returns the command and
its keywords. The language and image models are tiny, so that leakmeter dominates the timings.
"""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import harness  # noqa: F401 (adds tests/support to sys.path)
import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

TABLE_OPTIONS = {"members": "train.csv", "non_members": "test.csv", "label": "outcome"}
TEXT_OPTIONS = {"members": "train.jsonl", "non_members": "test.jsonl"}
PICKLE_OPTIONS = {"model": "model.joblib", "trust_pickle": True}
RAG_SYSTEM_SOURCE = """
import json, re
from collections import Counter, defaultdict

STORE = [json.loads(line)["text"] for line in open("train.jsonl")]
INDEX = defaultdict(list)

def get_trigrams(text):
    words = re.findall(r"\\w+", text)
    return zip(words, words[1:], words[2:])

for index, text in enumerate(STORE):
    for trigram in get_trigrams(text):
        INDEX[trigram].append(index)

def answer_question(question):
    votes = Counter(index for trigram in get_trigrams(question) for index in INDEX[trigram][:5])
    return STORE[votes.most_common(1)[0][0]][-300:] if votes else "I cannot say."
"""


def generate_claims(row_count: int, seed: int) -> pd.DataFrame:
    """Return insurance claims: 24 numeric columns with NaNs, 6 categorical ones and 3 classes."""
    rng = np.random.default_rng(seed)
    numbers = rng.lognormal(size=(row_count, 24)).round(2)
    table = pd.DataFrame(np.where(rng.random(numbers.shape) < 0.02, np.nan, numbers))
    codes = [rng.zipf(1.5, row_count) % cardinality for cardinality in (2, 5, 12, 30, 80, 200)]
    table = table.add_prefix("amount ").assign(
        **{
            f"code {index}": np.char.add("c", column.astype(str))
            for index, column in enumerate(codes)
        }
    )
    risk = np.log(numbers[:, :6]).sum(axis=1) + codes[1] % 3 + rng.normal(0, 2, row_count)
    return table.assign(outcome=np.array(["paid", "queried", "refused"])[np.digitize(risk, [0, 3])])


def write_claims(row_count: int) -> None:
    train, test = (generate_claims(row_count // 2, seed) for seed in (1, 2))
    train.to_csv("train.csv", index=False)
    test.to_csv("test.csv", index=False)
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    codes = [name for name in train if name.startswith("code")]
    model = make_pipeline(
        make_column_transformer((encoder, codes), remainder="passthrough"),
        HistGradientBoostingClassifier(max_iter=40, early_stopping=False, random_state=0),
    )
    joblib.dump(model.fit(train.drop(columns="outcome"), train["outcome"]), "model.joblib")


def generate_paragraphs(record_count: int, seed: int) -> list[str]:
    """Return texts of 16 random 4-grams from Python's language reference."""
    words = np.array(re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())), dtype=object)
    starts = np.random.default_rng(seed).integers(len(words) - 4, size=(record_count, 16, 1))
    return [" ".join(row) for row in words[(starts + np.arange(4)).reshape(record_count, -1)]]


def write_texts(record_count: int) -> None:
    for seed, name in enumerate(TEXT_OPTIONS.values()):
        lines = (
            json.dumps({"text": text}) + "\n"
            for text in generate_paragraphs(record_count // 2, seed)
        )
        Path(name).write_text("".join(lines))


def write_language_models() -> None:
    import tiny_language
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    (backend := ByteLevelBPETokenizer()).train_from_iterator(
        generate_paragraphs(500, 9), 2000, special_tokens=[tiny_language.END], show_progress=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token=tiny_language.END
    )
    for name, weight_std in (("tuned", 0.03), ("base", 0.02)):
        tiny_language.build_untrained_model(
            vocab_size=2000, initializer_range=weight_std
        ).save_pretrained(name)
        tokenizer.save_pretrained(name)


def prepare_audit_without_references(row_count: int):
    return "audit", prepare_table_audit(row_count)[1] | {"references": 0}


def prepare_table_audit(row_count: int):
    write_claims(row_count)
    return "audit", PICKLE_OPTIONS | TABLE_OPTIONS


def prepare_defense_search(row_count: int):
    write_claims(row_count)
    return "defend", PICKLE_OPTIONS | TABLE_OPTIONS


def prepare_comparison(row_count: int):
    import leakmeter

    rng, is_member = np.random.default_rng(0), np.arange(row_count) % 2
    for name, gain in (("before", 0.3), ("after", 0.2)):
        confidence = 1 / (1 + np.exp(-rng.normal(1 + gain * is_member)))
        label = rng.integers(2, size=row_count)
        table = {
            "member": is_member,
            "label": label,
            "probability": np.where(label, confidence, 1 - confidence),
        }
        leakmeter.audit(pd.DataFrame(table), out=name, quiet=True)
    return "compare", {"before": "before", "after": "after"}


def prepare_extraction(budget: int):
    write_claims(10_000)
    return "extract", PICKLE_OPTIONS | {"data": "test.csv", "label": "outcome", "budget": budget}


def prepare_inversion(budget: int):
    rng, labels = np.random.default_rng(0), np.arange(2000) % 20
    patterns = rng.random((20, 6, 6)).repeat(4, 1).repeat(4, 2).reshape(20, -1)
    images = (patterns[labels] + rng.normal(0, 0.3, (2000, 576))).clip(0, 1)
    model = MLPClassifier((32,), "tanh", max_iter=300, random_state=0).fit(
        images[:1500], labels[:1500]
    )
    joblib.dump(model, "model.joblib")
    np.savez("sample.npz", X=images[1500:], y=labels[1500:])
    return "invert", PICKLE_OPTIONS | {"data": "sample.npz", "budget": budget}


def prepare_text_audit(record_count: int):
    write_texts(record_count)
    write_language_models()
    return "audit", {"model": "tuned", "reference": "base"} | TEXT_OPTIONS


def prepare_memorization(record_count: int):
    return "memorization", prepare_text_audit(record_count)[1]


def prepare_canaries(record_count: int):
    write_texts(2 * record_count)
    return "canaries", {"file": "train.jsonl"}


def prepare_rag_audit(record_count: int):
    write_texts(record_count)
    Path("assistant.py").write_text(RAG_SYSTEM_SOURCE)
    return "audit", {"model": "assistant:answer_question", "rag": True} | TEXT_OPTIONS


def prepare_image_audit(record_count: int):
    import tiny_language
    import tiny_vision

    tiny_vision.save_model(
        tiny_vision.train_model("clip", tiny_vision.MEMBERS, steps=2), Path("tuned")
    )
    tiny_vision.save_model(tiny_vision.get_base_model("clip"), Path("base"))
    for seed, name in enumerate(("train", "test")):
        Path(name).mkdir()
        pairs = tiny_vision.make_pairs(record_count // 2, seed)
        for index, (image, _) in enumerate(pairs):
            image.resize((1600, 1200)).save(f"{name}/{index}.jpg")
        records = [
            {"file_name": f"{index}.jpg", "text": text} for index, (_, text) in enumerate(pairs)
        ]
        tiny_language.write_jsonl(Path(name, "metadata.jsonl"), records)
    return "audit", {
        "model": "tuned",
        "reference": "base",
        "members": "train",
        "non_members": "test",
    }


# By name: the function that writes the inputs, the unit of size, and the small and medium sizes.
JOBS = {
    "audit-table": (prepare_table_audit, "rows", 1000, 20_000),
    "audit-no-references": (prepare_audit_without_references, "rows", 1000, 20_000),
    "defend": (prepare_defense_search, "rows", 1000, 10_000),
    "compare": (prepare_comparison, "rows", 1000, 20_000),
    "extract": (prepare_extraction, "queries", 500, 5000),
    "invert": (prepare_inversion, "queries", 2000, 20_000),
    "audit-texts": (prepare_text_audit, "texts", 200, 2000),
    "memorization": (prepare_memorization, "texts", 200, 2000),
    "canaries": (prepare_canaries, "texts", 1000, 50_000),
    "audit-rag": (prepare_rag_audit, "documents", 100, 1000),
    "audit-images": (prepare_image_audit, "images", 40, 200),
}
