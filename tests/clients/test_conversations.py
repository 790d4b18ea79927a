"""A chat that its template can't take as it is gets transformers' prompt for the chat that is joined by hand."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import pytest
from template_harness import Refusal, prompt_of, reference_prompt, serving_template, source_of, try_post

Message = dict[str, Any]
UrlOf = Callable[[str], str]

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CUT = '{"city": "Llanfairpwllgwyngyllgogerychwyrndrobwll'


def system(text: str) -> Message:
    return {"role": "system", "content": text}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str | None, *calls: Message, **members: str) -> Message:
    return {"role": "assistant", "content": text, **({"tool_calls": list(calls)} if calls else {}), **members}


def call(arguments: Any, id: str = "abcdefghi") -> Message:
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def result(text: str, id: str = "abcdefghi") -> Message:
    return {"role": "tool", "content": text, "tool_call_id": id}


OSLO, ROME = call({"city": "Oslo"}), call({"city": "Rome"}, "bcdefghij")
RAIN, SUN = result("Rain."), result("Sun.", ROME["id"])
ASK, FIRST_TURN = user("Weather?"), [user("Hi."), assistant("Hello.")]
ONE_SYSTEM = ["gptoss", "smollm3", "deepseek_r1_distill", "qwen3_5_think", "mistral", "gemma3"]
ALTERNATING = ["mistral", "mistral_v3", "gemma3"]
# Each sample has its templates, the messages that are sent, and the messages that the template must get.
PLAIN_SAMPLES = {
    "two system messages": (
        ONE_SYSTEM,
        [system("Be brief."), system("Be kind."), ASK],
        [system("Be brief.\n\nBe kind."), ASK],
    ),
    "a developer message": (
        ONE_SYSTEM,
        [system("Be brief."), {"role": "developer", "content": "Be kind."}, ASK],
        [system("Be brief.\n\nBe kind."), ASK],
    ),
    "a system message in the middle": (
        ONE_SYSTEM,
        [system("Be brief."), *FIRST_TURN, system("Be kind."), ASK],
        [system("Be brief."), *FIRST_TURN, user("Be kind.\n\nWeather?")],
    ),
    "a system message at the end": (
        # Gemma 3's template renders this chat whole, with the message in the place of an answer.
        [name for name in ONE_SYSTEM if name != "gemma3"],
        [system("Be brief."), ASK, system("Be kind.")],
        [system("Be brief."), user("Weather?\n\nBe kind.")],
    ),
    "no place for a system message": (["mistral_v3"], [system("Be brief."), ASK], [user("Be brief.\n\nWeather?")]),
    "two user messages": (ALTERNATING, [user("Hi."), ASK], [user("Hi.\n\nWeather?")]),
    "two answers": (
        ALTERNATING,
        [*FIRST_TURN, assistant("Ask me."), ASK],
        [user("Hi."), assistant("Hello.\n\nAsk me."), ASK],
    ),
}
TOOL_SAMPLES = {
    "text after a result": (
        ["gptoss", "qwen3_5_think", "mistral_medium_3_5"],
        [ASK, assistant("", OSLO), RAIN, user("Hurry.")],
        [ASK, assistant("", OSLO), RAIN, user("Hurry.")],
    ),
    "a null content": (
        ["gptoss", "qwen3_5_think", "llama3_1", "mistral_medium_3_5"],
        [ASK, assistant(None, OSLO), RAIN],
        [ASK, assistant("", OSLO), RAIN],
    ),
    "reasoning and a remark": (
        ["gptoss"],
        [ASK, assistant("I'll look.", OSLO, reasoning_content="Hm."), RAIN],
        [ASK, assistant("Hm.\n\nI'll look.", OSLO), RAIN],
    ),
    "reasoning and a remark that are kept apart": (
        ["qwen3_5_think"],
        [ASK, assistant("I'll look.", OSLO, reasoning_content="Hm."), RAIN],
        [ASK, assistant("I'll look.", OSLO, reasoning_content="Hm."), RAIN],
    ),
    "reasoning and a remark before an answer": (
        ["gptoss", "llama3_1"],
        [ASK, assistant("I'll look.", OSLO, reasoning_content="Hm."), RAIN, assistant("Wet."), user("Thanks.")],
        [ASK, assistant("I'll look."), assistant("", OSLO), RAIN, assistant("Wet."), user("Thanks.")],
    ),
    "parallel calls": (
        ["gptoss", "llama3_1"],
        [ASK, assistant("", OSLO, ROME), RAIN, SUN],
        [ASK, assistant("", OSLO), RAIN, assistant("", ROME), SUN],
    ),
    "parallel calls whose results are swapped": (
        ["gptoss", "llama3_1"],
        [ASK, assistant("", OSLO, ROME), SUN, RAIN],
        [ASK, assistant("", OSLO), RAIN, assistant("", ROME), SUN],
    ),
    "a cut call": (
        ["gptoss", "llama3_1", "mistral_medium_3_5"],
        [ASK, assistant("", call(CUT)), result("Bad JSON.")],
        [ASK, assistant("", call(CUT)), result("Bad JSON.")],
    ),
    "a cut call where only an object can stand": (
        ["qwen3_5_think"],
        [ASK, assistant("", call(CUT)), result("Bad JSON.")],
        [ASK, assistant("", call({"INVALID_JSON": CUT})), result("Bad JSON.")],
    ),
}
SAMPLES = [
    pytest.param(name, sent, joined, extra, id=f"{label} on {name}")
    for samples, extra in [(PLAIN_SAMPLES, {}), (TOOL_SAMPLES, {"tools": TOOLS})]
    for label, (names, sent, joined) in samples.items()
    for name in names
]


@pytest.fixture(scope="module")
def url_of(tmp_path_factory: pytest.TempPathFactory) -> Iterator[UrlOf]:
    """Yields a function that starts one server for each published template."""
    with ExitStack() as servers:
        yield cache(
            lambda name: servers.enter_context(serving_template(source_of(name), tmp_path_factory.mktemp(name)))
        )


@pytest.mark.parametrize(("name", "sent", "joined", "extra"), SAMPLES)
def test_a_chat_is_joined_without_losing_text(
    name: str, sent: list[Message], joined: list[Message], extra: dict[str, Any], url_of: UrlOf
) -> None:
    wanted = reference_prompt(source_of(name), {"messages": joined, **extra})
    assert prompt_of(url_of(name), {"messages": sent, **extra}) == wanted


def test_a_tool_needs_no_description(url_of: UrlOf) -> None:
    bare = {"name": "weather", "parameters": PARAMETERS}
    sent, filled = (
        {"messages": [ASK], "tools": [{"type": "function", "function": function}]}
        for function in [bare, {**bare, "description": ""}]
    )
    assert reference_prompt(source_of("gptoss"), sent) is None
    assert prompt_of(url_of("gptoss"), sent) == reference_prompt(source_of("gptoss"), filled)


@pytest.mark.parametrize("name", ["gemma3", "mistral"])
def test_a_template_without_tools_gets_them_and_the_calls_as_text(name: str, url_of: UrlOf) -> None:
    example = '{"name": "function_name", "arguments": {"argument_name": "value"}}'
    instructions = (
        f"Be brief.\n\nYou can call these functions:\n<tools>\n{json.dumps(FUNCTION)}\n</tools>\n"
        f"To call one, write its name and arguments as JSON in this form:\n<tool_call>\n{example}\n</tool_call>\n"
        "Its result will come back between <tool_response> and </tool_response>."
    )
    joined = [
        system(instructions),
        ASK,
        assistant(f"I'll look.\n<tool_call>\n{json.dumps(OSLO['function'])}\n</tool_call>"),
        user("<tool_response>\nRain.\n</tool_response>\n\nHurry."),
    ]
    sent = [system("Be brief."), ASK, assistant("I'll look.", OSLO), RAIN, user("Hurry.")]
    wanted = reference_prompt(source_of(name), {"messages": joined})
    assert prompt_of(url_of(name), {"messages": sent, "tools": TOOLS}) == wanted


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("qwen3_8", {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}),
        ("mistral_medium_3_5", {"none": "none", "minimal": "high", "medium": "high", "high": "high", "max": "high"}),
        ("gptoss", {"low": "low", "high": "high"}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(
    name: str, nearest: dict[str, str], url_of: UrlOf
) -> None:
    got = {effort: prompt_of(url_of(name), {"messages": [ASK], "reasoning_effort": effort}) for effort in nearest}
    body = {"messages": [ASK]}
    assert got == {
        effort: reference_prompt(source_of(name), {**body, "reasoning_effort": known})
        for effort, known in nearest.items()
    }


def test_no_effort_switches_the_reasoning_off(url_of: UrlOf) -> None:
    wanted = reference_prompt(source_of("qwen3_8"), {"messages": [ASK], "enable_thinking": False})
    assert prompt_of(url_of("qwen3_8"), {"messages": [ASK], "reasoning_effort": "none"}) == wanted


@pytest.mark.parametrize(("name", "known"), [("qwen3_8", "xhigh"), ("mistral_medium_3_5", '"high"')])
def test_an_effort_on_no_scale_is_refused_with_those_that_are_known(name: str, known: str, url_of: UrlOf) -> None:
    refusal = prompt_of(url_of(name), {"messages": [ASK], "reasoning_effort": "ample"})
    assert isinstance(refusal, Refusal) and known in refusal.message


def test_a_message_that_the_template_drops_is_named(tmp_path: Path) -> None:
    template = "{% for m in messages if m.role != 'assistant' %}{{ m.content[:60] }}\n{% endfor %}"
    # The same text is in the prompt for another reason in the first chat, and only its beginning is in the second.
    chats = [
        ([user("Hi."), assistant("Hi."), ASK], "message 1, which has the role `assistant`"),
        ([user("Hi. " * 30)], "message 0, which has the role `user`"),
    ]
    with serving_template(template, tmp_path) as url:
        for messages, cause in chats:
            refusal = try_post(f"{url}/v1/chat/completions", {"messages": messages, "max_tokens": 1})
            assert isinstance(refusal, Refusal) and refusal.param == "messages" and cause in refusal.message


def test_a_system_message_stays_if_the_template_writes_it_only_into_a_final_user_message(tmp_path: Path) -> None:
    # Mistral NeMo's template does that, so it drops the message once a tool has answered.
    template = (
        "{{ tools|tojson if tools }}{% for m in messages if m.role != 'system' %}"
        "{% if m.role == 'user' and loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls|map(attribute='function')|list|tojson }}{% endif %}"
        "{{ m.content }}\n{% endfor %}"
    )
    with serving_template(template, tmp_path) as url:
        prompt = prompt_of(url, {"messages": [system("Be brief."), ASK, assistant("", OSLO), RAIN], "tools": TOOLS})
    joined = [user("Be brief.\n\nWeather?"), assistant("", OSLO), RAIN]
    assert prompt == reference_prompt(template, {"messages": joined, "tools": TOOLS})


# trl ships none of Kimi's templates, so this one has only the markers of their calls.
KIMI_LIKE = (
    "{{ tools|tojson if tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.{{ call.function.name }}:0<|tool_call_argument_begin|>"
    "{{ call.function.arguments|tojson }}<|tool_call_end|><|tool_calls_section_end|>{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize("name", ["glm4moe", "kimi"])
def test_tools_are_refused_if_their_calls_could_not_be_read(name: str, tmp_path: Path) -> None:
    template = KIMI_LIKE if name == "kimi" else source_of(name)
    chat, anthropic_tool = {"messages": [ASK], "max_tokens": 1}, {"name": "weather", "input_schema": PARAMETERS}
    bodies = {
        "chat/completions": {**chat, "tools": TOOLS},
        "responses": {"input": "Weather?", "tools": [{"type": "function", **FUNCTION}]},
        "messages": {**chat, "tools": [anthropic_tool]},
    }
    with serving_template(template, tmp_path) as url:
        for route, body in bodies.items():
            refusal = try_post(f"{url}/v1/{route}", body)
            assert isinstance(refusal, Refusal) and "`tools`" in refusal.message and "can't read" in refusal.message
        assert try_post(f"{url}/v1/chat/completions", {**chat, "tools": TOOLS, "tool_choice": "none"})["choices"]
        listing = {"messages": [ASK], "tools": TOOLS}
        assert prompt_of(url, listing) == reference_prompt(template, listing)
