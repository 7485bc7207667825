"""The options of `leakmeter.defend`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from leakmeter.core.config import Option
from leakmeter.membership.config import Members, MembershipConfig, NonMembers, ReferenceCount

SweepSettings = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any] | str]


@dataclass(frozen=True)
class DefenseSearchConfig(MembershipConfig):
    """Try defenses, attack each again, and save the model that leaks least within a limit."""

    report_kind = "defense"
    default_out = "leakmeter-defense"
    gate_metrics = ("auc", "tpr")
    gate_example = "tpr@0.01=0.05, on the recommended model or else the original"

    model: Annotated[
        Any, Option("A model file, module:object, or a language model.", None, "MODEL")
    ]
    members: Members = None
    non_members: NonMembers = None
    _: KW_ONLY
    max_accuracy_loss: Annotated[
        float,
        Option(
            "The accuracy that a defense may cost, or the fraction by which the error may grow.",
            "Search",
            "X",
        ),
    ] = 0.01
    train: Annotated[
        str | Callable[..., Any] | None,
        Option(
            "train(X, y, seed, **settings), or train(texts, seed, **settings).",
            "Model",
            "MODULE:NAME",
        ),
    ] = None
    settings: Annotated[
        SweepSettings | None,
        SkipValidation,
        Option(
            "Values to pass to the train function, from mild to strong, as in epochs=10,3.",
            "Search",
            "NAME=A,B",
            'Also `{"epochs": [10, 3]}`, or a list of complete settings.',
            flag="--try",
            is_repeatable=True,
        ),
    ] = None
    budget: Annotated[
        Annotated[int, Field(ge=1)] | None,
        Option("Also run model extraction on each defense with this many queries.", "Search", "N"),
    ] = None
    references: ReferenceCount = 8
