"""An audit gets the same records from table files as from memory."""

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from sample_tables import (
    make_forest,
    make_noisy_splits,
    make_people_table,
    make_reviews,
    split_features_and_labels,
    train_people_model,
)
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import leakmeter
from leakmeter.data.dataset import DataConfig
from leakmeter.membership.classifier.parse_selection import load_dataset_splits
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model

pytestmark = pytest.mark.usefixtures("empty_working_directory")

OPTIONS = {"attacks": ["loss", "learned", "quantile"], "references": 4}


def load_splits(model, members, non_members, **config):
    """Return both inputs as an audit of `model` reads them."""
    sources = {"members": members, "non-members": non_members}
    target = load_model(model, ModelConfig()).target
    return list(load_dataset_splits(sources, target, DataConfig(**config)).values())


def load_features(model, members, non_members, label=None):
    splits = load_splits(model, members, non_members, label=label)
    return pd.concat(split.features for split in splits)


def assert_splits_equal(splits, expected_splits):
    for split, expected in zip(splits, expected_splits, strict=True):
        assert type(split.features) is type(expected.features)
        pd.testing.assert_frame_equal(
            pd.DataFrame(split.features), pd.DataFrame(expected.features), check_exact=True
        )
        assert split.labels.tolist() == expected.labels.tolist()


def test_mixed_file_formats_give_in_memory_scores(working_directory):
    splits = [split_features_and_labels(make_people_table(seed=seed)) for seed in (0, 1)]
    expected = leakmeter.audit(train_people_model(), *splits, **OPTIONS).scores
    make_people_table().to_excel("train.xlsx", index=False)
    scores = leakmeter.audit(train_people_model(), "train.xlsx", "test.csv", **OPTIONS).scores
    pd.testing.assert_frame_equal(scores, expected)


def test_files_give_in_memory_records_for_model_without_column_names():
    members, non_members = make_noisy_splits(100)
    model = make_forest(5).fit(*members)
    expected = load_splits(model, members, non_members)
    for name, (X, y) in zip("ab", (members, non_members), strict=True):
        np.savez(name, X=X, y=y)
        pd.DataFrame(X).assign(y=y).to_csv(f"{name}.csv")
        pd.DataFrame(X).assign(y=y).to_csv(f"{name}.data", header=False, index=False)
    for suffix in ("npz", "csv", "data"):
        assert_splits_equal(load_splits(model, f"a.{suffix}", f"b.{suffix}"), expected)


def test_text_column_is_selected_for_text_model():
    splits = make_reviews(100, 0), make_reviews(100, 1)
    model = make_pipeline(TfidfVectorizer(), make_forest(5)).fit(*splits[0])
    for name, (texts, labels) in zip("ab", splits, strict=True):
        pd.DataFrame({"shop": "north", "review": texts, "mood": labels}).to_csv(f"{name}.csv")
    assert_splits_equal(load_splits(model, "a.csv", "b.csv"), load_splits(model, *splits))


def test_report_names_unknown_category_of_non_members_unless_rare():
    table = make_people_table(seed=1).replace("Oslo", "Bergen")
    table.loc[0, "city"] = "12 Quiet Lane"
    report = leakmeter.audit(train_people_model(), make_people_table(), table, attacks=["loss"])
    html = report.to_html()
    assert "Bergen" in html
    assert "Quiet Lane" not in html
    assert report.result.controls.shifted


