"""OpenAI's SDK."""

import openai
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
