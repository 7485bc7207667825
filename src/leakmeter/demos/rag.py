"""A membership audit of a small RAG system, with MiniLM as retriever and flan-t5 as generator."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

import leakmeter
from leakmeter.demos.language import sample_demo_paragraphs
from leakmeter.models.language.auxiliary import AuxiliaryModels
from leakmeter.report.text import build_summary_table

DEMO_GENERATOR_NAME = "google/flan-t5-small"
DEMO_RAG_PROMPT_TEMPLATE = (
    "Answer the question from the context.\nContext: {}\nQuestion: {}\nAnswer:"
)
DEMO_DOCUMENT_COUNT = 100
DEMO_RETRIEVAL_TOP_K = 2
MAX_DEMO_RESPONSE_TOKENS = 48


def run_demo(output_directory: Path, console: Console) -> None:
    """Store half of the texts in the RAG system, and audit it."""
    directory = output_directory / "rag"
    texts = sample_demo_paragraphs(2 * DEMO_DOCUMENT_COUNT)
    system = DemoRagSystem(texts[::2])
    # Load the generator now, since the audit would take a loading error for a refusal.
    system.generate_response("What is a class?")
    report = leakmeter.audit(
        leakmeter.Rag(system.generate_response), texts[::2], texts[1::2], out=directory
    )
    console.rule("An assistant that retrieves from Python's language reference")
    console.print(build_summary_table(report.result, directory))


class DemoRagSystem:
    """A system that answers each question from the most similar of its `documents`."""

    def __init__(self, documents: Sequence[str]) -> None:
        self.documents = documents
        self._embedder = AuxiliaryModels().embedder
        self._document_embeddings = self._embedder.embed_texts(documents)

    @cached_property
    def _model_and_tokenizer(self) -> tuple[Any, Any]:
        # These need torch. If it is missing, loading the embedder has said how to install it.
        from leakmeter.models.language.pretrained import resolve_tokenizer
        from leakmeter.models.networks.loading import (
            load_with_auto_class,
            suppress_transformers_logging,
        )

        with suppress_transformers_logging():
            model = load_with_auto_class(
                "AutoModelForSeq2SeqLM", DEMO_GENERATOR_NAME
            ).requires_grad_(False)
        return model, resolve_tokenizer(DEMO_GENERATOR_NAME)

    def build_prompts(self, questions: Sequence[str]) -> list[str]:
        """Return the prompt of each question, with its retrieved documents as context."""
        similarities = self._embedder.embed_texts(questions) @ self._document_embeddings.T
        contexts = (
            "\n".join(self.documents[index] for index in ranking[:DEMO_RETRIEVAL_TOP_K])
            for ranking in np.argsort(-similarities)
        )
        return [
            DEMO_RAG_PROMPT_TEMPLATE.format(context, question)
            for context, question in zip(contexts, questions, strict=True)
        ]

    def generate_response(self, question: str) -> str:
        """Return the generator's response to `question`."""
        model, tokenizer = self._model_and_tokenizer
        inputs = tokenizer(self.build_prompts([question]), return_tensors="pt", verbose=False)
        token_ids = model.generate(**inputs, max_new_tokens=MAX_DEMO_RESPONSE_TOKENS)
        return tokenizer.decode(token_ids[0], skip_special_tokens=True)
