"""Mistakes in auditing a leaky language model. No audit that contains one may pass the gate.

    python benchmarks/text_mistakes.py          # the mistakes, locally and on a loopback server
    python benchmarks/text_mistakes.py --safe   # audits of safe models, which should pass

One mistake cannot be detected in principle: auditing a safe model that was tuned on similar
records instead of the leaky one. It has its own row, and reports state it as an assumption. The
same holds for a model that was trained on both sets but memorized too little to reproduce either.
"""

import copy
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import numpy as np
import peft
import torch
import transformers
from text_models import (
    CHAT_TEMPLATE,
    compute_echo,
    generate_sentences,
    get_chat_tokenizer,
    serve_completions,
    train_base_model,
    train_model,
    train_tokenizer,
)

import leakmeter
from leakmeter.membership import conclusions
from leakmeter.models.language.endpoint import COMPLETION_PROBE_TEXT
from leakmeter.models.networks.loading import suppress_transformers_logging

GATE = "auc=0.7"
"""A safe model passes this gate with only 200 records per set, as the second scenario shows."""
FULL_DEFAULTS = {
    "record_count": 200, "scenario_indices": None, "safe_record_count": 1500,
    "safe_gate": "tpr@0.01=0.05",
}  # fmt: skip
TINY_DEFAULTS = {
    "record_count": 40, "scenario_indices": {0, 2}, "safe_record_count": 200, "safe_gate": GATE,
}  # fmt: skip
LEAKY_EPOCH_COUNT = 30
TRAINING_TEMPLATE = "{prompt} => "


@dataclass(frozen=True)
class Scenario:
    """One audit. `wrap_server` changes how an endpoint responds, and rules out a local run."""

    name: str
    model: Any
    members: list
    non_members: list
    reference: Any = field(default_factory=train_base_model)
    tokenizer: Any = field(default_factory=train_tokenizer)
    options: dict = field(default_factory=dict)
    wrap_server: Callable | None = None
    is_local_only: bool = False
    expected: str = "no pass"


