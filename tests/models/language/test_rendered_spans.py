"""The spans of a rendered record cover exactly its content, in any chat template."""

import json

import tiny_language
from fuzzing import limit_examples
from hypothesis import given
from hypothesis import strategies as st

from leakmeter.data.texts.loading import read_text_records
from leakmeter.data.texts.record import Text
from leakmeter.models.language.local import LocalLanguageModel
from leakmeter.models.language.template import PromptTemplate

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "yes or no?"},
    {"role": "assistant", "content": " yes "},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Quite sure."},
]
FUNCTION = {"name": "lookup", "description": "Finds an order."}
CALL = {"name": "lookup", "arguments": {"order": "blue kettle"}}
RESULT = {"status": "sent"}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where is it?"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": json.dumps(RESULT)},
    {"role": "assistant", "content": "On its way."},
]


def read_texts(source, **columns):
    return read_text_records(source, "members", **columns)[0]


def build_tool_entry(**last_message_fields):
    messages = [*MESSAGES[:-1], MESSAGES[-1] | last_message_fields]
    return {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}


def render_entry(entry, chat_template=tiny_language.TOOL_TEMPLATE):
    return PromptTemplate("chat", tiny_language.build_tokenizer(chat_template)).render_passage(
        read_texts([entry])[0]
    )


def get_span_texts(passage, spans):
    return [passage.text[start:end] for start, end in spans]


def test_spans_cover_tool_calls_reasoning_results_and_tools():
    entry = build_tool_entry(reasoning_content="It was sent.")
    passage = render_entry(entry)
    assert get_span_texts(passage, passage.spans) == [
        'lookup {"order": "blue kettle',
        "It was sent.",
        "On its way.",
    ]
    assert get_span_texts(passage, passage.context_spans) == [
        'lookup", "description": "Finds an order.',
        "Be brief.",
        "Where is it?",
        json.dumps(RESULT),
    ]
    assert not passage.dropped_keys


def test_content_that_the_template_omits_is_appended_and_listed():
    entry = build_tool_entry(thinking="It was sent.")
    passage = render_entry(entry, tiny_language.CHAT_TEMPLATE)
    assert passage.dropped_keys == {"thinking", "tool_calls", "tools"}
    scored = " ".join(get_span_texts(passage, passage.include_context().spans))
    assert all(text in scored for text in ("blue kettle", "It was sent.", "Finds an order."))


def test_content_that_template_truncates_is_listed():
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}\n{% endfor %}"
    content = "<think>The code is private.</think>No."
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": content}]
    assert render_entry(messages, template).dropped_keys == {"content"}


def test_json_arguments_are_parsed_for_a_template_that_needs_a_dict():
    template = (
        "{% for m in messages %}{% for call in m.tool_calls %}"
        "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}"
        "{% endfor %}{% endfor %}{% endfor %}"
    )
    call = {"function": {"name": "", "arguments": '{"id": 12345}'}}
    passage = render_entry([{"role": "assistant", "tool_calls": [call]}], template)
    assert (passage.text, passage.response) == ("id=12345", "12345")


@limit_examples(60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["system", "user", "assistant", "tool"]),
            st.text(st.sampled_from('ab é"\\\n<|>')).filter(str.strip),
        ),
        min_size=1,
    )
)
def test_spans_are_exactly_the_content_of_any_conversation(turns):
    passage = render_entry([{"role": role, "content": content} for role, content in turns])
    scored = get_span_texts(passage, passage.include_context().spans)
    assert scored == [content.strip() for _, content in turns]
    responses = [content.strip() for role, content in turns if role == "assistant"]
    assert get_span_texts(passage, passage.spans) == (responses or scored)


def test_text_fields_fill_placeholders_or_are_appended():
    text = Text("A", "Q", fields=(("choices.text", "yes\nno"), ("phone", "212")))
    passage = PromptTemplate("{prompt} {choices.text}: ").render_passage(text)
    assert passage.text == "Q yes\nno: A\n212"
    assert get_span_texts(passage, passage.context_spans) == ["Q", "yes\nno", "212"]


def get_scored_tokens(passage, tokenizer):
    model = LocalLanguageModel(tiny_language.get_base_model(), tokenizer, "a model")
    tokens = model.score_tokens([passage])
    return get_span_texts(passage, zip(tokens["start"], tokens["end"], strict=True))


def test_only_assistant_tokens_are_scored():
    tokenizer = tiny_language.build_tokenizer(True)
    passage = PromptTemplate("chat", tokenizer).render_passage(read_texts([CHAT])[0])
    assert passage.text == tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert "".join(get_scored_tokens(passage, tokenizer)) == "yesQuite sure."


def test_token_that_spans_prompt_and_response_is_scored():
    word = tiny_language.WORDS[1]
    passage = PromptTemplate("{prompt}").render_passage(Text(word, "Say it: "))
    assert get_scored_tokens(passage, tiny_language.build_tokenizer()) == [f" {word}"]
