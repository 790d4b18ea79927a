"""Servers on free loopback ports, which end with the tests."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

BINARY = os.environ["VERIROW_BINARY"]
FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def serving(model: str, *flags: str) -> Iterator[str]:
    command = [BINARY, "serve", "--port", "0", "--model", model, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


@pytest.fixture(scope="session")
def url() -> Iterator[str]:
    with serving(MODEL, "--return-sampling-mask") as address:
        yield address
