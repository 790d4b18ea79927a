"""Measures the ways of running without a server. It needs Linux, a release build and the installed package.

    python tests/python/benchmark.py --binary target/release/verirow [--rounds 3] [PART ...]

Twin processes differ steadily in speed, so every round starts each side anew, and the order of the sides rotates.
Loading the model is never counted. The figures go to standard output, and progress bars to standard error.
"""

import argparse
import http.client
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

TINY_MODEL = Path(__file__).resolve().parents[1] / "fixtures" / "families" / "llama3"
PARTS = ["generate", "lm-eval-float32", "lm-eval-bfloat16", "memory"]
NAMES = ["Ada", "Ben", "Carla", "Dev", "Elena", "Farid", "Grace", "Hugo", "Ines", "Jon"]
THINGS = ["apples", "books", "candles", "eggs", "pencils", "stamps", "tickets", "towels"]
PLACES = ["at the market", "in the village shop", "at the station", "on the way home", "near the old bridge"]
OUTPUT_TOKENS = 40
WARM_UP = {"prompt": "Hello", "max_tokens": 1}

Json = dict[str, Any]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Setup:
    binary: str
    model: str
    threads: int
    rounds: int
    folder: Path


@dataclass(frozen=True)
class Run:
    seconds: float
    answers: list[Any]


