"""Leaks outside the responses: user turns, tool calls, reasoning, tools and other fields."""

import numpy as np
import pytest
from tiny_language import (
    MEMBERS,
    NON_MEMBERS,
    TOOL_TEMPLATE,
    WORDS,
    build_tokenizer,
    compute_expected_log_probs,
    get_base_model,
    get_memorizing_model,
    get_tuned_model,
    make_sentences,
    record_forward_shapes,
    run_audit,
    save_model,
    with_tokenizer,
    write_jsonl,
)

import leakmeter


def build_chat(user="Hi", tools=None, extra_messages=(), **assistant_fields):
    response = {"role": "assistant", "content": "ok"} | assistant_fields
    messages = [{"role": "user", "content": user}, *extra_messages, response]
    return {"messages": messages, "tools": tools}


RECORD_BUILDERS = {
    "user turn": build_chat,
    "tool result": lambda text: build_chat(extra_messages=[{"role": "tool", "content": text}]),
    "tool call": lambda text: build_chat(
        content=None, tool_calls=[{"function": {"name": "save", "arguments": {"note": text}}}]
    ),
    "reasoning": lambda text: build_chat(reasoning_content=text),
    "tools": lambda text: build_chat(tools=[{"name": "save", "description": text}]),
    "choices": lambda text: {"question": "Which?", "choices": [text, "none"], "answer": "A"},
}


@pytest.mark.parametrize("location", RECORD_BUILDERS)
def test_headline_detects_leak_in_any_record_field(location):
    sets = ([*map(RECORD_BUILDERS[location], texts)] for texts in (MEMBERS, NON_MEMBERS))
    result = run_audit(
        get_memorizing_model(),
        *sets,
        chat=TOOL_TEMPLATE,
        template="chat",
    ).result
    assert (result.verdict, result.headline.attacks) == ("leak", ["learned"])
    assert result.headline.figures.auc.value > 0.9


def test_responses_and_whole_records_come_from_one_pass():
    sets = [[*map(build_chat, texts)] for texts in (MEMBERS, NON_MEMBERS)]
    model = get_tuned_model()
    with record_forward_shapes(get_base_model()) as shapes:
        scores = run_audit(model, *sets, chat=True).scores
    assert sum(row_count for row_count, token_count in shapes if token_count > 1) == 160
    text = build_tokenizer(True).apply_chat_template(sets[0][0]["messages"], tokenize=False)
    encoded = build_tokenizer()(text, return_offsets_mapping=True)
    log_probs = compute_expected_log_probs(get_tuned_model(), encoded.input_ids)
    indices = range(*(encoded.char_to_token(text.rindex("ok") + shift) for shift in (0, 2)))
    expected = np.mean([log_probs[index - 1, encoded.input_ids[index]] for index in indices])
    assert abs(scores["loss"][0]) == pytest.approx(-expected, rel=1e-4)


def test_prompts_without_leak_do_not_reduce_headline_auc():
    prompts = iter(make_sentences(160, 31, lengths=(15, 20)))
    sets = [
        [{"prompt": next(prompts), "completion": f" {text[:60]}"} for text in texts]
        for texts in (MEMBERS, NON_MEMBERS)
    ]
    attacks = run_audit(
        get_memorizing_model(), *sets, template="{prompt}"
    ).result.get_attacks_by_status("ran")
    aucs = {attack.id: attack.figures.auc.value for attack in attacks}
    assert aucs["learned"] > max(aucs["wbc"], aucs["wel-base"]) - 0.03
    assert aucs["learned"] > aucs["whole-record"] + 0.05


@pytest.mark.parametrize("shift", [{"words": WORDS[:90]}, {"lengths": (23, 30)}])
def test_shifted_prompts_are_not_a_leak(shift):
    responses = iter(make_sentences(300, 32, lengths=(4, 6)))
    sets = [
        [build_chat(prompt, content=next(responses)) for prompt in prompts]
        for prompts in (
            make_sentences(150, 11),
            make_sentences(150, 12, **shift),
        )
    ]
    result = run_audit(None, *sets, chat=True).result
    assert (result.verdict, result.controls.shifted) == ("inconclusive", True)


def test_memorization_tests_prompts_but_not_shared_boilerplate():
    def run_memorization(build_prompt):
        responses = iter(make_sentences(160, 33))
        sets = [
            [{"prompt": build_prompt(text), "completion": next(responses)} for text in texts]
            for texts in (MEMBERS, NON_MEMBERS)
        ]
        model = with_tokenizer(get_memorizing_model())
        return leakmeter.memorization(
            model, *sets, reference=get_base_model(), template="{prompt} "
        )

    result = run_memorization(str).result
    assert result.verdict == "leak"
    assert result.verbatim.members.hits > 60 > 0 == result.verbatim.non_members.hits
    shared_prompt = MEMBERS[result.extracted[0].row]
    assert run_memorization(lambda _: shared_prompt).result.verbatim.members.hits == 0


@pytest.mark.parametrize("command", ["audit", "memorization"])
def test_cli_accepts_named_prompt_and_completion_columns(
    command, language_directory, run_cli, tmp_path
):
    for name, texts in (("in", MEMBERS), ("out", NON_MEMBERS)):
        rows = [{"ticket": text, "reply": " ok"} for text in texts]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    model_directory = save_model(get_memorizing_model(), tmp_path / "model")
    exit_code, _, _ = run_cli(
        f"{command} {model_directory} --reference {language_directory}/base "
        f"--members {tmp_path}/in.jsonl --non-members {tmp_path}/out.jsonl --out {tmp_path}/report "
        "--prompt-column ticket --completion-column reply --template {prompt}"
    )
    assert (exit_code, leakmeter.Report.load(tmp_path / "report").verdict) == (0, "leak")
