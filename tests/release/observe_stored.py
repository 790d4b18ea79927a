"""What a build makes of the files that were stored with a release."""

import re
from pathlib import Path

import observe_http
import outputs
from binaries import Build, output_of
from checkpoints import FAMILIES
from comparison import Observation

from server import COMPLETIONS

KEYS = ["key-research-1", "key-research-2", "key-research-hashed", "key-evals", "key-metered", "key-unknown"]


def tenants(build: Build, path: Path) -> Observation:
    with build.serve(FAMILIES / "llama3", "--tenants", path, "--metrics-port", "0") as server:
        body, seen = {"prompt": "the cat", "max_tokens": 8, "ignore_eos": True}, {}
        for key in KEYS:
            # The first request of the metered tenant spends more than its minute's tokens.
            seen[key] = [
                observe_http.head(server.post(COMPLETIONS, body, {"Authorization": f"Bearer {key}"})) for _ in range(2)
            ]
        metrics = server.metrics_listener().get("/metrics").text
        weights = re.findall(r'^verirow_tenant_weight\{.*tenant="([^"]+)".*\} (\S+)$', metrics, re.MULTILINE)
    return seen | {"weights": {name: float(weight) for name, weight in sorted(weights)}}


def observe(build: Build, scratch: Path) -> Observation:
    stored, other = scratch / "stored", scratch / "other.toml"
    seen = {"tenants": tenants(build, stored / "tenants.toml")}
    other.write_bytes(b"\xef\xbb\xbf" + (stored / "tenants.toml").read_bytes().replace(b"\n", b"\r\n"))
    seen["tenants, saved on Windows"] = tenants(build, other)
    # Where the points are drawn is free, but each report must be one.
    lines = re.findall(r'<polyline[^>]* points="([^"]*)"', output_of(build.loadtest, "plot", stored / outputs.REPORT))
    return seen | {"points plotted from the report": [len(points.split()) for points in lines]}