def in_new_process(work: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def compare(sides: dict[str, Callable[[], Run]], rounds: int) -> dict[str, list[Run]]:
    """Runs the sides in turn, and prints how many times as fast as the first each other side is."""
    names = list(sides)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            runs[name].append(sides[name]())
            print(f"  round {index + 1}, {name}: {runs[name][-1].seconds:.2f} s", flush=True)
    for name in names[1:]:
        ratios = [base.seconds / run.seconds for base, run in zip(runs[names[0]], runs[name], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {statistics.median(ratios):.2f} times as fast as {names[0]} ({spread})", flush=True)
    return runs


def questions(count: int) -> list[Json]:
    """Makes distinct questions, each with four answers of several tokens."""
    draw = random.Random(0)
    cases = [(name, thing, place) for name in NAMES for thing in THINGS for place in PLACES]
    made = []
    for name, thing, place in draw.sample(cases, count):
        first = draw.randint(2, 9)
        second = draw.randint(2, 9)
        totals = [first + second + offset for offset in draw.sample(range(-1, 3), 4)]
        question = f"{name} has {first} {thing} and buys {second} more {place}. How many is that?"
        choices = [f"{total} {thing}" for total in totals]
        made.append({"question": question, "choices": choices, "answer": totals.index(first + second)})
    return made


def write_batch(file: Path, bodies: Iterable[Json]) -> None:
    with file.open("w") as lines:
        for index, body in enumerate(bodies):
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=lines)


def run_batch(setup: Setup, bodies: Iterable[Json], *flags: str) -> tuple[float, int, Path]:
    """Returns the seconds that `verirow batch` took, its peak memory in KiB, and its output."""
    folder = Path(tempfile.mkdtemp(dir=setup.folder))
    write_batch(folder / "in.jsonl", bodies)
    command = [setup.binary, "batch", str(folder / "in.jsonl"), "--output", str(folder / "out.jsonl")]
    command += ["--threads", str(setup.threads), *flags]
    with (folder / "log").open("w") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise RuntimeError((folder / "log").read_text("utf-8"))
    return seconds, usage.ru_maxrss, folder / "out.jsonl"


def through_batch(setup: Setup, bodies: list[Json]) -> Run:
    # The command can't be timed from after its start, so a run of one token stands for the loading.
    loading, _, _ = run_batch(setup, [WARM_UP], "--model", setup.model)
    seconds, _, output = run_batch(setup, bodies, "--model", setup.model)
    lines = [json.loads(line) for line in output.read_text("utf-8").split("\n") if line]
    lines.sort(key=lambda line: int(line["custom_id"]))
    return Run(seconds - loading, [line["response"]["body"]["choices"][0]["text"] for line in lines])


def through_server(setup: Setup, bodies: list[Json]) -> Run:
    command = [setup.binary, "serve", "--host", "127.0.0.1", "--port", "0", "--model", setup.model]
    command += ["--threads", str(setup.threads)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            port = urlsplit(server.stdout.readline().split()[-1]).port

            def complete(body: Json) -> str:
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
                connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
                reply = json.load(connection.getresponse())
                connection.close()
                return str(reply["choices"][0]["text"])

            complete(WARM_UP)
            # All requests are in flight at once, so the server never waits for the client.
            with ThreadPoolExecutor(len(bodies)) as clients:
                start = time.perf_counter()
                texts = list(clients.map(complete, bodies))
                return Run(time.perf_counter() - start, texts)
        finally:
            server.terminate()


def through_python(setup: Setup, bodies: list[Json]) -> Run:
    from verirow import LLM, SamplingParams

    with LLM(setup.model, threads=setup.threads) as llm:
        llm.request("/v1/completions", WARM_UP, use_tqdm=False)
        start = time.perf_counter()
        params = [SamplingParams(**{name: body[name] for name in body if name != "prompt"}) for body in bodies]
        results = llm.generate([body["prompt"] for body in bodies], params, use_tqdm=False)
        texts = [result.outputs[0].text for result in results]
        return Run(time.perf_counter() - start, texts)


def measure_generation(setup: Setup) -> None:
    sampling = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0.8, "top_p": 0.95, "logprobs": 5}
    bodies = [{"prompt": each["question"], "seed": seed, **sampling} for seed, each in enumerate(questions(64))]
    print(f"{len(bodies)} seeded completions of {OUTPUT_TOKENS} tokens, with the top 5 logprobs")
    sides: dict[str, Callable[[], Run]] = {
        "the server": partial(through_server, setup, bodies),
        "verirow batch": partial(through_batch, setup, bodies),
        "LLM.generate": partial(in_new_process, through_python, setup, bodies),
    }
    runs = compare(sides, setup.rounds)
    if len({tuple(run.answers) for side in runs.values() for run in side}) != 1:
        raise RuntimeError("The sides gave different texts, so they didn't do the same work.")


def evaluate(setup: Setup, model: Any, count: int) -> Run:
    """Times lm-eval on `count` questions, from the building of its requests to its metrics."""
    import datasets
    from lm_eval import evaluator
    from lm_eval.tasks import TaskManager

    config = {
        "task": "sums",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(questions(count))},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    tasks = TaskManager(include_defaults=False).load([config])
    start = time.perf_counter()
    samples = evaluator.evaluate(model, tasks, bootstrap_iters=0)["samples"]["sums"]
    return Run(time.perf_counter() - start, [score for sample in samples for score, _ in sample["filtered_resps"]])


def through_verirow(setup: Setup, count: int) -> Run:
    from verirow.lm_eval import VerirowLM

    model = VerirowLM(setup.model, threads=setup.threads)
    with model.llm:
        model.llm.request("/v1/completions", WARM_UP, use_tqdm=False)
        return evaluate(setup, model, count)


def through_transformers(setup: Setup, count: int, dtype: str, batch_sizes: list[int]) -> list[Run]:
    import torch
    from lm_eval.models.huggingface import HFLM

    torch.set_num_threads(setup.threads)
    model = HFLM(setup.model, device="cpu", dtype=dtype)
    # PyTorch's first call is slow.
    evaluate(setup, model, 1)
    runs = []
    for batch_size in batch_sizes:
        model.batch_size_per_gpu = batch_size
        runs.append(evaluate(setup, model, count))
    return runs


def measure_lm_eval(setup: Setup, dtype: str, count: int) -> None:
    sizes = [8, 16, 32, 64]
    trials = in_new_process(through_transformers, setup, 16, dtype, sizes)
    seconds = {size: round(trial.seconds, 2) for size, trial in zip(sizes, trials, strict=True)}
    best = min(sizes, key=lambda size: seconds[size])
    print(f"lm-eval on {count} questions. Seconds for 16 questions in `hf`, by batch size: {seconds}")
    baseline = f"hf in {dtype} at batch size {best}"
    sides: dict[str, Callable[[], Run]] = {
        baseline: lambda: in_new_process(through_transformers, setup, count, dtype, [best])[0],
        "verirow": partial(in_new_process, through_verirow, setup, count),
    }
    runs = compare(sides, setup.rounds)
    pairs = zip(runs[baseline][0].answers, runs["verirow"][0].answers, strict=True)
    print(f"The log-likelihoods differ by at most {max(abs(theirs - ours) for theirs, ours in pairs):.1e}")


def measure_memory(setup: Setup) -> None:
    # The KV cache fills up to its limit in any long run. A small limit keeps that out of the comparison.
    flags = ["--model", str(TINY_MODEL), "--kv-cache-tokens", "16384"]
    peaks: dict[int, list[float]] = {10_000: [], 100_000: []}
    for _ in range(setup.rounds):
        for count, found in peaks.items():
            bodies = ({"prompt": str(index), "max_tokens": 1, "seed": index} for index in range(count))
            _, peak, output = run_batch(setup, bodies, *flags)
            with output.open("rb") as lines:
                if sum(1 for _ in lines) != count:
                    raise RuntimeError("The output doesn't have a line for each request.")
            output.unlink()
            found.append(peak / 1024)
    for count, found in peaks.items():
        spread = f"{min(found):.1f} to {max(found):.1f}"
        print(f"verirow batch on {count:,} lines: a peak of {statistics.median(found):.1f} MiB ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the ways of running without a server.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--binary", default="verirow")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--questions", type=int, default=200, help="for lm-eval, up to 400")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")

    cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), ": unknown")
    print(f"{arguments.model} on {arguments.threads} threads of {cpu.partition(': ')[2]}")
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(arguments.binary, arguments.model, arguments.threads, arguments.rounds, Path(folder))
        for part in arguments.parts or PARTS:
            if part == "generate":
                measure_generation(setup)
            elif part == "memory":
                measure_memory(setup)
            else:
                measure_lm_eval(setup, part.removeprefix("lm-eval-"), arguments.questions)


if __name__ == "__main__":
    main()
