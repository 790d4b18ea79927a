"""OpenAI's SDK."""

from typing import Literal

import openai
import pydantic
import pytest
from conftest import MODEL

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 12}


@pytest.fixture
def client(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize("seed", range(6))
def test_the_stream_helper_rebuilds_the_whole_reply(client: openai.OpenAI, seed: int) -> None:
    request = {**CHAT, "n": 3, "seed": seed, "stop": ["The end", "I am"], "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        rebuilt = stream.current_completion_snapshot
    assert rebuilt.usage.completion_tokens == whole.usage.completion_tokens
    for streamed, choice in zip(rebuilt.choices, whole.choices, strict=True):
        assert (streamed.message.role, streamed.finish_reason) == ("assistant", choice.finish_reason)
        entries = streamed.logprobs.content or []
        assert [entry.model_dump() for entry in entries] == [entry.model_dump() for entry in choice.logprobs.content]
        assert "".join(entry.token for entry in entries) == streamed.message.content == choice.message.content


def test_echo_scores_a_prompt_without_generating(client: openai.OpenAI) -> None:
    reply = client.completions.create(model=MODEL, prompt="The sky is blue", echo=True, logprobs=0, max_tokens=0)
    logprobs = reply.choices[0].logprobs
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("The sky is blue", 0)
    assert (logprobs.tokens, logprobs.text_offset) == (["The", " sky", " is", " blue"], [0, 3, 7, 10])
    assert logprobs.token_logprobs[0] is None and all(-20 < value < 0 for value in logprobs.token_logprobs[1:])


def test_models_and_errors(client: openai.OpenAI) -> None:
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**{**CHAT, "model": "other"})
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model=MODEL, prompt="word " * 9000)
    assert refusal.value.code == "context_length_exceeded"


class City(pydantic.BaseModel):
    """Look up a city."""

    name: Literal["Paris", "Rome", "São Paulo"]
    capital: bool


SEEDED = {**CHAT, "max_tokens": 120, "seed": 1, "logprobs": True}


def test_parse_gives_the_model_and_its_stream_gives_the_same(client: openai.OpenAI) -> None:
    whole = client.chat.completions.parse(**SEEDED, response_format=City).choices[0]
    assert isinstance(whole.message.parsed, City)
    assert "".join(entry.token for entry in whole.logprobs.content) == whole.message.content
    with client.chat.completions.stream(**SEEDED, response_format=City) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.message.parsed


def test_a_tool_round_trip(client: openai.OpenAI) -> None:
    request = {**SEEDED, "tools": [openai.pydantic_function_tool(City)]}
    forced = {**request, "tool_choice": "required", "parallel_tool_calls": False}
    choice = client.chat.completions.parse(**forced).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "City")
    assert isinstance(call.function.parsed_arguments, City)
    assert call.function.arguments in b"".join(bytes(entry["bytes"]) for entry in choice.logprobs.other).decode()
    with client.chat.completions.stream(**forced) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.id, streamed.function.parsed_arguments) == (call.id, call.function.parsed_arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "It has 7 bridges."}
    history = {**request, "messages": [*CHAT["messages"], choice.message, result], "max_tokens": 4}
    answer = client.chat.completions.create(**history, extra_body={"prompt_logprobs": 0})
    prompt = "".join(next(iter(row.values()))["decoded_token"] for row in answer.prompt_logprobs[1:])
    assert '{"name": "City", "arguments": {"name": "' in prompt and "<tool_response>\nIt has 7 bridges." in prompt
