"""The kernels compile with the real NVRTC, through the server's own call, for the GPUs that it supports."""

import os
import re
import subprocess
from importlib.metadata import files
from pathlib import Path

import pytest
from conftest import BINARY

ROOT = Path(__file__).resolve().parents[2]
EM_CUDA = 190
# In this version, the ELF flags begin with the architecture.
FLAGS_OFFSET = 48


@pytest.mark.parametrize("capability", [80, 90])
def test_the_cubin_has_every_kernel(capability: int, tmp_path: Path) -> None:
    subprocess.run([ROOT / "tests/cuda/shim/build", tmp_path], check=True)
    # Only the driver stays a stand-in. It saves the cubin, which it can't run.
    (tmp_path / "libnvrtc.so").unlink()
    nvrtc = next(file for file in files("nvidia-cuda-nvrtc-cu12") if file.name == "libnvrtc.so.12").locate().parent
    settings = {"LD_LIBRARY_PATH": f"{tmp_path}:{nvrtc}", "SHIM_CAPABILITY": str(capability)}
    settings["SHIM_CUBIN"] = str(tmp_path / "kernels.cubin")
    command = [BINARY, "serve", "--device", "cuda", "--model", "acme/never-downloaded"]
    done = subprocess.run(command, env={**os.environ, **settings}, capture_output=True, text=True, check=False)
    assert "could not load the kernels" in done.stderr, done.stderr

    cubin = (tmp_path / "kernels.cubin").read_bytes()
    assert int.from_bytes(cubin[18:20], "little") == EM_CUDA and cubin[FLAGS_OFFSET] == capability
    listed = (ROOT / "src/backend/cuda/stream.rs").read_text("utf-8").split("KERNELS")[1].split("= [")[1].split("]")[0]
    names = re.findall(r'"(\w+)"', listed)
    assert len(names) > 10 and all(f".text.{name}\0".encode() in cubin for name in names)
