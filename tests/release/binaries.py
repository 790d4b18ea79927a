"""Runs the binaries of one build, each with a deadline."""

import os
import select
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from server import DEADLINE_SECONDS, Server

ROOT = Path(__file__).resolve().parents[2]
MODEL_NAME = "tiny"


class Exited(Exception):
    """A server ended before it listened."""

    def __init__(self, status: int, log: str) -> None:
        super().__init__(f"the server exited with status {status}: {log}")
        self.status, self.log = status, log


def environment(variables: dict[str, str]) -> dict[str, str]:
    """The caller's own settings must not reach a binary, and no binary may download."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("VERIROW_")}
    return kept | {"HF_HUB_OFFLINE": "1", "NO_COLOR": "1", "NO_PROXY": "*", "no_proxy": "*"} | variables


def run(*command: str | Path, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    """A command that passes its deadline is killed, and the error names it."""
    return subprocess.run(
        command,
        cwd=cwd,
        env=environment({}),
        capture_output=True,
        encoding="utf-8",
        timeout=DEADLINE_SECONDS,
        check=False,
    )


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    done = run(*command, cwd=cwd)
    assert done.returncode == 0, f"{command} exited with status {done.returncode}: {done.stderr}{done.stdout}"
    return done.stdout


def read_greeting(process: subprocess.Popen[bytes], last_words: str) -> str | None:
    """The output up to the end of the line that has `last_words`, or None if it ends before that."""
    deadline, text = time.monotonic() + DEADLINE_SECONDS, ""
    while "\n" not in text.partition(last_words)[2]:
        if not select.select([process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
            raise TimeoutError(f"waited {DEADLINE_SECONDS} s for {process.args} to print {last_words!r}")
        if not (piece := os.read(process.stdout.fileno(), 4096)):
            return None
        text += piece.decode()
    return text


@dataclass(frozen=True)
class Build:
    verirow: Path
    loadtest: Path

    @classmethod
    def from_environment(cls) -> "Build":
        verirow = os.environ.get("VERIROW_BINARY", ROOT / "target/debug/verirow")
        loadtest = os.environ.get("VERIROW_LOADTEST_BINARY", f"{verirow}-loadtest")
        return cls(Path(verirow).absolute(), Path(loadtest).absolute())

    def serve(self, model: Path, *flags: str | Path) -> AbstractContextManager[Server]:
        usual = ["--model", model, "--served-model-name", MODEL_NAME, "--port", "0", "--threads", "1"]
        return self.serve_with([*usual, *flags], {})

    @contextmanager
    def serve_with(self, flags: list[str | Path], variables: dict[str, str]) -> Iterator[Server]:
        command = [self.verirow, "serve", *flags]
        splits_ports = "--metrics-port" in flags or "VERIROW_METRICS_PORT" in variables
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, env=environment(variables), stdout=subprocess.PIPE, stderr=log) as process,
        ):
            try:
                greeting = read_greeting(process, "Metrics are at" if splits_ports else "listening on")
                if greeting is None:
                    status = process.wait(DEADLINE_SECONDS)
                    log.seek(0)
                    raise Exited(status, log.read().decode(errors="replace"))
                yield Server(greeting)
            finally:
                process.kill()
                process.wait(DEADLINE_SECONDS)
