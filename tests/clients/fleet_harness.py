"""What the tests of several replicas share: processes that end with the test, a real store, and plain requests."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import pytest
from conftest import FIXTURES

TINY_MODEL = str(FIXTURES / "families" / "llama3")
WAIT_SECONDS = 60
HTTP = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits(max_connections=None))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_until(condition: Callable[[], Any], what: str) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting until {what}")
        time.sleep(0.02)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command: list[str], port: int | None = None, **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Waits until the process listens at `port`, if one is given."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            if port is not None:
                wait_until(lambda: is_listening(port), f"{command} listens")
            yield process
        finally:
            process.kill()


@contextmanager
def store(port: int, *flags: str) -> Iterator[subprocess.Popen[str]]:
    """Set `VERIROW_TEST_STORE=valkey-server` to test against Valkey."""
    command = [
        os.environ.get("VERIROW_TEST_STORE", "redis-server"),
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
        "--save",
        "",
        *flags,
    ]
    with running(command, port, stdout=subprocess.DEVNULL) as process:
        yield process


def tenants_file(folder: Path, **limits: int) -> str:
    """Writes the tenant `one`, which has `limits`, and the tenant `other`. Each one's key is its name."""
    lines = "".join(f"{name} = {value}\n" for name, value in limits.items())
    path = folder / "tenants.toml"
    path.write_text(f'[[tenant]]\nname = "one"\nkeys = ["one"]\n{lines}[[tenant]]\nname = "other"\nkeys = ["other"]\n')
    return str(path)


def call(url: str, body: Any = None, key: str = "one", method: str | None = None) -> httpx.Response:
    method = method or ("GET" if body is None else "POST")
    return HTTP.request(method, url, json=body, headers={"Authorization": f"Bearer {key}"})


def ok(url: str, body: Any = None, key: str = "one") -> Any:
    reply = call(url, body, key)
    assert reply.status_code == 200, reply.text
    return reply.json()


def metric(url: str, name: str) -> float:
    """Returns the sum of the metric's series."""
    lines = call(f"{url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))
