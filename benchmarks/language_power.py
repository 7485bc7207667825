"""The power, run time and false positives of the membership attacks on language models."""

import json
import time
from argparse import Namespace
from collections import Counter
from functools import partial
from unittest import mock

import harness
import pandas as pd
from text_cases import TextCases, load_passages, sample_disjoint_sets, train_one_epoch
from tiny_models import select_auxiliary_models

import leakmeter
from leakmeter.core.runner import AttackRunner

MIMIR_ATTACKS = ["loss", "zlib", "min-k", "min-k-plus-plus", "reference"]
FULL_DEFAULTS = {
    "model_names": ["distilgpt2", "pythia-70m"],
    "alignment_methods": ["dpo", "ppo"],
    "split_count": 50,
    "small_set_size": 50,
}
TINY_DEFAULTS = {
    "parts": ["power", "alignment", "validity"],
    "model_names": ["pythia-70m"],
    "alignment_methods": ["ppo"],  # DPO needs TRL, which the tests do not install.
    "split_count": 1,
    "small_set_size": 12,
}


def run_timed_audit(*arguments, **options) -> pd.DataFrame:
    """Run an audit, and print and return each attack's metrics and seconds."""
    seconds_by_attack, run_attacks = {}, AttackRunner.run

    def run_timed_attacks(runner, run_attack, session=None):
        def run_timed_attack(attack):
            start_time = time.monotonic()
            scores = run_attack(attack)
            seconds_by_attack[attack.id] = time.monotonic() - start_time
            return scores

        run_attacks(runner, run_timed_attack, session)

    with mock.patch.object(AttackRunner, "run", run_timed_attacks):
        result = leakmeter.audit(*arguments, **options).result
    rows = {}
    for attack in result.get_attacks_by_status("ran"):
        tpr = attack.figures.get_tpr()
        rows[attack.id] = {
            "auc": attack.figures.auc.value,
            **{
                f"tpr {name}": value for name, value in dict(tpr or {"value": float("nan")}).items()
            },
            "p": attack.p_value,
            "set p": attack.set_p_value,
            "inverted": attack.inverted,
            "seconds": seconds_by_attack[attack.id],
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    failed_ids = [attack.id for attack in result.get_attacks_by_status("failed")]
    print(f"{result.model.description}: {result.verdict}, headline {result.headline.attacks}")
    print(f"{table.round(4).to_string()}\nFailed attacks: {failed_ids}", flush=True)
    return table


def measure_power(cases: TextCases, arguments: Namespace) -> None:
    for name in arguments.model_names:
        tprs = run_timed_audit(
            cases.get_tuned_model(name), *cases.load_wikitext_sets(),
            reference=cases.get_base_model(name), out=cases.cache_directory / "audits",
        )["tpr value"]  # fmt: skip
        print(
            f"Headline TPR over MIMIR's best: {tprs['learned'] / tprs[MIMIR_ATTACKS].max():.2f}; "
            f"over the best other attack: {tprs['learned'] / tprs.drop('learned').max():.2f}\n"
        )


def measure_costly_attacks(cases: TextCases, arguments: Namespace) -> None:
    sets = [texts[: arguments.small_set_size] for texts in cases.load_wikitext_sets()]
    for name in arguments.model_names:
        model, base_model = cases.get_tuned_model(name), cases.get_base_model(name)
        start_time = time.monotonic()
        leakmeter.audit(model, *sets, reference=base_model, attacks="loss")
        print(f"Model loading and the shared forward pass: {time.monotonic() - start_time:.1f} s")

        def train_reference(texts, seed, base_model=base_model):
            return train_one_epoch(base_model, texts, seed)

        run_timed_audit(
            model, *sets, reference=base_model, attacks="all", references=4, train=train_reference
        )


def measure_overfit_model(cases: TextCases, arguments: Namespace) -> None:
    """Run the attacks that are near chance after one epoch on a model trained for ten."""
    sets = [texts[: arguments.small_set_size] for texts in cases.load_wikitext_sets()]
    base_model = cases.get_base_model("pythia-70m")
    model = cases.get_or_train_model(
        "pythia-70m-overfit", partial(train_one_epoch, base_model, sets[0] * 10)
    )
    attacks = "max-renyi,lumia,attention,lowercase,neighborhood,noisy-neighbors,smia,samia,smi"
    run_timed_audit(model, *sets, reference=base_model, attacks=attacks)


def measure_alignment(cases: TextCases, arguments: Namespace) -> None:
    for method in arguments.alignment_methods:
        run_timed_audit(
            cases.get_aligned_model(method), *cases.load_preference_sets(),
            reference=cases.get_base_model("distilgpt2"), out=cases.cache_directory / "audits",
        )  # fmt: skip


def measure_validity(cases: TextCases, arguments: Namespace) -> None:
    """Audit sets that differ in distribution or not at all. No verdict may be `leak`."""
    run_audit = partial(leakmeter.audit, out=cases.cache_directory / "audits")

    def print_verdict(title: str, *inputs, **options) -> None:
        result = run_audit(*inputs, **options).result
        blind = next(control for control in result.controls.results if control.id == "blind")
        aucs = f"headline AUC {result.headline.figures.auc.value:.3f}, blind {blind.auc.value:.3f}"
        print(f"{title}: {result.verdict} ({result.reason}); {aucs}", flush=True)

    for length in (32, 64):
        path = cases.data_directory / f"wikimia/{length}.jsonl"
        print_verdict(f"WikiMIA-{length}", cases.get_base_model("pythia-160m"), path)
    model, base_model = cases.get_tuned_model("pythia-70m"), cases.get_base_model("pythia-70m")
    used_texts = {text for texts in cases.load_wikitext_sets() for text in texts}
    valid_texts, test_texts = (
        [text for text in load_passages(cases.data_directory, stem) if text not in used_texts]
        for stem in ("valid", "test")
    )
    print_verdict("valid against test", model, valid_texts, test_texts, reference=base_model)
    print_verdict("valid against test, no reference", model, valid_texts, test_texts)
    reason_counts, unseen_texts = Counter(), valid_texts + test_texts
    for seed in range(arguments.split_count):
        members = sample_disjoint_sets(unseen_texts, len(unseen_texts) // 2, seed)[0]
        non_members = sorted(set(unseen_texts) - set(members))
        report = run_audit(model, members, non_members, reference=base_model, seed=seed)
        reason_counts[report.result.reason] += 1
    print(
        f"{arguments.split_count} random splits of {len(unseen_texts)} unseen passages: "
        f"{json.dumps(reason_counts)}"
    )


PARTS = {
    "power": measure_power,
    "alignment": measure_alignment,
    "validity": measure_validity,
    "costly": measure_costly_attacks,
    "overfit": measure_overfit_model,
}


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    with select_auxiliary_models(is_tiny=arguments.tiny):
        for name in arguments.parts:
            PARTS[name](TextCases.from_arguments(arguments), arguments)


if __name__ == "__main__":
    main()
