"""The text that all reports share: number formats, validity sentences and the summary table."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.table import Table
from rich.text import Text

from leakmeter.core.metrics import IntervalEstimate, TprAtFpr
from leakmeter.core.result import BaseResult, ValidityCheckStatus
from leakmeter.errors import escape_control_characters, format_name_list
from leakmeter.runtime.output_directory import REPORT_HTML_FILENAME

_VERDICT_COLORS = {"leak": "red", "none-found": "green", "inconclusive": "yellow"}
_GATE_COLORS = {"exceeded": "red", "passed": "green", "undecided": "yellow"}
_GATE_SENTENCES_BY_EXIT_CODE = {
    0: "The figures are within your limits, so the gate passes.",
    1: "This exceeds your limits, so the gate fails.",
    3: "The gate is undecided, so it does not pass.",
}


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with one decimal, or two if it is below 0.95%."""
    return f"{fraction:.2%}" if 0 < fraction < 0.0095 else f"{fraction:.1%}"


def format_precise_percent(fraction: float) -> str:
    """Format a `fraction` that may be close to 1, without ever rounding it up to 100%."""
    if fraction == 1:
        return "100%"
    return f"{min(fraction, 0.9999):.2%}" if fraction > 0.98 else f"{fraction:.1%}"


def format_nominal_percent(fraction: float) -> str:
    """Format a configured `fraction` without trailing zeros, such as 1% or 0.1%."""
    return f"{fraction * 100:g}%"


def format_percent_range(interval: IntervalEstimate) -> str:
    """Format the bounds of `interval` as percentages."""
    return f"{format_percent(interval.low)} to {format_percent(interval.high)}"


def format_auc_range(interval: IntervalEstimate) -> str:
    """Format the bounds of `interval` with three decimals."""
    return f"{interval.low:.3f} to {interval.high:.3f}"


def format_unresolved_rate(rate: TprAtFpr) -> str:
    """Return the text that replaces a TPR whose FPR the sample cannot resolve."""
    return f"needs {rate.needed:,} non-members"


def format_p_value(p_value: float) -> str:
    """Format `p_value` with two significant digits, or as a bound if it is very small."""
    return "< 0.0001" if p_value < 1e-4 else f"{p_value:.2g}"


def label_first_row(label: str, texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield a terminal row for each of `texts`. Only the first has `label`."""
    return (("" if index else label, text) for index, text in enumerate(texts))


def add_validity_summary[Result: BaseResult](result: Result) -> Result:
    """Return `result` with its failed checks, gate outcome and assumptions added to `summary`.

    The remedies of the failed checks are merged into `next_steps`.
    """
    sentences = [result.summary]
    if check := result.main_failed_check:
        consequence = (
            "The leak may be larger than measured"
            if result.verdict == "leak"
            else "A leak is not ruled out"
        )
        sentences.append(f"{consequence}: {check.measured}.")
    if result.gate is not None:
        sentences.append(_GATE_SENTENCES_BY_EXIT_CODE[result.gate.exit_code])
    if result.is_passing and result.assumptions:
        sentences.append(f"This assumes that {'; that '.join(result.assumptions)}.")
    next_steps = (
        [*result.next_steps, *result.remedies]
        if result.has_urgent_next_steps
        else [*result.remedies, *result.next_steps]
    )
    return result.add_summary(sentences, result.warnings, dict.fromkeys(next_steps))


def build_summary_table(result: BaseResult, output_directory: Path | None = None) -> Table:
    """Return the terminal summary of `result`, with its path if `output_directory` is given."""
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")

    def add_row(label: str, text: str, color: str = "") -> None:
        # Rich does not parse markup in `Text` cells.
        table.add_row(Text(label, f"bold {color}"), Text(escape_control_characters(text)))

    title = result.title.upper() + (f" ({result.leak_size})" if result.leak_size else "")
    add_row(title, result.summary, _VERDICT_COLORS[result.display_verdict])
    for label, text in result.iter_terminal_rows():
        add_row(label, text)
    if result.checks:
        add_row("Checks", _format_check_statuses(result), "yellow" if result.failed_checks else "")
    if result.data.columns_set_aside:
        add_row("Set aside", f"the columns {format_name_list(result.data.columns_set_aside)}")
    for warning in result.warnings:
        add_row("Warning", warning, "yellow")
    next_steps = dict.fromkeys([*result.next_steps[:2], *result.remedies])
    for label, text in label_first_row("Next", next_steps):
        add_row(label, text)
    for check in result.gate.checks if result.gate is not None else ():
        text = f"{check.limit} {check.outcome}: {check.detail}"
        add_row("Gate", text, _GATE_COLORS[check.outcome])
    if output_directory:
        path = output_directory / REPORT_HTML_FILENAME
        add_row("Report", f"{path}{result.describe_extra_files()}")
    return table


def _format_check_statuses(result: BaseResult) -> str:
    return "; ".join(
        f"{status.replace('-', ' ')}: {', '.join(check_ids)}"
        for status in ValidityCheckStatus
        if (check_ids := [check.id for check in result.checks if check.status is status])
    )
