"""Asserting on the code of an InputError, which is stable, unlike its message."""

from contextlib import contextmanager

import pytest

from leakmeter import InputError


@contextmanager
def raises_code(code):
    """Expect an InputError with `code`, and yield pytest's ExceptionInfo."""
    with pytest.raises(InputError) as error_info:
        yield error_info
    assert error_info.value.code == code, str(error_info.value)
