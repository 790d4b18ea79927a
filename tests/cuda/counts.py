"""Counts on the shim what one layer reads from global memory and multiplies, against the least that it must.

A byte counts each time that a thread or a copy asks for it, whether or not a GPU's caches would have it.
"""

import argparse
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import random_model
from serving import post, prompts, serve

H100_MULTIPROCESSORS = 132
PRODUCTS_IN_LAYER = 4


@dataclass
class Work:
    read_bytes: int = 0
    instructions: int = 0
    multiply_adds: int = 0


def least_work(shape: str, rows: int, earlier: int) -> dict[str, Work]:
    """Returns the minimum work if weights, activations, keys and values have 16 bits and are each read once."""
    _, hidden, inner, _, heads, kv_heads = random_model.SHAPES[shape]
    kv_width = hidden // heads * kv_heads
    weights = hidden * (2 * hidden + 2 * kv_width + 3 * inner)
    pairs = rows * earlier + rows * (rows + 1) // 2
    return {
        "products": Work(2 * weights + 2 * rows * (3 * hidden + inner), 0, rows * weights),
        "attention": Work(2 * rows * hidden + 4 * (earlier + rows) * kv_width, 0, 2 * pairs * hidden),
    }


def counted_work(launches: str) -> dict[str, Work]:
    """Adds up a step's launches, up to and including the last matmul of its first layer."""
    work, products = {"products": Work(), "attention": Work(), "the rest": Work()}, 0
    for kernel, *counts in map(str.split, launches.splitlines()):
        products += "matmul" in kernel
        part = work["products" if "matmul" in kernel else "attention" if kernel.startswith("attend") else "the rest"]
        part.read_bytes += int(counts[0])
        part.instructions += int(counts[1])
        part.multiply_adds += int(counts[2])
        if products == PRODUCTS_IN_LAYER:
            break
    return work


def print_step(rows: int, counted: dict[str, Work], least: dict[str, Work]) -> None:
    for name, work in counted.items():
        line = f"{rows:5} {name:10}{work.read_bytes / 1e6:10.2f}"
        if name in least:
            assert work.multiply_adds >= least[name].multiply_adds, f"the step that was counted had under {rows} rows"
            line += f"{work.read_bytes / least[name].read_bytes:9.2f}{work.instructions:13}"
            line += f"{work.multiply_adds / least[name].multiply_adds:9.2f}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--shape", choices=random_model.SHAPES, default="llama3-8b-layer")
    parser.add_argument("--rows", type=int, nargs="+", default=[2048, 32, 1], help="of steps that follow each other")
    parser.add_argument("--flags", default="", help="further flags for the server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, launches = Path(name), Path(name, "launches")
        random_model.write(folder, options.shape)
        subprocess.run([Path(__file__).parent / "shim/build", folder], check=True)
        settings = {"LD_LIBRARY_PATH": name, "SHIM_COUNTS": str(launches)}
        settings["SHIM_MULTIPROCESSORS"] = str(H100_MULTIPROCESSORS)
        flags = f"--speculation off --max-model-len 4096 --kv-cache-tokens 4096 {options.flags}"
        with serve(folder, flags, options.binary.resolve(), env=os.environ | settings) as url:
            # A new server probes its health, and that step must not be the one that is counted.
            post(url, {"prompt": [1], "max_tokens": 1, "temperature": 0})
            print(f"{'rows':>5} {'':10}{'MB read':>10}{'of least':>9}{'instructions':>13}{'of least':>9}")
            tokens, earlier = prompts(1, sum(options.rows))[0], 0
            for rows in options.rows:
                launches.write_text("")
                post(url, {"prompt": tokens[: earlier + rows], "max_tokens": 1, "temperature": 0})
                print_step(rows, counted_work(launches.read_text()), least_work(options.shape, rows, earlier))
                earlier += rows


if __name__ == "__main__":
    main()
