"""Parsing gate limits and TOML config files loses or changes no setting."""

import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import typer
from fuzzing import join_fragments, limit_examples
from hypothesis import given
from hypothesis import strategies as st

from leakmeter import InputError
from leakmeter.cli import app
from leakmeter.cli.config_file import load_config_defaults
from leakmeter.core.gate import parse_gate_limits

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("empty_working_directory")]

AUDIT_COMMAND = typer.main.get_command(app).commands["audit"]
KEYS = ["seed", "Fail-Above", "fail_above", "helper", "request", "label", "[audit]\nseed", "a.b"]
VALUES = ["1", "true", '"auc=0.6"', '["a", 1]', "{auc = 0.6}", "2024-01-01", "[[]]", '"C:\\x"', ""]


@limit_examples(60)
@given(
    st.sampled_from(["auc", "tpr@0.01", "TPR @ 1%", "tpr@", "exposure", "tpr@1e-7", "tpr"]),
    join_fragments(*"0015.,%e- ", "nan", max_size=5),
)
def test_gate_limit_has_given_value_and_round_trips_through_str(metric, value):
    with suppress(InputError):
        (limit,) = parse_gate_limits(f"{metric}={value}")
        number = value.replace(" ", "")
        assert limit.value == float(number.rstrip("%")) / (100 if "%" in number else 1)
        assert parse_gate_limits(str(limit))[0].value == pytest.approx(limit.value)


@limit_examples(30)
@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=3))
def test_config_file_is_rejected_or_keeps_every_setting(settings):
    content = "".join(f"{key} = {value}\n" for key, value in settings.items())
    (path := Path("a.toml")).write_text(content)
    with suppress(InputError):
        load_config_defaults(context := typer.Context(AUDIT_COMMAND), path)
        assert len(context.default_map) == len(tomllib.loads(content))


def test_config_file_rejects_setting_in_two_spellings(run_cli):
    Path("a.toml").write_text('fail-above = ["auc=0.6"]\nfail_above = ["auc=0.9"]\n', "utf-8-sig")
    exit_code, stdout, stderr = run_cli("audit --config a.toml")
    assert (exit_code, stdout) == (2, "")
    assert "fail_above" in stderr
    assert stderr.endswith("[duplicate-setting]\n")
