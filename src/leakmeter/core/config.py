"""Option declarations that several commands share.

A command's options are the fields of one frozen dataclass. Its Python signature and docstring, its
validation, its command-line flags and its TOML keys all derive from those fields. The command line
imports config modules at start-up, so they must not import NumPy.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator

from leakmeter.errors import InputError

GateLimitSpec = str | Mapping[str, float] | Iterable[str]


@dataclass(frozen=True)
class Option:
    """The documentation and command-line form of a config field, given in its `Annotated` type.

    Attributes:
        help: The text in `--help`, and in the function's docstring.
        panel: The section of `--help`, or None for a positional argument.
        metavar: The placeholder for the value. "FILE" and "DIR" are parsed as paths.
        python_help: Further text for the docstring, on values that only Python can pass.
        flag: The flag, if it is not the field's name.
        is_repeatable: Whether the flag may be given several times, which gives a list.
    """

    help: str
    panel: str | None
    metavar: str | None = None
    python_help: str = ""
    flag: str | None = None
    is_repeatable: bool = False


def get_options(config_class: type) -> dict[str, Option]:
    """Return the `Option` of each field of the dataclass `config_class`, by field name."""
    hints = get_type_hints(config_class, include_extras=True)
    return {
        field.name: next(item for item in hints[field.name].__metadata__ if type(item) is Option)
        for field in fields(config_class)
    }


def format_flag(name: str, option: Option | None = None) -> str:
    """Return the command-line flag of the field `name`."""
    return (option and option.flag) or f"--{name.replace('_', '-')}"


def list_limit_strings(limits: GateLimitSpec | None) -> list[str]:
    """Return each of `limits` as a string such as "auc=0.6"."""
    if isinstance(limits, Mapping):
        return [f"{metric}={value}" for metric, value in limits.items()]
    return [limits] if isinstance(limits, str) else [*map(str, limits or ())]


Attacks = Annotated[
    str | Sequence[str] | None,
    Option("The ids of the attacks to run, or all. See 'leakmeter attacks'.", "Run", "A,B"),
]
ShowRecords = Annotated[bool, Option("Include the exposed content in the report.", "Result")]


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The options of every command that produces a report.

    Attributes:
        report_kind: The `kind` of the command's result.
        default_out: The command line's default for `out`.
        gate_metrics: The metrics that `fail_above` may limit.
        gate_example: Example limits, for the help text and error messages of `fail_above`.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")

    report_kind: ClassVar[str]
    default_out: ClassVar[str]
    gate_metrics: ClassVar[tuple[str, ...]]
    gate_example: ClassVar[str]

    encoding: Annotated[
        str | None,
        Option("The text encoding of the input files, if detection is wrong.", "Records", "NAME"),
    ] = None
    trust_pickle: Annotated[bool, Option("Load model files that can execute code.", "Model")] = (
        False
    )
    device: Annotated[
        str | None,
        Option(
            "The device that a torch model runs on.",
            "Model",
            "NAME",
            "By default an object stays on its device, and a saved model uses the fastest one.",
        ),
    ] = None
    seed: Annotated[
        int, Field(ge=0, lt=2**32), Option("The seed of every random choice.", "Run", "N")
    ] = 0
    jobs: Annotated[
        Annotated[int, Field(ge=1)] | None,
        BeforeValidator(lambda jobs: os.cpu_count() if jobs == -1 else jobs),
        Option("The number of models to train, or requests to send, concurrently.", "Run", "N"),
    ] = None
    quiet: Annotated[bool, Option("Hide progress messages.", "Run")] = False
    out: Annotated[
        str | os.PathLike[str] | None,
        Option(
            "The directory for the report, and for the cache that resumes a run.", "Result", "DIR"
        ),
    ] = None
    fail_above: Annotated[
        GateLimitSpec | None,
        PlainValidator(list_limit_strings),
        Option(
            "Gate limits, such as {gate_example}.",
            "Result",
            "METRIC=VALUE",
            "The outcome is `report.result.gate`.",
            is_repeatable=True,
        ),
    ] = ()

    def reject_options(self, names: Iterable[str], scope: str) -> None:
        """Raise InputError if any of the options `names`, which apply to `scope` only, is set."""
        options = get_options(type(self))
        for name in names:
            if (value := vars(self)[name]) is not None and value is not False:
                flag = format_flag(name, options[name])
                raise InputError(f"{flag} applies to {scope} only.", code="option-not-applicable")


@dataclass(frozen=True, kw_only=True)
class EndpointOptions:
    """The limits on requests to any server."""

    rate: Annotated[
        Annotated[float, Field(gt=0)] | None,
        Option("The maximum number of requests per second; by default 50.", "Endpoints", "N"),
    ] = None
    timeout: Annotated[
        Annotated[float, Field(gt=0)] | None,
        Option("The timeout of one request in seconds; by default 120.", "Endpoints", "N"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class JsonApiOptions:
    """The format of a prediction server's requests and responses."""

    request: Annotated[
        Any,
        Option(
            'The request of a custom JSON API, with a placeholder such as "$rows" or "$question".',
            "Endpoints",
            "JSON",
        ),
    ] = None
    reply: Annotated[
        str | None, Option("The path of the outputs in its response.", "Endpoints", "JMESPATH")
    ] = None
    batch_size: Annotated[
        Annotated[int, Field(ge=1)] | None,
        Option("The maximum number of rows in a request; by default 256.", "Endpoints", "N"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class LanguageModelOptions:
    """How to read texts and run a language model."""

    text_column: Annotated[
        str | None, Option("The field that holds the text.", "Language models", "COLUMN")
    ] = None
    prompt_column: Annotated[
        str | None, Option("The field that holds the prompt.", "Language models", "COLUMN")
    ] = None
    completion_column: Annotated[
        str | None, Option("The field that holds the completion.", "Language models", "COLUMN")
    ] = None
    template: Annotated[
        str | None,
        Option(
            "The prompt format used in training: chat, or a string with {prompt}.",
            "Language models",
            "TEXT",
            "Any other text field is `{name}`. By default, the common format under which the "
            "responses are likeliest.",
        ),
    ] = None
    tokenizer: Annotated[
        Any,
        Option(
            "The tokenizer of a model that has none, or of an endpoint, for its chat template.",
            "Language models",
            "NAME",
        ),
    ] = None
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Option("The type of the weights: float32, bfloat16 or float16.", "Language models", "TYPE"),
    ] = None
    window: Annotated[
        Annotated[int, Field(ge=8)] | None,
        Option(
            "The maximum context in tokens. Longer texts are scored in overlapping windows.",
            "Language models",
            "N",
        ),
    ] = None
    batch_tokens: Annotated[
        Annotated[int, Field(ge=1)] | None,
        Option(
            "The maximum number of tokens in a batch. It shrinks when memory runs out.",
            "Language models",
            "N",
        ),
    ] = None


def list_option_names(*groups: type) -> list[str]:
    """Return the field names of the option `groups`."""
    return [field.name for group in groups for field in fields(group)]
