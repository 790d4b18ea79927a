"""The load tester against a real server, and against a proxy that damages its answers."""

import html
import json
import re
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest
from conftest import BINARY, FIXTURES, MODEL, first_line
from fleet_harness import free_port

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


@pytest.mark.parametrize(
    ("scenarios", "flags", "passed", "not_run", "cause"),
    [
        (["good.toml", "refused.toml", "good.toml"], [], 1, ["refused.toml", "good.toml"], "HTTP 400"),
        (["good.toml", "missing.toml"], [], 0, ["good.toml", "missing.toml"], "missing.toml"),
        (["good.toml"], ["--peer", "http://127.0.0.1:0"], 0, ["good.toml"], "/v1/models"),
        (["good.toml", "slow.toml"], [], 1, ["slow.toml"], "interrupted"),
        (["good.toml", "good.toml"], [], 2, [], ""),
    ],
)
def test_the_page_shows_what_did_not_run(
    url: str, tmp_path: Path, scenarios: list[str], flags: list[str], passed: int, not_run: list[str], cause: str
) -> None:
    (tmp_path / "good.toml").write_text(ONE_ROLLOUT)
    (tmp_path / "refused.toml").write_text(ONE_ROLLOUT.replace("max_tokens = 2", "temperature = 9"))
    (tmp_path / "slow.toml").write_text(ONE_ROLLOUT.replace("requests = 1", "requests = 100000"))
    page = tmp_path / "page.html"
    page.write_text("An earlier run: Passed.")
    command = [f"{BINARY}-loadtest", "run", "--json", "--html", page, "--url", url, *scenarios, *flags]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as tester:
        if cause == "interrupted":
            first_line(tester)
            tester.kill()
        tester.communicate()
    text = html.unescape(page.read_text("utf-8"))
    assert (text.count("Passed."), re.findall("Not run: ([^<]*)", text)) == (passed, not_run)
    assert cause in text and ("Unfinished." in text) == bool(not_run) == (tester.returncode != 0)


def test_both_servers_are_started_anew_for_each_round(tmp_path: Path) -> None:
    (tmp_path / "mine.toml").write_text(ONE_ROLLOUT)
    flags = []
    for name, url_flag, command_flag in [("a", "--url", "--command"), ("b", "--peer", "--peer-command")]:
        port = free_port()
        serve = f"{BINARY} serve --port {port} --model {FIXTURES}/families/llama3"
        flags += [url_flag, f"http://127.0.0.1:{port}", command_flag, f"sh -c 'printf {name} >> starts; exec {serve}'"]
    status, report = run(tmp_path, "mine.toml", "--rounds", "3", *flags)
    assert (status, (tmp_path / "starts").read_text()) == (0, "ab" * 2 + "ab" + "ba" + "ab")
    low, high = report["ratio_interval"]
    assert 0 < low < high
