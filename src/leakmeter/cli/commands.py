"""The commands. Those that produce a report are generated from their config classes."""

import inspect
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, cast, get_args, get_type_hints

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer.core import TyperCommand
from typer.models import OptionInfo

import leakmeter
from leakmeter.cli.config_file import load_config_defaults
from leakmeter.core.attacks import Attack, Need, list_attack_families, load_attack_catalog
from leakmeter.core.config import RunConfig, format_flag, get_options
from leakmeter.errors import InputError, escape_control_characters, summarize_error, wrap_errors
from leakmeter.membership.config import MembershipConfig
from leakmeter.runtime.plugins import (
    ATTACK_DOC_PAGES,
    ATTACK_PACKAGES,
    DEFAULT_DEMO,
    DEFAULT_SCHEMA_KIND,
    DEMOS,
    MEMBERSHIP_FAMILIES,
    SCHEMA_CLASSES,
    import_builtin,
)

JsonOption = Annotated[
    bool, typer.Option("--json", help="Print the result as JSON.", rich_help_panel="Result")
]
ConfigFileOption = Annotated[
    Path | None,
    typer.Option(
        callback=load_config_defaults, is_eager=True, metavar="FILE", help="Options in TOML."
    ),
]
PANEL_ORDER = (
    None, "Records", "Model", "Search", "Queries", "Run", "Result", "Language models", "Endpoints",
)  # fmt: skip

DemoName = StrEnum("DemoName", list(DEMOS))  # type: ignore[misc]

_MARKDOWN_INTRODUCTION = """\
<!-- Written by `make docs` from the attacks' declarations and docstrings. Edit those. -->
# Catalog of attacks

A higher score means more likely a member. A black-box attacker gets labels or text, a gray-box one
also scores or the way of training, and a white-box one the weights. `leakmeter attacks --json`
gives every declared field.

An attack runs when its [needs](#needs) are met, unless it is marked. A *fallback* runs only if
nothing stronger can. A *costly* one runs when it is named in `--attacks`, or with `--attacks all`.
One that is *named only* runs when it is named."""


def build_command(name: str, definition: type[RunConfig] | Callable[..., None]) -> TyperCommand:
    """Return the command `name`, from its config class or from a function with typer options."""
    app = typer.Typer(add_completion=False)
    app.command(name)(
        _build_report_function(name, definition) if isinstance(definition, type) else definition
    )
    return cast(TyperCommand, typer.main.get_command(app))


def run_canaries(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The training texts. The file is not modified.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the copy.")] = Path(
        "leakmeter-canaries"
    ),
    repeats: Annotated[
        str, typer.Option(metavar="N,N", help="How often the canaries of each group occur.")
    ] = "1,4,16",
    count: Annotated[int, typer.Option(metavar="N", help="The number of canaries per group.")] = 8,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The seed of the secrets; by default random.")
    ] = None,
    text_column: Annotated[str | None, _create_shared_option("text_column")] = None,
    prompt_column: Annotated[str | None, _create_shared_option("prompt_column")] = None,
    completion_column: Annotated[str | None, _create_shared_option("completion_column")] = None,
    encoding: Annotated[str | None, _create_shared_option("encoding")] = None,
) -> None:
    """Insert synthetic secrets into a copy of the training texts, for 'memorization' to score."""
    with wrap_errors(
        "--repeats cannot be read", "Write integers, as in 1,4,16.", code="malformed-repeats"
    ):
        repeat_counts = [int(number) for number in repeats.split(",")]
    files = leakmeter.canaries(
        file, out=out, repeats=repeat_counts, count=count, seed=seed, text_column=text_column,
        prompt_column=prompt_column, completion_column=completion_column, encoding=encoding,
    )  # fmt: skip
    data_path = escape_control_characters(shlex.quote(str(files.data)))
    print(
        f"Added {files.added_record_count:,} records. Train on {data_path}, keep the list beside "
        f"it, and run:\n  leakmeter memorization MODEL --members {data_path} --non-members HELD_OUT"
    )


