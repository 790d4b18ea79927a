"""Times candidates, decisions and entropy after a prefix of 1,000 tokens that no cache has.

usage: python tests/judging/benchmark.py target/release/verirow [LLAMA_SERVER GGUF]

llama.cpp's decision route takes only models that were trained for it, so it gets our exact prompts as completions.
"""

import json
import random
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from serving import post, verirow

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LOGPROB_SECONDS = "verirow_tenant_logprob_seconds_sum"
ROUNDS = 5
PREFIX_TOKENS = 1000
QUESTION_TOKENS = 30
LINES = Path(__file__).with_name("questions.jsonl").read_text(encoding="utf-8").splitlines()
WORDS = [word for line in LINES for word in json.loads(line)["text"].split() if word.isascii()]


def random_ids(count: int) -> list[int]:
    return [random.randrange(100, 40_000) for _ in range(count)]


def random_text(url: str, tokens: int) -> str:
    ids = post(f"{url}/tokenize", {"prompt": " ".join(random.choices(WORDS, k=tokens))})["tokens"]
    return str(post(f"{url}/detokenize", {"tokens": ids[:tokens]})["prompt"])


def timed(url: str, body: dict[str, Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    reply = post(url, body)
    return time.perf_counter() - start, reply


def time_candidates(url: str, count: int) -> float:
    body = {"prompt": random_ids(PREFIX_TOKENS), "candidates": [random_ids(4) for _ in range(count)]}
    return timed(f"{url}/v1/likelihoods", body)[0]


def time_questions(url: str, count: int) -> tuple[float, list[list[int]]]:
    """Returns the time, and the prompts that were scored."""
    questions = [{"type": "predicate", "instructions": random_text(url, QUESTION_TOKENS)} for _ in range(count)]
    body = {"input": random_text(url, PREFIX_TOKENS), "questions": questions, "x_return_prompts": True}
    seconds, reply = timed(f"{url}/v1/decisions", body | {"cache_salt": str(random.random())})
    return seconds, [prompt["token_ids"] for answer in reply["answers"] for prompt in answer["x_prompts"]]


def metric(url: str, name: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as page:
        lines = page.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def entropy_share(url: str) -> float:
    """Returns the time that entropy adds, as a share of a step of 16 streams.

    The difference is far below the noise of a whole step, so it is taken from the server's own time for logprobs.
    """
    body = {"prompt": random_ids(8), "n": 16, "max_tokens": 32, "ignore_eos": True, "logprobs": 0}
    logprob_seconds = []
    for with_entropy in [False, True]:
        before = metric(url, LOGPROB_SECONDS)
        seconds, _ = timed(f"{url}/v1/completions", body | {"return_entropy": with_entropy})
        logprob_seconds.append(metric(url, LOGPROB_SECONDS) - before)
    return (logprob_seconds[1] - logprob_seconds[0]) / seconds


@contextmanager
def llama_cpp(binary: str, gguf: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [binary, "-m", gguf, "--port", str(port), "-t", "2", "-np", "16", "-c", "16384", "--kv-unified"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                try:
                    post(f"{url}/completion", {"prompt": random_ids(64), "n_predict": 1})
                    break
                except OSError:
                    time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def time_peer(url: str, prompts: list[list[int]]) -> float:
    """Sends the prompts to one slot in turn, so that each reuses the prefix of the one before."""
    options = {"n_predict": 1, "n_probs": 20, "cache_prompt": True, "id_slot": 0}
    return sum(timed(f"{url}/completion", {"prompt": prompt} | options)[0] for prompt in prompts)


def describe(values: list[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def main(binary: str, *peer: str) -> None:
    results = defaultdict(list)
    for _ in range(ROUNDS):
        with verirow(binary, MODEL, "--speculation", "off") as url:
            time_candidates(url, 1)
            for count in random.sample([1, 16], 2):
                results[f"{count} candidates"].append(time_candidates(url, count))
            prompts = {}
            for count in random.sample([1, 10], 2):
                seconds, prompts[count] = time_questions(url, count)
                results[f"{count} questions"].append(seconds)
            results["entropy's share of a step"].append(entropy_share(url))
        with verirow(binary, MODEL, "--precision", "fast") as url:
            time_candidates(url, 1)
            results["10 questions, fast"].append(time_questions(url, 10)[0])
        if peer:
            with llama_cpp(*peer) as url:
                for count, own in prompts.items():
                    results[f"{count} questions, llama.cpp"].append(time_peer(url, own))
    for name, values in sorted(results.items()):
        print(f"{name}: {describe(values)}")
    ratios = [("16 candidates", "1 candidates"), ("10 questions", "1 questions")]
    ratios += [("10 questions, llama.cpp", ours) for ours in ["10 questions", "10 questions, fast"] if peer]
    for first, second in ratios:
        print(f"{first} / {second}: {describe([a / b for a, b in zip(results[first], results[second], strict=True)])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
