"""What `leakmeter defend` recommends, its CPU time, and the effect of defenses on extraction."""

import time
import warnings
from argparse import Namespace
from functools import partial
from unittest import mock

import harness
import numpy as np
from cases import CASES, add_encoder, load_adult, split_in_half
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from victims import load_encoded_adult

import leakmeter
from leakmeter.defense_search.result import format_leakage, format_utility
from leakmeter.defenses import NoisyParameters, PrivateClassifier, Rounded, private
from leakmeter.demos.classifier import train_overfit_network

FULL_DEFAULTS = {
    "set_size": 5000,
    "tree_count": 100,
    "audit_options": {},
    "max_audited_candidates": None,
    "case_names": ["adult-lightgbm", "credit-xgboost", "digits-forest", "credit-svm", "adult-tree"],
    "train_row_count": 22_000,
    "budgets": {"softmax": 530, "tree": 10_000, "forest": 10_000},
    "check_query_count": 10_000,
    "decimal_counts": [5, 4, 3, 2],
    "epsilons": [1, 2],
    "epsilon_data_shape": (1000, 1000),
    "seed_count": 10,
}
TINY_DEFAULTS = {
    "parts": ["cost", "extraction", "epsilon"],
    "set_size": 120,
    "tree_count": 3,
    "audit_options": {"references": 4},
    "max_audited_candidates": 2,
    "case_names": ["adult-tree"],
    "train_row_count": 400,
    "budgets": {"softmax": 60},
    "check_query_count": 100,
    "decimal_counts": [5],
    "epsilons": [1],
    "epsilon_data_shape": (100, 20),
    "seed_count": 1,
}


def print_search_result(name: str, result) -> None:
    print(f"{name}: {result.summary} {len(result.candidates) - 1} defenses.", flush=True)
    for metrics in filter(None, (result.before, result.after)):
        print(f"    {format_leakage(metrics)}; {format_utility(metrics)}")


def format_headline(result) -> str:
    metrics = result.headline.figures
    return f"TPR {metrics.get_tpr().value:.1%}, AUC {metrics.auc.value:.3f}"


def measure_tutorial(arguments: Namespace) -> None:
    for alpha in (1e-6, 10):
        inputs = train_overfit_network(alpha)
        result = leakmeter.audit(*inputs, quiet=True, **arguments.audit_options).result
        print(
            f"alpha {alpha}: midpoint rule {result.confidence.midpoint_accuracy:.1%}, accuracy "
            f"{result.model.on_non_members:.3f}, {format_headline(result)}"
        )


def measure_forest(arguments: Namespace, *, compare_cost: bool = False) -> None:
    """Defend a forest on Adult, and audit the result against non-members unseen by the search.

    With `compare_cost`, also time a separate audit of each candidate.
    """
    features, labels = load_adult(arguments.data_directory)
    set_size, options = arguments.set_size, {"quiet": True, **arguments.audit_options}
    table = features.assign(label=labels).sample(3 * set_size, random_state=0)
    parts = (table[index * set_size : (index + 1) * set_size] for index in range(3))
    members, non_members, holdout = ((part.iloc[:, :-1], part.label) for part in parts)
    model = add_encoder(RandomForestClassifier(arguments.tree_count, random_state=0)).fit(*members)
    start_time = time.process_time()
    report = leakmeter.defend(model, members, non_members, jobs=1, **options)
    search_seconds = time.process_time() - start_time
    print_search_result("forest", report.result)
    for name, target in (("original", model), ("defended", report.recommended)):
        if target is not None:
            result = leakmeter.audit(target, members, holdout, **options).result
            accuracy = result.model.on_non_members
            print(f"    holdout, {name}: {format_headline(result)}, accuracy {accuracy:.4f}")
    if compare_cost:
        start_time = time.process_time()
        for candidate in report.result.candidates[: arguments.max_audited_candidates]:
            namespace = {"model": model, "X_train": members[0], "y_train": members[1]}
            exec(candidate.code, namespace)
            leakmeter.audit(namespace["model"], members, non_members, jobs=1, **options)
        audit_seconds = time.process_time() - start_time
        print(f"    CPU: search {search_seconds:.0f} s, audits {audit_seconds:.0f} s", flush=True)


def measure_cases(arguments: Namespace) -> None:
    for name in arguments.case_names:
        sets = split_in_half(CASES[name].sample_records(arguments.data_directory, 0))
        model = CASES[name].create_model(0).fit(*sets[0])
        report = leakmeter.defend(model, *sets, jobs=1, quiet=True, **arguments.audit_options)
        print_search_result(name, report.result)


def measure_extraction(arguments: Namespace) -> None:
    race_dataset = load_encoded_adult(arguments.data_directory, "race")
    income_dataset = load_encoded_adult(arguments.data_directory, "income", ordinal=True)
    tree_settings = {"max_leaf_nodes": 200, "min_samples_leaf": 20, "random_state": 0}
    cases = {
        "softmax": (LogisticRegression(max_iter=1000), race_dataset),
        "tree": (DecisionTreeClassifier(**tree_settings), income_dataset),
        "forest": (RandomForestClassifier(**tree_settings), income_dataset),
    }
    for name, budget in arguments.budgets.items():
        model, (features, labels) = cases[name]
        train_rows, test_rows = np.split(features, [arguments.train_row_count])
        targets = {"undefended": model.fit(train_rows, labels[: len(train_rows)])}
        if name != "forest":
            for decimals in arguments.decimal_counts:
                targets[f"{decimals} decimals"] = Rounded.around(model, decimals=decimals)
            targets["parameter noise"] = NoisyParameters.around(model, scale=0.1, random_state=0)
        for defense_name, target in targets.items():
            report = leakmeter.extract(
                target, test_rows, budget, check_queries=arguments.check_query_count, quiet=True
            )
            result = report.result
            queries_by_agreement = {cost.agreement: cost.queries for cost in result.costs}
            agreement = (report.surrogate.predict(test_rows) == model.predict(test_rows)).mean()
            print(
                f"{name}, {defense_name}: {result.finding}, {result.fidelity.min_agreement:.2%} "
                f"after {result.curve[-1].queries} queries, {queries_by_agreement}, "
                f"agreement with the undefended model {agreement:.2%}",
                flush=True,
            )


def measure_epsilon(arguments: Namespace) -> None:
    features, labels = make_classification(*arguments.epsilon_data_shape, random_state=0)

    def estimate_bounds(model: PrivateClassifier) -> list[float]:
        return [
            round(private.estimate_empirical_epsilon(model, features, labels, seed), 2)
            for seed in range(arguments.seed_count)
        ]

    for epsilon in arguments.epsilons:
        model = PrivateClassifier(epsilon)
        bounds = estimate_bounds(model)
        with mock.patch.object(private, "compute_noise_multiplier", lambda value, *_: (0, value)):
            noiseless_bounds = estimate_bounds(model)
        print(f"epsilon {epsilon}: bounds {bounds}; without noise {noiseless_bounds}", flush=True)


PARTS = {
    "tutorial": measure_tutorial,
    "forest": measure_forest,
    "cost": partial(measure_forest, compare_cost=True),
    "cases": measure_cases,
    "extraction": measure_extraction,
    "epsilon": measure_epsilon,
}


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument(
        "--parts", type=harness.parse_comma_list, default="tutorial,cost,cases,extraction,epsilon",
        help=f"any of {','.join(PARTS)}",
    )  # fmt: skip
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    warnings.simplefilter("ignore")
    for name in arguments.parts:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
