"""Candidates' likelihoods and entropies against transformers, on tiny checkpoints and on a real model."""

from collections.abc import Iterator
from typing import Any

import pytest
import requests
import torch
from conftest import MODEL, serving
from test_oracles import CASES, FAMILIES, NATS, load
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

PAGE_TOKENS = 16


@pytest.fixture(scope="module")
def url() -> Iterator[str]:
    with serving(MODEL) as address:
        yield address


def post(url: str, path: str, **body: Any) -> dict[str, Any]:
    reply = requests.post(url + path, json=body, timeout=120)
    assert reply.ok, reply.text
    return reply.json()


def deciding_rows(model: Any, vocabulary: int, context: list[int], tokens: list[int]) -> torch.Tensor:
    """Returns the row of logprobs that predicts each of `tokens`."""
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([context + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
    return logits[:, :vocabulary].double().log_softmax(-1)


def token_logprobs(model: Any, vocabulary: int, context: list[int], candidates: list[list[int]]) -> list[torch.Tensor]:
    return [deciding_rows(model, vocabulary, context, own)[range(len(own)), own] for own in candidates]


def entropies(rows: torch.Tensor) -> torch.Tensor:
    return -(rows.exp() * rows).sum(-1)


def gap(served: Any, wanted: torch.Tensor) -> float:
    served = torch.as_tensor(served, dtype=torch.float64)
    assert served.shape == wanted.shape
    return (served - wanted).abs().max().item()


def check_candidates(reply: dict[str, Any], candidates: list[list[int]], wanted: list[torch.Tensor]) -> None:
    assert [entry["token_ids"] for entry in reply["data"]] == candidates
    for entry, logprobs in zip(reply["data"], wanted, strict=True):
        assert gap(entry["token_logprobs"], logprobs) < NATS
    sums = torch.stack([logprobs.sum() for logprobs in wanted])
    assert gap([entry["logprob"] for entry in reply["data"]], sums) < NATS
    assert gap([entry["probability"] for entry in reply["data"]], sums.softmax(0)) < NATS


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_candidates_and_entropies_of_a_dense_an_expert_and_a_recurrent_model(name: str) -> None:
    model = load(name)
    vocabulary = PreTrainedTokenizerFast(tokenizer_file=str(FAMILIES / name / "tokenizer.json")).vocab_size
    context = CASES[name]["token_ids"][: PAGE_TOKENS + 5]
    candidates = [[40, 41, 42], [40], [40, 43, 44], [50, 41, 42, 45], [60, 61]]
    sampling = {"max_tokens": 12, "seed": 1, "temperature": 0.6, "ignore_eos": True, "logprobs_mode": "processed"}
    with serving(str(FAMILIES / name)) as url:
        reply = post(url, "/v1/likelihoods", prompt=context, candidates=candidates)
        completion = post(
            url,
            "/v1/completions",
            prompt=context,
            echo=True,
            logprobs=0,
            return_entropy=True,
            top_k=-1,
            top_p=1,
            **sampling,
        )

    wanted = token_logprobs(model, vocabulary, context, candidates)
    check_candidates(reply, candidates, wanted)
    # A candidate that lost the context's partial page, or that saw another candidate's token, could not have passed.
    for wrong_context in (context[:PAGE_TOKENS], context + candidates[-1][:1]):
        wrong = token_logprobs(model, vocabulary, wrong_context, candidates[:1])
        assert gap(wrong[0][1:], wanted[0][1:]) > 10 * NATS

    logprobs = completion["choices"][0]["logprobs"]
    tokens = logprobs["token_ids"]
    raw = deciding_rows(model, vocabulary, tokens[:1], tokens[1:])
    rows = raw.clone()
    rows[len(context) - 1 :] = (raw[len(context) - 1 :] / sampling["temperature"]).log_softmax(-1)
    assert gap(logprobs["entropies"][1:], entropies(rows)) < NATS
    # Nor could an entropy without the temperature, of the row before, or of only the top 20.
    for wrong_rows in (raw, rows.roll(1, 0), rows.topk(20).values):
        assert gap(entropies(wrong_rows), entropies(rows)) > 10 * NATS


def test_candidates_of_a_real_model(url: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    vocabulary = len(tokenizer)

    # The prompt's last space merges with each candidate's first word.
    prompt = "The capital of France is "
    texts = ["Paris", "Paris, of course", "a croissant"]
    context = tokenizer.encode(prompt.rstrip())
    candidates = [tokenizer.encode(prompt + text)[len(context) :] for text in texts]
    wanted = token_logprobs(model, vocabulary, context, candidates)
    check_candidates(post(url, "/v1/likelihoods", prompt=prompt, candidates=texts), candidates, wanted)
    apart = token_logprobs(model, vocabulary, tokenizer.encode(prompt), [tokenizer.encode(texts[0])])
    assert abs(apart[0].sum() - wanted[0].sum()) > 1, "tokenizing the two apart would show"

    messages = [{"role": "user", "content": "Is the sea salty? Answer in a few words."}]
    texts = ["Yes", "Yes, it is.", "No"]
    context = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    candidates = [tokenizer.encode(text + "<|im_end|>") for text in texts]
    wanted = token_logprobs(model, vocabulary, context, candidates)
    reply = post(url, "/v1/likelihoods", messages=messages, candidates=texts)
    check_candidates(reply, candidates, wanted)
    total = torch.stack([logprobs.sum() for logprobs in wanted]).logsumexp(0)
    assert gap(torch.tensor(reply["total_probability"], dtype=torch.float64).log(), total) < NATS
    assert wanted[0][-1] < -0.1, "leaving out the end of the turn would show"