def test_warning_omits_category_that_only_one_unit_has():
    tables = [
        make_people_table(seed=seed).assign(person=lambda table: table.id // 15) for seed in (0, 1)
    ]
    tables[1].loc[:14, "city"] = "Quiet Lane"
    _, non_members = load_splits(train_people_model(), *tables, unit="person")
    messages = f"{non_members.warnings}{non_members.mismatches}"
    assert "15 in column" in messages
    assert "Quiet Lane" not in messages


@pytest.mark.parametrize("marker", [np.nan, "?"])
def test_missing_values_use_imputers_marker(marker):
    tables = [make_people_table(seed=seed).replace("Oslo", marker) for seed in (0, 1)]
    imputer = SimpleImputer(missing_values=marker, strategy="most_frequent")
    columns = make_column_transformer(
        (make_pipeline(imputer, OneHotEncoder()), ["city"]), ("passthrough", ["age"])
    )
    model = make_pipeline(columns, make_forest()).fit(*split_features_and_labels(tables[0]))
    tables[0].to_csv("a.csv")
    features = load_features(model, "a.csv", tables[1])
    expected = model.predict_proba(split_features_and_labels(pd.concat(tables))[0])
    np.testing.assert_allclose(model.predict_proba(features), expected)


def extract_features(table):
    return table.assign(day=table.day.dt.day_of_year).to_dict("records")


@pytest.mark.parametrize("format_code", ["{:04d}".format, int], ids=["text", "number"])
def test_codes_and_dates_are_parsed_as_in_training(format_code):
    tables = [make_people_table(seed=seed)[["id", "age", "risk"]] for seed in (0, 1)]
    tables = [
        table.assign(zip=table.age * 7, day=pd.to_datetime(table.age * 9, unit="D"))
        for table in tables
    ]
    for name, table in zip("ab", tables, strict=True):
        table.assign(zip=table.zip.map("{:04d}".format)).to_csv(f"{name}.csv", index=False)
    splits = [
        split_features_and_labels(table.assign(zip=table.zip.map(format_code))) for table in tables
    ]
    model = make_pipeline(
        FunctionTransformer(extract_features), DictVectorizer(), make_forest()
    ).fit(*splits[0])
    expected = extract_features(pd.concat(features for features, _ in splits))
    assert extract_features(load_features(model, "a.csv", "b.csv")) == expected


def test_reference_models_get_category_dtype_from_csv(working_directory):
    splits = [
        split_features_and_labels(make_people_table(seed=seed).astype({"city": "category"}))
        for seed in (0, 1)
    ]
    columns = make_column_transformer(
        (OneHotEncoder(), make_column_selector(dtype_include="category")), ("passthrough", ["age"])
    )
    model = make_pipeline(columns, make_forest(5)).fit(*splits[0])
    file_scores = leakmeter.audit(model, "train.csv", "test.csv", **OPTIONS).scores
    pd.testing.assert_frame_equal(file_scores, leakmeter.audit(model, *splits, **OPTIONS).scores)


DAYS = [pd.date_range(f"202{n}-01-01", periods=40, freq="9D") for n in (0, 1)]


@pytest.mark.parametrize("training_type", ["dates", "text"])
@pytest.mark.parametrize("date_formats", [("%d/%m/%Y", "%Y-%m-%d"), ("%b %d, %Y", "%m/%d/%y")])
def test_function_gets_dates_in_training_format(training_type, date_formats):
    def extract_features(table):
        days = (
            table.day if training_type == "dates" else pd.to_datetime(table.day, format="%Y-%m-%d")
        )
        return days.dt.day_of_year.to_frame()

    tables = [pd.DataFrame({"day": days, "y": (days.day > 12) * 1}) for days in DAYS]
    for name, table, date_format in zip("ab", tables, date_formats, strict=True):
        table.to_csv(f"{name}.csv", index=False, date_format=date_format)
    model = make_forest(3).fit(extract_features(tables[0]), tables[0].y)
    features = load_features(
        lambda table: model.predict_proba(extract_features(table)), "a.csv", "b.csv", "y"
    )
    pd.testing.assert_frame_equal(extract_features(features), extract_features(pd.concat(tables)))


def test_saved_probabilities_may_be_percentages_but_not_missing():
    table = pd.concat(
        [make_people_table(40).assign(member=1), make_people_table(40, 1).assign(member=0)]
    )
    probabilities = (
        train_people_model().predict_proba(split_features_and_labels(table)[0])[:, 1].round(3)
    )
    table = pd.DataFrame(
        {"member": table.member, "label": table.risk, "probability": probabilities}
    )
    formatted = table.assign(probability=table.probability.map("{:.1%}".format))
    formatted.to_csv("a.csv", index=False)
    scores = [leakmeter.audit(source, attacks=["loss"]).scores.loss for source in ("a.csv", table)]
    np.testing.assert_allclose(*scores)
    table.assign(probability=np.where(np.arange(80) == 2, np.nan, probabilities)).to_csv("b.csv")
    with raises_code("incomplete-predictions") as error_info:
        leakmeter.audit("b.csv")
    error_info.match("members: record 3 ")
