"""The files that a build writes for users to keep, and what must stay the same in them."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from binaries import Build, output_of
from checkpoints import FAMILIES, Variants
from comparison import Observation, kind_of

from server import COMPLETIONS

# Only a report with a ratio can be plotted.
REPORT, SWEEP = "report.jsonl", "sweep.jsonl"
HAND_WRITTEN = ["tenants.toml", "scenario.toml", "texts.txt", "texts.jsonl"]
COMPARISONS = ["quantized", "other-model", "server"]
# The rest of a report depends on timing, or holds a port or a sentence.
STEADY = {
    "version",
    "scenario",
    "seed",
    "streams",
    "measure",
    "tenants",
    "figure",
    "passed",
    "research.answered",
    "all.failed",
}
# A bystander may be stopped before it is answered, and memory's growth needs enough scrapes.
NOT_ALWAYS_MEASURED = ("evals.", "server.memory_growth")


def write(build: Build, folder: Path) -> None:
    """From the hand-written files in `folder`, into it."""
    with tempfile.TemporaryDirectory() as scratch:
        write_report(build, folder, Variants(Path(scratch)).folder("llama3", max_position_embeddings=1024))
        with build.serve(FAMILIES / "qwen3", "--dump-logits", Path(scratch, "dumps")) as server:
            name = server.ask(COMPLETIONS, prompt="the cat", seed=1, max_tokens=3, n=2)["id"]
            (folder / "logits").mkdir()
            for path in Path(scratch, "dumps").iterdir():
                shutil.copy(path, folder / "logits" / path.name.replace(name, "id"))
            write_comparisons(build, folder, server.url)


def write_report(build: Build, folder: Path, model: Path) -> None:
    with build.serve(model, "--tenants", folder / "tenants.toml", "--speculation", "off") as server:
        flags = ["--url", server.url, "--tenants", "tenants.toml", "--seed", "1", "--json"]
        for name, more in [(SWEEP, []), (REPORT, ["--against", "scenario.toml"])]:
            reports = output_of(build.loadtest, "run", "scenario.toml", *flags, *more, cwd=folder)
            (folder / name).write_text(reports, "utf-8")


def write_comparisons(build: Build, folder: Path, url: str) -> None:
    arguments = [
        [folder / "texts.txt", "--candidate", "llama3", "--quantization", "q4_0", "--window", "6"],
        [folder / "texts.jsonl", "--candidate", "qwen2", "--kv-cache-dtype", "f16", "--input-format", "jsonl"],
        [folder / "texts.txt", "--candidate", url, "--candidate-model", "tiny", "--top-k", "5"],
    ]
    for name, given in zip(COMPARISONS, arguments, strict=True):
        # Relative names keep the checkout's path out of the summary.
        flags = ["--reference", "llama3", "--threads", "1", "--output", folder / "compare" / name]
        output_of(build.verirow, "compare", *given, *flags, cwd=FAMILIES)


def json_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def structure(value: Any, key: str = "") -> Any:
    if key in STEADY:
        return value
    if isinstance(value, dict):
        return {name: structure(item, name) for name, item in value.items() if not name.startswith(NOT_ALWAYS_MEASURED)}
    return [structure(item) for item in value] if isinstance(value, list) else kind_of(value)


def read_comparison(folder: Path) -> Observation:
    # The summary's powers and logarithms come from the platform's library, whose last bits may differ.
    summary = json.loads((folder / "summary.json").read_bytes(), parse_float=lambda text: float(f"{float(text):.10g}"))
    if summary.get("kl_top_k"):
        summary["candidate"] = kind_of(summary.get("candidate"))
    page = (folder / "report.html").read_text("utf-8").lower()
    return {"tokens": json_lines(folder / "tokens.jsonl"), "summary": summary, "has a page": "<!doctype html" in page}


def read_dump(path: Path) -> Observation:
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    rows = np.load(path)
    return {"dtype": rows.dtype.str, "shape": list(rows.shape), "bits": rows.view(np.uint32).tolist()}


def read(folder: Path) -> Observation:
    return {
        "reports": {name: structure(json_lines(folder / name)) for name in (REPORT, SWEEP)},
        "compare": {path.name: read_comparison(path) for path in (folder / "compare").iterdir()},
        "logits": {path.name: read_dump(path) for path in (folder / "logits").iterdir()},
    }
