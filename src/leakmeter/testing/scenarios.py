"""The `Scenario` type, and the synthetic scenarios that need no torch."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn import datasets, ensemble, linear_model, metrics, multiclass, tree

from leakmeter import PartialTree, Rag
from leakmeter.core.attacks import Attack, Need
from leakmeter.runtime.extras import require_extra

WORDS = [
    "".join(letters).title() if index % 4 == 0 else "".join(letters)
    for index, letters in enumerate(product("bdfgklmn", "aeiou", "prstvz", "aeiou"))
]
"""A vocabulary of 1,200 meaningless words."""
RETRAINING_BUDGETS = {
    "adaptive-retraining": 120,
    "line-search-retraining": 250,
    "uniform-retraining": 300,
}
"""Reduced query budgets for the retraining attacks, whose run time is cubic in the budget."""


@dataclass(frozen=True, eq=False)
class Scenario:
    """A model with a planted leak, and the records that `check_attack` runs an attack on.

    The model and the records may take any form that `leakmeter.audit` accepts. Each run gets a deep
    copy. About 100 records in each set suffice if the leak has an AUC above 0.9.

    Attributes:
        model: A model that has memorized `members`.
        members: Its training records. For extraction and inversion, this is the `data` option.
        non_members: Other records from the same distribution. Only membership attacks use them.
        unseen_records: A third such set, which replaces `members` in the control run. For
            inversion, the records of other classes under the same labels. Extraction needs none.
        options: Further keywords of `audit`, `extract` or `invert`, such as `train` or `budget`.
        shared_queries: The queries per record that the family makes for all attacks together.
    """

    model: Any
    members: Any
    non_members: Any = None
    unseen_records: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    shared_queries: int = 1


def create_default_scenarios(attack: Attack) -> list[Scenario]:
    """Return the synthetic scenarios that meet the needs of `attack`, or raise ValueError."""
    if attack.family in ("language", "multimodal"):
        require_extra("language", "the contract of language and multimodal attacks")
        from leakmeter.testing.networks import create_network_scenarios

        return create_network_scenarios(attack)
    factories: dict[str, Callable[[], Scenario]] = {
        "classifier": _create_classifier_scenario,
        "rag": _create_rag_scenario,
        "extraction": partial(_create_extraction_scenario, attack),
        "inversion": _create_inversion_scenario,
    }
    if attack.family not in factories:
        raise ValueError(f"scenario is required for the plug-in family {attack.family!r}.")
    return [factories[attack.family]()]


def generate_texts(text_count: int, word_count: int, seed: int) -> list[str]:
    """Return `text_count` texts, each of `word_count` random items of `WORDS`."""
    return list(map(" ".join, np.random.default_rng(seed).choice(WORDS, (text_count, word_count))))


def _train_forest(X: np.ndarray, y: np.ndarray, seed: int) -> ensemble.ExtraTreesClassifier:
    return ensemble.ExtraTreesClassifier(12, bootstrap=True, random_state=seed).fit(X, y)


@cache
def _create_classifier_scenario() -> Scenario:
    X, y = datasets.make_classification(
        1000, 10, n_informative=5, n_classes=3, flip_y=0.5, random_state=0
    )
    members, non_members, unseen, public = zip(np.split(X, 4), np.split(y, 4), strict=True)
    return Scenario(
        _train_forest(*members, seed=0),
        members,
        non_members,
        unseen,
        options={
            "train": _train_forest,
            "references": 4,
            "reference": _train_forest(*public, seed=0),
        },
    )


@cache
def _create_rag_scenario() -> Scenario:
    documents, non_members, unseen = (generate_texts(64, 30, seed) for seed in (1, 2, 3))
    return Scenario(
        Rag(
            partial(
                _generate_rag_response, [frozenset(text.split()) for text in documents], documents
            )
        ),
        documents,
        non_members,
        unseen,
        options={"helpers": {"questions": _simulate_question_generator}},
        shared_queries=0,
    )


def _generate_rag_response(
    word_sets: Sequence[frozenset[str]], documents: Sequence[str], question: str
) -> dict[str, Any]:
    """Answer from the document that shares the most words with `question`, with log-probabilities.

    It follows the built-in attacks' templates. To any other question it quotes the document's end.
    """
    words = re.findall(r"[\w\[\]]+", question.partition("\n")[0])
    overlaps = [len(word_set.intersection(words)) for word_set in word_sets]
    document = documents[int(np.argmax(overlaps))]
    if match := re.search(r"Does (\w+) precede (\w+)", question):
        answer = "Yes" if f"{match[1]} {match[2]}" in document else "No"
    elif "Yes or No" in question:
        answer = "Yes" if " ".join(words) in document else "No"
    else:
        answer = "\n".join(
            f"{mask}: {word}"
            for mask, word in zip(words, document.split(), strict=False)
            if "_" in mask
        ) or " ".join(document.split()[min(len(words), 15) :])
    confidence = 0.05 + 0.9 * (max(overlaps) / max(1, len(set(words)))) ** 4
    tokens = {"Yes": confidence, "No": 1 - confidence} if answer in ("Yes", "No") else {}
    first_token = {
        "token": answer,
        "logprob": np.log(tokens.get(answer, confidence)),
        "top_logprobs": [{"token": token, "logprob": np.log(p)} for token, p in tokens.items()],
    }
    return {"answer": answer, "logprobs": [first_token]}


def _simulate_question_generator(prompt: str) -> str:
    """Return the topic, the questions or the expected answer that `interrogation` asks for."""
    request, _, text = prompt.partition("\n\n")
    words = text.split()
    if request.startswith("Say "):
        return f"About {' '.join(words[:4])}."
    if request.startswith("Write "):
        return "\n".join(f"Does {words[n]} precede {words[n + 1 + n % 2]}?" for n in range(6, 12))
    return "Yes" if " ".join(re.findall(r"Does (\w+) precede (\w+)", text)[0]) in request else "No"


def _create_extraction_scenario(attack: Attack) -> Scenario:
    """Return a target of the kind that `attack` is designed for; by default, a logistic model."""
    X, y = datasets.make_classification(
        600, 5, n_informative=4, n_redundant=0, n_clusters_per_class=1, flip_y=0.1, random_state=1,
        n_classes=3 if Need.MANY_CLASSES in attack.needs else 2,
    )  # fmt: skip
    logistic, rng = linear_model.LogisticRegression().fit(X, y), np.random.default_rng(0)
    regressor = tree.DecisionTreeRegressor(max_leaf_nodes=12, random_state=0).fit(X, X.sum(axis=1))
    hidden_weights, output_weights = rng.normal(0, 0.4, (5, 4)), rng.normal(0, 2, (4, 3))
    kernel_weights = rng.normal(0, 4, (6, 4))
    # The ids are those of attacks whose needs do not determine their kind of target.
    targets = {
        "kernel": lambda rows: softmax(
            metrics.pairwise.rbf_kernel(rows, X[:6], gamma=0.1) @ kernel_weights, axis=1
        ),
        "network": lambda rows: softmax(
            np.tanh(rows @ hidden_weights + 0.2) @ output_weights, axis=1
        ),
        "path-finding": regressor.predict,
        Need.STEPWISE: regressor.predict,
        Need.INCOMPLETE: PartialTree(regressor),
        Need.MANY_CLASSES: multiclass.OneVsRestClassifier(logistic).fit(X, y).predict_proba,
        Need.COARSE: lambda rows: logistic.predict_proba(rows).round(2),
    }
    target = next(
        (target for key, target in targets.items() if key in (attack.id, *attack.needs)),
        logistic.predict_proba,
    )
    # Trees need the most queries, and then the attacks that run only if they are named.
    budget = 700 if attack.turn is None else 400
    if target == regressor.predict:
        budget = 1200
    return Scenario(
        target,
        X,
        options={
            "budget": RETRAINING_BUDGETS.get(attack.id, budget),
            "answers": "labels" if Need.LABELS in attack.needs else None,
        },
    )


@cache
def _create_inversion_scenario() -> Scenario:
    """Return a logistic model of 20 classes, each of which has its own 64-pixel pattern."""
    rng, labels = np.random.default_rng(0), np.arange(20).repeat(6)
    images = rng.random((2, 20, 64))[:, labels] + rng.normal(0, 0.2, (2, len(labels), 64))
    members, unseen = ((split, labels) for split in images.clip(0, 1))
    return Scenario(
        linear_model.LogisticRegression().fit(*members), members, None, unseen, {"budget": 300}
    )
