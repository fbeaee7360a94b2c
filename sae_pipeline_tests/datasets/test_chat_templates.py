"""Reasoning, tools and typed parts: the tokens are `apply_chat_template`'s, each in its speaker's role."""

import json
import tracemalloc

import pytest

from sae_pipeline.config.activations import ROLES
from sae_pipeline.datasets.chat.messages import as_messages, conversation_of
from sae_pipeline.datasets.chat.template import ChatTemplate
from testbed import tiny

TURN = "{{ bos_token }}{% for turn in messages %}<|turn|>{{ turn.role }}\n@<|done|>\n{% endfor %}"
THINKING = TURN.replace(
    "@",
    "{% set thought = turn.reasoning_content or '' %}{% set said = turn.content %}"
    "{% if '</think>' in said %}{% set thought = said.split('</think>')[0].split('<think>')[-1] %}"
    "{% set said = said.split('</think>')[-1] %}{% endif %}"
    "{% if turn.role == 'assistant' and loop.last %}<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}"
    "{{ said | trim }}",
)
PARTS = TURN.replace(
    "@", "{% for part in turn.content | selectattr('type', 'eq', 'text') %}{{ part.text }}{% endfor %}"
)
CALLS = {
    "needs a mapping": "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}",
    "quotes it": "{{ call.function.arguments | tojson }}",
    "needs text": "{{ 'with ' + call.function.arguments }}",
}
ASKED = {"role": "user", "content": "kalo mine"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tiny.save_chat_model(tmp_path_factory.mktemp("chat"))


def encoded(tokenizer, template, messages, tools=None):
    """The text, and what each role says in it."""
    tokenizer.chat_template = template
    chat = ChatTemplate(tokenizer, "")
    ((ids, roles),) = chat.encode([chat.render(as_messages(messages), tools)])
    said = {role: tokenizer.decode(ids[roles == number].tolist()) for number, role in enumerate(ROLES)}
    return tokenizer.decode(ids.tolist()), {role: text.replace("<|done|>", "") for role, text in said.items()}


def rendered(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_reasoning_is_the_assistants(tokenizer, key):
    earlier = {"role": "assistant", "content": "suta", key: "dropped"}
    text, said = encoded(tokenizer, THINKING, [ASKED, earlier, ASKED, {**earlier, key: "rivo pedu"}])
    assert text == rendered(tokenizer, [ASKED, earlier, ASKED, {**earlier, "reasoning_content": "rivo pedu"}])
    assert (said["assistant"], said["user"]) == ("sutarivo pedusuta", "kalo mine" * 2)


@pytest.mark.parametrize(
    "reply",
    ["<think>rivo</think>suta", "<think> rivo </think> suta", "<think>\nrivo\n</think>\n\nsuta", "rivo</think>\nsuta"],
)
def test_a_thought_in_any_whitespace(tokenizer, reply):
    messages = [ASKED, {"role": "assistant", "content": reply}, ASKED, {"role": "assistant", "content": reply}]
    text, said = encoded(tokenizer, THINKING, messages)
    assert text == rendered(tokenizer, messages)
    assert (said["assistant"], said["user"]) == ("suta<think>\nrivo\n</think>\n\nsuta", "kalo mine" * 2)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("given", ['{"city": "kalo"}', {"city": "kalo"}])
def test_a_tool_calls_arguments_as_text_or_as_a_mapping(tokenizer, name, given):
    def talk(arguments):
        call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "rivo"}]

    template = TURN.replace(
        "@", f"{{{{ turn.content }}}}{{% for call in turn.tool_calls %}}{CALLS[name]}{{% endfor %}}"
    )
    text, said = encoded(tokenizer, template, talk(given))
    assert text == rendered(tokenizer, talk('{"city": "kalo"}' if name == "needs text" else {"city": "kalo"}))
    assert said["tool"] == "rivo"


def test_a_template_that_reads_only_typed_parts(tokenizer):
    messages = [ASKED, {"role": "assistant", "content": "suta"}]
    text, said = encoded(tokenizer, PARTS, messages)
    assert text == rendered(tokenizer, [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages])
    assert (said["user"], said["assistant"]) == ("kalo mine", "suta")


REPLY = {"role": "assistant", "content": "suta"}


@pytest.mark.parametrize(
    "beside",
    [
        {"completion": [REPLY]},
        {"response": "suta"},
        {"chosen": {"from": "gpt", "value": "suta"}},
        {"chosen": [ASKED, REPLY]},
        {"messages": [ASKED, REPLY], "chosen": "not again"},
    ],
)
def test_what_a_record_keeps_beside_its_turns(tokenizer, beside):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    record = {"messages": [ASKED], "system": "bomi", "tools": json.dumps(tools)} | beside
    text, said = encoded(
        tokenizer,
        "{{ bos_token }}{{ tools | tojson }}" + TURN[15:].replace("@", "{{ turn.content }}"),
        *conversation_of(record, "messages"),
    )
    assert text == rendered(tokenizer, [{"role": "system", "content": "bomi"}, ASKED, REPLY], tools=tools)
    assert (said["system"], said["assistant"], "weather" in said["template"]) == ("bomi", "suta", True)


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"prompt": [ASKED], "completion": [REPLY]}, "prompt"),
        ({"prompt": [ASKED], "completion": [REPLY]}, "completion"),
        ({"prompt": ASKED["content"], "completion": "suta"}, "prompt"),
        ({"prompt": ASKED["content"], "chosen": [REPLY]}, "chosen"),
        ({"prompt": ASKED["content"], "chosen": [ASKED, REPLY]}, "chosen"),
        ({"messages": [ASKED], "answer": "suta"}, "messages"),
        ({"messages": [ASKED], "output": json.dumps([REPLY])}, "messages"),
    ],
)
def test_a_prompt_and_its_reply_in_two_fields(record, field):
    assert conversation_of(record, field).messages == [ASKED, REPLY]


CALL = {"name": "weather", "arguments": "{}"}


@pytest.mark.parametrize(
    ("logged", "meant"),
    [
        (
            {"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "suta"}]},
            {"reasoning_content": "hm"},
        ),
        ({"content": None, "reasoning_content": "hm"}, {"content": "", "reasoning_content": "hm"}),
        (
            {"content": None, "function_call": CALL},
            {"content": "", "tool_calls": [{"type": "function", "function": CALL}]},
        ),
        ({"role": "tool", "content": {"sky": "blue"}}, {"role": "tool", "content": '{"sky": "blue"}'}),
    ],
)
def test_turns_as_apis_log_them(logged, meant):
    assert conversation_of({"messages": [ASKED, REPLY | logged]}, "messages").messages[1] == REPLY | meant


def test_reasoning_beside_the_reply():
    record = {"messages": [ASKED], "response": "suta", "reasoning": "hm"}
    assert conversation_of(record, "messages").messages[1] == REPLY | {"reasoning_content": "hm"}


@pytest.mark.parametrize("filler", ["kalo mine ", " " * 200 + "ka"])
def test_only_the_start_of_a_huge_turn_is_tokenized(tokenizer, filler):
    tokenizer.chat_template = tiny.CHAT_TEMPLATE
    chat = ChatTemplate(tokenizer, "")
    huge, short = (chat.render([ASKED, {"role": "assistant", "content": filler * count}]) for count in (50_000, 300))
    tracemalloc.start()
    ((ids, roles),) = chat.encode([huge], 128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ((all_ids, all_roles),) = chat.encode([short])
    assert (ids[:129].tolist(), roles[:129].tolist()) == (all_ids[:129].tolist(), all_roles[:129].tolist())
    assert peak < 2_000_000
