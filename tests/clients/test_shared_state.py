"""`--shared-state`, against a real Valkey or Redis."""

import json
import os
import signal
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pytest
import redis
from conftest import BINARY, serving
from fleet_harness import TINY_MODEL, call, free_port, metric, ok, store, tenants_file, wait_until

DOWN = "verirow_shared_state_down"
WAITING = "vllm:num_requests_waiting"
TURN = {"input": "Hi", "max_output_tokens": 16, "seed": 1}
# With its prompt, this spends 101 tokens.
COMPLETION = {"prompt": [5], "max_tokens": 100, "ignore_eos": True}


@pytest.fixture
def port() -> Iterator[int]:
    port = free_port()
    with store(port):
        yield port


def replica(port: int, tenants: str, *flags: str) -> AbstractContextManager[str]:
    return serving(TINY_MODEL, "--shared-state", f"redis://127.0.0.1:{port}", "--tenants", tenants, *flags)


def said(response: dict[str, Any]) -> tuple[str, int]:
    return response["output"][0]["content"][0]["text"], response["usage"]["input_tokens"]


def test_replicas_continue_each_others_responses_also_after_a_restart(port: int, tmp_path: Path) -> None:
    tenants = tenants_file(tmp_path)

    def converse(urls: list[str], previous: str | None = None) -> list[dict[str, Any]]:
        responses = []
        for url in urls:
            responses.append(ok(f"{url}/v1/responses", {**TURN, "previous_response_id": previous}))
            previous = responses[-1]["id"]
        return responses

    with serving(TINY_MODEL, "--tenants", tenants) as alone:
        wanted = [said(response) for response in converse([alone] * 4)]
    with replica(port, tenants) as one, replica(port, tenants) as other:
        responses = converse([one, other, one])
    with replica(port, tenants) as later:
        responses += converse([later], responses[-1]["id"])
        assert [said(response) for response in responses] == wanted
        assert len({tokens for _, tokens in wanted}) == 4

        first = f"{later}/v1/responses/{responses[0]['id']}"
        assert ok(first) == responses[0]
        reference = {"type": "item_reference", "id": responses[0]["output"][0]["id"]}
        user = {"role": "user", "content": "Hi"}
        assert said(ok(f"{later}/v1/responses", {**TURN, "input": [user, reference, user]})) == wanted[1]
        assert [call(first, key="other", method=method).status_code for method in ("GET", "DELETE")] == [404, 404]
        assert [call(first, method=method).status_code for method in ("DELETE", "GET", "DELETE")] == [200, 404, 404]


def test_what_is_stored_has_a_version_an_expiry_and_a_cap(port: int, tmp_path: Path) -> None:
    client = redis.Redis(port=port, decode_responses=True)
    tenants = tenants_file(tmp_path, tokens_per_minute=10**6, max_concurrent=4)
    with replica(port, tenants) as url:
        kept = ok(f"{url}/v1/responses", TURN, key="other")["id"]
        first = ok(f"{url}/v1/responses", TURN)["id"]
        assert all(client.ttl(key) != -1 for key in client.scan_iter())
        key = f"verirow:{{one}}:response:{first}"
        assert client.hget(key, "version") == "1"
        client.hset(key, "version", "2")
        assert "a later version" in call(f"{url}/v1/responses/{first}").text

        # These entries fill the tenant's index to its cap of 4,096.
        stored_at = client.zscore("verirow:{one}:responses", first)
        client.zadd("verirow:{one}:responses", {f"resp_{index}": stored_at + 1 for index in range(4095)})
        latest = ok(f"{url}/v1/responses", TURN)["id"]
        assert [call(f"{url}/v1/responses/{id}").status_code for id in (first, latest)] == [404, 200]
        assert not client.exists(key)
        ok(f"{url}/v1/responses/{kept}", key="other")


