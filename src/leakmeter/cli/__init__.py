"""The command line: parse, call, print. Heavy libraries are imported only inside a command."""

import ast
import atexit
import gc
import pkgutil
import sys
from collections.abc import Callable
from functools import cache, cached_property
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import leakmeter
from leakmeter.errors import (
    InputError,
    escape_control_characters,
    is_debug_enabled,
    summarize_error,
)
from leakmeter.runtime.plugins import COMMAND_CONFIGS, import_builtin

FAILURE_EXIT_CODE = 2
COMMAND_DEFINITIONS = COMMAND_CONFIGS | {
    "canaries": "cli.commands:run_canaries",
    "compare": "cli.commands:run_compare",
    "demo": "cli.commands:run_demo",
    "attacks": "cli.commands:run_attacks",
    "schema": "cli.commands:run_schema",
}
"""The config class or the function that defines each command. Its docstring is the help text."""


class _LazyCommand(TyperCommand):
    """A command that imports its definition on first use, so that `--help` imports no pydantic."""

    name: str

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        del self.params, self.callback  # These placeholders would hide the properties.

    @cached_property
    def params(self) -> Any:  # type: ignore[override]
        return self._loaded_command.params

    @cached_property
    def callback(self) -> Callable[..., object] | None:  # type: ignore[override]
        return self._loaded_command.callback

    @cached_property
    def _loaded_command(self) -> TyperCommand:
        from leakmeter.cli.commands import build_command

        return build_command(self.name, import_builtin(COMMAND_DEFINITIONS[self.name]))


@cache
def _read_docstrings(module_name: str) -> dict[str, str | None]:
    """Return the docstrings of a module's classes and functions by name, without importing it."""
    source = pkgutil.get_data("leakmeter", f"{module_name.replace('.', '/')}.py")
    return {
        node.name: ast.get_docstring(node)
        for node in ast.parse(source or "").body
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
    }


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for name, reference in COMMAND_DEFINITIONS.items():
    module_name, object_name = reference.split(":")
    help_text = _read_docstrings(module_name)[object_name]
    app.command(name, cls=_LazyCommand, help=help_text)(lambda: None)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(leakmeter.__version__)
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find out what a machine learning model gives away: its training data, and itself.

    Exit status: 0 done; 1 a gate is exceeded; 2 bad input or a failed run; 3 a gate is undecided.
    """


def _skip_final_garbage_collection() -> None:
    if "triton" not in sys.modules:  # Its bindings would report every remaining object as leaked.
        gc.freeze()


def main() -> None:
    """Run a command. No failure may exit with 1, which CI would read as an exceeded gate."""
    # Garbage collection over the libraries' long-lived objects takes a tenth of a short audit.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_garbage_collection)
    try:
        app(prog_name="leakmeter")
    except Exception as error:
        if is_debug_enabled():
            sys.excepthook(type(error), error, error.__traceback__)
        if not isinstance(error, InputError):
            error = InputError(f"The run failed ({summarize_error(error)}).", code="run-failed")
        message = escape_control_characters(error.cli_message)
        print(f"Error: {message} [{error.code}]", file=sys.stderr)
        sys.exit(FAILURE_EXIT_CODE)
