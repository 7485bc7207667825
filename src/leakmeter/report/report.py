"""The `Report` that every command returns, the steps that complete it, and its JSON Schema."""

import datetime
import io
import json
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic.json_schema import GenerateJsonSchema
from rich.console import Console

from leakmeter.core.config import GateLimitSpec, RunConfig
from leakmeter.core.gate import Gate
from leakmeter.core.result import (
    REPORT_SCHEMA_VERSION,
    BaseResult,
    Provenance,
    SourceFingerprint,
    Verdict,
)
from leakmeter.data.dataset import Features
from leakmeter.data.files import validate_file_size
from leakmeter.errors import InputError, wrap_errors
from leakmeter.report.html import render_html_report
from leakmeter.report.text import add_validity_summary, build_summary_table
from leakmeter.runtime.context import RunContext
from leakmeter.runtime.fingerprint import PACKAGE_NAMES_BY_MODULE
from leakmeter.runtime.output_directory import (
    REPORT_HTML_FILENAME,
    REPORT_JSON_FILENAME,
    recover_report_directory,
    replace_report_files,
)
from leakmeter.runtime.plugins import (
    DEFAULT_SCHEMA_KIND,
    SCHEMA_CLASSES,
    import_builtin,
    load_result_class,
)
from leakmeter.runtime.storage import write_atomically

if TYPE_CHECKING:
    from leakmeter.models.surrogate.surrogate import ReconstructedRows, Surrogate


@dataclass(frozen=True, repr=False, eq=False)
class Report[Result: BaseResult]:
    """The findings of a run. Printing it gives the summary, and a notebook shows the HTML page.

    Attributes:
        result: The content of report.json, as typed objects.
        scores: A row for each record: `member`, `row` (its zero-based index in its own input),
            `headline`, and a column for each attack. Higher means more likely a member. For
            memorization, `headline` is the probability that one sample reproduces the text's
            suffix, and `verbatim` is whether greedy decoding does.
        candidates: A row for each candidate, if there were any: `row`, `p_value` and the scores.
        surrogate: From `extract`, the copy of the model, with `predict` and `predict_proba`.
        reconstructed_rows: The stored form of `reconstructions`.
        picture: From `invert`, the reconstructions as a PNG, if the rows are images.
        recommended: From `defend`, the safer model. `out` saves it; `save` and `load` do not.
    """

    result: Result
    scores: pd.DataFrame = field(default_factory=pd.DataFrame)
    candidates: pd.DataFrame | None = None
    surrogate: Surrogate | None = None
    reconstructed_rows: ReconstructedRows | None = None
    picture: bytes | None = None
    recommended: Any = None

    @property
    def reconstructions(self) -> Features | None:
        """From `invert`, a row for each class. From `extract`, the rows in a kernel model."""
        return None if self.reconstructed_rows is None else self.reconstructed_rows.features

    @property
    def verdict(self) -> Verdict:
        """One of "leak", "none-found" and "inconclusive"."""
        return self.result.verdict

    def to_dict(self) -> dict[str, Any]:
        """Return the content of report.json."""
        return self.result.model_dump(mode="json")

    def to_html(self) -> str:
        """Return the content of report.html."""
        return render_html_report(self.result)

    def check(self, *limits: GateLimitSpec, **named_limits: float) -> Gate:
        """Compare upper limits with the report's confidence intervals.

        Args:
            *limits: Limits in any form that `fail_above` accepts, such as "tpr@0.01=0.05".
            **named_limits: Limits by metric, such as `auc=0.6`.

        Returns:
            The gate, which is truthy only if every limit passed.

        Raises:
            InputError: If there is no limit, or one is invalid or was not measured.
        """
        checks = [
            self.result.check_limit(limit)
            for spec in (*limits, named_limits)
            for limit in self.result.parse_limits(spec)
        ]
        if not checks:
            raise InputError(
                f"Give at least one limit, such as {self.result.config_class.gate_example}.",
                code="missing-gate-limit",
            )
        return Gate(checks=checks)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write report.html, report.json and the report's other files.

        Args:
            directory: The output directory. An earlier report in it is replaced.

        Raises:
            InputError: If a file that leakmeter did not write would be overwritten.
        """
        with replace_report_files(
            Path(directory).expanduser(), self.result.kind, self.result.get_retained_digests()
        ) as staging_directory:
            self.write_files(staging_directory)

    def write_files(self, directory: Path) -> None:
        """Write the report's files into a staging `directory` from `replace_report_files`."""
        for name, text in (
            (REPORT_JSON_FILENAME, json.dumps(self.to_dict(), indent=2)),
            (REPORT_HTML_FILENAME, self.to_html()),
        ):
            with write_atomically(directory / name, private=self.result.is_private) as file:
                file.write(text.encode())
        for extra_file in self.result.extra_files:
            content = vars(self).get(extra_file.attribute)
            is_empty_table = isinstance(content, pd.DataFrame) and content.columns.empty
            if extra_file.write and content is not None and not is_empty_table:
                with write_atomically(directory / extra_file.name) as file:
                    extra_file.write(content, file)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Report[Any]:
        """Read a report that `save` or the command line wrote.

        Args:
            directory: The output directory, or the report.json or report.html in it.

        Returns:
            The report, without `recommended`.

        Raises:
            InputError: If the report is missing, corrupt, or from a newer version.
        """
        directory = Path(directory).expanduser()
        if directory.name in (REPORT_JSON_FILENAME, REPORT_HTML_FILENAME):
            directory = directory.parent
        recover_report_directory(directory)
        with wrap_errors(
            f"{directory} holds no readable report",
            "Give the directory that --out named.",
            code="unreadable-report",
            redact=True,
        ):
            validate_file_size(directory / REPORT_JSON_FILENAME, advice="No report is so large.")
            stored = json.loads((directory / REPORT_JSON_FILENAME).read_bytes())
            if stored["schema_version"] > REPORT_SCHEMA_VERSION:
                raise InputError(
                    f"The report in {directory} is from a newer leakmeter. Upgrade leakmeter.",
                    code="newer-report-version",
                )
            result = load_result_class(stored["kind"]).model_validate(stored)
            contents = {
                file.attribute: file.read(directory / file.name)
                for file in result.extra_files
                if file.read and (file.is_required or (directory / file.name).exists())
            }
            return cls(result, **contents)

    def __repr__(self) -> str:
        buffer = io.StringIO()
        console = Console(file=buffer, width=100, force_jupyter=False, color_system=None)
        console.print(build_summary_table(self.result))
        return "\n".join(map(str.rstrip, buffer.getvalue().splitlines()))

    def _repr_html_(self) -> str:
        # A sandboxed frame isolates the page's styles from the notebook's.
        style = "width:100%;height:48rem;border:0;background:#fff"
        page = escape(self.to_html())
        return f'<iframe title="leakmeter report" sandbox style="{style}" srcdoc="{page}"></iframe>'


