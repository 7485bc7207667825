"""Commands give equal results for any encoding, and never pass with a wrong or guessed one."""

import json
from functools import cache
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from sample_tables import make_forest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import leakmeter
from leakmeter.data.dataset import DataConfig
from leakmeter.membership.classifier.parse_selection import load_dataset_splits
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model

pytestmark = pytest.mark.usefixtures("empty_working_directory")

CITIES = {
    "cp1250": "Łódź Kraków Gdańsk Poznań Wrocław Elbląg",
    "cp1251": "Москва Казань Тверь Омск Пермь Томск",
    "cp1252": "Köln Málaga Orléans Århus £5 Þórshöfn",
}


@cache
def fit_forest(code_page):
    """Return a forest that memorized random labels, its members, and non-members."""
    rng = np.random.default_rng(0)
    stops = pd.DataFrame(rng.choice(CITIES[code_page].split(), (600, 6))).add_prefix("stop")
    labels = rng.integers(2, size=600)
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), make_forest(10))
    table = stops.assign(y=labels)
    return model.fit(stops[:300], labels[:300]), table[:300], table[300:]


def write_splits(code_page, encodings):
    paths = Path("a.csv"), Path("b.csv")
    for path, table, encoding in zip(paths, fit_forest(code_page)[1:], encodings, strict=True):
        table.to_csv(path, index=False, encoding=encoding)
    return paths


def get_model(code_page, *, is_function):
    """Return the forest, or a function that wraps it and so declares no categories."""
    model = fit_forest(code_page)[0]
    return (lambda table: model.predict_proba(table)) if is_function else model


def run_audit(code_page, *, is_function, **options):
    model = get_model(code_page, is_function=is_function)
    paths = write_splits(code_page, [code_page] * 2)
    return leakmeter.audit(model, *paths, label="y", attacks=["loss"], **options)


def assert_files_give_original_records(code_page, encodings, *, is_function, encoding=None):
    sources = dict(zip(("members", "non-members"), write_splits(code_page, encodings), strict=True))
    target = load_model(get_model(code_page, is_function=is_function), ModelConfig()).target
    splits = load_dataset_splits(sources, target, DataConfig("y", encoding=encoding))
    for split, table in zip(splits.values(), fit_forest(code_page)[1:], strict=True):
        assert split.features.assign(y=split.labels).to_dict("list") == table.to_dict("list")
        assert not split.mismatches


@pytest.mark.parametrize(
    ("is_function", "member_encoding"), [(True, "cp1251"), (True, "utf-8"), (False, "cp1251")]
)
def test_detected_encoding_gives_original_records(is_function, member_encoding):
    encodings = [member_encoding, "cp1251"]
    assert_files_give_original_records("cp1251", encodings, is_function=is_function)


def test_wrong_encoding_is_rejected_if_model_declares_categories():
    with raises_code("unknown-categories") as error_info:
        run_audit("cp1251", is_function=False, encoding="cp1252")
    error_info.match("cp1252")


def test_wrong_encoding_makes_audit_of_function_inconclusive():
    report = run_audit("cp1251", is_function=True, encoding="cp1252")
    assert report.verdict == "inconclusive"


def test_guessed_encoding_fails_content_coverage_of_function():
    report = run_audit("cp1252", is_function=True)
    check = next(check for check in report.result.checks if check.id == "content-coverage")
    assert (check.status, check.reason) == ("failed", "misread")
    assert "misread" in report.result.doubts


@pytest.mark.parametrize(("is_function", "encoding"), [(True, "cp1252"), (False, None)])
def test_option_or_declared_categories_confirm_guessed_encoding(is_function, encoding):
    assert_files_give_original_records(
        "cp1252", ["cp1252"] * 2, is_function=is_function, encoding=encoding
    )


@pytest.mark.parametrize(
    "command_line",
    [
        "audit model.joblib --members a.csv --non-members b.csv --attacks loss",
        "extract model.joblib --data a.csv --members b.csv --budget 100 "
        "--check-queries 50 --attacks distillation",
    ],
    ids=["audit", "extract"],
)
def test_encoding_flag_applies_to_every_table(command_line, run_cli):
    joblib.dump(fit_forest("cp1250")[0], "model.joblib")
    write_splits("cp1250", ["cp1250"] * 2)
    command_line += " --trust-pickle --label y --json --quiet"
    exit_code, _, stderr = run_cli(f"{command_line} --encoding utf-8")
    assert exit_code == 2
    assert stderr.endswith("[undecodable-file]\n")
    exit_code, stdout, stderr = run_cli(f"{command_line} --encoding cp1250")
    assert exit_code == 0, stderr
    warnings = " ".join(json.loads(stdout)["warnings"])
    assert "cp1250" in warnings
    assert "cp1252" not in warnings


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "text\n")])
def test_canaries_decodes_with_encoding_flag_and_writes_utf_8(name, header, run_cli):
    # Detection cannot find this code page: it is not among the candidates.
    texts = [f"Ticket {index} from Zürich" for index in range(20)]
    Path(name).write_text(header + "\n".join(texts), "cp500")
    exit_code, _, stderr = run_cli(f"canaries {name} --encoding cp500 --out copy --count 1")
    assert exit_code == 0, stderr
    assert set(texts) < set(Path("copy", name).read_text("utf-8-sig").splitlines())
