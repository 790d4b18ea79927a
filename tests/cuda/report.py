"""Tests and times the CUDA back end on this machine's GPU, and writes one report. A part that fails or runs out of
time doesn't stop the others. Options that aren't listed here go to the benchmark and to the table of kernels."""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
SETTINGS = {"VERIROW_TEST_GPU": "1", "VERIROW_TEST_BUNDLE": str(BUNDLE), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
# The start-up check runs every kernel. The server then exits, because the model doesn't exist.
START_UP = [str(BUNDLE / "verirow"), "serve", "--device", "cuda", "--port", "0", "--model", "none/none"]
CHECKED = "start-up check against the CPU passed"


@dataclass
class Part:
    name: str
    command: list[str]
    seconds: int
    # If there are signs, the part passes when its output contains them all. Otherwise its exit status decides.
    signs: tuple[str, ...] = ()
    needs_module: str | None = None
    log: str = "warn"
    # A timed part runs alone, so that it has the GPU to itself.
    is_timed: bool = False


def list_parts(test_filter: str, rest: list[str]) -> list[Part]:
    def script(name: str, *arguments: str) -> list[str]:
        return [sys.executable, str(BUNDLE / name), *arguments]

    def sanitizer(tool: str) -> Part:
        command = ["compute-sanitizer", "--tool", tool, "--print-limit", "4", *START_UP]
        return Part(f"sanitizer-{tool}", command, 120, (CHECKED, "SUMMARY: 0 "), log="info")

    tests = [str(BUNDLE / "server-tests"), test_filter, "--show-output"]
    return [
        Part("driver", ["nvidia-smi", "--query-gpu=name,driver_version,memory.total,power.limit", "--format=csv"], 20),
        Part("start-up", START_UP, 120, (CHECKED,), log="verirow=debug"),
        Part("tests", tests, 200),
        Part("oracle", script("oracle.py"), 200, needs_module="transformers"),
        *map(sanitizer, ("memcheck", "racecheck", "synccheck")),
        Part("kernels", script("kernel_table.py", *rest), 90, is_timed=True),
        Part("benchmark", script("benchmark.py", *rest), 280, is_timed=True),
    ]


def run(part: Part) -> tuple[str, str]:
    """Returns the part's outcome, and its section of the report."""
    if not shutil.which(part.command[0]):
        return f"skipped, without {part.command[0]}", ""
    if part.needs_module and not importlib.util.find_spec(part.needs_module):
        return f"skipped, without {part.needs_module}", ""
    start, environment = time.monotonic(), os.environ | SETTINGS | {"VERIROW_LOG": part.log}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    with subprocess.Popen(part.command, env=environment, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=part.seconds)[0]
            passed = all(sign in output for sign in part.signs) if part.signs else process.returncode == 0
        except subprocess.TimeoutExpired:
            # The servers that the part started are in its process group, so this ends them too.
            os.killpg(process.pid, signal.SIGKILL)
            output, passed = process.communicate()[0] + "\nIt ran out of time.", False
    outcome = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
    print(f"{part.name}: {outcome}", flush=True)
    return outcome, f"\n## {part.name}\n\n" + "".join(f"    {line}\n" for line in output.splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--skip", nargs="*", default=[], metavar="PART")
    parser.add_argument("--tests", default="cuda", help="run the tests whose names have this")
    options, rest = parser.parse_known_args()
    parts = list_parts(options.tests, rest)
    if unknown := set(options.skip) - {part.name for part in parts}:
        parser.error(f"there is no part named {unknown.pop()}")
    parts = [part for part in parts if part.name not in options.skip]

    results: dict[str, tuple[str, str]] = {}
    together = [part for part in parts if not part.is_timed]
    for group in [together, *([part] for part in parts if part.is_timed)]:
        with ThreadPoolExecutor(len(parts)) as pool:
            results |= zip((part.name for part in group), pool.map(run, group), strict=True)
        outcomes = "".join(f"- {name}: {outcome}\n" for name, (outcome, _) in results.items())
        sections = "".join(section for _, section in results.values())
        options.output.write_text(f"# verirow on a GPU\n\n{outcomes}{sections}", "utf-8")
    print(f"Wrote {options.output}")
    sys.exit(any(outcome.startswith("FAILED") for outcome, _ in results.values()))


if __name__ == "__main__":
    main()
