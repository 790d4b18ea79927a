"""A published template gives transformers' prompt, unless that prompt lacks a part of the chat."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

import pytest
from template_harness import (
    TEMPLATES,
    Refusal,
    post,
    prompt_of,
    reference_prompt,
    reference_tokenizer,
    serving_template,
    source_of,
)

# The files that end in `_training` are trl's own variants.
PUBLISHED = [*sorted(file.stem for file in TEMPLATES.glob("*.jinja") if "_training" not in file.stem), "smollm3"]
# These are the templates of the architectures in docs/models.md. A Qwen3 distillation has `deepseekv3_v2`.
LOADED = re.compile(r"(?!.*_vl)(deepseek_r1|deepseekv3_v2|gemma[34]|gptoss|llama|mistral|olmo|phi|qwen|smollm)")
# These properties reach the branches with which templates describe a schema.
PROPERTIES = {
    "q": {"type": "string", "description": " What's <é>?\n", "enum": ["a", "it's"], "default": "a"},
    "Limit": {"type": ["number", "null"], "minimum": 1e-7, "maximum": 2.0, "default": None, "nullable": True},
    "exact": {"type": "boolean", "description": "", "default": False},
    "tags": {"type": "array", "description": "Tags", "items": {"type": "string"}},
    "near": {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]},
    "either": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "list": {"type": "array"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["q"], "additionalProperties": False}
ARGUMENTS = {
    "q": "it's <é> Lisbon\n",
    "Limit": 1e-7,
    "exact": True,
    "tags": ["a", None],
    "near": {"x": 1},
    "either": None,
}
# Each message, call and tool has one of these words, which no template has. Templates may trim or escape other text.
WORDS = re.compile("Andes|Bergen|Cusco|Dakar|Eger|Fez|Graz|Hanoi|Izmir|Lisbon|ring_bell|spare_tool")
SPARE = {"name": "spare_tool", "description": "Finds <it>", "parameters": {"properties": {}}}
TOOL_LISTS = {
    "no tools": None,
    "a bare tool": [{"type": "function", "function": {"name": "spare_tool"}}],
    "two tools": [
        {"type": "function", "function": {"name": "f", "description": "Finds", "parameters": PARAMETERS}},
        {"type": "function", "function": SPARE},
    ],
}
SYSTEM = {"role": "system", "content": "Be brief on the Andes."}
LATER_SYSTEM = {"role": "system", "content": "Think of Bergen."}
USER = {"role": "user", "content": " Is 1 < 2 & 'é' a {{ letter }} in Cusco?\n"}
LATER_USER = {"role": "user", "content": "And in Dakar?"}
ANSWER = {"role": "assistant", "content": "Yes, as in Eger."}
THOUGHT_OUT = {"role": "assistant", "content": "<think>\nIt is.\n</think>\n\nYes, as in Eger "}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
EMPTY_CALL = {"id": "bcdefghij", "type": "function", "function": {"name": "ring_bell", "arguments": {}}}
CALLER = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "Fez", "tool_call_id": CALL["id"]}
LATER_RESULT = {"role": "tool", "content": '{"a": "Graz"}', "tool_call_id": EMPTY_CALL["id"]}
CLOSED = {"add_generation_prompt": False}


def chat(*messages: dict[str, Any], **variables: Any) -> dict[str, Any]:
    return {"messages": list(messages), "chat_template_kwargs": variables}


PLAIN_CHATS = {
    "thinking on": chat(USER, enable_thinking=True, thinking=True),
    "thinking off": chat(SYSTEM, USER, enable_thinking=False, thinking=False),
    "high effort": chat(USER, reasoning_effort="high"),
    "reasoning_content": chat(USER, {**ANSWER, "reasoning_content": "Hm."}) | CLOSED,
    "reasoning": chat(USER, {**ANSWER, "reasoning": "Hm."}) | CLOSED,
    "continued": chat(USER, {**ANSWER, "content": "In Eger it is "}) | CLOSED | {"continue_final_message": True},
    "two systems": chat(SYSTEM, LATER_SYSTEM, USER),
    "a later system": chat(SYSTEM, USER, ANSWER, LATER_SYSTEM, LATER_USER),
    "two users": chat(USER, LATER_USER),
}
# These are tried with each list of tools.
CHATS = {
    "one turn": chat(USER),
    "three turns": chat(SYSTEM, USER, THOUGHT_OUT, LATER_USER),
    "a call": chat(USER, CALLER, RESULT),
    "an old call": chat(SYSTEM, USER, {**CALLER, "reasoning_content": "Hm."}, RESULT, ANSWER, LATER_USER),
    "two calls": chat(
        USER, {**CALLER, "content": "Try Hanoi.", "tool_calls": [CALL, EMPTY_CALL]}, RESULT, LATER_RESULT
    ),
}
# These are tried only with tools.
AGENT_CHATS = {
    "text after a result": chat(USER, CALLER, RESULT, LATER_USER),
    "an answered remark": chat(USER, {**CALLER, "content": "Try Izmir."}, RESULT, ANSWER, LATER_USER),
}
BODIES = {
    **PLAIN_CHATS,
    **{
        f"{name} with {listed}": body | ({"tools": tools} if tools else {})
        for (name, body), (listed, tools) in itertools.product(CHATS.items(), TOOL_LISTS.items())
        if listed != "a bare tool" or name in {"one turn", "a call"}
    },
    **{name: body | {"tools": TOOL_LISTS["two tools"]} for name, body in AGENT_CHATS.items()},
}

# A revision differs little from another template, so it gets only these chats, which saves time.
REVISION = re.compile(r"(?!mistral_v|deepseekv3_v[235]|gemma4_v10).*_v\d+")
REVISION_LABELS = ["thinking on", "three turns with no tools", "an old call with two tools", "two calls with two tools"]


def is_whole(prompt: str | None, body: dict[str, Any]) -> bool:
    return prompt is not None and set(WORDS.findall(json.dumps(body))) <= set(WORDS.findall(prompt))


def fault_of(got: str | Refusal, template: str, body: dict[str, Any], must_render: bool) -> str | None:
    wanted = reference_prompt(template, body)
    if is_whole(wanted, body):
        return None if got == wanted else f"{got!r} is not {wanted!r}"
    if isinstance(got, Refusal):
        # An effort in `chat_template_kwargs` goes to the template as it is, and the template may refuse it.
        may_refuse = not must_render or "reasoning_effort" in body["chat_template_kwargs"]
        return None if may_refuse and re.search(r"chat template: \S", got.message) else repr(got)
    if not is_whole(got, body):
        return f"{got!r} lacks a part"
    texts = WORDS.findall(json.dumps([message["content"] for message in body["messages"]]))
    return None if [word for word in WORDS.findall(got) if word in texts] == texts else f"{got!r} is out of order"


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_renders_a_whole_chat_or_refuses_it(name: str, tmp_path: Path) -> None:
    template, must_render = source_of(name), bool(LOADED.match(name))
    bodies = {label: BODIES[label] for label in REVISION_LABELS} if REVISION.fullmatch(name) else BODIES
    with serving_template(template, tmp_path) as url:
        prompts = {label: prompt_of(url, body) for label, body in bodies.items()}
        if isinstance(prompt := prompts["three turns with no tools"], str):
            tokens = post(f"{url}/tokenize", CHATS["three turns"])["tokens"]
            assert tokens == reference_tokenizer()(prompt, add_special_tokens=False).input_ids
    faults = {label: fault_of(prompts[label], template, body, must_render) for label, body in bodies.items()}
    assert not any(faults.values()), "\n".join(f"{label}: {fault}" for label, fault in faults.items() if fault)
