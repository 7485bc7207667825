"""`leakmeter attacks` lists every registered attack, and docs/catalogue.md is current."""

import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from leakmeter.core.attacks import list_attack_families, load_attack_catalog

pytestmark = pytest.mark.unit

CATALOG_PAGE = Path(__file__).parents[2] / "docs/catalogue.md"


def test_catalog_page_is_current(run_cli):
    assert run_cli("attacks --markdown")[1] == CATALOG_PAGE.read_text("utf-8"), "Run: make docs"


def test_markdown_has_row_for_every_attack(run_cli):
    html = MarkdownIt().enable("table").render(run_cli("attacks --markdown")[1])
    for family, table in zip(list_attack_families(), html.split("<table>")[1:-1], strict=True):
        assert table.count("<tr>") == 1 + len(load_attack_catalog(family))
        assert all(f"<td><code>{name}</code>" in table for name in load_attack_catalog(family))


def test_terminal_table_lists_classifier_attacks(run_cli):
    output = run_cli("attacks")[1]
    assert all(attack_id in output for attack_id in load_attack_catalog())


def test_json_lists_every_attack(run_cli):
    expected = [name for family in list_attack_families() for name in load_attack_catalog(family)]
    assert [entry["id"] for entry in json.loads(run_cli("attacks --json")[1])] == expected
