"""The wheel: its commands, its types and the examples."""

import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from conftest import BINARY, FIXTURES, first_line

ROOT = Path(__file__).resolve().parents[2]
MODEL = str(FIXTURES / "families" / "qwen3")


def test_a_script_in_vllms_style_runs() -> None:
    printed = subprocess.check_output([sys.executable, ROOT / "tests" / "python" / "example.py", MODEL], text=True)
    assert printed.strip() in ["yes", "no"]


def test_the_readmes_example_runs_in_a_new_environment(tmp_path: Path) -> None:
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    [wheel] = (ROOT / "target" / "test-wheel").glob("*.whl")
    assert "-abi3-" in wheel.name
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", wheel]
    subprocess.run(install, check=True, env=environment)
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    printed = subprocess.check_output([python, "-c", example], cwd=tmp_path, env=environment, text=True)
    assert "Paris" in printed


def test_the_wheel_has_its_types() -> None:
    assert {"verirow/py.typed", "verirow/_native.pyi"} <= set(map(str, importlib.metadata.files("verirow")))


def test_the_commands_pass_on_their_arguments_and_status() -> None:
    version = subprocess.check_output([BINARY, "--version"], text=True)
    assert version.split() == ["verirow", importlib.metadata.version("verirow")]
    refused = subprocess.run([BINARY, "serve", "--threads", "0"], check=False, capture_output=True, text=True)
    assert refused.returncode == 2 and "--threads" in refused.stderr
    loadtest = f"{BINARY}-loadtest"
    assert "one-stream" in subprocess.check_output([loadtest, "list"], text=True)
    assert subprocess.run([loadtest, "show", "no-such-scenario"], check=False, capture_output=True).returncode == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_server_shuts_down_on_a_signal(number: int) -> None:
    command = [BINARY, "serve", "--port", "0", "--model", MODEL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert first_line(server)
            server.send_signal(number)
            log = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert server.returncode == 0 and "KeyboardInterrupt" not in log
