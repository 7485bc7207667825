"""The options of `leakmeter.audit`, including the groups that other commands share."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from leakmeter.core.config import (
    Attacks,
    EndpointOptions,
    JsonApiOptions,
    LanguageModelOptions,
    Option,
    RunConfig,
    ShowRecords,
)

AuxiliaryRole = Literal["mask", "embed", "paraphrase", "questions", "match"]


def _validate_reference_count(count: int) -> int:
    if count % 2:
        raise ValueError(
            f"must be an even integer, got {count}: reference models are trained in "
            "complementary pairs"
        )
    return count


def _parse_auxiliary_models(models: Any) -> Any:
    """Convert a mapping or a sequence of "ROLE=MODEL" strings to a dictionary, or None."""
    if isinstance(models, list | tuple):
        models = dict(item.partition("=")[::2] for item in models)
    if not models:
        return None
    return {
        role: os.fspath(model) if isinstance(model, os.PathLike) else model
        for role, model in models.items()
    }


Members = Annotated[
    Any,
    Option(
        "The records that the model was trained on.",
        "Records",
        "FILE",
        "A file, `(X, y)` or a DataFrame with its label. For a language model, strings, "
        "dictionaries, a file or a directory. For a RAG system, the documents in its store. For "
        "images, a directory with metadata.jsonl, or a list of `(image, text)`.",
    ),
]
NonMembers = Annotated[
    Any, Option("Records of the same kind that it was not trained on.", "Records", "FILE")
]
ReferenceCount = Annotated[
    int,
    Field(ge=0, le=1024),
    AfterValidator(_validate_reference_count),
    Option("The number of reference models to train. It must be even.", "Run", "N"),
]


@dataclass(frozen=True, kw_only=True)
class MembershipConfig(RunConfig, LanguageModelOptions):
    """The options of every command that compares members with non-members."""

    label: Annotated[
        str | Sequence[str] | None,
        Option("The label column; for texts, the membership column.", "Records", "COLUMN"),
    ] = None
    unit: Annotated[
        Any,
        Option(
            "The column that marks related records, such as one patient's.",
            "Records",
            "COLUMN",
            "Also a pair of arrays, for the members and the non-members.",
        ),
    ] = None
    reference: Annotated[
        Any,
        Option(
            "A similar model that was trained on none of the records, such as the base model.",
            "Model",
            "MODEL",
        ),
    ] = None
    scheduler: Annotated[
        Any,
        Option(
            "A Dask scheduler. Its workers train and run the models, and so see the records.",
            "Run",
            "ADDRESS",
            "Also a `distributed.Client`.",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TextEndpointOptions(EndpointOptions):
    """The options of an endpoint whose budget is counted in requests."""

    served_model: Annotated[
        str | None, Option("The model's name at a server that has several.", "Endpoints", "NAME")
    ] = None
    budget: Annotated[
        Annotated[int, Field(ge=1)] | None,
        Option(
            "The maximum number of requests with retries; by default 100,000.", "Endpoints", "N"
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TextAttackOptions:
    """The inputs of particular attacks on text and image-text models."""

    neighbors: Annotated[
        Annotated[int, Field(ge=1, le=1000)] | None,
        Option("Perturbed copies of each text to score; by default 25.", "Language models", "N"),
    ] = None
    corpus: Annotated[
        Any, Option("Public text of the same kind, for dc-pdd and spv.", "Language models", "FILE")
    ] = None
    helpers: Annotated[
        dict[AuxiliaryRole, Any] | Sequence[str] | None,
        BeforeValidator(_parse_auxiliary_models),
        Option(
            "An auxiliary model for mask, embed, paraphrase, match or questions.",
            "Language models",
            "ROLE=MODEL",
            'That for "questions" may also be a URL or a function.',
            flag="--helper",
            is_repeatable=True,
        ),
    ] = None
    prompt: Annotated[
        str | None,
        Option(
            "A vision-language model's training prompt, for records without one.", "Model", "TEXT"
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class _AuditOptions(TextEndpointOptions, JsonApiOptions, TextAttackOptions, MembershipConfig):
    """The keyword-only options of `AuditConfig`."""

    candidates: Annotated[
        Any, Option("Records of unknown membership. Each gets a p-value.", "Records", "FILE")
    ] = None
    group_by: Annotated[
        Any,
        Option(
            "The column to break the risk down by.", "Records", "COLUMN", "Also a pair of arrays."
        ),
    ] = None
    train: Annotated[
        str | Callable[..., Any] | None,
        Option(
            "A function that trains the model again: train(X, y, seed), or train(texts, seed).",
            "Model",
            "MODULE:NAME",
            "A model that scikit-learn can clone needs none.",
        ),
    ] = None
    rag: Annotated[
        bool | None, Option("The model is a RAG system, and the members are its store.", "Model")
    ] = False
    attacks: Attacks = None
    references: ReferenceCount = 8
    show_records: ShowRecords = False


@dataclass(frozen=True)
class AuditConfig(_AuditOptions):
    """Measure how well an attacker can tell a model's training records from others."""

    report_kind = "membership"
    default_out = "leakmeter-report"
    gate_metrics = ("auc", "tpr")
    gate_example = "auc=0.6 or tpr@0.01=0.05"

    model: Annotated[
        Any,
        Option(
            "A .skops, .joblib, .onnx or .pt file, module:object or a table of predictions; a "
            "language model's directory or Hugging Face name; or an endpoint's URL.",
            None,
            "MODEL",
            "Also an estimator, a torch module, a function, a pair `(model, tokenizer)` or "
            "`leakmeter.Rag(ask)`; or None, with saved predictions in `members` and `non_members`.",
        ),
    ] = None
    members: Members = None
    non_members: NonMembers = None

    @classmethod
    def from_config(cls, config: MembershipConfig, **overrides: Any) -> Self:
        """Return an audit config from the shared options of `config` and from `overrides`."""
        names = vars(config).keys() & {field.name for field in fields(cls)}
        return cls(**{name: vars(config)[name] for name in names} | overrides)

    @property
    def auxiliary_models(self) -> dict[AuxiliaryRole, Any]:
        """The user's auxiliary models, by role."""
        return self.helpers if isinstance(self.helpers, dict) else {}
