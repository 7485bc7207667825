"""Turning a pipeline and its config class into a public function."""

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import update_wrapper
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from leakmeter.core.config import RunConfig, format_flag, get_options
from leakmeter.errors import InputError
from leakmeter.models.config import ModelConfig
from leakmeter.runtime.context import ProgressReporter, RunContext, handle_termination_signals
from leakmeter.runtime.executors import Executor
from leakmeter.runtime.extras import require_extra
from leakmeter.runtime.output_directory import open_output_directory
from leakmeter.runtime.plugins import load_result_class


def define_command[**Options, Config: RunConfig, Output](
    config_class: Callable[Options, Config],
    resolve_config: Callable[[Config], Config] = lambda config: config,
) -> Callable[[Callable[[Config, RunContext], Output]], Callable[Options, Output]]:
    """Make `pipeline(config, context)` a function whose parameters are the config's fields.

    The function validates its arguments, locks the output directory, connects to the scheduler and
    stops cleanly on a signal. "{options}" in the pipeline's docstring becomes the list of options.

    Args:
        config_class: A frozen dataclass that derives from `RunConfig`.
        resolve_config: Completes or rejects the options before any resource is acquired.

    Returns:
        A decorator for the pipeline.
    """
    dataclass_type: Any = config_class
    signature, type_hints = inspect.signature(config_class), get_type_hints(config_class)
    keywords_by_flag = {
        format_flag(name, option): name for name, option in get_options(dataclass_type).items()
    }
    positional_names = [field.name for field in fields(dataclass_type) if not field.kw_only]

    def decorate(pipeline: Callable[[Config, RunContext], Output]) -> Callable[Options, Output]:
        def run_command(*args: Any, **kwargs: Any) -> Output:
            arguments = signature.bind_partial(
                *args, **{name: kwargs.pop(name) for name in positional_names if name in kwargs}
            ).arguments
            with replace_flags_with_keywords(keywords_by_flag), handle_termination_signals():
                config = resolve_config(validate_config(dataclass_type, arguments | kwargs))
                with open_run_context(config) as context:
                    return pipeline(config, context)

        update_wrapper(run_command, pipeline, ("__module__", "__name__", "__qualname__"))
        option_lines = _format_option_docs(dataclass_type, list(signature.parameters))
        run_command.__doc__ = (inspect.getdoc(pipeline) or "").replace("{options}", option_lines)
        vars(run_command)["__signature__"] = inspect.Signature(
            [
                parameter.replace(annotation=type_hints[parameter.name])
                for parameter in signature.parameters.values()
            ],
            return_annotation=inspect.signature(pipeline).return_annotation,
        )
        return run_command

    return decorate


def validate_config[Config: RunConfig](
    config_class: type[Config], arguments: Mapping[str, Any]
) -> Config:
    """Return `arguments` as a `config_class`.

    Raises:
        InputError: If an option is unknown, missing or out of range, or a gate limit is invalid.
    """
    try:
        config = TypeAdapter(config_class).validate_python(arguments)
    except ValidationError as error:
        problems = {str(item["loc"][0]): item["msg"] for item in error.errors()}
        flags = {
            name: format_flag(name, option) for name, option in get_options(config_class).items()
        }
        sentences = (
            f"{flags.get(name, name)}: {problem.removeprefix('Value error, ').rstrip('.')}."
            for name, problem in problems.items()
        )
        raise InputError(" ".join(sentences), code="invalid-option") from None
    load_result_class(config.report_kind).parse_limits(config.fail_above)
    return config


@contextmanager
def open_run_context(config: RunConfig) -> Iterator[RunContext]:
    """Lock `config.out` and connect to the scheduler, where those are set."""
    progress, executor = ProgressReporter(config.quiet), Executor(config.jobs)
    output_directory = None if config.out is None else Path(config.out).expanduser()
    with ExitStack() as resources:
        if output_directory:
            input_paths = [
                value for value in vars(config).values() if isinstance(value, str | os.PathLike)
            ]
            resources.enter_context(
                open_output_directory(output_directory, config.report_kind, input_paths)
            )
        if (scheduler := vars(config).get("scheduler")) is not None:
            require_extra("cluster", "--scheduler")
            from leakmeter.runtime.cluster import connect_to_cluster

            executor = resources.enter_context(connect_to_cluster(scheduler, progress))
        yield RunContext(config.seed, output_directory, progress, executor)


def build_model_config(config: RunConfig, context: RunContext) -> ModelConfig:
    """Return the options of `config` that model adapters read."""
    options = {
        field.name: value
        for field in fields(ModelConfig)
        if (value := vars(config).get(field.name)) is not None
    }
    return ModelConfig(**options, executor=context.executor)


def _format_option_docs(config_class: type[RunConfig], names: list[str]) -> str:
    options = get_options(config_class)
    entries = (
        f"{name}: {options[name].help} {options[name].python_help}".replace(
            "{gate_example}", config_class.gate_example
        )
        for name in names
    )
    paragraphs = (textwrap.fill(entry, 92, subsequent_indent=" " * 8) for entry in entries)
    return "\n    ".join(paragraphs)


@contextmanager
def replace_flags_with_keywords(keywords_by_flag: Mapping[str, str]) -> Iterator[None]:
    """Replace the flags in the message of an InputError with their Python keywords.

    Messages are written with flags, which `InputError.cli_message` keeps for the command line.
    """
    try:
        yield
    except InputError as error:
        keywords = {flag: f"`{name}`" for flag, name in keywords_by_flag.items()}
        message = re.sub("--[a-z-]+", lambda flag: keywords.get(flag[0], flag[0]), str(error))
        error.args = (re.sub(r"`(\w+)`=", r"\1=", message),)
        raise
