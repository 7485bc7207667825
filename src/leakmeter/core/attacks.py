"""Attack declarations, and the catalog of built-in and plug-in attacks."""

import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from leakmeter.errors import InputError
from leakmeter.runtime.plugins import (
    ATTACK_GROUP,
    ATTACK_PACKAGES,
    FAMILY_GROUP,
    import_builtin,
    list_plugin_names,
    load_plugins,
)

LAST_TURN = 99
"""The `turn` of a fusion attack, which combines the scores of the others."""
RESERVED_ATTACK_IDS = ("member", "row", "headline")


class Need(Enum):
    """A requirement of an attack. The value is the skip note if it is unmet."""

    PROMPTS = "applies to responses to prompts only"
    CAPITALS = "applies to texts with capital letters only"
    PREFERENCES = "applies to preference pairs only"
    LOG_PROBS = "needs the log-probabilities of given text, which the server does not supply"
    TOP_TOKEN = "needs the most probable token at each position, which the server does not supply"
    WEIGHTS = "needs the model's weights, not an endpoint"
    GENERATION = "needs generated text, which the server does not supply"
    CLASSES = "applies to classifiers only"
    SCORES = "needs probabilities, scores or predicted values, not only labels"
    QUERIES = "needs the model itself, not saved predictions"
    FEATURES = "needs the records' features beside the predictions"
    RECIPE = "needs a way to train the model again: pass --train module:function"
    REFERENCES = "needs reference models: raise --references"
    FOUR_REFERENCES = "needs at least 4 reference models: raise --references"
    NON_MEMBERS = "needs records that the model never saw: pass --non-members"
    BOTH_SIDES = "needs known members and non-members"
    OTHER_MODEL = "needs a model that never saw the records: pass --reference"
    OTHER_WEIGHTS = "needs the weights of the --reference model, not an endpoint"
    SAME_TOKENS = "needs a --reference model with the same tokenizer"
    REPLY_LOG_PROBS = "needs the log-probabilities of replies, which the system does not supply"
    WRITER = "needs a model to write questions: pass --helper questions=MODEL"
    EMBEDDINGS = "applies to dual encoders only, such as CLIP"
    CAPTIONS = "applies to models that write text about an image only"
    SHADOW = "needs a way to train a shadow model: pass the base as --reference, or --train"
    LABELS = "applies where only labels are given: pass --answers labels"
    PROBABILITIES = "needs probabilities that add up to 1"
    TWO_CLASSES = "applies to models with two classes only"
    MANY_CLASSES = "applies to models with three classes or more"
    CONTINUOUS = "needs a model that accepts non-integer values in every column"
    NUMBERS = "applies to models whose columns are all numbers"
    FEW_UNKNOWNS = "does not scale to so many features and classes"
    GRADIENTS = "needs the weights of a torch module, or of a linear model or MLP of scikit-learn"
    INCOMPLETE = "needs a model that stops at an inner node when a value is missing"
    ADDITIVE = "does not fit: the outputs are rounded, or not additive over the columns"
    COARSE = "is not needed: the outputs are neither rounded nor truncated"
    STEPWISE = "does not fit: the outputs are not constant on large, axis-parallel regions"
    SMOOTH = "does not fit: the outputs are rounded, saturated or piecewise constant"

    @property
    def id(self) -> str:
        """The requirement's name in the catalog."""
        return self.name.lower().replace("_", "-")


class UnmetRequirementError(Exception):
    """Raised by an attack that detects an unmet `Need` only after it has queried the model."""

    def __init__(self, need: Need) -> None:
        super().__init__(need.value)


@dataclass(frozen=True)
class Attack:
    """An attack function and its declared properties.

    Attributes:
        id: The name in options, reports and score columns. It is unique within `family`.
        family: The name of the attack family, such as "classifier".
        score: Returns a score for each record; higher means more likely a member. An extraction
            attack yields successive `Attempt`s, and an inversion attack returns a point per class.
        summary: What the attack measures, in one sentence.
        paper: The publication that describes it.
        needs: The access that it requires.
        assumes: The attacker's knowledge, as text for the report.
        cost: The queries or computation that it takes, as text for the catalog.
        knowledge: "black" for labels, "gray" for scores or the training procedure, and "white"
            for the model's weights.
        stage: The stage of training that it tests.
        extra_queries: The maximum number of queries per record, in addition to the one that all
            attacks share.
        cross_fitted: Whether it is fitted on membership labels, and so is tested on one fold only.
        reads_labels: Whether it uses the true label, so that label errors can bias it.
        reads_content: Whether it is fitted on the records' content, so that any distribution shift
            biases it.
        whole_set: Whether a set's mean score is also tested against that of the non-members.
        fallback: Whether it runs by default only if the access allows no stronger attack.
        passes: For a costly attack, its approximate cost in passes over all texts. Such an attack
            runs only if it is requested, or as a fallback.
        turn: The order in which attacks run and receive budget. Extraction attacks with the same
            turn race, and one with None runs only if it is named.
        shares: The id of another attack that makes identical queries.
        wants: The outputs that a multimodal model's single pass over the images must store for it.
            For a language model: "neighbors" if it queries once for each of --neighbors, "tuning"
            if it fine-tunes the reference, and "shadow" if --train may do that instead.
        version: Incremented whenever its scores change.
        taxonomy: Its ids in published threat taxonomies, with their editions.
    """

    id: str
    family: str
    score: Callable[[Any], Any]
    summary: str
    paper: str
    needs: frozenset[Need]
    assumes: str
    cost: str
    knowledge: Literal["black", "gray", "white"]
    stage: str
    extra_queries: int
    cross_fitted: bool
    reads_labels: bool
    reads_content: bool
    whole_set: bool
    fallback: bool
    passes: float
    turn: int | None
    shares: str | None
    wants: tuple[str, ...]
    version: int
    taxonomy: tuple[str, ...]

    def get_report_fields(self) -> dict[str, Any]:
        """Return the attributes that a report stores for this attack."""
        names = ("id", "version", "summary", "paper", "knowledge", "assumes")
        return {name: getattr(self, name) for name in names}

    def get_declaration(self) -> dict[str, Any]:
        """Return all attributes except `score`, as JSON-serializable values."""
        needs = [need.id for need in Need if need in self.needs]
        attributes = {name: value for name, value in vars(self).items() if name != "score"}
        return attributes | {"needs": needs}


