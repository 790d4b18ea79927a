"""`generate`, `chat` and `request`, against the server."""

import base64
import dataclasses
import io
import json
import logging
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import requests
import verirow._engine
from conftest import FIXTURES, serving
from verirow import LLM, RequestError, SamplingParams, TokensPrompt

MODEL = str(FIXTURES / "families" / "qwen3")
PROMPTS = ["The sky is", "Grass is green, and", "a"]
CHAT = [{"role": "user", "content": "Name a city."}]


@pytest.fixture(scope="module")
def llm() -> Iterator[LLM]:
    with LLM(MODEL, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def post() -> Iterator[Any]:
    with serving(MODEL, "--threads", "2", "--max-batch-tokens", "7") as url:

        def send(path: str, **body: Any) -> Any:
            reply = requests.post(url + path, json=body, timeout=60)
            assert reply.ok, reply.text
            return reply.json()

        yield send


def test_generate_has_the_servers_bits(llm: LLM, post: Any) -> None:
    fields = {"n": 2, "seed": 7, "top_k": 40, "logprobs": 3, "prompt_logprobs": 2, "return_entropy": True}
    outputs = llm.generate(PROMPTS, SamplingParams(**fields))
    assert [output.prompt for output in outputs] == PROMPTS
    for output in outputs:
        reply = post("/v1/completions", prompt=output.prompt, return_token_ids=True, **fields)
        assert output.system_fingerprint == llm.fingerprint == reply["system_fingerprint"]
        assert output.prompt_token_ids == reply["choices"][0]["prompt_token_ids"]
        assert output.prompt_logprobs[0] is None
        for own, served in zip(output.prompt_logprobs[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True):
            found = [(str(token), entry.logprob, entry.rank, entry.decoded_token) for token, entry in own.items()]
            assert found == [(key, one["logprob"], one["rank"], one["decoded_token"]) for key, one in served.items()]
        for completion, choice in zip(output.outputs, reply["choices"], strict=True):
            for name in ["index", "text", "token_ids", "finish_reason", "stop_reason", "seed"]:
                assert getattr(completion, name) == choice[name], name
            served = choice["logprobs"]
            assert completion.logprob_arrays.logprobs.tolist() == served["token_logprobs"]
            assert completion.logprob_arrays.entropies.tolist() == served["entropies"]
            assert completion.cumulative_logprob == pytest.approx(sum(served["token_logprobs"]), rel=1e-12)
            own_top = [[entry.logprob for entry in position.values()] for position in completion.logprobs]
            assert own_top == [list(position.values()) for position in served["top_logprobs"]]


def test_chat_and_request_have_the_servers_bits(llm: LLM, post: Any) -> None:
    body = {"messages": CHAT, "seed": 3, "max_tokens": 8, "logprobs": True, "return_token_ids": True}
    reply = post("/v1/chat/completions", **body)
    assert llm.request("/v1/chat/completions", body)["choices"] == reply["choices"]
    first, second = llm.chat([CHAT, CHAT], SamplingParams(seed=3, max_tokens=8))
    assert first.prompt == "<s>user: Name a city.<|eot|>"
    assert first.prompt_token_ids == reply["prompt_token_ids"]
    assert first.outputs[0].token_ids == second.outputs[0].token_ids == reply["choices"][0]["token_ids"]


def test_likelihoods_have_the_servers_bits(llm: LLM, post: Any) -> None:
    greedy = llm.generate("a", SamplingParams(temperature=0, max_tokens=2, ignore_eos=True))[0]
    ids = greedy.outputs[0].token_ids
    lists = [[ids, [ids[0], (ids[1] + 1) % 256]], ["Rome", "Oslo, I think"]]
    results = llm.likelihoods([TokensPrompt(prompt_token_ids=greedy.prompt_token_ids), CHAT], lists)
    assert results[0].is_greedy.tolist() == [True, False]
    prompts = [{"prompt": greedy.prompt_token_ids}, {"messages": CHAT}]
    for result, prompt, candidates in zip(results, prompts, lists, strict=True):
        reply = post("/v1/likelihoods", candidates=candidates, **prompt)
        assert result.total_probability == reply["total_probability"]
        for index, entry in enumerate(reply["data"]):
            assert result.logprobs[index] == entry["logprob"]
            assert result.probabilities[index] == entry["probability"]
            assert result.token_ids[index].tolist() == entry["token_ids"]
            assert result.token_logprobs[index].tolist() == entry["token_logprobs"]
    assert llm.likelihoods(CHAT, lists[1]).logprobs.tolist() == results[1].logprobs.tolist()


def test_decide_gives_the_servers_answers(llm: LLM, post: Any) -> None:
    questions = [{"type": "predicate", "instructions": "Wet?"}]
    served = [post("/v1/decisions", input=text, questions=questions)["answers"] for text in ["Rain.", "Sun."]]
    assert [reply["answers"] for reply in llm.decide(["Rain.", "Sun."], questions)] == served
    assert llm.decide("Sun.", questions)["answers"] == served[1]


def test_arrays_are_padded_and_match_the_named_ids(llm: LLM, post: Any) -> None:
    narrow = SamplingParams(max_tokens=3, top_k=2, logprobs=4, logprobs_mode="processed", ignore_eos=True)
    [completion] = llm.generate("a", narrow)[0].outputs
    arrays = completion.logprob_arrays
    assert arrays.top_logprobs.dtype == np.float32 and arrays.top_token_ids.shape == (3, 4)
    assert (arrays.top_token_ids[:, 2:] == -1).all() and np.isneginf(arrays.top_logprobs[:, 2:]).all()
    assert [len(position) for position in completion.logprobs] == [2, 2, 2]

    best = int(arrays.top_token_ids[0, 0])
    named = llm.generate("a", SamplingParams(max_tokens=1, logprob_token_ids=[9, best]))[0].outputs[0]
    assert named.logprob_arrays.named_logprobs.shape == (1, 2) and named.logprobs[0][best].rank == 1

    rows = np.array([[7, 2], [8, -1]])
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0, prompt_logprob_token_ids=rows, prompt_logprob_start=1)
    [output] = llm.generate(np.array([5, 6, 7, 8]), scoring)
    fields = {"max_tokens": 0, "prompt_logprob_token_ids": rows.tolist(), "prompt_logprob_start": 1}
    served = post("/inference/v1/generate", token_ids=[5, 6, 7, 8], sampling_params=fields)["prompt_token_id_logprobs"]
    assert np.array_equal(output.prompt_token_id_logprobs, np.load(io.BytesIO(base64.b64decode(served))))
    assert output.prompt_logprobs[:2] == [None, None]
    assert output.prompt_logprobs[2][7].logprob == output.prompt_token_id_logprobs[0, 0]


def test_outputs_survive_pickling_with_their_texts(llm: LLM) -> None:
    [output] = llm.generate("a b", SamplingParams(logprobs=2, prompt_logprobs=2))
    copy = pickle.loads(pickle.dumps(output))
    assert copy.outputs[0].logprobs == output.outputs[0].logprobs and copy.prompt_logprobs == output.prompt_logprobs
    assert all(entry.decoded_token is not None for entry in copy.outputs[0].logprobs[0].values())


def test_outputs_and_parameters_convert_to_dicts(llm: LLM) -> None:
    params = SamplingParams(n=2, best_of=2, logprobs=1, prompt_logprobs=1)
    assert SamplingParams(**vars(params)) == params
    with pytest.raises(AttributeError, match="max_token"):
        params.max_token = 1
    [output] = llm.generate("a b", params)
    plain = json.loads(json.dumps(dataclasses.asdict(output)))
    assert plain["metrics"] is None and plain["prompt_token_ids"] == output.prompt_token_id_array.tolist()
    assert len(plain["prompt_logprobs"]) == len(plain["prompt_token_ids"])
    reply = plain["outputs"][1]
    assert reply["token_ids"] == output.outputs[1].token_id_array.tolist()
    assert reply["logprobs"][0][str(reply["token_ids"][0])]["logprob"] == output.outputs[1].logprob_arrays.logprobs[0]


def test_ids_may_be_ranges_and_sets(llm: LLM) -> None:
    params = SamplingParams(allowed_token_ids=range(9, 10), stop_token_ids={9}, logprob_token_ids={10, 9})
    [output] = llm.generate({"prompt_token_ids": range(5, 8)}, params)
    [reply] = output.outputs
    assert output.prompt_token_ids == [5, 6, 7] and reply.token_ids == [9] and reply.stop_reason == 9
    assert reply.logprob_arrays.named_token_ids.tolist() == [9, 10]


def test_none_in_tokenization_kwargs_is_left_out(llm: LLM) -> None:
    params = SamplingParams(max_tokens=1, truncate_prompt_tokens=2)
    for call, prompt in [(llm.generate, "Grass is green"), (llm.chat, CHAT)]:
        [output] = call(prompt, params, tokenization_kwargs={"truncate_prompt_tokens": None})
        assert len(output.prompt_token_ids) == 2


def test_the_tokenizer_takes_the_calls_of_transformers(llm: LLM) -> None:
    tokenizer = llm.get_tokenizer()
    assert tokenizer("a b").input_ids == tokenizer.encode("a b")
    batch = tokenizer(PROMPTS, add_special_tokens=False, padding=False)
    assert tokenizer.batch_decode(batch["input_ids"]) == PROMPTS
    assert batch.attention_mask == [[1] * len(ids) for ids in batch.input_ids]
    assert tokenizer.convert_tokens_to_ids(["<s>", "<|eot|>"]) == [1, 3]
    assert tokenizer.apply_chat_template(conversation=CHAT, tokenize=False) == "<s>user: Name a city.<|eot|>"


def test_resetting_the_prefix_cache_empties_it(llm: LLM) -> None:
    def cached_tokens() -> int:
        return llm.generate([7] * 100, SamplingParams(max_tokens=1))[0].num_cached_tokens

    cached_tokens()
    assert cached_tokens() > 0
    assert llm.reset_prefix_cache() and cached_tokens() == 0


def test_vllms_generation_config_ignores_the_models_defaults(llm: LLM, tmp_path: Path) -> None:
    def replies(model: LLM) -> tuple[list[int], str]:
        reply = model.request("/v1/completions", {"prompt": "a", "seed": 1, "logit_bias": {"80": 2}})
        return model.generate("a")[0].outputs[0].token_ids, reply["choices"][0]["text"]

    folder = shutil.copytree(MODEL, tmp_path / "model")
    settings = {"eos_token_id": [2, 3], "top_k": 1, "stop_strings": list("abcdefghijklmnopqrstuvwxyz")}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    options = {"generation_config": "vllm", "max_model_len": "auto", "tokenizer": f"{folder}/", "max_loras": None}
    with LLM(folder, threads=1, **options) as neutral, LLM(MODEL, threads=1) as plain, LLM(folder, threads=1) as own:
        assert replies(neutral) == replies(plain) != replies(own)
        assert neutral.max_model_len == llm.max_model_len


def test_the_engines_seed_makes_draws_repeatable_and_distinct() -> None:
    def draws(seed: int) -> list[tuple[int, ...]]:
        params = SamplingParams(temperature=2, ignore_eos=True)
        with LLM(MODEL, threads=1, seed=seed) as llm:
            replies = [output.outputs[0] for _ in range(2) for output in llm.generate(["a", "a"], params)]
            params.seed = replies[-1].seed
            assert llm.generate("a", params)[0].outputs[0].token_ids == replies[-1].token_ids
        return [tuple(reply.token_ids) for reply in replies]

    first = draws(0)
    assert draws(0) == first
    assert len({*first, *draws(1)}) == 8


def test_a_small_window_keeps_the_order_and_refuses_before_any_work(llm: LLM, monkeypatch: pytest.MonkeyPatch) -> None:
    prompts = [f"Number {number}" for number in range(12)]
    params = [SamplingParams(seed=1, max_tokens=12 - number, ignore_eos=True) for number in range(12)]
    wanted = [output.outputs[0].token_ids for output in llm.generate(prompts, params)]
    monkeypatch.setattr(verirow._engine, "WINDOW_SLOTS", 3)
    assert [output.outputs[0].token_ids for output in llm.generate(prompts, params)] == wanted

    with pytest.raises(RequestError, match="^Item 12: ") as refusal:
        llm.generate([*prompts, "x" * 300], use_tqdm=lambda **_: pytest.fail("the work began"))
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.index, error.status, error.param, error.code) == (12, 400, "prompt", "context_length_exceeded")
    assert llm.generate(prompts[0], params[0])[0].outputs[0].token_ids == wanted[0]


