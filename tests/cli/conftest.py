"""Fixtures from tests/support that the tests in this directory use."""

from output_directories import stub_html

__all__ = ["stub_html"]
