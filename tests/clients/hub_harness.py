"""Runs the server and huggingface_hub against the mock Hub, with nothing from the caller's environment."""

import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from conftest import BINARY, FIXTURES
from hub_mock import DEADLINE_SECONDS, Hub, Repo, etag

ID, WEIGHTS = "acme/tiny", "model.safetensors"
FILES = {path.name: path.read_bytes() for path in sorted((FIXTURES / "families/qwen3").iterdir())}
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def retrained(seed: int) -> dict[str, bytes]:
    """Weights with the same header and size, so that only their hash tells them apart."""
    content = FILES[WEIGHTS]
    tensor = dict(safetensors.deserialize(content))["model.embed_tokens.weight"]
    rows = np.frombuffer(tensor["data"], np.uint8).reshape(tensor["shape"][0], -1)
    return {WEIGHTS: content.replace(rows.tobytes(), np.roll(rows, seed, axis=0).tobytes())}


def wait_for(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited {DEADLINE_SECONDS} s for {what}"
        time.sleep(0.01)


class Replica:
    """One start of the server. It prints to files, so that a full pipe can't block it."""

    def __init__(self, arguments: list[str], env: dict[str, str], folder: Path) -> None:
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        command = [Path(BINARY).resolve(), "serve", "--port", "0", "--model", *arguments]
        with self.stdout.open("w") as stdout, self.stderr.open("w") as stderr:
            self.process = subprocess.Popen(command, env=env, cwd=folder, stdout=stdout, stderr=stderr)

    def close(self) -> None:
        self.process.kill()
        self.process.wait(DEADLINE_SECONDS)

    def terminate(self) -> int:
        self.process.terminate()
        wait_for("the server to end on SIGTERM", self.has_ended)
        return self.process.returncode

    @property
    def log(self) -> str:
        return self.stderr.read_text()

    def has_started(self) -> bool:
        return "\n" in self.stdout.read_text()

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def wait_for(self, what: str, condition: Callable[[], object]) -> None:
        """Fails early if the server starts or ends first."""
        wait_for(what, lambda: condition() or self.has_started() or self.has_ended())
        assert condition(), f"the server started or ended before {what}:\n{self.log}"

    def refusal(self) -> str:
        """The one line with which a server whose log is off refuses to start."""
        self.wait_for("its refusal", self.has_ended)
        message = self.log
        assert self.process.returncode > 0 and not self.has_started(), message
        assert message.startswith("error: ") and len(message.splitlines()) == 1, message
        return message

    def logprobs(self) -> list[float]:
        self.wait_for("its first line", self.has_started)
        address = self.stdout.read_text().splitlines()[0].split()[-1].removeprefix("http://")
        body = {"prompt": [5, 6, 7, 8], "echo": True, "max_tokens": 2, "temperature": 0, "logprobs": 1}
        with closing(HTTPConnection(address, timeout=DEADLINE_SECONDS)) as link:
            link.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            reply = json.load(link.getresponse())
        assert "choices" in reply, reply
        return reply["choices"][0]["logprobs"]["token_logprobs"]


@functools.cache
def _local_logprobs(files: tuple[tuple[str, bytes], ...], model: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, machine(Path(folder)) as local:
        return local.serve(str(local.write_folder(dict(files)) / model))


def local_logprobs(changes: dict[str, bytes] | None = None, model: str = "") -> list[float]:
    """What the tiny model gives with these changes from a local folder, or from the file `model` in it."""
    return _local_logprobs(tuple((FILES | (changes or {})).items()), model)


class Machine:
    """An empty home folder, and a Hub with the tiny model on its main branch."""

    def __init__(self, root: Path, stack: ExitStack) -> None:
        self._root, self._stack = root, stack
        self.hub = stack.enter_context(closing(Hub()))
        self.repo = self.hub.repos[ID] = Repo()
        self.commit = self.repo.push(FILES)
        self.home = root / "home"
        self.home.mkdir()
        self.hf_home = self.home / "hf"
        self.cache = self.hf_home / "hub"
        self.storage = self.cache / "models--acme--tiny"
        self.env = {"HOME": str(self.home), "HF_HOME": str(self.hf_home)}

    def _environment(self, extra: dict[str, str]) -> dict[str, str]:
        return self.env | extra | {"HF_ENDPOINT": self.hub.url}

    def write_folder(self, files: dict[str, bytes]) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._root))
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return folder

    def blob(self, file: str, suffix: str = "") -> Path:
        return self.storage / "blobs" / (etag(file, FILES[file]) + suffix)

    def ref(self, name: str = "main") -> str:
        return (self.storage / "refs" / name).read_text()

    def launch(self, model: str = ID, *flags: str, **env: str) -> Replica:
        replica = Replica([model, *flags], self._environment(env), self.write_folder({}))
        return self._stack.enter_context(closing(replica))

    def serve(self, model: str = ID, *flags: str, **env: str) -> list[float]:
        """Starts the server for one request. Its log stays in `self.log`."""
        with closing(self.launch(model, *flags, **env)) as replica:
            logprobs = replica.logprobs()
        self.log = replica.log
        return logprobs

    def refusal(self, model: str = ID, *flags: str, **env: str) -> str:
        return self.launch(model, *flags, VERIROW_LOG="off", **env).refusal()

    def python(self, *calls: str, **env: str) -> list[Any]:
        """Evaluates calls of huggingface_hub's functions. An error gives the name of its class."""
        script = (
            "import json, sys, huggingface_hub as hf\n"
            "for call in sys.argv[1:]:\n"
            "    try: print(json.dumps(eval(call), default=str))\n"
            "    except Exception as error: print(json.dumps(type(error).__name__)); print(error, file=sys.stderr)\n"
        )
        env = self._environment({"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"} | env)
        output = subprocess.check_output(
            [sys.executable, "-B", "-c", script, *calls], env=env, timeout=DEADLINE_SECONDS
        )
        return [json.loads(line) for line in output.splitlines()]


@contextmanager
def machine(root: Path) -> Iterator[Machine]:
    with ExitStack() as stack:
        yield Machine(root, stack)