@pytest.mark.parametrize(
    ("param", "call"),
    [
        ("top_p", lambda llm: llm.generate("a", SamplingParams(top_p=3))),
        ("temperature", lambda llm: llm.generate("a", SamplingParams(temperature=float("nan")))),
        ("sampling_params", lambda llm: llm.generate(["a", "b"], [SamplingParams()])),
        ("prompt_embeds", lambda llm: llm.generate({"prompt": "a", "prompt_embeds": [[1.0]]})),
        ("prompts", lambda llm: llm.generate([["a", "b"]])),
        ("prompts", lambda llm: llm.generate(b"abc")),
        ("prompts", lambda llm: llm.generate([memoryview(b"abc")])),
        ("prompts", lambda llm: llm.generate({5, 6})),
        ("best_of", lambda llm: llm.generate("a", SamplingParams(best_of=2))),
        ("logit_bias", lambda llm: llm.generate("a", SamplingParams(logit_bias={5: float("-inf")}))),
        ("logprobs", lambda llm: llm.chat(CHAT, SamplingParams(logprobs=-2))),
        ("padding", lambda llm: llm.get_tokenizer()(["a"], padding=True)),
        ("prompt", lambda llm: llm.generate("\ud800")),
        ("chat_template", lambda llm: llm.chat(CHAT, chat_template="{{ 1 }}")),
        ("add_special_token", lambda llm: llm.likelihoods("a", ["b"], add_special_token=False)),
        ("candidates", lambda llm: llm.likelihoods(["a", "b"], [["c"]])),
        ("model", lambda llm: llm.classify("a")),
        ("stream", lambda llm: llm.request("/v1/completions", {"prompt": "a", "stream": True})),
        ("ids", lambda llm: llm.get_tokenizer().decode([-1])),
        ("return_tensors", lambda llm: llm.get_tokenizer().apply_chat_template(CHAT, return_tensors="pt")),
    ],
)
def test_a_bad_call_is_refused_by_name(llm: LLM, param: str, call: Any) -> None:
    with pytest.raises(RequestError) as refusal:
        call(llm)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    "argument",
    [{"dtype": "float16"}, {"tensor_parallel_size": 2}, {"tokenizer": "other"}, {"kv_cache_tokens": 1}, {"thread": 1}],
)
def test_an_argument_that_cannot_be_honoured_is_named(argument: dict[str, Any]) -> None:
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        LLM(MODEL, **argument)


def test_the_checkpoints_own_dtype_changes_nothing(tmp_path: Path) -> None:
    folder = shutil.copytree(MODEL, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    with LLM(folder, dtype="bfloat16") as stated, LLM(folder) as automatic:
        assert stated.fingerprint == automatic.fingerprint


def test_flags_and_warnings_pass_through(caplog: pytest.LogCaptureFixture) -> None:
    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    options = {"chat_template": template, "max_model_len": 40, "speculation": "off", "draft_tokens": 2, "threads": 1}
    with caplog.at_level(logging.WARNING, "verirow"), LLM(MODEL, **options) as llm:
        [output] = llm.chat(CHAT, SamplingParams(max_tokens=None, ignore_eos=True))
    assert output.prompt == "[Name a city.]"
    assert len(output.prompt_token_ids) + len(output.outputs[0].token_ids) == llm.max_model_len == 40
    assert "draft_tokens does nothing with speculation off" in caplog.messages
