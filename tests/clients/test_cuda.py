"""The kernels compile with the real NVRTC, and the bundle for a GPU runs on the shim."""

import os
import subprocess
import sys
import tarfile
from importlib.metadata import files
from pathlib import Path

import pytest
from conftest import BINARY

ROOT = Path(__file__).resolve().parents[2]
BUILD_SHIM = ROOT / "tests/cuda/shim/build"


@pytest.mark.parametrize(("capability", "precision"), [(80, "exact"), (90, "exact"), (90, "fast")])
def test_every_kernel_compiles_without_spills(capability: int, precision: str, tmp_path: Path) -> None:
    subprocess.run([BUILD_SHIM, tmp_path], check=True)
    # Only the driver stays a stand-in. It finds each kernel in the cubins, and can run none.
    (tmp_path / "libnvrtc.so").unlink()
    nvrtc = next(file for file in files("nvidia-cuda-nvrtc-cu12") if file.name == "libnvrtc.so.12").locate().parent
    settings = {"LD_LIBRARY_PATH": f"{tmp_path}:{nvrtc}", "SHIM_CAPABILITY": str(capability)}
    settings["VERIROW_LOG"] = "verirow=debug"
    command = [BINARY, "serve", "--device", "cuda", "--precision", precision, "--model", "acme/never-downloaded"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert "could not launch a kernel" in done.stderr and "NVRTC remarks" not in done.stderr, done.stderr


def test_the_bundle_reports_each_part_and_goes_on_after_a_failure(tmp_path: Path) -> None:
    # The tests of the Rust crate have compiled the kernels for the host into this folder.
    shim, archive = ROOT / "target/tmp/cuda-shim", ROOT / "target/verirow-gpu.tar.gz"
    subprocess.run([BUILD_SHIM, shim], check=True)
    subprocess.run([ROOT / "tests/cuda/bundle", "--dev"], check=True)
    assert archive.stat().st_size < 50e6
    with tarfile.open(archive) as bundle:
        bundle.extractall(tmp_path, filter="data")

    def report(*options: str, **settings: str) -> tuple[int, str]:
        small = [
            "--shape",
            "tiny",
            "--streams",
            "2",
            "--tokens",
            "4",
            "--prefill",
            "80",
            "--rounds",
            "1",
            "--tests",
            "cuda::padding",
        ]
        others = ["--skip", "driver", "oracle", "sanitizer-memcheck", "sanitizer-racecheck", "sanitizer-synccheck"]
        command = [sys.executable, "verirow-gpu/report.py", *small, *others, *options]
        environment = os.environ | {"LD_LIBRARY_PATH": str(shim)} | settings
        status = subprocess.run(command, cwd=tmp_path, env=environment, check=False).returncode
        return status, (tmp_path / "gpu-report.md").read_text("utf-8")

    status, text = report()
    assert status == 0 and text.count(": passed in") == 4, text
    assert all(sign in text for sign in ("1 passed", "matmul_1x8", "80 rows:", "tokens a second", "for the host")), text
    status, text = report(SHIM_WRONG_FRAGMENTS="1")
    assert status == 1 and text.count(": FAILED in") == 4, text