def attack(
    id: str,
    *,
    paper: str,
    family: str = "classifier",
    needs: Iterable[Need] = (),
    assumes: str = "a record, its label and the model's answer to it",
    cost: str = "1 query a record",
    knowledge: Literal["black", "gray", "white"] = "gray",
    stage: str = "training",
    extra_queries: int = 0,
    cross_fitted: bool = False,
    reads_labels: bool = True,
    reads_content: bool = False,
    whole_set: bool = False,
    fallback: bool = False,
    passes: float = 0,
    turn: int | None = None,
    shares: str | None = None,
    wants: Iterable[str] = (),
    version: int = 1,
    taxonomy: tuple[str, ...] = ("OWASP ML04:2023",),
) -> Callable[[Callable[[Any], Any]], Attack]:
    """Declare a scoring function as an attack. `Attack` explains each argument.

    The function's docstring goes into the catalog, and its first line is the summary.

    Returns:
        A decorator that replaces the function with an `Attack`.

    Raises:
        InputError: If `family` does not exist.
        ValueError: If `id` is reserved, or is not in kebab case.
    """
    _validate_family(family)
    if not re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", id) or id in RESERVED_ATTACK_IDS:
        raise ValueError(
            f"id must be lower-case with hyphens and not one of {RESERVED_ATTACK_IDS}, got {id!r}."
        )

    def declare_attack(score: Callable[[Any], Any]) -> Attack:
        summary = (score.__doc__ or "").strip().partition("\n")[0]
        return Attack(
            id, family, score, summary, paper, frozenset(needs), assumes, cost, knowledge, stage,
            extra_queries, cross_fitted, reads_labels, reads_content, whole_set, fallback, passes,
            turn, shares, tuple(wants), version, taxonomy,
        )  # fmt: skip

    return declare_attack


def load_attack_catalog(family: str = "classifier") -> dict[str, Attack]:
    """Return the built-in and plug-in attacks of `family`, sorted by id.

    Raises:
        InputError: If `family` does not exist, a plug-in has no attack, or two share an id.
    """
    _validate_family(family)
    attacks: dict[str, Attack] = {}
    origins: dict[str, str] = {}
    for origin, candidate in (*_iter_builtin_attacks(family), *_iter_plugin_attacks()):
        if candidate.family != family:
            continue
        first_origin = origins.setdefault(candidate.id, origin)
        if attacks.setdefault(candidate.id, candidate) is not candidate:
            raise InputError(
                f"Two attacks are called {candidate.id!r}: one in {first_origin}, and one in "
                f"{origin}. Rename the second, or uninstall its package.",
                code="duplicate-attack",
            )
    return dict(sorted(attacks.items()))


def list_attack_families() -> list[str]:
    """Return the names of the built-in attack families, and then those of plug-ins."""
    return [*ATTACK_PACKAGES, *list_plugin_names(FAMILY_GROUP)]


def _validate_family(family: str) -> None:
    if family not in ATTACK_PACKAGES and family not in (families := list_attack_families()):
        raise InputError(
            f"There is no family {family!r}. Choose from: {', '.join(families)}.",
            code="unknown-family",
        )


def _iter_builtin_attacks(family: str) -> Iterator[tuple[str, Attack]]:
    if family not in ATTACK_PACKAGES:
        return
    package = import_builtin(ATTACK_PACKAGES[family])
    submodules = pkgutil.walk_packages(vars(package).get("__path__", []), f"{package.__name__}.")
    for module in (package, *(import_module(submodule.name) for submodule in submodules)):
        yield from ((module.__name__, attack) for attack in _find_attacks(module))


def _iter_plugin_attacks() -> Iterator[tuple[str, Attack]]:
    for origin, plugin in load_plugins(ATTACK_GROUP):
        if not (attacks := _find_attacks(plugin)):
            raise InputError(
                f"Cannot load {origin}: it holds no attack. Declare one with @attack, or "
                "uninstall it.",
                code="plugin-without-attack",
            )
        yield from ((origin, attack) for attack in attacks)


def _find_attacks(source: object) -> list[Attack]:
    values = vars(source).values() if isinstance(source, ModuleType) else [source]
    return [value for value in values if isinstance(value, Attack)]