def run_compare(
    before: Annotated[
        Path, typer.Argument(metavar="REPORT", help="The earlier report's directory.")
    ],
    after: Annotated[Path, typer.Argument(metavar="REPORT", help="The later report's directory.")],
    fail_if_worse: Annotated[
        bool, typer.Option("--fail-if-worse", help="Exit with 1 on a significant worsening.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Test whether the metrics of two saved reports differ."""
    from leakmeter.report.text import format_auc_range, format_p_value  # This imports NumPy.

    comparison = leakmeter.compare(before, after)
    table = Table("", "Before", "After", "Change", box=box.SIMPLE_HEAD)
    table.add_row("Result", *map(escape_control_characters, comparison.titles))
    for difference in comparison.differences:
        estimates = (
            f"{estimate.value:.3f} ({format_auc_range(estimate)})"
            for estimate in (difference.before, difference.after)
        )
        change: str = difference.change
        if change != "undecided":
            change += f" (p {format_p_value(difference.p_value)})"
        table.add_row(escape_control_characters(difference.name), *estimates, change)
    if comparison.doubt:
        reason = escape_control_characters(comparison.doubt)
        table.caption = f"The second report could hide a worsening: {reason}."
    if as_json:
        print(json.dumps(comparison.model_dump(mode="json"), indent=2))
    else:
        Console(markup=False, emoji=False).print(table)
    raise typer.Exit(comparison.exit_code if fail_if_worse else 0)


def run_demo(
    name: Annotated[DemoName, typer.Argument(help="The demo to run.")] = DemoName[DEFAULT_DEMO],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the reports.")] = Path(
        "leakmeter-demo"
    ),
) -> None:
    """Set up a small model or system of one kind, and test what it discloses."""
    import_builtin(DEMOS[name])(out, Console(highlight=False, markup=False))


def run_schema(
    kind: Annotated[
        str, typer.Argument(help=f"One of: {', '.join(SCHEMA_CLASSES)}.")
    ] = DEFAULT_SCHEMA_KIND,
) -> None:
    """Print the JSON Schema of a kind of report.json, or of canaries.json."""
    print(json.dumps(leakmeter.json_schema(kind), indent=2))


def run_attacks(
    as_json: Annotated[bool, typer.Option("--json", help="Print the catalog as JSON.")] = False,
    as_markdown: Annotated[
        bool, typer.Option("--markdown", help="Print it in full, as Markdown.")
    ] = False,
) -> None:
    """List the attacks, with the requirements, cost and paper of each."""
    catalogs = {family: load_attack_catalog(family).values() for family in list_attack_families()}
    if as_markdown:
        sections = (_format_markdown_section(*item) for item in catalogs.items())
        needs = sorted((need.id, need.value) for need in Need)
        print(
            _MARKDOWN_INTRODUCTION,
            *sections,
            "## Needs",
            _format_markdown_table(("Need", "If unmet, the attack"), needs),
            sep="\n\n",
        )
    elif as_json:
        attacks = (attack for catalog in catalogs.values() for attack in catalog)
        print(json.dumps([attack.get_declaration() for attack in attacks], indent=2))
    else:
        Console().print(*(_build_family_table(*item) for item in catalogs.items()))


def _build_report_function(name: str, config_class: type[RunConfig]) -> Callable[..., None]:
    """Return a typer function that calls `leakmeter.<name>` with the options of `config_class`."""

    def run_command(
        context: typer.Context,
        json: JsonOption = False,
        config: ConfigFileOption = None,
        **options: Any,
    ) -> None:
        # A limit on the command line must not silently lift those in the config file.
        file_limits = (context.default_map or {}).get("fail_above", [])
        options["fail_above"] = list(dict.fromkeys([*file_limits, *(options["fail_above"] or ())]))
        _run_and_print(name, options, as_json=json)

    cli_only_parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(run_command).parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    # Typer reads both the signature and the annotations.
    parameters = [*_build_parameters(config_class), *cli_only_parameters]
    vars(run_command)["__signature__"] = inspect.Signature(parameters)
    run_command.__annotations__ = {item.name: item.annotation for item in parameters}
    return run_command


def _build_parameters(config_class: type[RunConfig]) -> list[inspect.Parameter]:
    """Return a typer parameter for each field of `config_class`, in the order of `--help`."""
    options, hints = get_options(config_class), get_type_hints(config_class)
    parameters = []
    for name, parameter in inspect.signature(config_class).parameters.items():
        option, default = options[name], parameter.default
        help_text = option.help.replace("{gate_example}", config_class.gate_example)
        value_types = set(get_args(hints[name]) or [hints[name]]) - {type(None)}
        value_type: Any = Path if option.metavar in ("FILE", "DIR") else str
        if option.is_repeatable:
            value_type, default = list[str], None
        elif value_types <= {bool, int, float}:
            (value_type,) = value_types
        if option.panel is None:
            info = typer.Argument(metavar=option.metavar, help=help_text)
        else:
            info = typer.Option(
                format_flag(name, option),
                metavar=option.metavar,
                help=help_text,
                rich_help_panel=option.panel,
            )
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=Path(config_class.default_out) if name == "out" else default,
                annotation=Annotated[value_type | None, info],
            )
        )
    return sorted(parameters, key=lambda item: PANEL_ORDER.index(options[item.name].panel))


