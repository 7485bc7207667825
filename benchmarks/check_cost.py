"""The CPU time and the queries that validity checks and slices add to a default audit."""

import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

import harness
import numpy as np
from cases import Dataset, add_encoder, load_adult, select_rows
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import leakmeter
from leakmeter.membership import conclusions
from leakmeter.membership.classifier import family
from leakmeter.membership.evaluation.slices import SliceEvaluator

MEASURED_FUNCTIONS = (
    ("checks", family, "average_random_outputs"),
    ("checks", conclusions, "collect_check_parts"),
    ("slices", SliceEvaluator, "evaluate_slices"),
)
FULL_DEFAULTS = {"estimators": [RandomForestClassifier(random_state=0), LogisticRegression()]}
TINY_DEFAULTS = {"estimators": [LogisticRegression()], "rows": [100]}


def instrument_function(function: Callable, stage: str, totals: Counter) -> Callable:
    """Return a wrapper that adds its CPU seconds and queried rows to `totals`, under `stage`."""

    def call_instrumented(*arguments, **keywords):
        start_time, start_row_count = time.process_time(), totals["rows"]
        try:
            return function(*arguments, **keywords)
        finally:
            totals[stage] += time.process_time() - start_time
            totals[f"{stage} rows"] += totals["rows"] - start_row_count

    return call_instrumented


def measure_audit(target, sets: list[Dataset], totals: Counter) -> str:
    totals.clear()
    with ExitStack() as stack:
        for stage, owner, name in MEASURED_FUNCTIONS:
            wrapper = instrument_function(getattr(owner, name), stage, totals)
            stack.enter_context(mock.patch.object(owner, name, wrapper))
        instrument_function(leakmeter.audit, "audit", totals)(target, *sets, jobs=1, quiet=True)
    base_seconds = totals["audit"] - totals["checks"] - totals["slices"]
    line = (
        f"{base_seconds:5.1f} s, checks +{totals['checks'] / base_seconds:.1%}, "
        f"slices +{totals['slices'] / base_seconds:.1%}"
    )
    if totals["rows"]:
        line += f", {totals['checks rows']} of {totals['rows']:,} queries"
    return line


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1500, 15_000], help="in each set")
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    warnings.simplefilter("ignore")
    totals, dataset = Counter(), load_adult(arguments.data_directory)

    for row_count in arguments.rows:
        sets = [select_rows(dataset, rows) for rows in np.arange(2 * row_count).reshape(2, -1)]
        for estimator in arguments.estimators:
            model = add_encoder(clone(estimator)).fit(*sets[0])

            def predict(rows, model=model):
                totals["rows"] += len(rows)
                return model.predict_proba(rows)

            for form, target in (("estimator", model), ("function", predict)):
                label = f"{row_count:6,} {type(estimator).__name__:23} {form:9}"
                print(label, measure_audit(target, sets, totals), flush=True)


if __name__ == "__main__":
    main()
