"""Rehearses the hardware run on the shim, from the unpacked archive and with no Rust on the path."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# The tests of the Rust crate compile the kernels for the host into this folder too.
SHIM = ROOT / "target/tmp/cuda-shim"
WORKLOAD = "--streams 2 --tokens 3 --prefill 20 --rounds 1 --bandwidth 1 --tflops 1"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    subprocess.run([ROOT / "tests/cuda/shim/build", SHIM], check=True)
    subprocess.run([ROOT / "tests/cuda/bundle", "--dev"], check=True)
    archive = ROOT / "target/verirow-gpu.tar.gz"
    assert archive.stat().st_size < 50e6
    folder = tmp_path_factory.mktemp("gpu")
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    return folder


def report(bundle: Path, command: str, *options: str, **settings: str) -> tuple[int, str, dict[str, str]]:
    """Returns the exit status, the report, and the first word of each part's outcome."""
    path = [folder for folder in os.get_exec_path() if not shutil.which("cargo", path=folder)]
    environment = {"PATH": os.pathsep.join(path), "LD_LIBRARY_PATH": str(SHIM), "TMPDIR": str(bundle)} | settings
    arguments = [sys.executable, "verirow-gpu/report.py", command, "kept/reports", *options]
    status = subprocess.run(arguments, cwd=bundle, env=environment, check=False).returncode
    text = (bundle / f"kept/reports/{command}.md").read_text("utf-8")
    return status, text, dict(re.findall(r"^- (.+?): ([\w-]+)", text, re.MULTILINE))


def test_the_checks_go_on_with_the_kernels_that_pass(bundle: Path) -> None:
    small = ["--tests", "cuda::ties", "--oracle", "--tokens 12 --crowd 1 no-such-family mistral head"]
    status, text, outcomes = report(bundle, "checks", *small, SHIM_WRONG_OVERLAP="1")
    wanted = {
        "start-up with hopper": "FAILED",
        "start-up with hopper-no-overlap": "passed",
        "start-up with portable": "passed",
        "kernels of the other parts": "hopper-no-overlap",
        "tests": "passed",
        "package": "passed",
        "oracle": "FAILED",
    }
    assert status == 1 and wanted.items() <= outcomes.items(), text
    assert "These cases failed: no-such-family\n" in text and "classifier's token_embed" in text, text
    assert "1 passed" in text and "a relative drift of" in text, text


def test_the_timings_cover_every_setting(bundle: Path) -> None:
    status, text, outcomes = report(bundle, "timings", "--shape", "tiny", "--skip", "kernels", *WORKLOAD.split())
    assert status == 0 and outcomes["benchmark"] == "passed", text
    assert text.count("after 20 tokens each") == 6 and "--kv-cache-dtype f32: mean" in text, text


def test_the_table_of_kernels_has_whole_steps_of_a_deep_model(bundle: Path) -> None:
    options = ["--shape", "llama3-8b-depth", "--skip", "benchmark", *WORKLOAD.split()]
    status, text, _ = report(bundle, "timings", *options)
    assert status == 0 and re.findall(r"^ +(\d+) rows? .* ms$", text, re.MULTILINE) == ["1", "2", "20"], text
    assert re.findall(r"attend_f16 +(\d+)", text) == ["32"] * 3, text


def test_a_command_that_runs_out_of_time_leaves_its_report(bundle: Path) -> None:
    status, text, outcomes = report(bundle, "checks", "--seconds", "0")
    assert status == 1 and outcomes["the other parts"] == "skipped" and "It ran out of time." in text, text
