"""Reading a command's default options from the TOML file that `--config` names."""

import json
import tomllib
from collections.abc import Iterable
from pathlib import Path

import typer
from typer.core import TyperArgument, TyperOption

from leakmeter.errors import InputError, format_name_list, wrap_errors


def load_config_defaults(context: typer.Context, path: Path | None) -> None:
    """Make the settings in `path` the defaults of the command in `context`.

    Options on the command line override them, except that gate limits accumulate.

    Raises:
        InputError: If the file is not TOML, or has an unknown or repeated setting.
    """
    if path is None:
        return
    from leakmeter.data.files import read_settings_file  # This imports NumPy.

    advice = "It must be TOML, as in seed = 1. Write a Windows path in single quotes."
    with wrap_errors(f"{path} cannot be read", advice, code="unreadable-config-file"):
        settings = tomllib.loads(read_settings_file(path))
        context.default_map = _build_default_map(settings, context.command.params, path)


def _build_default_map(
    settings: dict[str, object], command_parameters: Iterable[object], path: Path
) -> dict[str, str | list[str]]:
    parameters = {
        parameter.name: parameter
        for parameter in command_parameters
        if isinstance(parameter, TyperArgument | TyperOption)
        and parameter.name
        and parameter.name != "config"
    }
    names_by_key = {
        _normalize_key(key): name
        for name, parameter in parameters.items()
        for key in (*parameter.opts, name)
    }
    if unknown_keys := [key for key in settings if _normalize_key(key) not in names_by_key]:
        valid_keys = ", ".join(map(_normalize_key, parameters))
        raise InputError(
            f"{path} has the unknown settings {format_name_list(unknown_keys)}. "
            f"Choose from: {valid_keys}.",
            code="unknown-setting",
        )
    defaults = {}
    for key, value in settings.items():
        if (name := names_by_key[_normalize_key(key)]) in defaults:
            raise InputError(
                f"{path} sets {key} twice, in two spellings. Keep one.", code="duplicate-setting"
            )
        defaults[name] = _format_argument(value, parameters[name])
    return defaults


def _normalize_key(key: str) -> str:
    return key.lower().replace("_", "-").lstrip("-")


def _format_argument(value: object, parameter: TyperArgument | TyperOption) -> str | list[str]:
    """Return a TOML `value` as it would be written on the command line."""
    if parameter.metavar == "JSON" and not isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    items = [str(item) for item in (value if isinstance(value, list) else [value])]
    return items if parameter.multiple else ",".join(items)
