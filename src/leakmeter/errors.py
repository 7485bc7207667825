"""InputError, and helpers that format error messages without disclosing private values.

Messages end up in CI logs, so they quote no record, reply or credential unless the environment
variable LEAKMETER_DEBUG is set.
"""

import os
import re
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

MIN_SHARED_RECORD_COUNT = 10
"""A report or a message quotes a value only if at least this many records have it."""

DEBUG_HINT_PREFIX = "LEAKMETER_DEBUG=1 shows"
_MAX_QUOTED_LENGTH = 50
_USER_AND_PASSWORD_PATTERN = re.compile(
    r"(?:(?<=:/)|(?<![^\s'\"(=]))(/?)[^\s/:@'\"(=]+:(?![/\\]|\d+/)\S*@(?=[\w\[])"
)
_USER_NAME_PATTERN = re.compile(r"(?<=://)[^\s/@]+@")
_QUERY_STRING_PATTERN = re.compile(r"\?[\w.%-]+=[^\s'\"]*")
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")


class InputError(ValueError):
    """A model, file or option cannot be used. The message gives the cause and the remedy.

    Attributes:
        code: A stable identifier of the cause, such as "unknown-attack". The message may change.
        cli_message: The message with command-line flags in place of Python keywords.
    """

    def __init__(self, message: str, code: str = "invalid-input") -> None:
        self.code = code
        self.cli_message = redact_credentials(message)
        super().__init__(self.cli_message)


class BudgetExhaustedError(InputError):
    """The query budget does not cover another query."""

    def __init__(self, message: str = "The query budget is exhausted. Raise --budget.") -> None:
        super().__init__(message, code="budget-exhausted")


@contextmanager
def wrap_errors(
    problem: str, advice: str, *, code: str = "invalid-input", redact: bool = False
) -> Iterator[None]:
    """Convert any exception from a user's file or code, except MemoryError, to InputError.

    Args:
        problem: The start of the message, with no final period.
        advice: The remedy, as a full sentence.
        code: The `code` of the InputError.
        redact: Whether to omit the original message. Set it around code that receives records,
            since its errors may quote them.

    Raises:
        InputError: If the block raises. An InputError propagates unchanged.
    """
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{problem} ({summarize_error(error, redact=redact)}). {advice}", code=code
        ) from error


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix`, such as a file name, to the message of any InputError in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}", code=error.code) from error.__cause__


def summarize_error(error: BaseException, *, redact: bool = True) -> str:
    """Return the type and message of `error` on one line, without credentials.

    Args:
        error: Any exception. An InputError is already redacted, and is given in full.
        redact: Whether the code that raised it had access to records. If so, the message is
            replaced by the location of the error, or by the `strerror` of an OSError.
    """
    if isinstance(error, InputError):
        return f"{type(error).__name__}: {error}".rstrip(". ")
    if not redact or is_debug_enabled() or isinstance(error, ImportError):
        message = " ".join(redact_credentials(str(error)[:5000]).split())
    elif isinstance(error, OSError) and error.strerror:
        message = error.strerror
    else:
        location = "".join(
            f"in {Path(frame.filename).name}, line {frame.lineno}; "
            for frame in traceback.extract_tb(error.__traceback__)[-1:]
        )
        message = f"{location}{DEBUG_HINT_PREFIX} its message, which may quote a record"
    return f"{type(error).__name__}: {message[:300]}".rstrip(":. ")


def is_debug_enabled() -> bool:
    """Return whether LEAKMETER_DEBUG is set, which turns off the redaction of record values."""
    return bool(os.environ.get("LEAKMETER_DEBUG"))


def redact_credentials(text: str) -> str:
    """Remove the user name, password and query string of each URL, even a malformed one."""
    text = _USER_NAME_PATTERN.sub("", _USER_AND_PASSWORD_PATTERN.sub(r"\1", text))
    return _QUERY_STRING_PATTERN.sub("", text)


def escape_control_characters(text: str) -> str:
    """Replace unprintable characters with escapes, so that a terminal does not interpret them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def mask_characters(text: str) -> str:
    """Replace each letter of `text` with X or x, and each digit with 9."""
    masked = re.sub(r"[^\W\d]", lambda match: "X" if match[0].isupper() else "x", text)
    return re.sub(r"\d", "9", masked)


def format_count_with_noun(count: int, noun: str) -> str:
    """Return `count` and the singular or plural of `noun`: "1 member", "1,200 members"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_name_list(values: Iterable[object], max_count: int = 8) -> str:
    """Quote the first `max_count` names. For record values, use `format_redacted_cells`."""
    return _join_truncated([_quote_text(str(value)) for value in values], max_count)


def format_redacted_cells(cells: Iterable[object], max_count: int = 8) -> str:
    """Quote the most frequent cell values, and mask those below `MIN_SHARED_RECORD_COUNT`."""
    descriptions = (
        _quote_text(text)
        if count >= MIN_SHARED_RECORD_COUNT or is_debug_enabled()
        else _describe_rare_value(text)
        for text, count in Counter(map(str, cells)).most_common()
    )
    return _join_truncated(list(dict.fromkeys(descriptions)), max_count)


def _describe_rare_value(text: str) -> str:
    if _SPREADSHEET_ERROR_PATTERN.fullmatch(text) or not re.search(r"\w", text):
        return _quote_text(text)
    return "a value like " + _quote_text(mask_characters(text[: _MAX_QUOTED_LENGTH + 1]))


def _quote_text(text: str) -> str:
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + "...")


def _join_truncated(texts: list[str], max_count: int) -> str:
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
