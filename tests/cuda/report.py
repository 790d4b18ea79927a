"""Checks or times the CUDA back end on this machine's GPU, and writes checks.md or timings.md into a folder. A part
that fails or runs out of time doesn't stop the others. Options that aren't listed here go to the timed parts."""

import argparse
import os
import sys
from pathlib import Path

from parts import Part, Report

BUNDLE = Path(__file__).resolve().parent
# With time to spare for ending the last part, a command stays under eight minutes.
SECONDS = 450
# The start-up check runs every kernel. The server then exits, because the model doesn't exist.
START_UP = [str(BUNDLE / "verirow"), "serve", "--device", "cuda", "--port", "0", "--model", "none/none"]
CHECKED = "start-up check against the CPU passed"
# The fastest comes first.
KERNEL_SETS = ("hopper", "hopper-no-overlap", "portable")
SANITIZERS = ("memcheck", "racecheck", "synccheck")
DRIVER = Part("driver", ["nvidia-smi", "--query-gpu=name,driver_version,memory.total,power.limit", "--format=csv"], 20)
SKIPPABLE = ("driver", "tests", "oracle", "package", *SANITIZERS, "kernels", "benchmark")


def script(name: str, *arguments: str) -> list[str]:
    return [sys.executable, str(BUNDLE / name), *arguments]


def choose_kernels(report: Report, tries_all: bool) -> bool:
    """Runs the start-up check alone, and makes all later parts use the fastest set of kernels that passes it."""
    passing = []
    for kernels in KERNEL_SETS:
        settings = {"VERIROW_CUDA_KERNELS": kernels, "VERIROW_LOG": "verirow=debug"}
        part = Part(f"start-up with {kernels}", START_UP, 60, (CHECKED,), settings=settings, skip_sign="needs sm_90")
        if (tries_all or not passing) and report.run(part):
            passing.append(kernels)
    if not passing:
        report.add("the other parts", "skipped, since no set of kernels passed")
        return False
    report.add("kernels of the other parts", passing[0])
    os.environ.update(VERIROW_CUDA_KERNELS=passing[0], VERIROW_TEST_GPU=passing[0])
    return True


def run_checks(report: Report, options: argparse.Namespace) -> None:
    # Rust's harness would hold back a failure's message until the end, which a run that is killed never reaches.
    tests = [str(BUNDLE / "server-tests"), *options.tests, "--nocapture"]
    parts = [
        Part("tests", tests, SECONDS),
        Part("oracle", script("oracle.py", *options.oracle.split()), SECONDS, needs_module="transformers"),
        Part("package", script("package.py"), SECONDS, needs_module="tqdm"),
    ]
    for tool in SANITIZERS:
        command = ["compute-sanitizer", "--tool", tool, "--print-limit", "4", *START_UP]
        parts.append(Part(tool, command, 180, (CHECKED, "SUMMARY: 0 "), settings={"VERIROW_LOG": "info"}))
    report.run_together(parts)


def run_timings(report: Report, workload: list[str]) -> None:
    """Runs one part at a time, so that each has the GPU to itself."""
    if report.run(Part("model", script("workload.py", *workload), 120)):
        report.run(Part("kernels", script("kernel_table.py", *workload), 90))
        report.run(Part("benchmark", script("benchmark.py", *workload), SECONDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("command", choices=("checks", "timings"))
    parser.add_argument("output", type=Path, help="the folder for the report")
    parser.add_argument("--skip", nargs="*", default=[], choices=SKIPPABLE)
    parser.add_argument("--tests", nargs="*", default=["cuda"], help="run the tests whose names have one of these")
    parser.add_argument("--oracle", default="", help="arguments for oracle.py")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for the whole command")
    options, workload = parser.parse_known_args()
    if workload and options.command == "checks":
        parser.error(f"unrecognized arguments: {' '.join(workload)}")
    os.environ.update(VERIROW_TEST_BUNDLE=str(BUNDLE), VERIROW_LOG="warn", HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    # The server looks for NVRTC in the Python environments on the path, and this interpreter's may have PyTorch's.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])

    options.output.mkdir(parents=True, exist_ok=True)
    report = Report(options.output / f"{options.command}.md", options.seconds, options.skip)
    report.run(DRIVER)
    has_kernels = choose_kernels(report, tries_all=options.command == "checks")
    if has_kernels and options.command == "checks":
        run_checks(report, options)
    elif has_kernels:
        run_timings(report, workload)
    print(f"Wrote {report.file}")
    sys.exit(report.has_failure or not has_kernels)


if __name__ == "__main__":
    main()
