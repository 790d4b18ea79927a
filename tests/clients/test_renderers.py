"""The token-in, token-out client of prime-rl and verifiers."""

import asyncio
import math

import openai
import transformers
from conftest import MODEL
from renderers import create_renderer
from renderers.client import generate


def test_a_rollout_has_its_ids_logprobs_and_mask(url: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "min_p": 0, "seed": 3, "max_tokens": 200}
    rollout = asyncio.run(
        generate(
            client=openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none"),
            renderer=create_renderer(tokenizer),
            messages=messages,
            model=MODEL,
            sampling_params={**sampling, "return_token_ids": True},
            cache_salt="policy-1",
        )
    )
    assert rollout["finish_reason"] == "stop" and rollout["completion_ids"][-1] == tokenizer.eos_token_id
    rows = list(zip(rollout["completion_ids"], rollout["completion_logprobs"], rollout["sampling_mask"], strict=True))
    assert all(token in mask and (logprob == 0) == (len(mask) == 1) for token, logprob, mask in rows)
    assert any(0 < math.exp(logprob) < 1 for _, logprob, _ in rows)

    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(
        model=MODEL, messages=messages, logprobs=True, extra_body={**sampling, "logprobs_mode": "processed"}
    )
    assert rollout["content"] == chat.choices[0].message.content
    assert rollout["completion_logprobs"][:-1] == [entry.logprob for entry in chat.choices[0].logprobs.content]
