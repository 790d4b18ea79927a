"""Two replicas that share a store hold a tenant to its limits in total."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import MODEL, serving
from fleet_harness import TINY_MODEL, call, free_port, metric, ok, store, tenants_file, wait_until


@contextmanager
def two_replicas(model: str, tenants: str, is_shared: bool) -> Iterator[list[str]]:
    port = free_port()
    flags = ["--threads", "1", "--tenants", tenants] + ["--shared-state", f"redis://127.0.0.1:{port}"] * is_shared
    with store(port), serving(model, *flags) as one, serving(model, *flags) as other:
        yield [one, other]


@pytest.mark.parametrize("is_shared", [True, False])
def test_the_rate(is_shared: bool, tmp_path: Path) -> None:
    rate = 30_000
    seconds = 15
    body = {"prompt": [5] * 40, "max_tokens": 10, "ignore_eos": True}

    def spend(url: str, seconds: float, until_refused: bool) -> int:
        deadline = time.monotonic() + seconds
        tokens = 0
        while time.monotonic() < deadline:
            reply = call(f"{url}/v1/completions", body)
            if reply.status_code == 200:
                tokens += reply.json()["usage"]["total_tokens"]
                continue
            assert reply.status_code == 429, reply.text
            if until_refused:
                break
            time.sleep(0.01)
        return tokens

    tenants = tenants_file(tmp_path, tokens_per_minute=rate)
    with two_replicas(TINY_MODEL, tenants, is_shared) as urls, ThreadPoolExecutor(4) as pool:
        start = time.monotonic()
        burst = sum(pool.map(lambda url: spend(url, 60, until_refused=True), urls * 2))
        burst_share = burst / (rate + (time.monotonic() - start) * rate / 60)
        # What the burst has overdrawn is paid back first, and belongs to the burst's figure.
        wait_until(lambda: call(f"{urls[0]}/v1/completions", body).is_success, "the allowance has recovered")
        steady_share = sum(pool.map(lambda url: spend(url, seconds, False), urls * 2)) / (rate * seconds / 60)
    print(f"shared: {is_shared}; burst {burst_share:.3f} and steady rate {steady_share:.3f} times the limit")
    assert [burst_share, steady_share] == pytest.approx([1 if is_shared else 2] * 2, rel=0.1)


@pytest.mark.parametrize("is_shared", [True, False])
def test_the_number_of_sequences(is_shared: bool, tmp_path: Path) -> None:
    limit = 4
    body = {"prompt": "Count:", "max_tokens": 48, "ignore_eos": True}
    with two_replicas(MODEL, tenants_file(tmp_path, max_concurrent=limit), is_shared) as urls:
        with ThreadPoolExecutor(16) as pool:
            replies = [pool.submit(ok, f"{url}/v1/completions", body) for url in urls * 8]
            samples = []
            while not all(reply.done() for reply in replies):
                # A sequence that moves between two readings must not count twice, so the first is read again.
                first, second, again = (metric(url, "vllm:num_requests_running") for url in [*urls, urls[0]])
                samples.append((min(first, again), second))
                time.sleep(0.05)
        assert all(reply.result()["usage"]["completion_tokens"] == 48 for reply in replies)
    assert max(map(sum, samples)) == (limit if is_shared else 2 * limit)
    assert any(min(sample) > 0 for sample in samples), "neither replica had to wait for the other to finish"
