"""The options of `leakmeter.extract` and `leakmeter.invert`."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from leakmeter.core.config import (
    Attacks,
    EndpointOptions,
    JsonApiOptions,
    Option,
    RunConfig,
    ShowRecords,
)
from leakmeter.errors import InputError

MAX_QUERY_BUDGET = 5_000_000


def _normalize_text(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _parse_shape(shape: object) -> object:
    """Convert a string such as "28x28" to a list of integers. Pydantic validates other values."""
    if not isinstance(shape, str):
        return shape
    return [*map(int, re.split(r"[x\u00d7*,]", shape.lower()))]


@dataclass(frozen=True)
class QueryAuditConfig(EndpointOptions, JsonApiOptions, RunConfig):
    """The options of the commands that attack a model with queries of their own."""

    model: Annotated[
        Any,
        Option(
            "A .skops, .joblib, .onnx or .pt file, module:object, or an endpoint's URL.",
            None,
            "MODEL",
            "Also an estimator, a torch module or a function.",
        ),
    ]
    data: Annotated[
        Any,
        Option(
            "A sample of the model's inputs, which gives each column's range and categories.",
            "Records",
            "FILE",
            "Also an array, `(X, y)` or a DataFrame.",
        ),
    ] = None
    budget: Annotated[
        Annotated[int, Field(ge=1, le=MAX_QUERY_BUDGET)] | None,
        Option("The maximum number of rows that all attacks together may query.", "Queries", "N"),
    ] = None
    _: KW_ONLY
    label: Annotated[str | None, Option("The sample's label column.", "Records", "COLUMN")] = None
    check_queries: Annotated[
        int,
        Field(ge=2, le=MAX_QUERY_BUDGET),
        Option("Further rows to query, only to score the result.", "Queries", "N"),
    ] = 2000
    price: Annotated[
        Annotated[float, Field(ge=0, allow_inf_nan=False)] | None,
        Option("The price of querying one row, in any currency.", "Queries", "X"),
    ] = None
    answers: Annotated[
        Literal["probabilities", "scores", "labels", "values"] | None,
        BeforeValidator(_normalize_text),
        Option(
            "labels, to hide all else from the attacks; or what the model's numbers are: "
            "probabilities, scores or values.",
            "Queries",
            "KIND",
        ),
    ] = None
    attacks: Attacks = None
    show_records: ShowRecords = False

    @property
    def query_budget(self) -> int:
        """`budget`, which is required. Raises InputError if it is missing."""
        if self.budget is None:
            raise InputError(
                "Add --budget: the maximum number of rows that attacks may query, such as 5000.",
                code="missing-budget",
            )
        return self.budget


@dataclass(frozen=True, kw_only=True)
class ExtractionConfig(QueryAuditConfig):
    """Measure how many queries it takes to copy a model through its predictions."""

    report_kind = "extraction"
    default_out = "leakmeter-extraction"
    gate_metrics = ("agreement",)
    gate_example = "agreement=0.99"

    members: Annotated[
        Any,
        Option(
            "Training rows, to test which a kernel model discloses. No attack sees them.",
            "Records",
            "FILE",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class InversionConfig(QueryAuditConfig):
    """Reconstruct a typical input of each class from a model, and measure its similarity."""

    report_kind = "inversion"
    default_out = "leakmeter-inversion"
    gate_metrics = ("matched",)
    gate_example = "matched=0.5"

    shape: Annotated[
        Sequence[PositiveInt] | str | None,
        BeforeValidator(_parse_shape),
        Option("The size of images that are given as flat rows.", "Records", "HEIGHTxWIDTH"),
    ] = None
