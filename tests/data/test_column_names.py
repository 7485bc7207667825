"""A one-hot column's name contains a record's value, so messages and reports mask it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier
from table_loading import load_split

import leakmeter
from leakmeter import InputError
from leakmeter.data.dataset import DataConfig, InputSchema
from leakmeter.data.normalization import redact_column_names

pytestmark = pytest.mark.unit


def create_table(seed, template, **options):
    rng = np.random.default_rng(seed)
    values = [template.format(f"{seed}x{index}") for index in range(40)]
    table = pd.DataFrame({"net_worth": rng.normal(size=40), "contact": values})
    return pd.get_dummies(table, **options).assign(y=np.arange(40) % 2)


@pytest.mark.parametrize("template", ["Quentin_{}@example.org", "Quentin {}"])
@pytest.mark.parametrize("options", [{}, {"dtype": int, "prefix_sep": "="}])
def test_errors_and_unused_columns_mask_one_hot_names(template, options):
    members, non_members = (create_table(seed, template, **options) for seed in (0, 1))
    model = DecisionTreeClassifier().fit(members.drop(columns="y"), members.y)
    for target, label in ((model, "y"), (model.predict_proba, "y"), (model, "absent")):
        with pytest.raises(InputError, match=r"contact[_=]Xxxxxxx") as error_info:
            leakmeter.audit(target, members, non_members, label=label)
        assert "Quentin" not in str(error_info.value)

    split = load_split(
        members, InputSchema(feature_names=["net_worth"]), DataConfig("y"), "members"
    )
    assert len(split.unused_columns) == 40
    assert "Quentin" not in str(split.unused_columns)


def test_report_masks_unused_one_hot_names():
    members, non_members = (create_table(seed, "Quentin {}") for seed in (0, 1))
    model = DecisionTreeClassifier().fit(members[["net_worth"]], members.y)
    report = leakmeter.audit(model, members, non_members, label="y", attacks=["loss"])
    assert report.result.data.columns_set_aside
    assert "Quentin" not in f"{report}{report.to_dict()}"


def test_ordinary_column_names_are_not_masked():
    names = [f"mean_{name}" for name in ("area", "radius", "texture", "width", "height")]
    frame = pd.DataFrame(np.arange(200).reshape(40, 5), columns=names).assign(is_owner=[0, 1] * 20)
    assert redact_column_names(frame, frame) == list(frame)
    pixels = [f"pixel_{index}" for index in range(9)]
    assert redact_column_names(pixels) == pixels
