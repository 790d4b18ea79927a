"""Replicas behind vllm-router, and behind the proxy of deploy/nginx.conf."""

import json
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from conftest import MODEL, serving
from fleet_harness import HTTP, TINY_MODEL, call, free_port, metric, ok, running, store, wait_until

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
CONVERSATIONS = 24
TURNS = 5
WORDS = ["river", "stone", "cloud", "market", "winter", "letter", "garden", "engine", "window", "forest", "bridge"]


@contextmanager
def routed(urls: list[str], policy: str) -> Iterator[str]:
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    flags += f" --policy {policy} --worker-startup-check-interval 1 --log-level warning"
    program = str(Path(sys.executable).with_name("vllm-router"))
    with running([program, *flags.split(), "--worker-urls", *urls], port, stdout=subprocess.DEVNULL):
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: call(f"{url}/v1/models").status_code == 200, "the router has workers")
        yield url


class Load(NamedTuple):
    clients: int
    # Each conversation begins with its own document. Without one, all share the template's system prompt.
    document_words: int
    streams: bool


def answer(url: str, messages: list[dict[str, str]], streams: bool) -> int:
    """Appends the reply to the conversation, and returns how many of its prompt's tokens were cached."""
    body = {"model": MODEL, "messages": messages, "max_tokens": 8, "temperature": 0}
    if streams:
        text = call(
            f"{url}/v1/chat/completions", {**body, "stream": True, "stream_options": {"include_usage": True}}
        ).text
        *chunks, reply = (json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {"))
        content = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    else:
        reply = ok(f"{url}/v1/chat/completions", body)
        content = reply["choices"][0]["message"]["content"]
    messages.append({"role": "assistant", "content": content})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def cached_tokens_of_conversations(url: str, load: Load) -> int:
    """Each conversation takes a turn, in an order that changes from turn to turn."""
    generator = random.Random(1)
    conversations: list[list[dict[str, str]]] = [[] for _ in range(CONVERSATIONS)]
    for messages in conversations if load.document_words else []:
        messages.append({"role": "system", "content": " ".join(generator.choices(WORDS, k=load.document_words))})
    cached = 0
    with ThreadPoolExecutor(load.clients) as pool:
        for _ in range(TURNS):
            generator.shuffle(conversations)
            for messages in conversations:
                messages.append({"role": "user", "content": " ".join(generator.choices(WORDS, k=50))})
            cached += sum(pool.map(lambda messages: answer(url, messages, load.streams), conversations))
    return cached


def replica_tokens(load: Load) -> int:
    """A replica has room for half of the conversations."""
    return (384 + load.document_words) * CONVERSATIONS // 2


def cached_tokens_behind(policy: str, load: Load, folder: Path) -> int:
    def replica(name: str) -> AbstractContextManager[str]:
        endpoints = {key: f"ipc://{folder}/{name}{key[0]}" for key in ("endpoint", "replay_endpoint")}
        events = json.dumps({"enable_kv_cache_events": True, **endpoints})
        cache = str(replica_tokens(load))
        return serving(MODEL, "--threads", "1", "--kv-cache-tokens", cache, "--kv-events-config", events)

    with replica("a") as a, replica("b") as b, replica("c") as c, routed([a, b, c], policy) as router:
        return cached_tokens_of_conversations(router, load)


def kv_aware_share(load: Load, folder: Path) -> float:
    with serving(MODEL, "--kv-cache-tokens", str(3 * replica_tokens(load))) as url:
        alone = cached_tokens_of_conversations(url, load)
    kv_aware, round_robin = (
        cached_tokens_behind(policy, load, folder) / alone for policy in ("kv_aware", "round_robin")
    )
    print(f"{load}: of {alone} cached tokens, kv_aware gets {kv_aware:.3f} and round robin {round_robin:.3f}")
    assert round_robin < 0.9
    return kv_aware


def test_kv_aware_routing_caches_almost_as_much_as_one_server(tmp_path: Path) -> None:
    assert kv_aware_share(Load(clients=6, document_words=1000, streams=True), tmp_path) >= 0.9


@pytest.mark.xfail(reason="The router's own costs give up hits under these loads; see docs/fleet.md.")
@pytest.mark.parametrize("load", [Load(6, 1000, False), Load(6, 0, False), Load(1, 0, False)], ids=str)
def test_it_does_under_other_loads_too(load: Load, tmp_path: Path) -> None:
    assert kv_aware_share(load, tmp_path) >= 0.9


def test_an_update_and_a_pause_through_the_router_reach_every_replica(tmp_path: Path) -> None:
    shutil.copytree(TINY_MODEL, tmp_path / "step")
    body = {"model": TINY_MODEL, "prompt": "a", "max_tokens": 2, "return_weight_versions": True}
    with ExitStack() as processes:
        flags = ["--updates-from", str(tmp_path), "--follow-updates"]
        urls = [processes.enter_context(serving(TINY_MODEL, *flags)) for _ in range(3)]
        router = processes.enter_context(routed(urls, "round_robin"))
        ok(f"{router}/pause", {})
        # As many 503s would open every circuit breaker for a minute.
        assert {call(f"{router}/v1/completions", body).status_code for _ in range(8)} == {429}
        ok(f"{router}/update_weights", {"weight_dir": str(tmp_path / "step")})
        ok(f"{router}/resume", {})
        for url in [router, *urls]:
            assert ok(f"{url}/v1/completions", body)["choices"][0]["weight_versions"][0]["version"] == "step"


def test_the_plain_proxy_passes_everything(tmp_path: Path) -> None:
    store_port, port = free_port(), free_port()
    flags = ["--api-key", "one", "--shared-state", f"redis://127.0.0.1:{store_port}"]
    flags += ["--updates-from", str(tmp_path), "--follow-updates"]
    with store(store_port), serving(TINY_MODEL, *flags) as one, ExitStack() as mortal:
        other = mortal.enter_context(serving(TINY_MODEL, *flags))
        site = (DEPLOY / "nginx.conf").read_text().replace("listen 8080", f"listen 127.0.0.1:{port}")
        for name, url in [("replica-a:8000", one), ("replica-b:8000", other)]:
            site = site.replace(name, url.removeprefix("http://"))
        kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        folders = "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
        process = f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
        (tmp_path / "nginx.conf").write_text(f"{process} http {{ access_log off; {folders}\n{site} }}")
        nginx = shutil.which("nginx") or "/usr/sbin/nginx"
        with running([nginx, "-e", "stderr", "-c", f"{tmp_path}/nginx.conf"], port, stderr=subprocess.DEVNULL):
            url = f"http://127.0.0.1:{port}"
            turn = {"input": "Hi", "max_output_tokens": 16}
            first = ok(f"{url}/v1/responses", turn)["id"]
            ok(f"{url}/v1/responses", {**turn, "previous_response_id": first})
            assert call(f"{url}/v1/responses/{first}", method="DELETE").status_code == 200
            message = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "stream": True}
            assert "message_stop" in HTTP.post(f"{url}/v1/messages", json=message, headers={"x-api-key": "one"}).text
            assert call(f"{url}/tokenize", {"prompt": "a"}, key="wrong").status_code == 401
            # nginx refuses a body of this size by default.
            ok(f"{url}/tokenize", {"prompt": "a", "padding": "a" * 2**21})
            assert "mode" in call(f"{url}/pause?mode=unknown", {}).json()["error"]["message"]
            assert all(metric(replica, "vllm:prompt_tokens_total") > 0 for replica in (one, other))
            mortal.close()
            for _ in range(4):
                ok(f"{url}/v1/responses", turn)
