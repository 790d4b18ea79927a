"""Starts the bundle's server, and asks it for tokens and scores."""

import json
import random
import subprocess
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BINARY = Path(__file__).resolve().with_name("verirow")
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serve(folder: Path, flags: str, binary: Path = BINARY, **process_options: Any) -> Iterator[str]:
    """Yields the URL of a server on the GPU, which ends with the block."""
    command = [binary, "--log-format", "json", "serve", "--device", "cuda", "--port", "0", "--model", folder]
    with subprocess.Popen([*command, *flags.split()], stdout=subprocess.PIPE, text=True, **process_options) as server:
        try:
            assert server.stdout
            greeting = server.stdout.readline()
            if not greeting:
                raise RuntimeError(f"the server did not start with: {flags}")
            yield greeting.split()[-1]
        finally:
            server.terminate()


def prompts(count: int, tokens: int) -> list[list[int]]:
    """Returns random prompts. They share no prefix, so that the prefix cache can't skip any work."""
    return [[random.randrange(3, 500) for _ in range(tokens)] for _ in range(count)]


def post(url: str, body: dict[str, Any], path: str = "/v1/completions") -> bytes:
    with OPENER.open(url + path, json.dumps(body).encode()) as reply:
        return bytes(reply.read())


def idle_time(url: str) -> tuple[float, float]:
    """Returns the seconds for which the GPU has waited for the host, and the count of steps."""
    with OPENER.open(f"{url}/metrics") as reply:
        values = {line.split("{")[0]: line.split()[-1] for line in reply.read().decode().splitlines() if line}
    return float(values["verirow_device_idle_seconds_sum"]), float(values["verirow_device_idle_seconds_count"])


def uncached(url: str, body: dict[str, Any]) -> dict[str, Any]:
    """Returns the logprobs of the last choice, none of which come from the prefix cache."""
    reply = json.loads(post(url, body | {"logprobs": 0, "cache_salt": uuid.uuid4().hex}))
    return dict(reply["choices"][-1]["logprobs"])


def score(url: str, tokens: list[int]) -> list[float]:
    """Returns the logprob of each token but the first."""
    return list(uncached(url, {"prompt": tokens, "echo": True, "max_tokens": 0})["token_logprobs"][1:])


def check_same_bits(url: str, prompt: list[int], crowd: int) -> None:
    """Checks that a reply has the same bits alone, in a batch, and when it is scored."""
    body = {"max_tokens": 24, "seed": 1, "ignore_eos": True}
    alone = uncached(url, body | {"prompt": [prompt]})
    among = uncached(url, body | {"prompt": [*prompts(crowd, 21), prompt]})
    assert alone == among, "a crowd changes the bits"
    scores = score(url, prompt + alone["token_ids"])
    assert scores[len(prompt) - 1 :] == alone["token_logprobs"], "scoring and generating give different bits"


def distance(found: list[float], wanted: list[float]) -> tuple[float, float]:
    """Returns the mean and the worst difference."""
    differences = [abs(a - b) for a, b in zip(found, wanted, strict=True)]
    return sum(differences) / len(differences), max(differences)
