"""Gives each kernel's time in several kinds of step, against the least that the GPU's limits allow.

Kernels are timed one by one, so each pays for its launch and none overlaps the next, as it would in a real step.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from serving import prompts, serve
from workload import PROMPT_TOKENS, complete, model_folder, read_options


class Work(NamedTuple):
    kernel: str
    least_bytes: int
    operations: int
    issued_operations: int


def last_pass(log: Path, rows: int) -> dict[Work, list[float]]:
    """Returns the time of each launch in the latest forward pass over `rows` rows."""
    lines = [fields for fields in map(json.loads, log.read_text("utf-8").splitlines()) if fields["rows"] == rows]
    times = defaultdict(list)
    for fields in lines:
        if fields["pass"] == lines[-1]["pass"]:
            times[Work(*(fields[name] for name in Work._fields))] += [fields["median_seconds"]] * fields["launches"]
    assert times, f"no pass had {rows} rows"
    return times


def print_pass(title: str, times: dict[Work, list[float]], options: argparse.Namespace) -> None:
    print(f"{title}: {sum(map(sum, times.values())) * 1e3:.2f} ms")
    print(f"  {'kernel':24}{'launches':>9}{'µs':>9}{'MB':>9}{'GB/s':>7}{'TFLOP/s':>9}{'issued':>8}{'of limit':>10}")
    for work, launches in sorted(times.items()):
        seconds = statistics.median(launches)
        bandwidth = work.least_bytes / seconds / 1e9
        useful = work.operations / seconds / 1e12
        issued = work.issued_operations / seconds / 1e12
        share = max(bandwidth / options.bandwidth, useful / options.tflops)
        print(
            f"  {work.kernel:24}{len(launches):9}{seconds * 1e6:9.1f}{work.least_bytes / 1e6:9.1f}"
            f"{bandwidth:7.0f}{useful:9.0f}{issued:8.0f}{share:10.0%}"
        )


def main() -> None:
    options = read_options(__doc__)
    flags = f"--speculation off --max-batch-tokens {options.prefill} {options.flags}"
    environment = os.environ | {"VERIROW_LOG": "verirow::backend::cuda::kernel_times=trace"}
    print(f"The limits are {options.bandwidth:.0f} GB/s and {options.tflops:.0f} TFLOP/s. A kernel's TFLOP/s count")
    print("the model's own operations, and `issued` adds those on padding rows and rounding residuals.")
    with tempfile.NamedTemporaryFile() as log:
        with serve(model_folder(options), flags, stderr=log, env=environment) as url:
            for _warm_up_and_timed in range(2):
                complete(url, prompts(1, options.prefill), 1)
            complete(url, prompts(options.streams, PROMPT_TOKENS), options.tokens // 4 + 2, temperature=0.8, top_p=0.95)
            complete(url, prompts(1, options.prefill), 3, logprobs=20)
        passes = [
            (f"1 row after {options.prefill} tokens", 1),
            (f"{options.streams} rows of as many streams", options.streams),
            (f"{options.prefill} rows of one prompt", options.prefill),
        ]
        for title, rows in passes:
            print_pass(title, last_pass(Path(log.name), rows), options)


if __name__ == "__main__":
    main()
