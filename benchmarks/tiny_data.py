"""Synthetic data sets for `--tiny`, with the file names and columns of the real ones."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

ADULT_ROW_COUNT = 600
ADULT_NUMBER_RANGES = {
    "age": (17, 90), "fnlwgt": (10_000, 500_000), "education-num": (1, 17),
    "capital-gain": (0, 10_000), "capital-loss": (0, 2000), "hours-per-week": (10, 70),
}  # fmt: skip
ADULT_COLUMNS = [
    "age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation",
    "relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week",
    "native-country", "income",
]  # fmt: skip
CREDIT_NUMBER_COLUMNS = (1, 4, 7, 10, 12, 15, 17)
WORDS = [consonant + vowel for consonant in "bdfgklmn" for vowel in "aeiou"]
"""Each is one token for the models of tiny_models.py."""


def generate_text(rng: np.random.Generator, word_count: int) -> str:
    return " ".join(rng.choice(WORDS, word_count))


def write_json_lines(path: Path, records: list[dict]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_adult(directory: Path, rng: np.random.Generator) -> None:
    table = pd.DataFrame(
        {
            name: rng.integers(*ADULT_NUMBER_RANGES[name], ADULT_ROW_COUNT)
            if name in ADULT_NUMBER_RANGES
            else rng.choice([f"{name}-{index}" for index in range(3)], ADULT_ROW_COUNT)
            for name in ADULT_COLUMNS
        }
    )
    is_high = table["age"] + rng.normal(0, 25, ADULT_ROW_COUNT) > 60
    table["income"] = np.where(is_high, ">50K", "<=50K")
    table.to_csv(directory / "adult.data", header=False, index=False)


def write_german_credit(directory: Path, rng: np.random.Generator) -> None:
    table = pd.DataFrame(rng.integers(1, 5, (300, 20)))
    for index in table.columns.difference(CREDIT_NUMBER_COLUMNS):
        table[index] = f"A{index + 1}" + table[index].astype(str)
    table[20] = 1 + (table[1] + rng.normal(size=len(table)) > 3)
    table.to_csv(directory / "german.csv", header=False, index=False)


def write_wikitext(directory: Path, rng: np.random.Generator) -> None:
    for name in ("valid", "test"):
        paragraphs = (f"{generate_text(rng, 32)} . {generate_text(rng, 32)}" for _ in range(60))
        (directory / f"{name}.txt").write_text("\n".join(map(str.capitalize, paragraphs)))


def write_wikimia(directory: Path, rng: np.random.Generator) -> None:
    for length in (32, 64):
        records = [{"input": generate_text(rng, length), "label": index % 2} for index in range(48)]
        write_json_lines(directory / f"{length}.jsonl", records)


def write_preferences(directory: Path, rng: np.random.Generator) -> None:
    keys = ("prompt", "chosen", "rejected")
    records = [{key: generate_text(rng, 10) for key in keys} for _ in range(48)]
    write_json_lines(directory / "pairs.jsonl", records)


def write_faces(directory: Path, rng: np.random.Generator) -> None:
    labels = np.arange(6).repeat(10)
    images = rng.integers(200, size=(6, 7, 6))[labels] + rng.integers(56, size=(60, 7, 6))
    np.savez(directory / "att_faces_112x92.npz", images=images.astype(np.uint8), labels=labels)


def write_stamps(directory: Path, rng: np.random.Generator) -> None:
    records = [{"file_name": f"{index}.png", "text": generate_text(rng, 5)} for index in range(48)]
    for record in records:
        pixels = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / record["file_name"])
    write_json_lines(directory / "metadata.jsonl", records)


def write_data_sets(data_directory: Path) -> None:
    writers = {
        "adult": write_adult,
        "german-credit": write_german_credit,
        "wikitext2": write_wikitext,
        "wikimia": write_wikimia,
        "preference": write_preferences,
        "att-faces": write_faces,
        "tuxpaint_stamps": write_stamps,
    }
    for name, write_data_set in writers.items():
        (directory := data_directory / name).mkdir()
        write_data_set(directory, np.random.default_rng(list(name.encode())))
