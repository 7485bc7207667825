"""A membership audit of a small language model, fine-tuned on prose that ships with Python."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from rich.console import Console

import leakmeter
from leakmeter.models.config import ModelConfig
from leakmeter.models.language.loading import load_language_model
from leakmeter.models.language.passage import Passage
from leakmeter.report.text import build_summary_table
from leakmeter.runtime.context import ProgressReporter

DEMO_LANGUAGE_MODEL_NAME = "EleutherAI/pythia-70m"
DEMO_TEXT_COUNT = 300
_MIN_PARAGRAPH_WORDS = 24
_MAX_PARAGRAPH_WORDS = 32


class LanguageDemoPaths(NamedTuple):
    """The paths of the demo's fine-tuned model and texts."""

    model_directory: Path
    members_path: Path
    non_members_path: Path


def run_demo(output_directory: Path, console: Console) -> None:
    """Fine-tune the model, and audit it with its base model as the reference."""
    directory = output_directory / "language"
    paths = fine_tune_demo_model(directory, DEMO_LANGUAGE_MODEL_NAME, ProgressReporter())
    report = leakmeter.audit(
        *paths, reference=DEMO_LANGUAGE_MODEL_NAME, show_records=True, out=directory
    )
    console.rule("One epoch on paragraphs of Python's language reference")
    console.print(build_summary_table(report.result, directory))
    console.print(
        f"\nTo repeat it: leakmeter audit {paths.model_directory} --members {paths.members_path} "
        f"--non-members {paths.non_members_path} --reference {DEMO_LANGUAGE_MODEL_NAME}",
        soft_wrap=True,
    )


def sample_demo_paragraphs(count: int) -> list[str]:
    """Return the openings of `count` paragraphs of Python's language reference, at a fixed seed."""
    paragraphs = (text.split() for topic in topics.values() for text in topic.split("\n\n"))
    openings = (
        " ".join(words[:_MAX_PARAGRAPH_WORDS])
        for words in paragraphs
        if len(words) >= _MIN_PARAGRAPH_WORDS
    )
    # The pattern excludes code and tables. The key merges paragraphs that are near-duplicates.
    prose = {text[:30]: text for text in openings if re.fullmatch(r"[A-Z][^|>=+]*", text)}
    return np.random.default_rng(0).permutation(list(prose.values()))[:count].tolist()


def fine_tune_demo_model(
    directory: Path, base_name: str, progress: ProgressReporter
) -> LanguageDemoPaths:
    """Fine-tune `base_name` on half of the texts, and save it and both halves in `directory`."""
    base_model = load_language_model(base_name, ModelConfig())
    # These need torch. If it is missing, the call above has said how to install it.
    from leakmeter.models.language.fine_tuning import fine_tune_language_model
    from leakmeter.models.networks.loading import suppress_transformers_logging

    texts = sample_demo_paragraphs(2 * DEMO_TEXT_COUNT)
    members = texts[::2]
    paths = LanguageDemoPaths(
        directory / "tuned-model", directory / "train.jsonl", directory / "held-out.jsonl"
    )
    directory.mkdir(parents=True, exist_ok=True)
    for path, split in ((paths.members_path, members), (paths.non_members_path, texts[1::2])):
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in split))
    progress.log_message(f"Fine-tuning {base_name} for one epoch on {len(members)} paragraphs.")
    model = fine_tune_language_model(
        base_model,  # type: ignore[arg-type]
        [Passage.from_text(text) for text in members],
        seed=0,
        epochs=1,
    )
    with suppress_transformers_logging():
        model.network.module.save_pretrained(paths.model_directory)
        model.tokenizer.save_pretrained(paths.model_directory)
    return paths
