"""Servers on free loopback ports, which end with the tests."""

import os
import select
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

BINARY = os.environ["VERIROW_BINARY"]
FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A start may include a download.
START_SECONDS = 300


def first_line(process: subprocess.Popen[str]) -> str:
    """Returns an empty string if the process ends without a line."""
    if not select.select([process.stdout], [], [], START_SECONDS)[0]:
        process.kill()
        pytest.fail(f"gave up waiting for the first line of {process.args}")
    return process.stdout.readline()


@contextmanager
def serving(model: str, *flags: str, port: int = 0) -> Iterator[str]:
    command = [BINARY, "serve", "--port", str(port), "--model", model, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield first_line(server).split()[-1]
        finally:
            server.kill()


@pytest.fixture(scope="session")
def url() -> Iterator[str]:
    with serving(MODEL, "--return-sampling-mask") as address:
        yield address


@pytest.fixture
def drafting_url() -> Iterator[str]:
    """A server that is certain to draft. Without a fixed length, that depends on the times that it measures."""
    with serving(MODEL, "--draft-tokens", "3") as address:
        yield address
