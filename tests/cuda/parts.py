"""Runs the parts of a hardware run within one time limit, and rewrites the report after each of them."""

import importlib.util
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Part:
    name: str
    command: list[str]
    seconds: int
    # If there are signs, the part passes when its output contains them all. Otherwise its exit status decides.
    signs: tuple[str, ...] = ()
    # If the output contains this, the part doesn't apply to the machine.
    skip_sign: str | None = None
    needs_module: str | None = None
    settings: dict[str, str] = field(default_factory=dict)

    def missing(self) -> str | None:
        """Returns the program or the module that this machine lacks for the part."""
        if not shutil.which(self.command[0]):
            return self.command[0]
        if self.needs_module and not importlib.util.find_spec(self.needs_module):
            return self.needs_module
        return None

    def run(self, seconds: float) -> tuple[bool, str]:
        """Returns whether the part passed, and all that it printed."""
        with subprocess.Popen(
            self.command,
            env=os.environ | self.settings,
            start_new_session=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            try:
                output = process.communicate(timeout=seconds)[0]
            except subprocess.TimeoutExpired:
                # The servers that the part started are in its process group, so this ends them too.
                os.killpg(process.pid, signal.SIGKILL)
                return False, process.communicate()[0] + "\nIt ran out of time."
        return all(sign in output for sign in self.signs) if self.signs else process.returncode == 0, output


class Report:
    def __init__(self, file: Path, seconds: float, skipped: list[str]) -> None:
        self.file = file
        self.deadline = time.monotonic() + seconds
        self.skipped = skipped
        self.has_failure = False
        self.outcomes = f"# verirow on a GPU: {file.stem}\n\n"
        self.sections = ""
        self.writing = threading.Lock()

    def run(self, part: Part) -> bool:
        """Runs the part, and returns whether it passed."""
        if part.name in self.skipped:
            return False
        if missing := part.missing():
            self.add(part.name, f"skipped, without {missing}")
            return False
        start = time.monotonic()
        passed, output = part.run(max(0, min(part.seconds, self.deadline - start)))
        if part.skip_sign and part.skip_sign in output:
            self.add(part.name, f"skipped, since it {part.skip_sign}")
            return False
        self.has_failure |= not passed
        self.add(part.name, f"{'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s", output)
        return passed

    def run_together(self, parts: list[Part]) -> None:
        with ThreadPoolExecutor(len(parts)) as pool:
            list(pool.map(self.run, parts))

    def add(self, name: str, outcome: str, output: str = "") -> None:
        with self.writing:
            print(f"{name}: {outcome}", flush=True)
            self.outcomes += f"- {name}: {outcome}\n"
            if output:
                self.sections += f"\n## {name}\n\n" + "".join(f"    {line}\n" for line in output.splitlines())
            self.file.write_text(self.outcomes + self.sections, "utf-8")
