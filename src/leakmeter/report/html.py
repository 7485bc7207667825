"""Rendering a result as one self-contained HTML page, with charts as inline SVG.

matplotlib is slow to import, so only the functions that draw import it.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from leakmeter.core.metrics import HEADLINE_FPR, STRICT_FPR
from leakmeter.core.result import BaseResult
from leakmeter.errors import escape_control_characters, format_name_list
from leakmeter.report import text
from leakmeter.stats.significance import SIGNIFICANCE_LEVEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

PRIMARY_COLOR = "#b3361f"
SECONDARY_COLOR = "#2563a8"
MUTED_COLOR = "#b9c0c9"
FOREGROUND_COLOR = "#39424e"
GRID_COLOR = "#eceff3"
_CHART_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "leakmeter",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED_COLOR,
    "axes.labelcolor": FOREGROUND_COLOR,
    "xtick.color": FOREGROUND_COLOR,
    "ytick.color": FOREGROUND_COLOR,
    "legend.frameon": False,
}
# Control characters, surrogates, and bidirectional overrides, which would reverse the text after.
_UNSAFE_CHARACTER = re.compile("[\0-\b\v\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render_html_report(result: BaseResult) -> str:
    """Render the template `<kind>.html` of `result`. Every value in it is escaped."""
    environment = _create_environment(*result.template_packages, "leakmeter.report")
    return environment.get_template(f"{result.kind}.html").render(
        result=result,
        fprs=(HEADLINE_FPR, STRICT_FPR),
        significance_level=SIGNIFICANCE_LEVEL,
        **result.get_template_context(),
    )


@contextmanager
def create_chart(x_label: str, y_label: str) -> Iterator[Axes]:
    """Yield the axes of a new chart. The report's style applies until the block ends."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_CHART_RC_PARAMS):
        axes = Figure(figsize=(4.3, 3.4)).add_axes((0.17, 0.14, 0.78, 0.82))
        axes.set(xlabel=x_label, ylabel=y_label)
        yield axes


def set_percent_ticks(axis: Axis, decimals: int | None = None) -> None:
    """Label the ticks of `axis`, which are fractions, as percentages."""
    from matplotlib.ticker import PercentFormatter

    axis.set_major_formatter(PercentFormatter(1, decimals=decimals))


def render_svg(axes: Axes, id_prefix: str, description: str) -> Markup:
    """Render a chart as an inline SVG element. Call it inside `create_chart`'s block.

    The result is marked as safe HTML, so no argument may contain a user's text.

    Args:
        axes: The chart.
        id_prefix: Makes the element ids unique within the page.
        description: The text for screen readers.
    """
    figure = axes.get_figure(root=True)
    assert figure is not None
    buffer = io.StringIO()
    figure.savefig(
        buffer,
        format="svg",
        metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")),
        transparent=True,
    )
    svg = buffer.getvalue().partition("<svg")[2]
    # Inline SVG needs no namespaces, uses the page's font, and shares the page's id space.
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"', "", svg)
    svg = re.sub(r"""'DejaVu Sans'[^;"]*""", "system-ui, sans-serif", svg)
    svg = re.sub(r'( id="|url\(#|href="#)', rf"\1{id_prefix}-", svg)
    return Markup(f'<svg role="img" aria-label="{description}"{svg}')


@cache
def _create_environment(*packages: str) -> Environment:
    """Cached, since compiling the templates takes as long as rendering them with their charts."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in packages]),
        autoescape=True,
        finalize=_escape_unsafe_characters,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "thousands": "{:,}".format,
        "name_list": format_name_list,
        "percent": text.format_percent,
        "precise_percent": text.format_precise_percent,
        "nominal_percent": text.format_nominal_percent,
        "percent_range": text.format_percent_range,
        "auc_range": text.format_auc_range,
        "unresolved_rate": text.format_unresolved_rate,
        "p_value": text.format_p_value,
    }
    return environment


def _escape_unsafe_characters(value: object) -> object:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _UNSAFE_CHARACTER.sub(lambda match: escape_control_characters(match[0]), value)
