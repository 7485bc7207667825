"""Whether a mistake in an audit lets a leaky model pass, and whether safe models still pass.

Each run is a default audit, except for its mistake, with the gate `tpr@0.01=0.05`. The exit
status is 1 if a run of a leaky model passes, or if fewer than 90% of the safe ones do.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import harness
import joblib
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from loopback import serve_json
from mistake_cases import MISTAKES, Setup
from safe_cases import DATA_SETS, SAFE_CASES, load_one_hot_adult
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier

import leakmeter

GATE = "tpr@0.01=0.05"
FULL_DEFAULTS = {"set_size": 2000, "safe_set_size": 3000, "safe_gate": GATE}
TINY_DEFAULTS = {
    "set_size": 120, "safe_set_size": 200, "safe_gate": "auc=0.7", "jobs": 1,
    "mistakes": ["swap-sets"], "forms": ["estimator", "endpoint"],
}  # fmt: skip
FORMS = ("estimator", "function", "endpoint")
LEAKY_MODELS = {
    "forest": RandomForestClassifier(30, random_state=0),
    "booster": LGBMClassifier(verbose=-1, n_jobs=1),
    "network": MLPClassifier((64,), max_iter=150, random_state=0),
}


@contextmanager
def serve_predictor(predict: Callable) -> Iterator[str]:
    """Serve `predict` on loopback in MLflow's protocol, and yield its URL."""

    def respond(request: dict) -> dict:
        rows = request.get("inputs") or request["dataframe_split"]["data"]
        return {"predictions": predict(np.array(rows)).tolist()}

    with serve_json(respond) as url:
        yield f"{url}/invocations"


def run_audit(model: object, *sets: object, gate: str = GATE, **options: object) -> dict:
    warnings.simplefilter("ignore")
    try:
        result = leakmeter.audit(
            model, *sets, jobs=1, quiet=True, fail_above=gate, **options
        ).result
    except leakmeter.InputError:
        return {"exit": 2, "verdict": "refused", "tpr": np.nan, "failed": ""}
    tpr = result.headline.figures.get_tpr()
    return {
        "exit": result.gate.exit_code,
        "verdict": result.verdict,
        "tpr": tpr.value if tpr else np.nan,
        "failed": " ".join(check.id for check in result.failed_checks),
    }


def run_mistake(base_setup: Setup, name: str, forms: list[str]) -> list[dict]:
    warnings.simplefilter("ignore")
    setup = MISTAKES[name](base_setup) if name in MISTAKES else base_setup
    sets, rows = (setup.members, setup.non_members), {}
    if setup.is_saved:
        saved_sets = ((setup.estimator.predict_proba(rows), labels) for rows, labels in sets)
        return [{"case": name, "form": "predictions", **run_audit(None, *saved_sets)}]
    if "estimator" in forms and setup.estimator is not None:
        rows["estimator"] = run_audit(setup.estimator, *sets, **setup.options)
    if "function" in forms and setup.create_predictor:
        predict = setup.create_predictor()
        rows["function"] = run_audit(lambda features: predict(features), *sets, **setup.options)
    if "endpoint" in forms and setup.create_predictor:
        with serve_predictor(setup.create_predictor()) as url:
            rows["endpoint"] = run_audit(url, *sets, rate=10_000, **setup.options)
    return [{"case": name, "form": form, **row} for form, row in rows.items()]


def run_safe_model(
    dataset: tuple, case_index: int, set_size: int, gate: str, seed: int
) -> list[dict]:
    warnings.simplefilter("ignore")
    data_name, template = SAFE_CASES[case_index]
    indices = np.random.default_rng(seed).permutation(len(dataset[1]))[: 2 * set_size]
    sets = [(dataset[0][rows], dataset[1][rows]) for rows in np.split(indices, 2)]
    model = clone(template).set_params(random_state=seed).fit(*sets[0])
    methods = ("predict_proba", "decision_function", "predict")
    predict = next(getattr(model, name) for name in methods if hasattr(model, name))
    models = {"estimator": model, "function": lambda features: predict(features)}
    name = f"{type(model).__name__} on {data_name}"
    return [
        {"case": name, "form": form, **run_audit(target, *sets, gate=gate, seed=seed)}
        for form, target in models.items()
    ]


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--safe", type=int, metavar="AUDITS", help="audit safe models instead")
    parser.add_argument("--model", choices=LEAKY_MODELS, default="forest")
    parser.add_argument("--mistakes", nargs="+", choices=MISTAKES, default=["none", *MISTAKES])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--seed", type=int, default=0, help="the seed for sampling records")
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)

    if arguments.safe:
        data_sets = {name: load(arguments.data_directory) for name, load in DATA_SETS.items()}
        case_indices = np.arange(arguments.safe // 2) % len(SAFE_CASES)
        jobs = (
            joblib.delayed(run_safe_model)(
                data_sets[SAFE_CASES[index][0]],
                index,
                arguments.safe_set_size,
                arguments.safe_gate,
                seed,
            )
            for seed, index in enumerate(case_indices, 1000 * arguments.seed)
        )
    else:
        features, labels = load_one_hot_adult(arguments.data_directory)
        order = np.random.default_rng(arguments.seed).permutation(len(labels))
        setup = Setup.create(
            features[order], labels[order], arguments.set_size, LEAKY_MODELS[arguments.model]
        )
        jobs = (
            joblib.delayed(run_mistake)(setup, name, arguments.forms) for name in arguments.mistakes
        )
    runs = []
    for rows in joblib.Parallel(arguments.jobs, return_as="generator")(jobs):
        runs += rows
        for row in rows:
            line = "{case:48} {form:11} exit {exit}  {verdict:12} {tpr:6.1%}  {failed}"
            print(line.format(**row), flush=True)
    table = pd.DataFrame(runs)
    pass_count = int(np.sum(table["exit"] == 0))
    print(f"{pass_count} of {len(table)} runs pass; exits: {dict(Counter(table['exit']))}")
    is_success = pass_count >= 0.9 * len(table) if arguments.safe else pass_count == 0
    sys.exit(0 if is_success else 1)


if __name__ == "__main__":
    main()
