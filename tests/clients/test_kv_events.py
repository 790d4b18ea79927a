"""`--kv-events-config`, read with libzmq and msgspec, as vLLM's subscribers read it."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pytest
import zmq
from conftest import serving
from fleet_harness import TINY_MODEL, free_port, ok, wait_until

PAGE = 16
TOPIC = b"kv@pod@model"


@pytest.fixture
def context() -> Iterator[zmq.Context]:
    context = zmq.Context()
    context.rcvtimeo = 60_000
    yield context
    context.destroy(linger=0)


def flags(**config: Any) -> list[str]:
    return ["--kv-events-config", json.dumps({"enable_kv_cache_events": True, "topic": TOPIC.decode(), **config})]


def cached_tokens(url: str, prompt: list[int], **fields: Any) -> int:
    reply = ok(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": 1, **fields})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def replay(context: zmq.Context, endpoint: str, first: int = 0) -> list[list[bytes]]:
    """Returns each batch's frames as the PUB socket has sent them."""
    with context.socket(zmq.DEALER) as socket:
        socket.connect(endpoint)
        socket.send_multipart([b"", first.to_bytes(8)])
        return [frames[1:] for frames in iter(socket.recv_multipart, [b"", b"", b"\xff" * 8, b""])]


def prefixes_of(batches: list[list[bytes]]) -> set[tuple[int, ...]]:
    """Plays the events as a router does, and returns the tokens up to the end of each page that is left."""
    pages: dict[int | None, tuple[int, ...]] = {}
    for number, (topic, sequence, payload) in enumerate(batches):
        seconds, events, rank = msgspec.msgpack.decode(payload)
        assert (topic, int.from_bytes(sequence), type(seconds), rank) == (TOPIC, number, float, 0)
        for event in events:
            if event["type"] == "BlockStored":
                assert (event["block_size"], event["lora_id"], event["lora_name"]) == (PAGE, None, None)
                assert len(event["token_ids"]) == PAGE * len(event["block_hashes"])
                before = () if event["parent_block_hash"] is None else pages[event["parent_block_hash"]]
                for index, page_hash in enumerate(event["block_hashes"], 1):
                    pages[page_hash] = before + tuple(event["token_ids"][: index * PAGE])
            elif event["type"] == "BlockRemoved":
                for page_hash in event["block_hashes"]:
                    del pages[page_hash]
            else:
                assert event == {"type": "AllBlocksCleared"}
                pages.clear()
    return set(pages.values())


def test_the_events_predict_each_cache_hit(context: zmq.Context, tmp_path: Path) -> None:
    replays = f"ipc://{tmp_path}/replay"
    config = flags(endpoint=f"ipc://{tmp_path}/events", replay_endpoint=replays)
    generator = random.Random(1)
    texts = [[generator.randrange(4, 260) for _ in range(200)] for _ in range(6)]
    with serving(TINY_MODEL, *config, "--kv-cache-tokens", "512", "--updates-from", str(tmp_path)) as url:
        assert ok(f"{url}/get_server_info") == {"model_id": TINY_MODEL, "block_size": PAGE}
        assert ok(f"{url}/kv_event_sources")["0"]["replay_endpoint"] == replays
        known: set[tuple[int, ...]] = set()
        hits = []
        for _ in range(40):
            prompt = generator.choice(texts)[: generator.randrange(1, 12) * PAGE + 1]
            wanted = {tuple(prompt[:end]) for end in range(PAGE, len(prompt), PAGE)}
            hits.append(cached_tokens(url, prompt))
            assert hits[-1] == PAGE * len(wanted & known)
            wait_until(lambda wanted=wanted: wanted <= prefixes_of(replay(context, replays)), "the pages are published")
            known = prefixes_of(replay(context, replays))
        assert sum(hit > 0 for hit in hits) > 10 and hits[6:].count(0) > 3, "pages were both hit and evicted"

        before = replay(context, replays)
        assert replay(context, replays, first=5) == before[5:]
        cached_tokens(url, [7] * 40, cache_salt="a secret")
        ok(f"{url}/reset_prefix_cache", {})
        wait_until(lambda: not prefixes_of(replay(context, replays)), "the cache is empty")
        later = b"".join(payload for _, _, payload in replay(context, replays, first=len(before)))
        assert b"secret" not in later and b"BlockStored" not in later


@pytest.mark.parametrize("server_binds", [True, False])
def test_a_subscriber_gets_what_a_replay_gives(server_binds: bool, context: zmq.Context, tmp_path: Path) -> None:
    replays = f"ipc://{tmp_path}/replay"
    endpoint = f"ipc://{tmp_path}/events" if server_binds else f"tcp://127.0.0.1:{free_port()}"
    generator = random.Random(2)
    with serving(TINY_MODEL, *flags(endpoint=endpoint, replay_endpoint=replays)) as url:

        def publishes_to(socket: zmq.Socket) -> bool:
            cached_tokens(url, [generator.randrange(4, 260) for _ in range(PAGE + 1)])
            return bool(socket.poll(100))

        # The second subscriber is a router that has restarted.
        for _ in range(2):
            with zmq.Context() as own_context, own_context.socket(zmq.SUB) as socket:
                (socket.connect if server_binds else socket.bind)(endpoint)
                socket.subscribe(TOPIC)
                wait_until(lambda: publishes_to(socket), "an event arrives")
                frames = socket.recv_multipart()
                assert replay(context, replays, int.from_bytes(frames[1]))[0] == frames


def test_a_server_starts_on_the_socket_file_of_one_that_was_killed(tmp_path: Path) -> None:
    for _ in range(2):
        with serving(TINY_MODEL, *flags(endpoint=f"ipc://{tmp_path}/events")) as url:
            assert ok(f"{url}/kv_event_sources")["0"]["endpoint"] == f"ipc://{tmp_path}/events"


def test_events_are_off_by_default() -> None:
    with serving(TINY_MODEL, "--kv-events-config", "{}") as url:
        assert ok(f"{url}/kv_event_sources") == {}
