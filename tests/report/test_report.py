"""The files of a report, and its page in a real browser."""

import json
import stat

import pytest
import tiny_language
from error_codes import raises_code
from sample_tables import (
    make_forest,
    make_people_pipeline,
    make_people_table,
    split_features_and_labels,
    train_people_model,
)

import leakmeter
from leakmeter import Report

pytestmark = pytest.mark.usefixtures("shared_fits")

MARKUP = "<img src=x onerror=alert(1)>[bold]\x1b[2J"
SECRET = 987654.25


def make_table_with_markup(seed):
    table = make_people_table(seed=seed).replace({"High": MARKUP})
    table["monthly income"] = table["monthly income"].fillna(SECRET)
    return table.assign(**{f"<b>{MARKUP}": table.city.replace("Oslo", "</td><script>")})


def run_audit(**options):
    members, non_members = map(make_table_with_markup, (0, 1))
    model = make_people_pipeline(make_forest()).fit(*split_features_and_labels(members))
    options |= {"label": "risk", "group_by": f"<b>{MARKUP}", "references": 4}
    return leakmeter.audit(model, members, non_members, **options)


def get_file_modes(directory):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in directory.glob("re*")}


def get_page_width(page):
    return page.evaluate("document.documentElement.scrollWidth")


@pytest.fixture(scope="module")
def report():
    return run_audit(fail_above="auc=0.6")


def test_page_is_complete_offline_and_escapes_markup(report, browser, tmp_path):
    report.save(tmp_path)
    page, requests, console_messages = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto((tmp_path / "report.html").as_uri())

    assert (len(requests), console_messages) == (1, [])
    assert page.locator("img, script").count() == 0
    assert "</td><script>" in page.inner_text("#exposure")
    assert page.inner_text(".verdict h2") == "Leak"
    assert f"{report.result.headline.figures.get_tpr().value:.1%}" in page.inner_text(".tiles")
    assert "1,000 non-members" in page.inner_text(".tiles")
    attack_count = len(report.result.get_attacks_by_status("ran"))
    assert page.locator("#attacks tbody tr").count() == attack_count
    chart_widths = [chart.bounding_box()["width"] for chart in page.locator("svg").all()]
    assert (len(chart_widths), min(chart_widths) > 300) == (2, True)
    for section in ("gate", "next", "meaning", "controls", "untested", "provenance"):
        assert page.locator(f"#{section}").is_visible()
    assert page.pdf(format="A4").startswith(b"%PDF")
    for media, width in (("screen", 380), ("print", 680)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        assert get_page_width(page) <= width


def test_shown_texts_are_escaped_and_fit_narrow_page(browser):
    members, non_members = (
        [f"{text} {text} {MARKUP}" for text in texts]
        for texts in (tiny_language.MEMBERS[:16], tiny_language.NON_MEMBERS[:30])
    )
    base_model = tiny_language.get_base_model()
    model = tiny_language.with_tokenizer(tiny_language.train_model(base_model, members, 80))
    for command in (leakmeter.audit, leakmeter.memorization):
        report = command(model, members, non_members, reference=base_model, show_records=True)
        page = browser.new_page(viewport={"width": 380, "height": 800})
        page.set_content(report.to_html())

        assert page.locator("img, script").count() == 0
        assert page.locator("td.text").first.text_content().replace(r"\x1b", "\x1b") in members
        assert get_page_width(page) <= 380
        colors = page.locator(".text span").evaluate_all(
            "spans => spans.map(span => getComputedStyle(span).background)"
        )
        assert (len(set(colors)) > 5) == (command is leakmeter.audit)


def test_notebook_view_does_not_restyle_host_page(report, browser):
    page = browser.new_page()
    page.set_content(f"<h1>Notebook</h1>{report._repr_html_()}")
    assert page.frame_locator("iframe").locator(".verdict h2").inner_text() == "Leak"
    assert page.evaluate("getComputedStyle(document.body).maxWidth") == "none"


def test_terminal_summary_escapes_control_characters_and_markup(report):
    assert "\x1b" not in str(report)
    assert r"[bold]\x1b[2J" in str(report)


def test_records_appear_only_with_show_records_and_in_private_files(report, tmp_path):
    report.save(tmp_path)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "monthly income:" not in html
    assert str(SECRET) not in html + json.dumps(report.to_dict())
    assert get_file_modes(tmp_path)["records.csv"] == 0o600
    run_audit(attacks="lira", show_records=True, out=tmp_path)
    assert "monthly income:" in (tmp_path / "report.html").read_text("utf-8")
    assert set(get_file_modes(tmp_path).values()) == {0o600}


def test_small_groups_are_merged_and_numeric_groups_are_binned():
    tables = [make_people_table(seed=seed) for seed in (0, 1)]
    tables = [table.assign(name="Person " + table.id.astype(str)) for table in tables]

    def get_groups(column):
        report = leakmeter.audit(
            train_people_model(), *tables, group_by=column, attacks="lira", references=2
        )
        return report.result.breakdowns[1].groups

    assert [group.name for group in get_groups("name")] == ["(all others)"]
    assert len(get_groups("age")) == 4


def test_saved_report_round_trips(report, tmp_path):
    report.save(tmp_path)
    assert json.loads((tmp_path / "report.json").read_bytes()) == report.to_dict()
    loaded_report = Report.load(tmp_path)
    assert loaded_report.to_html() == report.to_html()
    assert (loaded_report.scores == report.scores).all(axis=None)


def test_save_does_not_overwrite_unrelated_file(report, tmp_path):
    (tmp_path / "records.csv").write_text("name,age\n")
    with raises_code("output-overwrites-file"):
        report.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["name,age\n"]


def test_failed_save_preserves_previous_report(report, tmp_path, monkeypatch):
    report.save(tmp_path)
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pyarrow.csv.write_csv", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        run_audit(attacks="lira").save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected
