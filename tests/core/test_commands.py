"""A command's signature, docstring, flags and validation all derive from its config class."""

import inspect
import re
from dataclasses import dataclass
from typing import Annotated

import pytest
import typer
from error_codes import raises_code

import leakmeter
from leakmeter import InputError
from leakmeter.cli import app
from leakmeter.core.command import define_command, validate_config
from leakmeter.core.config import Option, format_flag, get_options
from leakmeter.membership.config import AuditConfig
from leakmeter.runtime.plugins import COMMAND_CONFIGS, import_builtin

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("empty_working_directory")]

CONFIG_CLASSES = {name: import_builtin(reference) for name, reference in COMMAND_CONFIGS.items()}
CLI_COMMANDS = typer.main.get_command(app).commands


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


def format_help(option, config_class):
    return option.help.replace("{gate_example}", config_class.gate_example)


def remove_whitespace(text):
    return "".join(text.split())


@pytest.mark.parametrize("name", CONFIG_CLASSES)
def test_python_signature_matches_config(name):
    function = getattr(leakmeter, name)
    assert function.__name__ == name
    assert list_parameters(function) == list_parameters(CONFIG_CLASSES[name])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(
            (name, ["model", "members", "non_members"])
            for name in ("audit", "memorization", "defend")
        ),
        *((name, ["model", "data", "budget"]) for name in ("extract", "invert")),
    ],
)
def test_positional_parameters_are_model_and_inputs(name, expected):
    parameters = list_parameters(getattr(leakmeter, name))
    assert [keyword for keyword, kind, _ in parameters if kind is not kind.KEYWORD_ONLY] == expected


@pytest.mark.parametrize("name", CONFIG_CLASSES)
def test_docstring_documents_every_option(name):
    config_class, docstring = CONFIG_CLASSES[name], getattr(leakmeter, name).__doc__
    options = get_options(config_class)
    arguments_section = docstring.partition("Args:\n")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"(?m)^    (\w+): ", arguments_section)) == sorted(options)
    for keyword, option in options.items():
        entry = f"{keyword}: {format_help(option, config_class)} {option.python_help}"
        assert remove_whitespace(entry) in remove_whitespace(arguments_section)


@pytest.mark.parametrize("name", CONFIG_CLASSES)
def test_cli_parameters_match_config(name):
    config_class = CONFIG_CLASSES[name]
    options = get_options(config_class)
    parameters = {parameter.name: parameter for parameter in CLI_COMMANDS[name].params}
    assert parameters.keys() == {*options, "json", "config"}
    defaults = {keyword: default for keyword, _, default in list_parameters(config_class)}
    for keyword, option in options.items():
        parameter = parameters[keyword]
        assert parameter.help == format_help(option, config_class)
        assert parameter.multiple == option.is_repeatable
        if option.panel is None:
            assert parameter.param_type_name == "argument"
        else:
            assert parameter.opts == [format_flag(keyword, option)]
        if isinstance(defaults[keyword], int | float):
            assert parameter.default == defaults[keyword]
    assert str(parameters["out"].default) == config_class.default_out


def test_new_config_field_becomes_validated_and_documented_keyword():
    @dataclass(frozen=True, kw_only=True)
    class ExtendedConfig(AuditConfig):
        retry_count: Annotated[int, Option("The number of retries.", "Run", "N")] = 3

    @define_command(ExtendedConfig)
    def get_values(config, context):
        """Args:
        {options}
        """
        return config.model, config.retry_count, context.seed

    assert get_values("a") == ("a", 3, 0)
    assert get_values(model="b", retry_count=5, seed=7) == ("b", 5, 7)
    assert "retry_count: The number of retries." in get_values.__doc__
    with raises_code("invalid-option"):
        get_values("a", retry_count="many")


@pytest.mark.parametrize("name", CONFIG_CLASSES)
def test_unknown_keyword_is_rejected_and_named_as_keyword(name):
    with raises_code("invalid-option") as error_info:
        getattr(leakmeter, name)("model.skops", random_state=0)
    error_info.match("random_state")


def test_missing_model_is_rejected():
    with raises_code("invalid-option") as error_info:
        leakmeter.extract()
    error_info.match("`model`")


@pytest.mark.parametrize(
    ("name", "keyword", "value"),
    [
        ("audit", "seed", -1),
        ("audit", "seed", 2**32),
        ("audit", "jobs", 0),
        ("audit", "references", 5),
        ("audit", "references", 1026),
        ("audit", "batch_size", 0),
        ("audit", "neighbors", 1001),
        ("audit", "dtype", "int8"),
        ("memorization", "window", 7),
        ("memorization", "timeout", 0),
        ("extract", "budget", 5_000_001),
        ("extract", "check_queries", 1),
        ("extract", "price", float("nan")),
        ("invert", "shape", "0x8"),
        ("defend", "references", -2),
    ],
)
def test_out_of_range_value_names_keyword_in_python_and_flag_in_cli(name, keyword, value, run_cli):
    flag = f"--{keyword.replace('_', '-')}"
    with raises_code("invalid-option") as error_info:
        getattr(leakmeter, name)("model.skops", **{keyword: value})
    assert f"`{keyword}`" in str(error_info.value)
    assert flag not in str(error_info.value)

    exit_code, stdout, stderr = run_cli(f"{name} model.skops {flag}={value}")
    assert (exit_code, stdout) == (2, "")
    assert stderr.startswith(f"Error: {flag}")
    assert stderr.endswith("[invalid-option]\n")


@pytest.mark.parametrize(
    "options",
    [{"seed": 2**32 - 1}, {"references": 0}, {"references": 1024}, {"jobs": 1}, {"window": 8}],
)
def test_boundary_value_is_accepted(options):
    assert options.items() <= vars(validate_config(AuditConfig, options)).items()


def test_pipeline_error_has_keywords_in_python_and_flags_in_cli_message():
    message = "Add --non-members or --helper, but not --upgrade."

    @define_command(AuditConfig)
    def raise_error(config, context):
        raise InputError(message, code="test-error")

    with raises_code("test-error") as error_info:
        raise_error()
    assert str(error_info.value) == "Add `non_members` or `helpers`, but not --upgrade."
    assert error_info.value.cli_message == message


def test_canaries_error_has_keywords_in_python_and_flags_in_cli(run_cli):
    assert "--count" in run_cli("canaries a.txt --count 0")[2]
    with raises_code("invalid-option") as error_info:
        leakmeter.canaries("a.txt", count=0)
    error_info.match("`count`")
