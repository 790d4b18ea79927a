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


def cached_tokens_of_conversations(url: str, clients: int, document_words: int) -> int:
    """Each conversation takes a turn, in an order that changes from turn to turn."""
    generator = random.Random(1)
    conversations: list[list[dict[str, str]]] = [[] for _ in range(CONVERSATIONS)]
    for messages in conversations if document_words else []:
        messages.append({"role": "system", "content": " ".join(generator.choices(WORDS, k=document_words))})

    def answer(messages: list[dict[str, str]]) -> int:
        body = {"model": MODEL, "messages": messages, "max_tokens": 8, "temperature": 0}
        reply = ok(f"{url}/v1/chat/completions", body)
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached = 0
    with ThreadPoolExecutor(clients) as pool:
        for _ in range(TURNS):
            generator.shuffle(conversations)
            for messages in conversations:
                messages.append({"role": "user", "content": " ".join(generator.choices(WORDS, k=50))})
            cached += sum(pool.map(answer, conversations))
    return cached


@pytest.mark.parametrize(("clients", "document_words"), [(1, 0), (6, 0), (6, 1000)])
def test_kv_aware_routing_against_one_large_server(clients: int, document_words: int, tmp_path: Path) -> None:
    # A replica has room for half of the conversations.
    replica_tokens = (384 + document_words) * CONVERSATIONS // 2

    def replica(name: str) -> AbstractContextManager[str]:
        endpoints = {key: f"ipc://{tmp_path}/{name}{key[0]}" for key in ("endpoint", "replay_endpoint")}
        events = json.dumps({"enable_kv_cache_events": True, **endpoints})
        return serving(MODEL, "--threads", "1", "--kv-cache-tokens", str(replica_tokens), "--kv-events-config", events)

    with serving(MODEL, "--kv-cache-tokens", str(3 * replica_tokens)) as url:
        alone = cached_tokens_of_conversations(url, clients, document_words)
    shares = {}
    for policy in ("kv_aware", "round_robin"):
        with replica("a") as a, replica("b") as b, replica("c") as c, routed([a, b, c], policy) as router:
            shares[policy] = cached_tokens_of_conversations(router, clients, document_words) / alone
            prompt_tokens = [metric(url, "vllm:prompt_tokens_total") for url in (a, b, c)]
            print(f"{policy}: {shares[policy]:.3f} of {alone} cached tokens; prompt tokens by replica {prompt_tokens}")
    assert shares["round_robin"] < shares["kv_aware"]
    # With several clients, the router gives up some hits on purpose, for a replica that has less work.
    assert shares["kv_aware"] >= 0.9 or clients > 1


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
