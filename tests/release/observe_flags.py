"""Each command's flags as its help lists them, and that a server starts from them or from their variables."""

import re
from pathlib import Path

from binaries import Build, output_of
from checkpoints import FAMILIES
from comparison import Observation, as_set

from server import COMPLETIONS


def parse(text: str) -> Observation:
    seen = {}
    for entry in re.split(r"\n(?= {2}-\w, --| {2,6}--\w)", text)[1:]:
        short, name, value = re.match(r" *(?:(-\w), )?(--[\w-]+)( <)?", entry).groups()
        flag = {"takes a value": bool(value)} | ({"short": short} if short else {})
        # A default of several words is a description, and its wording is free.
        for key, pattern in [("variable", r"\[env: (\w+)"), ("default", r"\[default: (\S+)\]")]:
            flag |= {key: found[1]} if (found := re.search(pattern, entry)) else {}
        listed = re.search(r"\[possible values: ([^]]+)\]", entry)
        values = listed[1].split(", ") if listed else re.findall(r"^ +- ([\w.-]+)", entry, re.MULTILINE)
        seen[name] = flag | ({"values": as_set(value.strip() for value in values)} if values else {})
    return seen


def started(build: Build, scratch: Path, flags: list[str], variables: dict[str, str]) -> Observation:
    with build.serve_with(flags, variables) as server:
        reply = server.post(COMPLETIONS, {"prompt": "a", "seed": 1}, {"Authorization": "Bearer -key"}).json()
        return {
            "model": reply["model"],
            "fingerprint": reply["system_fingerprint"],
            "tokens": reply["usage"]["total_tokens"],
            "without a key": server.get("/v1/models").status,
            "metrics": server.metrics_listener().get("/metrics").status,
            "dumps": len(list(scratch.glob(f"dumps/{reply['id']}*"))),
        }


def starts(build: Build, scratch: Path) -> Observation:
    settings = {
        "model": FAMILIES / "llama3", "served-model-name": "org/name", "host": "127.0.0.1", "port": 0,
        "metrics-port": 0, "api-key": "-key", "tenant-memory-mib": 64, "allow-origin": "http://a.test,http://b.test",
        "client-timeout": 30, "shutdown-grace": 0, "step-timeout": 60, "device": "cpu", "threads": 2,
        "cpu-kernels": "portable", "quantization": "q8_0", "kv-cache-dtype": "f16", "max-model-len": 12,
        "kv-cache-tokens": 16, "max-batch-tokens": 1, "shared-batch-tokens": 65536, "speculation": "auto",
        "draft-model": "self", "draft-quantization": "q4_0", "draft-tokens": 64, "max-logprobs": 1,
        "max-logprob-cells": 2**40, "template-date": "2025-02-03", "dump-logits": scratch / "dumps",
        "log-format": "json",
    }  # fmt: skip
    switches = {"allow-control-tokens": "1", "no-prefix-cache": "yes", "return-sampling-mask": "false"}
    flags = [text for name, value in settings.items() for text in (f"--{name}", str(value))]
    variables = {
        f"VERIROW_{name.upper().replace('-', '_')}": str(value) for name, value in (settings | switches).items()
    }
    # A build that ignored these two variables would take the default port, or download the default model.
    safe = ["--port", "0", "--model", str(settings["model"])]
    return {
        "from flags": started(build, scratch, flags + [f"--{name}" for name in switches], {}),
        "from variables": started(build, scratch, safe, variables),
    }


def observe(build: Build, scratch: Path) -> Observation:
    programs = {
        "verirow": (build.verirow, "serve compare audit"),
        "verirow-loadtest": (build.loadtest, "run list show plot"),
    }
    seen = {}
    for name, (binary, commands) in programs.items():
        seen[name] = parse(output_of(binary, "--help"))
        seen |= {f"{name} {command}": parse(output_of(binary, command, "--help")) for command in commands.split()}
        seen[f"{name} --version"] = output_of(binary, "--version").split()[0]
    seen["scenarios"] = as_set(line.split()[0] for line in output_of(build.loadtest, "list").splitlines())
    return seen | starts(build, scratch)
