"""Each metric's name, type, series and labels."""

import re
from pathlib import Path

from binaries import Build
from checkpoints import FAMILIES
from comparison import Observation

# The values of these labels are tuning, and not names that a query relies on.
TUNED = {"le", "block_size", "num_gpu_blocks", "kv_cache_size_tokens", "position", "rows"}


def parse(text: str) -> Observation:
    seen = {name: {"type": kind} for name, kind in re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE)}
    for series, labels in re.findall(r"^([\w:]+)(?:\{(.*)\})? \S+$", text, re.MULTILINE):
        name = series if series in seen else series.rpartition("_")[0]
        keys = seen.setdefault(name, {}).setdefault(series.removeprefix(name) or "labels", {})
        for key, value in re.findall(r'(\w+)="([^"]*)"', labels):
            keys.setdefault(key, {}).update({} if key in TUNED else {value: True})
    return in_name_order(seen)


def in_name_order(tree: Observation) -> Observation:
    """The server's own order changes from run to run, and a recording shouldn't."""
    return {key: in_name_order(value) if isinstance(value, dict) else value for key, value in sorted(tree.items())}


def observe(build: Build, _: Path) -> Observation:
    # Every series exists from the start, so no request is sent.
    with build.serve(FAMILIES / "llama3", "--draft-model", FAMILIES / "qwen2") as server:
        return parse(server.get("/metrics").text)
