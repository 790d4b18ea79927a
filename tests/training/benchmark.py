"""Times a weight update under load, and streams over four adapters against streams on the model itself.

usage: python tests/training/benchmark.py target/release/verirow    (needs torch and peft)
"""

import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import peft
import requests
import torch
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ADAPTERS, STREAMS, ROUNDS, UPDATES = 4, 16, 9, 5


def write_files(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for version in range(2):
        model.model.norm.weight.data[0] += 1
        model.save_pretrained(folder / f"step_{version}")
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for adapter in range(ADAPTERS):
        for weight in (weight for name, weight in model.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.01)
        model.save_pretrained(folder / f"lora{adapter}")


@contextmanager
def serve(folder: Path, *flags: str) -> Iterator[str]:
    adapters = [f"lora{adapter}={folder}/lora{adapter}" for adapter in range(ADAPTERS)]
    command = [sys.argv[1], "serve", "--port", "0", "--model", MODEL, "--speculation", "off", *flags]
    command += ["--updates-from", str(folder), "--lora-modules", *adapters]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def token_times(url: str, model: str, tokens: int) -> list[float]:
    prompt = [random.randrange(100, 40_000) for _ in range(12)]
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "logprobs": 5, "ignore_eos": True, "stream": True}
    with requests.post(f"{url}/v1/completions", json=body, stream=True) as reply:
        reply.raise_for_status()
        return [time.perf_counter() for line in reply.iter_lines(None) if line.startswith(b"data: {")]


def seconds_for(url: str, models: list[str]) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(lambda stream: token_times(url, models[stream % len(models)], 48), range(STREAMS)))
    return time.perf_counter() - start


def time_adapters(url: str) -> None:
    sides = [MODEL], [f"lora{adapter}" for adapter in range(ADAPTERS)]
    seconds_for(url, sides[1])
    rounds = [[seconds_for(url, models) for models in sides] for _ in range(ROUNDS)]
    costs = sorted(adapted / plain - 1 for plain, adapted in rounds)
    print(f"  adapters take {statistics.median(costs):.1%} longer ({costs[0]:.1%} to {costs[-1]:.1%})")


def time_update(url: str, folder: Path) -> dict[str, float]:
    """The gaps are between the stream's tokens while the weights load, before its context is computed anew."""
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(token_times, url, MODEL, 4000)
        time.sleep(0.5)
        start = time.perf_counter()
        requests.post(f"{url}/update_weights", json={"weight_dir": str(folder)}).raise_for_status()
        end = time.perf_counter()
        requests.post(f"{url}/abort_requests")
        gaps = [after - before for before, after in pairwise(stream.result()) if start < after < end - 0.1]
    return {"seconds": end - start, "median gap": statistics.median(gaps), "longest gap": max(gaps)}


def time_updates(url: str, folder: Path) -> None:
    for version in range(UPDATES):
        figures = time_update(url, folder / f"step_{version % 2}")
        print("  an update beside a stream:", json.dumps({name: round(value, 3) for name, value in figures.items()}))
    start = time.perf_counter()
    requests.post(f"{url}/update_weights", json={"weight_dir": str(folder / f"step_{UPDATES % 2}")}).raise_for_status()
    print(f"  an update alone: {time.perf_counter() - start:.2f} s")
    swaps = re.findall(r"(?m)^verirow_weight_swap_seconds_(?:sum|count).* (\S+)$", requests.get(f"{url}/metrics").text)
    print(f"  steps stop for {1000 * float(swaps[0]) / float(swaps[1]):.2f} ms")


with tempfile.TemporaryDirectory() as name:
    write_files(Path(name))
    for flags in ((), ("--quantization", "q8_0")):
        print(*flags or ["16-bit weights"])
        with serve(Path(name), *flags) as address:
            time_adapters(address)
            time_updates(address, Path(name))
