"""The SDKs for Responses and Messages, and the agent libraries on top of them."""

import itertools
import json
import shutil
from collections.abc import Iterator
from typing import Any, Literal

import agents
import anthropic
import numpy
import openai
import pydantic
import pydantic_ai
import pytest
import safetensors.numpy
from conftest import FIXTURES, MODEL, serving

KEY = "sesame"
FIRST_FREE_ID, END_ID, WIDTH = 267, 2, 320
ARGUMENTS = {"city": "Paris", "reason": "The user is going there and asked what to wear."}
CALLING = [
    *["<ask>", "<think>", "Look it up.", "</think>", "<tool_call>", '\n{"name": "weather", "arguments": '],
    *['{"city": "Paris", "reason": "The user', " is going there", " and asked", ' what to wear."}', "}\n"],
    "</tool_call>",
]
ANSWERING = ["<told>", "It is", " sunny."]
# The model answers only if its reasoning, its call and the call's result all came back.
TEMPLATE = """{{ tools | tojson }}{% for message in messages %}{{ message.content or '' }}
{% for call in message.tool_calls or [] %}<tool_call>
{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
</tool_call>{% endfor %}{% endfor %}
{% set turn = messages[-2] if messages | length > 1 else {} %}
{{ '<told>' if messages[-1].content == 'Sunny in Paris' and 'it up' in turn.reasoning_content
   and turn.tool_calls[0].id == messages[-1].tool_call_id and turn.tool_calls[0].function.arguments.city == 'Paris'
   else '<ask>' }}"""


def weather(city: str, reason: str) -> str:
    """Tells the weather."""
    return f"Sunny in {city}"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """No model that is small enough for a test calls a tool every time, so this one follows a script."""
    folder, source = tmp_path_factory.mktemp("scripted"), FIXTURES / "families" / "qwen3"
    ids = {text: FIRST_FREE_ID + index for index, text in enumerate(CALLING + ANSWERING)}
    head = numpy.zeros((WIDTH, WIDTH), "float32")
    head[END_ID] = 1
    for script in (CALLING, ANSWERING):
        for text, following in itertools.pairwise(script):
            head[ids[following], ids[text]] = 3
    tensors = {"lm_head": head, "model.embed_tokens": numpy.eye(WIDTH, dtype="float32")}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}"] = numpy.ones(WIDTH, "float32")
    for name in [*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = numpy.zeros((WIDTH, WIDTH), "float32")
    safetensors.numpy.save_file(
        {f"{name}.weight": value for name, value in tensors.items()}, folder / "model.safetensors"
    )
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], WIDTH)
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 5, "eos_token_id": END_ID} | sizes
    added = {id: {"content": text, "special": False, "normalized": False} for text, id in ids.items()}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"added_tokens_decoder": added, "chat_template": TEMPLATE})
    )
    shutil.copy(source / "tokenizer.json", folder)
    with serving(str(folder), "--served-model-name", "scripted", "--api-key", KEY, "--speculation", "off") as url:
        yield url


@pytest.fixture(autouse=True)
def settings(scripted: str, monkeypatch: pytest.MonkeyPatch) -> None:
    for provider, path in [("OPENAI", "/v1"), ("ANTHROPIC", "")]:
        monkeypatch.setenv(f"{provider}_BASE_URL", scripted + path)
        monkeypatch.setenv(f"{provider}_API_KEY", KEY)
    # Its traces would go to OpenAI.
    agents.set_tracing_disabled(True)


def test_openai_agents_runs_a_tool_loop() -> None:
    agent = agents.Agent(name="guide", instructions="Help.", model="scripted", tools=[agents.function_tool(weather)])
    assert agents.Runner.run_sync(agent, "Paris?").final_output == "It is sunny."


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai_runs_a_tool_loop(provider: str) -> None:
    agent = pydantic_ai.Agent(f"{provider}:scripted", tools=[weather])
    assert agent.run_sync("Paris?").output == agent.run_stream_sync("Paris?").get_output() == "It is sunny."


def test_a_response_streams_its_call_and_is_continued_by_its_id() -> None:
    client = openai.OpenAI(_strict_response_validation=True)
    request = {"model": "scripted", "tools": [{"type": "function", "name": "weather", "parameters": {}}]}
    with client.responses.stream(**request, input="Paris?") as stream:
        events, first = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    parts = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    reasoning, call = first.output
    assert len(parts) > 1 and json.loads("".join(parts)) == json.loads(call.arguments) == ARGUMENTS
    assert (reasoning.content[0].text, first.usage.output_tokens_details.reasoning_tokens) == ("Look it up.", 1)
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sunny in Paris"}]
    assert client.responses.create(**request, input=result, previous_response_id=first.id).output_text == "It is sunny."
    assert client.responses.retrieve(first.id).output[1].call_id == call.call_id
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.create(**request, input=result, previous_response_id=first.id)
    hosted = {"model": "scripted", "input": "a", "tools": [{"type": "web_search"}]}
    assert client.responses.create(**hosted).tools == []
    with pytest.raises(openai.BadRequestError, match="web_search"):
        client.responses.create(**hosted, tool_choice="required")


def test_a_message_streams_its_blocks_and_takes_them_back() -> None:
    client, messages = anthropic.Anthropic(_strict_response_validation=True), [{"role": "user", "content": "Paris?"}]
    request = {"model": "scripted", "tools": [{"name": "weather", "input_schema": {"type": "object"}}]}
    with client.messages.stream(**request, max_tokens=50, messages=messages) as stream:
        first = stream.get_final_message()
    thinking, call = first.content
    assert (first.stop_reason, thinking.thinking, call.input) == ("tool_use", "Look it up.", ARGUMENTS)
    prompt_tokens = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert client.messages.count_tokens(**request, messages=messages).input_tokens == prompt_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sunny in Paris"}]}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.messages.create(**request, max_tokens=50, messages=messages, stop_sequences=["ny"])
    assert (second.content[0].text, second.stop_reason, second.stop_sequence) == ("It is sun", "stop_sequence", "ny")


def test_anthropics_errors_have_its_shape() -> None:
    request = {"model": "scripted", "max_tokens": 5, "messages": [{"role": "user", "content": "a"}]}
    image = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "a.png"}}]}]
    for key, changes, kind, cause in [
        ("wrong", {}, "authentication_error", "not valid"),
        (KEY, {"model": "other"}, "not_found_error", "other"),
        (KEY, {"messages": image}, "invalid_request_error", "messages[0].content[0].source.url"),
        (KEY, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "invalid_request_error", "web_search"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as refusal:
            anthropic.Anthropic(api_key=key).messages.create(**request | changes)
        body = refusal.value.body
        assert (body["type"], body["error"]["type"]) == ("error", kind) and cause in body["error"]["message"]
        assert refusal.value.request_id


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]
    capital: bool


def test_both_sdks_parse_structured_output_of_a_real_model(url: str) -> None:
    seeded: dict[str, Any] = {"model": MODEL, "extra_body": {"seed": 1}}
    response = openai.OpenAI(base_url=f"{url}/v1").responses.parse(**seeded, input="A city?", text_format=City)
    question = [{"role": "user", "content": "A city?"}]
    message = anthropic.Anthropic(base_url=url).messages.parse(
        **seeded, max_tokens=99, messages=question, output_format=City
    )
    assert isinstance(response.output_parsed, City) and isinstance(message.parsed_output, City)
