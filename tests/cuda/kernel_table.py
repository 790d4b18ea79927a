"""Gives each kernel's time in three kinds of step, against the least that the GPU's limits allow.

Kernels are timed one by one, so each pays for its launch and none overlaps the next, as it would in a real step.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from serving import serve
from workload import PROMPT_TOKENS, add_options, complete, model_folder


def read_steps(log: Path) -> list[list[dict[str, Any]]]:
    """Returns the kernels of each step. A step's lines come in order of name, and `attend` is the first."""
    steps: list[list[dict[str, Any]]] = [[]]
    for fields in map(json.loads, log.read_text("utf-8").splitlines()):
        steps += [[]] if fields["kernel"].startswith("attend") else []
        steps[-1].append(fields)
    return steps


def print_step(title: str, kernels: list[dict[str, Any]], options: argparse.Namespace) -> None:
    print(f"{title}: {sum(kernel['launches'] * kernel['median_seconds'] for kernel in kernels) * 1e3:.2f} ms")
    print(f"  {'kernel':24}{'launches':>9}{'µs':>9}{'MB':>9}{'GB/s':>7}{'TFLOP/s':>9}{'of limit':>10}")
    for kernel in kernels:
        seconds, moved, operations = kernel["median_seconds"], kernel["least_bytes"], kernel["operations"]
        rates = moved / seconds / 1e9, operations / seconds / 1e12
        share = max(rates[0] / options.bandwidth, rates[1] / options.tflops)
        print(
            f"  {kernel['kernel']:24}{kernel['launches']:9}{seconds * 1e6:9.1f}{moved / 1e6:9.1f}"
            f"{rates[0]:7.0f}{rates[1]:9.0f}{share:10.0%}"
        )


def main() -> None:
    parser = add_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--flags", default="", help="further flags for the server")
    options = parser.parse_args()
    flags = f"--speculation off --max-batch-tokens {options.prefill} {options.flags}"
    environment = os.environ | {"VERIROW_LOG": "verirow::backend::cuda::kernel_times=trace"}
    with tempfile.NamedTemporaryFile() as log:
        with serve(model_folder(options), flags, stderr=log, env=environment) as url:
            complete(url, 1, options.prefill, 1)
            complete(url, 1, options.prefill, 1)
            complete(url, options.streams, PROMPT_TOKENS, 2, logprobs=20, temperature=0.8, top_p=0.95)
            complete(url, 1, PROMPT_TOKENS, 2, logprobs=20)
        steps = read_steps(Path(log.name))
    # The last two requests each have a step for their prompts first.
    for title, step in [("1 row", -1), (f"{options.streams} rows", -3), (f"{options.prefill} rows", -5)]:
        print_step(title, steps[step], options)


if __name__ == "__main__":
    main()
