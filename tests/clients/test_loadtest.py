"""The load tester against a real server, and against a proxy that damages its answers."""

import json
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from conftest import BINARY, MODEL

ONE_ROLLOUT = """
description = "<script>"
replay = 1
tenant = [{ streams = 1, requests = 1 }]
kind = [{ route = "generate", prompt = "The sky", request = { max_tokens = 2, logprobs = 0 } }]
"""


def run(folder: Path, *arguments: str) -> tuple[int, Any]:
    command = [f"{BINARY}-loadtest", "run", "--json", "--html", "page.html", "--seed", "1", *arguments]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False)
    return done.returncode, json.loads(done.stdout)


def test_mixed_passes_from_any_folder(url: str, tmp_path: Path) -> None:
    status, report = run(tmp_path, "mixed", "--url", url, "--requests", "16")
    figures = report["sides"][0]["figures"]
    assert (status, figures["all.answered"], figures["server.replayed"]) == (0, 16, 8), report
    assert 0 < figures["all.logprob_overhead"] < 1
    assert (tmp_path / "page.html").read_text("utf-8").count("<svg") == 6


def test_a_threshold_that_fails_fails_the_run(url: str, tmp_path: Path) -> None:
    (tmp_path / "mine.toml").write_text(ONE_ROLLOUT + 'threshold = [{ figure = "all.answered", at_least = 2 }]')
    status, report = run(tmp_path, "mine.toml", "--url", url)
    assert (status, report["thresholds"][0]["passed"], report["sides"][0]["errors"]) == (1, False, {})
    assert "<script>" not in (tmp_path / "page.html").read_text("utf-8")


def test_bits_that_drift_are_caught(url: str, tmp_path: Path) -> None:
    class Drifting(BaseHTTPRequestHandler):
        drift = 0.0

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with urllib.request.urlopen(url + self.path, body) as answer:
                reply = json.load(answer)
            for choice in reply.get("choices", []):
                Drifting.drift += 1e-5
                entry = choice["logprobs"]["content"][0]
                for token in [entry, *entry["top_logprobs"]]:
                    token["logprob"] -= Drifting.drift
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    (tmp_path / "mine.toml").write_text(ONE_ROLLOUT)
    with ThreadingHTTPServer(("127.0.0.1", 0), Drifting) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        status, report = run(tmp_path, "mine.toml", "--url", f"http://127.0.0.1:{proxy.server_port}", "--model", MODEL)
        proxy.shutdown()
    assert (status, report["sides"][0]["errors"]) == (1, {"default: wrong: replayed alone, it gave other bits": 1})