def test_one_replicas_tokens_count_against_the_rate_on_another(port: int, tmp_path: Path) -> None:
    # This allowance takes 100 minutes to recover from one request.
    tenants = tenants_file(tmp_path, tokens_per_minute=1)
    client = redis.Redis(port=port)
    with replica(port, tenants) as one:
        ok(f"{one}/v1/completions", COMPLETION)
        wait_until(lambda: float(client.hget("verirow:{one}:v1:debt", "debt") or 0) > 95, "the tokens are reported")
    with replica(port, tenants) as other:
        refusal = call(f"{other}/v1/completions", COMPLETION)
        assert refusal.status_code == 429 and "tokens_per_minute" in refusal.text
        ok(f"{other}/v1/completions", COMPLETION, key="other")


def test_a_replica_runs_only_what_the_others_leases_leave(port: int, tmp_path: Path) -> None:
    client = redis.Redis(port=port)
    leases = "verirow:{one}:v1:leases"

    def hold(expires: float) -> None:
        entry = {"replica": "gone", "wanted": 2, "held": 2, "used_at": 0, "expires": expires}
        client.hset(leases, "gone", json.dumps(entry))

    with replica(port, tenants_file(tmp_path, max_concurrent=2)) as url, ThreadPoolExecutor() as pool:
        hold(expires=2**40)
        reply = pool.submit(ok, f"{url}/v1/completions", COMPLETION)
        wait_until(lambda: metric(url, WAITING) == 1, "the request waits")
        ok(f"{url}/v1/completions", COMPLETION, key="other")
        assert not reply.done()
        hold(expires=0)
        assert reply.result()["usage"]["completion_tokens"] == 100


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_replica_outlasts_its_store(fault: signal.Signals, tmp_path: Path) -> None:
    port = free_port()
    tenants = tenants_file(tmp_path, tokens_per_minute=1, max_concurrent=1)
    with store(port) as first_store, replica(port, tenants) as url:
        stored = f"{url}/v1/responses/{ok(f'{url}/v1/responses', TURN, key='other')['id']}"
        assert metric(url, DOWN) == 0
        first_store.send_signal(fault)
        assert call(stored, key="other").status_code == 503
        wait_until(lambda: metric(url, DOWN) == 1, "the replica notices")

        assert call(f"{url}/health").status_code == 200
        assert [call(f"{url}/v1/completions", COMPLETION).status_code for _ in range(2)] == [200, 429]
        continued = {**TURN, "previous_response_id": stored.rpartition("/")[2]}
        for refusal in (call(stored, key="other"), call(f"{url}/v1/responses", continued, key="other")):
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "store_unavailable")
        assert ok(f"{url}/v1/responses", TURN, key="other")["store"] is False

        first_store.kill()
        first_store.wait()
        with store(port):
            wait_until(lambda: metric(url, DOWN) == 0, "the replica reconnects")
            assert ok(f"{url}/v1/responses", TURN, key="other")["store"] is True
            # The tokens that were spent meanwhile aren't forgiven.
            assert call(f"{url}/v1/completions", COMPLETION).status_code == 429


def test_tls_and_a_password(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    certificate, key = str(tmp_path / "store.crt"), str(tmp_path / "store.key")
    subject = ["-subj", "/CN=store", "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", certificate, "-keyout", key]
    subprocess.run([*request, *subject], check=True, capture_output=True)
    tls_port = free_port()
    tls = f"--tls-port {tls_port} --tls-auth-clients no --tls-cert-file {certificate} --tls-key-file {key}"

    def flags(password: str) -> list[str]:
        return ["--shared-state", f"rediss://:{password}@127.0.0.1:{tls_port}"]

    with store(free_port(), "--requirepass", "s3cret", *tls.split()):
        with serving(TINY_MODEL, *flags("s3cret")) as distrusting:
            assert metric(distrusting, DOWN) == 1
        monkeypatch.setitem(os.environ, "SSL_CERT_FILE", certificate)
        with serving(TINY_MODEL, *flags("s3cret")) as url:
            ok(f"{url}/v1/responses/{ok(f'{url}/v1/responses', TURN)['id']}")
            assert metric(url, DOWN) == 0
        command = [BINARY, "serve", "--port", "0", "--model", TINY_MODEL, *flags("wr0ng")]
        refusal = subprocess.run(command, check=False, capture_output=True, text=True, timeout=60)
        assert refusal.returncode != 0 and "the store refuses" in refusal.stderr and "wr0ng" not in refusal.stderr
