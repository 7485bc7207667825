"""A model that declares no schema gets the table in the parse that it was trained on."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from loopback_servers import JsonHandler, run_mock_server
from sklearn.feature_extraction import DictVectorizer
from sklearn.tree import DecisionTreeClassifier

import leakmeter
from leakmeter.data.dataset import DataConfig
from leakmeter.membership.classifier.parse_selection import (
    REMOTE_TRIAL_ROW_COUNT,
    load_dataset_splits,
)
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model
from leakmeter.runtime import http

pytestmark = pytest.mark.usefixtures("empty_working_directory")

ROW_COUNT = 200


def adapt_model(model):
    return load_model(model, ModelConfig()).target


def create_table(seed):
    rng = np.random.default_rng(seed)
    days = pd.Series(pd.to_datetime(rng.integers(19_000, 19_040, ROW_COUNT), unit="D"))
    return pd.DataFrame(
        {
            "id": np.arange(ROW_COUNT) + 1000 * seed,
            "age": rng.integers(20, 30, ROW_COUNT),
            "job": rng.choice(["Clerk", "Nurse", "?", "None"], ROW_COUNT),
            "rooms": rng.choice(["1", "2", "?"], ROW_COUNT),
            "owner": rng.random(ROW_COUNT) < 0.5,
            "joined": days.dt.strftime("%Y-%m-%d"),
            "y": rng.choice(["no", "yes"], ROW_COUNT),
        }
    )


def fit_function(table):
    """Return a memorizing model that silently ignores unknown columns, values and types."""

    def encode_rows(frame):
        rows = frame.to_dict("records")
        return [{name: repr(value) for name, value in row.items()} for row in rows]

    encoder, features = DictVectorizer(), table.iloc[:, :-1]
    tree = DecisionTreeClassifier(random_state=0, max_features=3)
    tree.fit(encoder.fit_transform(encode_rows(features)), table.iloc[:, -1])
    return lambda frame: tree.predict_proba(encoder.transform(encode_rows(frame)))


def format_csv(table, **options):
    return table.to_csv(index=False, **options)


def format_padded(table):
    return format_csv(table).replace(",", ", ")


def format_serial_dates(table):
    days = pd.to_datetime(table.joined) - pd.Timestamp("1899-12-30")
    return format_csv(table.assign(joined=days.dt.days))


def write_files(*formatters):
    paths = {"members": Path("a.csv"), "non-members": Path("b.csv")}
    for seed, (path, formatter) in enumerate(zip(paths.values(), formatters, strict=True)):
        path.write_text(formatter(create_table(seed)))
    return paths


def assert_features_equal(paths, tables):
    splits = load_dataset_splits(paths, adapt_model(fit_function(tables[0])), DataConfig("y"))
    for split, table in zip(splits.values(), tables, strict=True):
        pd.testing.assert_frame_equal(split.features, table.iloc[:, :-1])
        assert not split.mismatches


def read_clean_tables():
    contents = (format_csv(create_table(seed).drop(columns="id")) for seed in (0, 1))
    return [pd.read_csv(io.StringIO(content)) for content in contents]


@pytest.mark.parametrize(
    ("formatter", "options"),
    [
        (format_csv, {}),
        (format_padded, {}),
        (format_padded, {"skipinitialspace": True}),
        (format_padded, {"skipinitialspace": True, "na_values": "?"}),
        (format_csv, {"na_values": "?"}),
        (format_csv, {"keep_default_na": False}),
        (format_csv, {"parse_dates": ["joined"]}),
        (format_csv, {"index_col": None}),
        (format_serial_dates, {}),
    ],
)
def test_selected_parse_equals_training_parse(formatter, options):
    paths = write_files(formatter, formatter)
    tables = [pd.read_csv(path, **{"index_col": 0} | options) for path in paths.values()]
    assert_features_equal(paths, [table.reset_index(drop=True) for table in tables])


RESAVED_FORMATS = {
    "semicolons": lambda table: format_csv(table, sep=";"),
    "title-and-empty-rows": lambda table: "Staff\n\n" + format_csv(table) + ",,,,,,\n",
    "padded": format_padded,
    "header-case": lambda table: format_csv(table.rename(columns={"age": "Age"})),
    "value-case": lambda table: format_csv(table.assign(job=table.job.replace("Clerk", "CLERK"))),
    "extra-column": lambda table: format_csv(table.assign(notes="checked")),
    "serial-dates": format_serial_dates,
    "day-first-dates": lambda table: format_csv(
        table.assign(joined=pd.to_datetime(table.joined)), date_format="%d/%m/%Y"
    ),
    "numeric-booleans": lambda table: format_csv(table.astype({"owner": int})),
}


@pytest.mark.parametrize("name", RESAVED_FORMATS)
@pytest.mark.parametrize(
    "is_resaved", [(True, False), (False, True)], ids=["members", "non-members"]
)
def test_resaving_one_file_does_not_change_features(name, is_resaved):
    paths = write_files(*(RESAVED_FORMATS[name] if flag else format_csv for flag in is_resaved))
    assert_features_equal(paths, read_clean_tables())


def test_mixed_spellings_are_unified_if_training_unified_them():
    def format_mixed(table):
        is_changed = (table.index % 3 == 0) & (table.job == "Clerk")
        return format_csv(table.assign(job=table.job.mask(is_changed, "clerk ")))

    assert_features_equal(write_files(format_mixed, format_mixed), read_clean_tables())


def test_labels_that_differ_in_case_can_be_distinct_classes():
    def rename_labels(table):
        return table.assign(y=table.y.mask(table.age > 26, table.y.str.upper()))

    paths = write_files(*[lambda table: format_csv(rename_labels(table))] * 2)
    table = rename_labels(read_clean_tables()[0])
    splits = load_dataset_splits(paths, adapt_model(fit_function(table)), DataConfig("y"))
    assert splits["members"].labels.tolist() == table.y.tolist()


def test_serial_dates_in_both_files_become_dates():
    paths = write_files(format_serial_dates, format_serial_dates)
    assert_features_equal(paths, read_clean_tables())


def test_positional_function_gets_training_column_order():
    tables = read_clean_tables()
    paths = write_files(lambda table: format_csv(table.iloc[:, ::-1]), format_csv)
    predict, names = fit_function(tables[0]), tables[0].columns[:-1]
    target = adapt_model(lambda frame: predict(frame.set_axis(names, axis=1)))
    assert list(load_dataset_splits(paths, target, DataConfig("y"))["members"].features) == list(
        names
    )


@pytest.mark.parametrize(
    ("edit_table", "code", "column"),
    [
        (lambda table: table.drop(columns="job"), "missing-column", "job"),
        (lambda table: table.astype({"age": str}).replace("25", "old"), "non-numeric-value", "age"),
    ],
)
def test_non_members_with_invalid_column_are_rejected(edit_table, code, column):
    paths = write_files(format_csv, lambda table: format_csv(edit_table(table)))
    with raises_code(code) as error_info:
        load_dataset_splits(
            paths, adapt_model(fit_function(read_clean_tables()[0])), DataConfig("y")
        )
    error_info.match(rf"non-members in b\.csv.*'{column}'")


def test_members_without_column_that_model_reads_are_rejected():
    target = adapt_model(fit_function(read_clean_tables()[0]))
    paths = write_files(lambda table: format_csv(table.drop(columns="job")), format_csv)
    with raises_code("missing-column") as error_info:
        load_dataset_splits(paths, target, DataConfig("y"))
    error_info.match(r"members in a\.csv.*'job'")


def test_non_numeric_member_value_is_reported_if_model_rejects_it():
    paths = write_files(lambda table: format_csv(table.replace({"age": {25: "old"}})), format_csv)
    target = adapt_model(lambda frame: frame.age.to_numpy(float) / 100)
    with raises_code("non-numeric-value") as error_info:
        load_dataset_splits(paths, target, DataConfig("y"))
    error_info.match(r"members in a\.csv.*'age'")


def test_column_that_is_empty_only_in_members_is_mismatch():
    paths = write_files(lambda table: format_csv(table.assign(joined=None)), format_csv)
    splits = load_dataset_splits(
        paths, adapt_model(fit_function(read_clean_tables()[0])), DataConfig("y")
    )
    (mismatch,) = splits["non-members"].mismatches
    assert "'joined'" in mismatch.measurement


def test_file_and_dataframe_give_equal_records():
    paths = write_files(format_padded, format_padded)
    tables = {role: pd.read_csv(path) for role, path in paths.items()}
    expected_tables = [table.drop(columns="id") for table in tables.values()]
    target = adapt_model(fit_function(expected_tables[0]))
    for sources in (paths, tables):
        splits = load_dataset_splits(sources, target, DataConfig("y"))
        for split, expected in zip(splits.values(), expected_tables, strict=True):
            pd.testing.assert_frame_equal(split.features, expected.iloc[:, :-1])
            assert split.labels.tolist() == expected.iloc[:, -1].tolist()


class PredictionHandler(JsonHandler):
    def do_POST(self):
        frame = pd.DataFrame(**self.body()["dataframe_split"])
        self.server.row_counts.append(len(frame))
        if self.server.is_down:
            return self.reply(503, {})
        return self.reply(200, {"predictions": self.server.predict(frame).tolist()})


def test_endpoint_gets_few_trial_rows(monkeypatch):
    monkeypatch.setattr(http, "INITIAL_BACKOFF_SECONDS", 0)
    paths = write_files(format_padded, format_padded).values()
    predict = fit_function(pd.read_csv("a.csv", skipinitialspace=True).drop(columns="id"))
    options = {"label": "y", "attacks": ["loss"], "out": "report"}
    with run_mock_server(
        PredictionHandler, predict=predict, row_counts=[], is_down=False
    ) as server:
        report = leakmeter.audit(f"{server.root}/invocations", *paths, **options)
        assert report.result.model.on_members > 0.99
        assert 0 < server.row_counts.count(REMOTE_TRIAL_ROW_COUNT) <= 16
        server.is_down, server.row_counts = True, []
        with raises_code("retries-exhausted") as error_info:
            leakmeter.audit(f"{server.root}/invocations", *paths, **options)
        error_info.match("503")
        assert len(server.row_counts) == http.MAX_REQUEST_ATTEMPTS