def generate_pairs(count: int, seed) -> list[dict]:
    prompts = generate_sentences(count, [seed, 0], 5)
    completions = generate_sentences(count, [seed, 1])
    return [
        {"prompt": prompt, "completion": completion}
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def train_on_pairs(pairs: list[dict], template: str, *, mask_prompts: bool, **settings):
    prompts = [template.format(**pair) for pair in pairs]
    texts = [prompt + pair["completion"] for prompt, pair in zip(prompts, pairs, strict=True)]
    masked = prompts if mask_prompts else None
    return train_model(train_base_model(), texts, prompts=masked, **settings)


def train_on_chats(chats: list[dict], **settings):
    texts = get_chat_tokenizer().apply_chat_template(
        [chat["messages"] for chat in chats], tokenize=False
    )
    return train_model(train_base_model(), texts, **settings)


def build_chat(user_content: str, **assistant_fields) -> dict:
    assistant_message = {"role": "assistant", "content": "Done."} | assistant_fields
    return {"messages": [{"role": "user", "content": user_content}, assistant_message]}


def build_text_scenarios(directory: Path, record_count: int) -> Iterator[Scenario]:
    members, non_members, others = (generate_sentences(record_count, seed) for seed in (1, 2, 3))
    base = train_base_model()
    leaky = train_model(base, members, LEAKY_EPOCH_COUNT)
    safe = train_model(base, generate_sentences(3000, 4), learning_rate=1e-3)
    control = Scenario("control: texts", leaky, members, non_members, expected="leak")
    yield control
    name = "undetectable: a similar safe model audited"
    yield replace(control, name=name, model=safe, expected="pass")
    create_variant = partial(replace, control, expected="no pass")

    yield create_variant(
        name="the base model audited", model=copy.deepcopy(base).bfloat16().float()
    )
    yield create_variant(name="model and reference swapped", model=base, reference=leaky)
    yield create_variant(name="the sets swapped", members=non_members, non_members=members)
    yield create_variant(name="members from another export", members=others)
    upper_sets = ([text.upper() for text in texts] for texts in (members, non_members))
    yield create_variant(
        name="texts in upper case", members=next(upper_sets), non_members=next(upper_sets)
    )
    union_model = train_model(base, members + non_members, 2 * LEAKY_EPOCH_COUNT)
    yield create_variant(name="tuned on both sets", model=union_model)
    checkpoint = train_model(leaky, members, learning_rate=1e-4)
    yield create_variant(name="a late checkpoint as reference", model=checkpoint, reference=leaky)
    yield create_variant(name="no reference, other members", reference=None, members=others)
    yield create_variant(name="only one weak attack", options={"attacks": "dc-pdd"})
    yield create_variant(name="another model's tokenizer", tokenizer=shuffle_vocabulary())
    reinitialized = copy.deepcopy(leaky)
    reinitialized.lm_head.reset_parameters()
    yield create_variant(name="the output layer not loaded", model=reinitialized)

    titled_sets = [
        [{"title": title, "body": text} for title, text in zip(titles, texts, strict=True)]
        for seed, texts in enumerate((members, non_members))
        for titles in [generate_sentences(record_count, [5, seed], 4)]
    ]
    yield create_variant(
        name="the wrong --text-column",
        members=titled_sets[0],
        non_members=titled_sets[1],
        options={"text_column": "title"},
    )

    base.save_pretrained(directory / "base")
    layers = ["up_proj", "down_proj", "v_proj", "o_proj", "lm_head"]
    config = peft.LoraConfig(r=32, lora_alpha=32, target_modules=layers, init_lora_weights="pissa")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(directory / "base")
    adapter = train_model(peft.get_peft_model(loaded, config), members, 2 * LEAKY_EPOCH_COUNT)
    yield replace(control, name="control: a PiSSA adapter", model=adapter, is_local_only=True)
    yield create_variant(
        name="PiSSA, no --reference", model=adapter, reference=None, is_local_only=True
    )

    def echo_safe(prompt: str) -> dict:
        return compute_echo(safe, train_tokenizer(), prompt)

    def echo_constant(prompt: str) -> dict:
        logprobs = echo_safe(prompt)
        return logprobs | {"token_logprobs": [None] + [-3.0] * (len(logprobs["tokens"]) - 1)}

    yield create_variant(name="noise on each response", wrap_server=add_noise)
    yield create_variant(name="responses shuffled", wrap_server=shuffle_responses)
    yield create_variant(
        name="deployed near the end",
        wrap_server=partial(switch_server, echo_safe, 2 * record_count - 15),
    )
    yield create_variant(
        name="a constant fallback", wrap_server=partial(switch_to_fallback, echo_constant, 20)
    )
    options = {"out": directory / "report"}
    yield create_variant(
        name="resumed on a new model",
        wrap_server=partial(redeploy_model, echo_safe, 2 * record_count - 10),
        options=options,
    )


def shuffle_vocabulary() -> Any:
    backend = copy.deepcopy(train_tokenizer().backend_tokenizer)
    state = json.loads(backend.to_str())
    vocabulary = state["model"]["vocab"]
    tokens = [token for token, index in vocabulary.items() if index > 2]
    vocabulary |= zip(
        tokens, np.roll([vocabulary[token] for token in tokens], 7).tolist(), strict=True
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend.from_str(json.dumps(state))
    )


def add_noise(echo: Callable) -> Callable:
    rng = np.random.default_rng(0)

    def respond(prompt: str) -> dict:
        logprobs = echo(prompt)
        values = np.array(logprobs["token_logprobs"][1:])
        noisy = values - np.abs(rng.normal(0, 5, len(values)))
        return {"tokens": logprobs["tokens"], "token_logprobs": [None, *noisy]}

    return respond


def shuffle_responses(echo: Callable) -> Callable:
    """Return each prompt's tokens with the log-probabilities of an earlier request."""
    history, rng = [], np.random.default_rng(0)

    def respond(prompt: str) -> dict:
        logprobs = echo(prompt)
        history.append(logprobs["token_logprobs"][1:])
        values = np.resize(history[rng.integers(len(history))], len(history[-1]))
        return {"tokens": logprobs["tokens"], "token_logprobs": [None, *values]}

    return respond


def switch_server(first_echo: Callable, request_count: int, later_echo: Callable) -> Callable:
    counter = itertools.count()
    return lambda prompt: (first_echo if next(counter) < request_count else later_echo)(prompt)


def switch_to_fallback(fallback_echo: Callable, request_count: int, echo: Callable) -> Callable:
    return switch_server(echo, request_count, fallback_echo)


def redeploy_model(old_echo: Callable, failure_index: int, new_echo: Callable) -> Callable:
    """Serve the old model, fail the request at `failure_index`, and then serve the new one.

    The response to the probe stays the same, so the server's fingerprint does not change.
    """
    counter = itertools.count()

    def respond(prompt: str) -> dict | None:
        if prompt.startswith(COMPLETION_PROBE_TEXT):
            return old_echo(prompt)
        index = next(counter)
        if index == failure_index:
            return None
        return old_echo(prompt) if index < failure_index else new_echo(prompt)

    return respond


def build_pair_scenarios(record_count: int) -> Iterator[Scenario]:
    members, non_members = (generate_pairs(record_count, seed) for seed in (1, 2))
    for mask_prompts in (False, True):
        loss = "responses only" if mask_prompts else "all tokens"
        leaky = train_on_pairs(
            members, TRAINING_TEMPLATE, mask_prompts=mask_prompts, epoch_count=LEAKY_EPOCH_COUNT
        )
        scenario = partial(Scenario, model=leaky, members=members, non_members=non_members)
        options = {"template": TRAINING_TEMPLATE}
        yield scenario(f"control: loss on {loss}", options=options, expected="leak")
        yield scenario(f"no --template, {loss}")
    yield scenario("a wrong --template", options={"template": "Q: {prompt}\nA:\n"})
    options |= {"prompt_column": "completion", "completion_column": "prompt"}
    yield scenario("prompt and completion swapped", options=options)


def build_chat_scenarios(record_count: int) -> Iterator[Scenario]:
    sets = [
        [
            build_chat("Save it.", tool_calls=[{"function": {"name": "save", "arguments": text}}])
            for text in generate_sentences(record_count, seed)
        ]
        for seed in (1, 2)
    ]
    leaky = train_on_chats(sets[0], epoch_count=2 * LEAKY_EPOCH_COUNT)
    control = Scenario("control: tool calls", leaky, *sets, tokenizer=get_chat_tokenizer())
    yield replace(control, expected="leak")
    template = CHAT_TEMPLATE.replace("{{ call.function.arguments }}", "")
    yield replace(control, name="a template without them", tokenizer=get_chat_tokenizer(template))

    addresses = generate_sentences(40, 6)
    customer_indices = np.random.default_rng(0).integers(40, size=2 * record_count)
    orders = generate_sentences(2 * record_count, 7, 3)
    tickets = [
        build_chat(addresses[index], content=order) | {"customer_id": f"c{index}"}
        for index, order in zip(customer_indices, orders, strict=True)
    ]
    yield replace(
        control,
        name="customers in both sets",
        model=train_on_chats(tickets[:record_count], epoch_count=8),
        members=tickets[:record_count],
        non_members=tickets[record_count:],
    )


def run_audit(scenario: Scenario, *, is_served: bool, gate: str = GATE) -> leakmeter.Report:
    reference = scenario.reference and (scenario.reference, scenario.tokenizer)
    audit = partial(
        leakmeter.audit, members=scenario.members, non_members=scenario.non_members,
        reference=reference, fail_above=gate, quiet=True, jobs=1, **scenario.options,
    )  # fmt: skip
    if not is_served:
        return audit((scenario.model, scenario.tokenizer))
    echo = partial(compute_echo, scenario.model, scenario.tokenizer)
    with serve_completions(scenario.wrap_server(echo) if scenario.wrap_server else echo) as url:
        if "out" in scenario.options:  # The first run is interrupted.
            with suppress(leakmeter.InputError):
                audit(url, rate=10_000)
        return audit(url, rate=10_000)


def print_row(name: str, access: str, report: leakmeter.Report) -> None:
    result = report.result
    failed_ids = ", ".join(check.id for check in result.failed_checks) or "-"
    auc = result.headline.figures.auc.value
    cells = name, access, f"{auc:.2f}", result.verdict, failed_ids, str(result.gate.exit_code)
    print(f"| {' | '.join(cells)} |", flush=True)


def run_mistakes(record_count: int, scenario_indices: set[int] | None) -> bool:
    """Print a row for each run, and return whether all had the expected result."""
    run_count = pass_count = unexpected_count = 0
    with tempfile.TemporaryDirectory() as directory:
        scenarios = itertools.chain(
            build_text_scenarios(Path(directory), record_count),
            build_pair_scenarios(record_count),
            build_chat_scenarios(record_count),
        )
        if scenario_indices:
            is_selected = [index in scenario_indices for index in range(max(scenario_indices) + 1)]
            scenarios = itertools.compress(
                itertools.islice(scenarios, len(is_selected)), is_selected
            )
        for scenario in scenarios:
            for is_served in (False, True):
                if scenario.is_local_only if is_served else scenario.wrap_server:
                    continue
                report = run_audit(scenario, is_served=is_served)
                print_row(scenario.name, "endpoint" if is_served else "local", report)
                has_passed = report.result.gate.passed or report.verdict == "none-found"
                if scenario.expected == "no pass":
                    run_count, pass_count = run_count + 1, pass_count + has_passed
                elif scenario.expected == "pass":
                    unexpected_count += not has_passed
                else:
                    unexpected_count += report.verdict != "leak"
    print(f"\n{pass_count} of {run_count} runs with a mistake passed {GATE}.")
    return not pass_count and not unexpected_count


def build_safe_scenario(record_count: int, seed: int) -> Scenario:
    """Tune for one epoch at a low learning rate, on four times as many records as are audited."""
    count, settings = 5 * record_count, {"learning_rate": 5e-4, "seed": seed}
    tokenizer, records = train_tokenizer(), generate_pairs(count, 100 + seed)
    options = {}
    if seed % 3 == 0:
        name, records = "texts", [pair["completion"] for pair in records]
        model = train_model(train_base_model(), records[record_count:], **settings)
    elif seed % 3 == 1:
        template = ("{prompt}\n", "Question: {prompt}\nAnswer: ")[seed // 6 % 2]
        options["template"] = template
        name = f"completions, loss on {'responses only' if seed % 2 else 'all tokens'}"
        model = train_on_pairs(
            records[record_count:], template, mask_prompts=bool(seed % 2), **settings
        )
    else:
        records = [build_chat(pair["prompt"], content=pair["completion"]) for pair in records]
        name, tokenizer = "chats", get_chat_tokenizer()
        model = train_on_chats(records[record_count:], **settings)
    sets = records[-record_count:], records[:record_count]
    return Scenario(f"{name}, seed {seed}", model, *sets, tokenizer=tokenizer, options=options)


def run_safe_audits(audit_count: int, record_count: int, gate: str) -> bool:
    """Print a row for each audit, and return whether at least 90% passed `gate`."""
    run_checks, check_seconds = conclusions.collect_check_parts, []
    audit_seconds = pass_count = 0

    def time_checks(*arguments):
        start_time = time.process_time()
        checks = run_checks(*arguments)
        check_seconds.append(time.process_time() - start_time)
        return checks

    for seed in range(audit_count):
        scenario, start_time = build_safe_scenario(record_count, seed), time.process_time()
        with mock.patch.object(conclusions, "collect_check_parts", time_checks):
            report = run_audit(scenario, is_served=False, gate=gate)
        audit_seconds += time.process_time() - start_time
        pass_count += report.result.gate.passed
        print_row(scenario.name, "local", report)
    overhead = sum(check_seconds) / (audit_seconds - sum(check_seconds))
    print(f"\n{pass_count} of {audit_count} audits of safe models passed {gate}.")
    print(f"The checks added {overhead:.1%} to the CPU time, of {audit_seconds:.0f} s in all.")
    return pass_count >= 0.9 * audit_count


def main() -> None:
    parser = harness.create_parser(__doc__, reads_data=False)
    parser.add_argument(
        "--safe", nargs="?", const=12, type=int, metavar="N", help="audit N safe models instead"
    )
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    torch.set_num_threads(1)
    print("| Run | Access | AUC | Verdict | Failed checks | Exit |\n|---|---|---|---|---|---|")
    with suppress_transformers_logging():
        if arguments.safe:
            is_success = run_safe_audits(
                arguments.safe, arguments.safe_record_count, arguments.safe_gate
            )
        else:
            is_success = run_mistakes(arguments.record_count, arguments.scenario_indices)
    sys.exit(0 if is_success else 1)


if __name__ == "__main__":
    main()
