"""The server finds the real NVRTC where users have it, and every kernel compiles with both major versions."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from conftest import BINARY

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = Path(sysconfig.get_path("purelib"))
WHEEL_FOLDERS = {12: PACKAGES / "nvidia/cuda_nvrtc/lib", 13: PACKAGES / "nvidia/cu13/lib"}


@pytest.fixture(scope="module")
def driver(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Only the driver is a stand-in. It finds each kernel in the cubins, and can run none."""
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run([ROOT / "tests/cuda/shim/build", folder], check=True)
    (folder / "libnvrtc.so").unlink()
    return folder


def start(driver: Path, major: int, capability: int, precision: str, **settings: str) -> str:
    """Returns the log of a start with a driver for this major version of CUDA."""
    settings |= {"LD_LIBRARY_PATH": str(driver), "VERIROW_LOG": "verirow=debug"}
    settings |= {"SHIM_CAPABILITY": str(capability), "SHIM_DRIVER_VERSION": str(1000 * major)}
    command = [BINARY, "serve", "--device", "cuda", "--precision", precision, "--model", "acme/never-downloaded"]
    return subprocess.run(command, env=settings, capture_output=True, text=True, check=False).stderr


@pytest.mark.parametrize(
    ("major", "capability", "precision"), [(12, 80, "exact"), (12, 90, "exact"), (13, 90, "exact"), (13, 90, "fast")]
)
def test_every_kernel_compiles_without_spills(driver: Path, major: int, capability: int, precision: str) -> None:
    log = start(driver, major, capability, precision, VIRTUAL_ENV=sys.prefix)
    assert f"found NVRTC {major} in {WHEEL_FOLDERS[major]}" in log, log
    assert "could not launch a kernel" in log and "NVRTC remarks" not in log, log


def test_nvrtc_is_found_in_toolkits_and_environments(driver: Path, tmp_path: Path) -> None:
    toolkit = tmp_path / "cuda [13]"
    toolkit.mkdir()
    (toolkit / "lib64").symlink_to(WHEEL_FOLDERS[13])
    places = [
        ({"CUDA_HOME": str(toolkit)}, toolkit / "lib64"),
        ({"PATH": str(toolkit / "bin")}, toolkit / "lib64"),
        ({"PATH": f"{sys.prefix}/bin"}, WHEEL_FOLDERS[13]),
        ({"CONDA_PREFIX": sys.prefix}, WHEEL_FOLDERS[13]),
        ({"PYTHONPATH": str(PACKAGES)}, WHEEL_FOLDERS[13]),
    ]
    for settings, folder in places:
        # A GPU this old is refused after the search, and before anything is compiled.
        log = start(driver, 13, 75, "exact", **settings)
        assert f"found NVRTC 13 in {folder}" in log and "is sm_75" in log, log
    relative = os.path.relpath(toolkit)
    assert relative not in start(driver, 13, 75, "exact", CUDA_HOME=relative)
