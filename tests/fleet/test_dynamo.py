"""`python -m verirow.dynamo` behind Dynamo's own front end."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from conftest import MODEL, first_line, serving
from fleet_harness import HTTP, call, free_port, ok, running, store, wait_until

STREAMS = 100
TOKENS = 64
Worker = subprocess.Popen[str]


@contextmanager
def dynamo(folder: Path, mode: str) -> Iterator[tuple[str, Callable[..., Worker]]]:
    """Yields the front end's URL, and a function that starts a worker."""
    hosts = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")
    env = {**os.environ, "DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(folder), "DYN_LOG": "warn"}
    env |= dict.fromkeys(hosts, "127.0.0.1")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = f"--http-host 127.0.0.1 --http-port {port} --migration-limit 5 --router-mode {mode}"
    with ExitStack() as processes:
        processes.enter_context(running([sys.executable, "-m", "dynamo.frontend", *flags.split()], port, env=env))

        def start_worker(*flags: str) -> Worker:
            command = [sys.executable, "-m", "verirow.dynamo", "--model", MODEL, "--threads", "1", *flags]
            worker = processes.enter_context(running(command, env=env, stdout=subprocess.PIPE))
            assert first_line(worker).startswith("Serving")
            probe = {"model": MODEL, "prompt": "a", "max_tokens": 1}
            wait_until(lambda: call(f"{url}/v1/completions", probe).status_code == 200, "the model is served")
            return worker

        yield url, start_worker


@pytest.fixture(scope="module")
def alone() -> Iterator[str]:
    with serving(MODEL) as url:
        yield url


def request_of(index: int) -> dict[str, Any]:
    settings = [
        {"seed": index},
        {},
        {"frequency_penalty": 0.8, "presence_penalty": 0.4},
        {"seed": index, "repetition_penalty": 1.3, "top_k": 40, "top_p": 0.9},
        {"temperature": 0, "frequency_penalty": 1.0},
    ]
    length = {"min_tokens": TOKENS - index % 8} if index % 2 else {"ignore_eos": True}
    messages = [{"role": "user", "content": f"Tell me about the number {index}."}]
    fields = {"model": MODEL, "messages": messages, "max_tokens": TOKENS, "logprobs": True, "top_logprobs": 2}
    return {**fields, "temperature": 1.0, **length, **settings[index % len(settings)]}


def undisturbed(url: str, index: int, seed: int) -> dict[str, Any]:
    """Asks for the reply as a completion, which lists the logprobs of special tokens in order among the others."""
    fields = request_of(index)
    prompt = ok(f"{url}/tokenize", {"messages": fields.pop("messages")})["tokens"]
    fields |= {"prompt": prompt, "seed": seed, "logprobs": fields.pop("top_logprobs")}
    return ok(f"{url}/v1/completions", {**fields, "return_tokens_as_token_ids": True})


def bits_of(logprob: float, alternatives: Iterable[float]) -> bytes:
    """Returns the f32 bits of a token's logprob, and of the two highest at its position."""
    return np.float32([logprob, *sorted(alternatives)[-2:]]).tobytes()


def test_streams_outlive_their_workers_to_the_bit(alone: str, tmp_path: Path) -> None:
    port = free_port()
    streams: list[list[dict[str, Any]]] = [[] for _ in range(STREAMS)]

    def read(index: int) -> None:
        body = {**request_of(index), "stream": True, "nvext": {"extra_fields": ["engine_data"]}}
        with HTTP.stream("POST", f"{url}/v1/chat/completions", json=body) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    streams[index].append(json.loads(line.removeprefix("data: ")))

    with store(port), dynamo(tmp_path, "round-robin") as (url, start_worker), ThreadPoolExecutor(STREAMS) as pool:
        flags = ["--shared-state", f"redis://127.0.0.1:{port}"]
        doomed = [start_worker(*flags) for _ in range(2)]
        readers = [pool.submit(read, index) for index in range(STREAMS)]
        # Every stream is on one of these two workers, and half of them move twice.
        wait_until(lambda: all(streams), "every stream has begun")
        doomed[0].kill()
        start_worker(*flags)
        doomed[1].kill()
        lengths_at_kill = [len(chunks) for chunks in streams]
        for reader in readers:
            reader.result()

    def compare(index: int) -> None:
        chunks = streams[index]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        engine_data = [data for chunk in chunks if (data := chunk.get("nvext", {}).get("engine_data"))]
        reply = undisturbed(alone, index, engine_data[0]["seed"])
        assert {data["system_fingerprint"] for data in engine_data} == {reply["system_fingerprint"]}
        wanted = reply["choices"][0]
        rows = zip(wanted["logprobs"]["token_logprobs"], wanted["logprobs"]["top_logprobs"], strict=True)
        entries = [entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content") or []]
        bits = [bits_of(entry["logprob"], (top["logprob"] for top in entry["top_logprobs"])) for entry in entries]
        assert bits == [bits_of(logprob, top.values()) for logprob, top in rows], index
        assert "".join(choice["delta"].get("content") or "" for choice in choices) == wanted["text"], index
        assert choices[-1]["finish_reason"] == wanted["finish_reason"], index

    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(compare, range(STREAMS)))
    interrupted = sum(length < len(chunks) for length, chunks in zip(lengths_at_kill, streams, strict=True))
    print(f"{interrupted} streams were cut; {min(lengths_at_kill)} to {max(lengths_at_kill)} chunks at the last kill")
    assert interrupted == STREAMS


def test_the_router_finds_the_worker_that_has_a_prefix(tmp_path: Path) -> None:
    generator = random.Random(1)
    prompts = [[generator.randrange(100, 9000) for _ in range(161)] for _ in range(12)]

    def complete(prompt: list[int]) -> tuple[int, int]:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 1, "nvext": {"extra_fields": ["worker_id"]}}
        reply = ok(f"{url}/v1/completions", body)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["nvext"]["worker_id"]["decode_worker_id"]

    with dynamo(tmp_path, "kv") as (url, start_worker):
        for _ in range(2):
            start_worker()
        with ThreadPoolExecutor(4) as pool:
            first = list(pool.map(complete, prompts))
        assert len({worker for _, worker in first}) == 2
        assert [complete(prompt) for prompt in prompts] == [(160, worker) for _, worker in first]


def test_options_are_honoured_or_refused_by_name(alone: str, tmp_path: Path) -> None:
    chat = {"model": MODEL, "messages": [{"role": "user", "content": "Name a fruit."}], "max_tokens": 24, "seed": 3}
    schema = {"type": "object", "properties": {"fruit": {"enum": ["pear", "plum"]}}, "required": ["fruit"]}
    formatted = {"response_format": {"type": "json_schema", "json_schema": {"name": "fruit", "schema": schema}}}

    def said(url: str, fields: dict[str, Any]) -> list[tuple[str, str]]:
        choices = ok(f"{url}/v1/chat/completions", {**chat, **fields})["choices"]
        return sorted((choice["index"], choice["message"]["content"], choice["finish_reason"]) for choice in choices)

    with dynamo(tmp_path, "round-robin") as (url, start_worker):
        worker = start_worker()
        cases = [{}, {"n": 3}, {"stop": ["e"]}, {"stop_token_ids": [30]}, {"min_p": 0.3}, formatted]
        for fields in cases:
            assert said(url, fields) == said(alone, fields), fields
        for name, value in [("frequency_penalty", 0.5), ("prompt_logprobs", 1)]:
            refusal = call(f"{url}/v1/chat/completions", {**chat, name: value})
            assert refusal.status_code == 400 and name in refusal.text, refusal.text
        worker.terminate()
        assert worker.wait(60) == 0