def _run_and_print(name: str, options: dict[str, Any], *, as_json: bool) -> None:
    """Run the command `name`, print its summary, and exit with its gate's status."""
    from leakmeter.report.text import build_summary_table
    from leakmeter.runtime.context import TerminationSignalError

    try:
        with redirect_stdout(sys.stderr):  # Output of the user's code must not corrupt the JSON.
            result = getattr(leakmeter, name)(**options).result
    except KeyboardInterrupt, TerminationSignalError:
        print("Stopped. Run the same command to resume from the finished work.", file=sys.stderr)
        raise
    except (SystemExit, EOFError, BrokenPipeError) as error:  # These would exit with 0 or 1.
        raise InputError(
            f"The run failed ({summarize_error(error)}).", code="run-failed"
        ) from error
    if as_json:
        # ASCII only, so that no label can send a control code to the terminal.
        _print_output(json.dumps(result.model_dump(mode="json"), indent=2))
    else:
        with (console := Console()).capture() as summary:
            console.print(build_summary_table(result, options["out"]))
        _print_output(summary.get().rstrip())
    if result.gate is not None:
        raise typer.Exit(result.gate.exit_code)


def _print_output(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again.
        # A pipe breaks after `| head`. Typer would then exit with 1, which means an exceeded gate.
        if not isinstance(error, BrokenPipeError):
            raise InputError(
                f"The report is saved, but its summary cannot be printed ({error.strerror}).",
                code="stdout-unwritable",
            ) from error


def _create_shared_option(name: str) -> OptionInfo:
    """Return a typer option with the help text of the field `name` of `MembershipConfig`."""
    option = get_options(MembershipConfig)[name]
    return typer.Option(metavar=option.metavar, help=option.help)


def _get_family_title(family: str) -> str:
    """Return the first sentence of the attack package's docstring, or a plug-in family's name."""
    if family not in ATTACK_PACKAGES:
        return family
    docstring = import_builtin(ATTACK_PACKAGES[family]).__doc__ or family
    return docstring.splitlines()[0].partition(". ")[0].removesuffix(".")


def _build_family_table(family: str, attacks: Iterable[Attack]) -> Table:
    headers = "Attack", "Method and paper", "Needs", "Cost"
    table = Table(*headers, title=_get_family_title(family), box=box.SIMPLE_HEAD, leading=1)
    table.columns[0].no_wrap = True
    for attack in attacks:
        table.add_row(
            Text.assemble((attack.id, "bold"), f"\n{attack.knowledge} box"),
            Text.assemble(attack.summary, (f"\n{attack.paper}", "dim")),
            Text(", ".join(attack.get_declaration()["needs"])),
            Text(attack.cost),
        )
    return table


def _format_markdown_section(family: str, attacks: Iterable[Attack]) -> str:
    heading = f"## {_get_family_title(family)}\n\n"
    if family in ATTACK_DOC_PAGES:
        heading += f"See also the [notation and details]({ATTACK_DOC_PAGES[family]}).\n\n"
    headers = "Attack", "Method", "Paper", "Box", "Needs", "Cost"
    return heading + _format_markdown_table(headers, map(_list_markdown_cells, attacks))


def _list_markdown_cells(attack: Attack) -> list[str]:
    # Outside membership inference, the scheduler runs only the attacks that have a turn.
    is_scheduled = attack.family in ATTACK_PACKAGES.keys() - MEMBERSHIP_FAMILIES.keys()
    flags = {
        "fallback": attack.fallback,
        "costly": attack.passes > 0,
        "named only": is_scheduled and attack.turn is None,
    }
    return [
        ", ".join([f"`{attack.id}`", *(f"*{name}*" for name, is_set in flags.items() if is_set)]),
        attack.score.__doc__ or "",
        attack.paper,
        attack.knowledge,
        ", ".join(attack.get_declaration()["needs"]),
        attack.cost,
    ]


def _format_markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def format_row(cells: Sequence[str]) -> str:
        escaped_cells = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(escaped_cells)} |"

    return "\n".join([format_row(headers), "|---" * len(headers) + "|", *map(format_row, rows)])
