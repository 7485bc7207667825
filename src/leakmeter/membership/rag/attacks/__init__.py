"""Membership inference on RAG systems."""

from functools import partial

from leakmeter.core.attacks import attack

rag_attack = partial(
    attack,
    family="rag",
    stage="retrieval",
    assumes="a document, and the system's replies to questions about it",
    cost="1 question a document",
    knowledge="black",
    extra_queries=1,
    reads_labels=False,
    taxonomy=("OWASP LLM02:2025", "OWASP LLM08:2025"),
)
"""Declares an attack on RAG systems. `extra_queries` is its number of questions per document."""

RESPONSE_LOG_PROBS_ASSUMPTION = (
    "a document, and the system's replies with their tokens' probabilities"
)
