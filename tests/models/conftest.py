"""Fixtures that skip expensive steps of an audit where they are not the subject of a test."""

import pytest
from output_directories import stub_html

__all__ = ["disable_tree_proxies", "stub_html"]


@pytest.fixture
def disable_tree_proxies(monkeypatch):
    """Omit the forest and boosting proxies: a third of the time of an audit without references."""
    monkeypatch.setattr("leakmeter.membership.classifier.references.MAX_TREE_PROXY_CLASS_COUNT", -1)
