"""Times whole requests on a model with random weights, and transformers' `generate` on the same files if it is installed."""

import argparse
import importlib.util
import json
import random
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

import random_model

PROMPT_TOKENS = 32
STREAMS = (1, 32)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/verirow")
    parser.add_argument("--shape", choices=random_model.SHAPES, default="llama3-8b")
    parser.add_argument("--folder", type=Path, default=Path("target"), help="for the model, which takes 16 GB")
    parser.add_argument("--bandwidth", type=float, default=3350, help="the GPU's, in GB/s (default: an H100 SXM's)")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def prompts(streams: int) -> list[list[int]]:
    return [[random.randrange(2, 500) for _ in range(PROMPT_TOKENS)] for _ in range(streams)]


def median_seconds(rounds: int, *sides: Callable[[], object]) -> list[float]:
    """The sides take turns, after two rounds to warm up and record graphs."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds + 2):
        for side, taken in zip(sides, times, strict=True):
            start = time.perf_counter()
            side()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[2:]) for taken in times]


def complete(url: str, streams: int, tokens: int, logprobs: int | None) -> None:
    body = {
        "prompt": prompts(streams),
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": logprobs,
    }
    # Streamed, so that JSON is written while the model runs, as for a real client.
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body | {"stream": True}).encode()) as reply:
        assert reply.read().count(b'"finish_reason":"length"') == streams


def time_verirow(options: argparse.Namespace, folder: Path) -> dict[int, list[float]]:
    command = [options.binary, "--log-format", "json", "serve", "--device", "cuda", "--port", "0", "--model", folder]
    command += ["--speculation", "off", "--max-model-len", "1024", "--kv-cache-tokens", "32768"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            sides = {n: [partial(complete, url, n, options.tokens, top) for top in (None, 20)] for n in STREAMS}
            return {streams: median_seconds(options.rounds, *pair) for streams, pair in sides.items()}
        finally:
            server.kill()


def time_transformers(options: argparse.Namespace, folder: Path) -> dict[int, float]:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"transformers {transformers.__version__} runs on: {device}")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)

    def generate(streams: int) -> None:
        ids = torch.tensor(prompts(streams), device=device)
        lengths = {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=1, **lengths).cpu()

    return {streams: median_seconds(options.rounds, partial(generate, streams))[0] for streams in STREAMS}


def main() -> None:
    options = read_options()
    folder = options.folder / f"random-{options.shape}"
    if not (folder / "config.json").exists():
        random_model.write(folder, options.shape)
    ours = time_verirow(options, folder)
    has_peer = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))
    theirs = time_transformers(options, folder) if has_peer else {}

    sizes = random_model.tensors(options.shape)
    read_bytes = sum(random_model.byte_count(size) for name, size in sizes.items() if "embed_tokens" not in name)
    share = read_bytes * options.tokens / ours[1][0] / (options.bandwidth * 1e9)
    print(f"One stream reads the weights at {share:.0%} of {options.bandwidth:.0f} GB/s (goal: 70%)")
    for streams, (plain, with_logprobs) in ours.items():
        ratio = f"{theirs[streams] / plain:.2f} times transformers (goal: 2)" if theirs else "no transformers here"
        print(
            f"{streams} at once: {streams * options.tokens / plain:.0f} tokens a second, {ratio}; "
            f"the top 20 logprobs cost {with_logprobs / plain - 1:.1%} (goal: 2%)"
        )


if __name__ == "__main__":
    main()