def finalize_report[Result: BaseResult](
    report: Report[Result],
    add_summary: Callable[[Result], Result],
    config: RunConfig,
    context: RunContext,
) -> Report[Result]:
    """Apply the gate, add the summary (whose advice depends on the gate), and save the report.

    Args:
        report: The report with its metrics and validity checks.
        add_summary: Returns a result with its summary, warnings and next steps.
        config: Supplies `fail_above`.
        context: Supplies the output directory, if there is one.

    Returns:
        The complete report. `none-found` has become `inconclusive` if the result is unreliable,
        for example after a failed validity check.
    """
    if report.verdict == "none-found" and report.result.unreliability_reason:
        report.result.verdict = "inconclusive"
    if config.fail_above:
        report.result.gate = report.check(config.fail_above)
    report = replace(report, result=add_validity_summary(add_summary(report.result)))
    if context.output_directory:
        report.save(context.output_directory)
    return report


def build_provenance(sources: dict[str, SourceFingerprint], seed: int) -> Provenance:
    """Return the provenance of this run, with the versions of the model libraries it imported."""
    versions = {"leakmeter": version("leakmeter"), "python": platform.python_version()} | {
        name: str(sys.modules[name].__version__)
        for name in PACKAGE_NAMES_BY_MODULE
        if name in sys.modules
    }
    return Provenance(
        date=datetime.date.today().isoformat(), seed=seed, versions=versions, inputs=sources
    )


class _UntitledFieldSchemaGenerator(GenerateJsonSchema):
    """Omits field titles, which would only repeat each field's name."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(kind: str = DEFAULT_SCHEMA_KIND) -> dict[str, Any]:
    """Return the JSON Schema (draft 2020-12) of one kind of report.json, or of canaries.json.

    Args:
        kind: The value of the file's `kind` field. `leakmeter schema --help` lists the values.

    Raises:
        InputError: If `kind` is unknown.
    """
    if kind not in SCHEMA_CLASSES:
        raise InputError(
            f"There is no schema {kind!r}. Choose from: {', '.join(SCHEMA_CLASSES)}.",
            code="unknown-schema",
        )
    model_class = import_builtin(SCHEMA_CLASSES[kind])
    schema = model_class.model_json_schema(schema_generator=_UntitledFieldSchemaGenerator)
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        **schema,
        "title": f"leakmeter: {kind}",
        # The models have defaults for these two, but a file cannot be read without them.
        "required": ["schema_version", "kind", *schema["required"]],
    }
