"""Every InputError has a code, and message helpers disclose no private value."""

import ast
import re
from pathlib import Path

import pytest
from error_codes import raises_code
from fuzzing import limit_examples
from hypothesis import given
from hypothesis import strategies as st

import leakmeter
from leakmeter.errors import (
    InputError,
    escape_control_characters,
    format_redacted_cells,
    prefix_errors,
    wrap_errors,
)

pytestmark = pytest.mark.unit

PACKAGE_DIRECTORY = Path(leakmeter.__file__).parent


def get_callee_name(call):
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


@pytest.fixture(scope="module")
def code_arguments():
    """The `code=` expression of each InputError and wrap_errors call, or None, by location."""
    arguments = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        if not re.search("InputError|wrap_errors", source := path.read_text("utf-8")):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and get_callee_name(node) in (
                "InputError",
                "wrap_errors",
            ):
                keywords = {keyword.arg: keyword.value for keyword in node.keywords}
                arguments[f"{path.relative_to(PACKAGE_DIRECTORY)}:{node.lineno}"] = keywords.get(
                    "code"
                )
    assert len(arguments) > 100
    return arguments


def test_every_input_error_passes_code(code_arguments):
    assert [location for location, code in code_arguments.items() if code is None] == []


def test_error_codes_are_kebab_case(code_arguments):
    codes = {code.value for code in code_arguments.values() if isinstance(code, ast.Constant)}
    assert [code for code in codes if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", code)] == []


def test_wrap_errors_sets_code_and_redacts_original_message(monkeypatch):
    monkeypatch.delenv("LEAKMETER_DEBUG", raising=False)
    with (
        raises_code("outer-code") as error_info,
        wrap_errors("It failed", "Retry.", code="outer-code", redact=True),
    ):
        raise KeyError("Quentin")
    error_info.match("KeyError")
    assert "Quentin" not in str(error_info.value)


def test_wrap_errors_and_prefix_errors_keep_inner_code():
    with (
        raises_code("inner-code") as error_info,
        prefix_errors("a.csv"),
        wrap_errors("It failed", "Retry.", code="outer-code"),
    ):
        raise InputError("no rows.", code="inner-code")
    assert str(error_info.value) == error_info.value.cli_message == "a.csv: no rows."


@limit_examples(40)
@given(st.text())
def test_arbitrary_text_is_escaped_and_masked_if_rare(text):
    assert escape_control_characters(text).isprintable()
    assert format_redacted_cells([f"{text} Qz7"]) == format_redacted_cells([f"{text} Ab3"])
