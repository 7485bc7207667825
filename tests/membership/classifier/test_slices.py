"""The slices of a classifier audit: by class, by label, by label range and by `group_by`."""

import re

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from validity_helpers import create_splits, run_audit

from leakmeter import Report


def test_exposed_rare_class_blocks_gate_and_is_named_in_summary():
    rng = np.random.default_rng(0)
    splits = [
        (features, (rng.random(2500) < 0.04 * (features[:, 0] > 0)) * 1)
        for features in rng.normal(size=(2, 2500, 6))
    ]
    model = LGBMClassifier(n_estimators=30, verbose=-1, n_jobs=1).fit(*splits[0])
    result = run_audit(model, *splits, fail_above="tpr@0.01=0.1")
    assert result.headline.figures.get_tpr().high < 0.1
    assert (result.leak_size, result.gate.exit_code) == ("large", 3)
    assert result.slices.worst_slice.title == "class 1"
    assert "class 1" in result.summary
    assert re.search("Worst slice +class 1", str(Report(result)))


def test_group_by_slices_are_in_report():
    splits = create_splits()
    sites = np.arange(600) % 3
    result = run_audit(LogisticRegression().fit(*splits[0]), *splits, group_by=(sites, sites))
    titles = {slice_result.title for slice_result in result.slices.results}
    assert titles == {"class 0", "class 1", "group 0", "group 1", "group 2"}
    assert "5 slices" in result.summary


def test_multi_label_slices_are_by_label():
    splits = [(X, np.column_stack([y, X[:, 3] > 50, X[:, 4] > 55]) * 1) for X, y in create_splits()]
    result = run_audit(Ridge().fit(*splits[0]), *splits)
    titles = {slice_result.title for slice_result in result.slices.results}
    assert titles == {
        f"label {index} {value}" for index in range(3) for value in ("present", "absent")
    }


def test_label_ranges_are_in_ascending_order():
    splits = [(X, X[:, 0] + 5 * y) for X, y in create_splits()]
    groups = run_audit(Ridge().fit(*splits[0]), *splits).breakdowns[0].groups
    upper_bounds = [float(group.name.rpartition("up to ")[2]) for group in groups[:3]]
    assert upper_bounds == sorted(upper_bounds)
    assert groups[3].name == f"over {upper_bounds[2]:g}"
