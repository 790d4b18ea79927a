"""Starts against a Hub that fails, lies or says nothing, and on a cache that is damaged or in use."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from hub_harness import FILES, ID, OFFLINE, WEIGHTS, Machine, Replica, local_logprobs, machine, retrained
from hub_mock import (
    DEADLINE_SECONDS,
    Answer,
    Fault,
    cut,
    download_of,
    error_page,
    etag,
    flip_a_bit,
    hang_up,
    shorten,
    silence,
    stall,
)
from huggingface_hub.utils import WeakFileLock

SIZE = len(FILES[WEIGHTS])
TRIES = 5
# Failures that repeat would otherwise cost four seconds of pauses each.
AT_ONCE = {"Retry-After": "0"}
# Longer than any wait in these tests, so that only the test ends a stall.
PATIENT = {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}


@pytest.fixture
def box(tmp_path: Path) -> Iterator[Machine]:
    with machine(tmp_path) as made:
        yield made


def ranges(box: Machine) -> list[str | None]:
    return [request.headers["Range"] for request in box.hub.downloads(WEIGHTS)]


def stalled_replica(box: Machine, weights: bytes = FILES[WEIGHTS]) -> Replica:
    """A server that has written some of the weights, and waits for the rest."""
    box.hub.inject(stall, download_of(WEIGHTS), times=1)
    replica, partial = box.launch(**PATIENT), box.storage / "blobs" / f"{etag(WEIGHTS, weights)}.incomplete"
    replica.wait_for(f"bytes in {partial.name}", lambda: partial.exists() and partial.stat().st_size)
    return replica


def waiting_replica(box: Machine) -> Replica:
    replica = box.launch()
    replica.wait_for("a line about the lock", lambda: "waiting for" in replica.log)
    return replica


def lock_of_weights(box: Machine) -> Path:
    folder = box.cache / ".locks" / box.storage.name
    folder.mkdir(parents=True)
    return folder / box.blob(WEIGHTS, ".lock").name


def warns_of_the_cache(log: str) -> bool:
    return any("WARN" in line and "cache" in line for line in log.splitlines())


WRONG_BYTES: dict[str, tuple[str, Fault]] = {
    "weights-page-200": (WEIGHTS, error_page(200)),
    "weights-page-500": (WEIGHTS, error_page(500)),
    "weights-short": (WEIGHTS, shorten),
    "weights-cut": (WEIGHTS, cut),
    "weights-flipped": (WEIGHTS, flip_a_bit),
    "config-page-200": ("config.json", error_page(200)),
    # The server can start without these files, and must not take a failure for their absence.
    "optional-page-500": ("generation_config.json", error_page(500)),
    "optional-flipped": ("chat_template.jinja", flip_a_bit),
}


@pytest.fixture(scope="module")
def failing_starts(tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, tuple[Machine, Replica]]]:
    """All cases start together, because each spends seconds in pauses between its tries."""
    with ExitStack() as stack:
        starts = {}
        for case, (file, fault) in WRONG_BYTES.items():
            box = stack.enter_context(machine(tmp_path_factory.mktemp(case)))
            box.hub.inject(fault, download_of(file))
            starts[case] = box, box.launch(VERIROW_LOG="off")
        yield starts


@pytest.mark.parametrize("case", WRONG_BYTES)
def test_wrong_bytes_are_never_stored(failing_starts: dict[str, tuple[Machine, Replica]], case: str) -> None:
    (box, replica), (file, _) = failing_starts[case], WRONG_BYTES[case]
    assert "download failed" in replica.refusal()
    assert not box.blob(file).exists()
    assert not (box.storage / "refs/main").exists()
    box.hub.reset()
    assert box.serve() == local_logprobs()
    assert box.blob(file).read_bytes() == FILES[file]


@pytest.mark.parametrize("file", [WEIGHTS, "config.json"])
@pytest.mark.parametrize("damage", [error_page(200), shorten, flip_a_bit], ids=["page", "short", "flipped"])
def test_a_wrong_blob_in_the_cache_is_downloaded_again(box: Machine, file: str, damage: Fault) -> None:
    # Earlier releases left this layout, whatever bytes they had received.
    for folder in ("blobs", "refs", f"snapshots/{box.commit}"):
        (box.storage / folder).mkdir(parents=True)
    for name, content in FILES.items():
        box.blob(name).write_bytes(damage(Answer(200, body=content)).body if name == file else content)
        (box.storage / "snapshots" / box.commit / name).symlink_to(f"../../blobs/{box.blob(name).name}")
    (box.storage / "refs/main").write_text(box.commit)
    assert box.serve() == local_logprobs()
    assert [request.file for request in box.hub.downloads()] == [file]
    assert box.blob(file).read_bytes() == FILES[file]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cut_download_resumes(box: Machine, honours_ranges: bool) -> None:
    box.hub.honours_ranges = honours_ranges
    box.hub.inject(cut, download_of(WEIGHTS), times=1)
    box.hub.inject(cut, download_of("tokenizer.json"), times=1)
    assert box.serve() == local_logprobs()
    assert ranges(box) == [None, f"bytes={SIZE // 2}-"]
    assert box.blob(WEIGHTS).read_bytes() == FILES[WEIGHTS]
    assert not list(box.cache.rglob("*.incomplete"))


def test_a_silent_download_resumes(box: Machine) -> None:
    box.hub.inject(stall, download_of(WEIGHTS), times=1)
    assert box.serve(HF_HUB_DOWNLOAD_TIMEOUT="1") == local_logprobs()
    assert ranges(box)[-1] == f"bytes={SIZE // 2}-"


def test_sigterm_ends_a_download_and_the_next_start_resumes_it(box: Machine) -> None:
    assert stalled_replica(box).terminate() == 0
    assert "not in the Hugging Face cache" in box.refusal(**OFFLINE)
    written = box.blob(WEIGHTS, ".incomplete").stat().st_size
    assert box.serve() == local_logprobs()
    assert ranges(box) == [None, f"bytes={written}-"]


@pytest.mark.parametrize(
    "partial", [b"<html>", FILES[WEIGHTS], bytes(SIZE), FILES[WEIGHTS] + b"!"], ids=["wrong", "whole", "zeros", "long"]
)
def test_any_leftover_part_leads_to_the_right_file(box: Machine, partial: bytes) -> None:
    box.blob(WEIGHTS).parent.mkdir(parents=True)
    box.blob(WEIGHTS, ".incomplete").write_bytes(partial)
    assert box.serve() == local_logprobs()
    assert box.blob(WEIGHTS).read_bytes() == FILES[WEIGHTS]


def test_an_interrupted_update_leaves_the_old_commit(box: Machine) -> None:
    box.serve()
    pushed = box.repo.push(retrained(1))
    stalled_replica(box, retrained(1)[WEIGHTS]).close()
    assert box.ref() == box.commit
    assert box.serve(**OFFLINE) == local_logprobs()
    assert box.serve() == local_logprobs(retrained(1))
    assert box.ref() == pushed


@pytest.mark.parametrize("status", [429, 500, 502, 503, 504])
def test_a_busy_hub_is_asked_again(box: Machine, status: int) -> None:
    box.hub.inject(error_page(status), lambda request: request.route == "info", times=1)
    box.hub.inject(error_page(status, AT_ONCE), lambda request: request.route == "resolve", times=1)
    box.hub.inject(error_page(status, AT_ONCE), download_of(WEIGHTS), times=TRIES - 1)
    assert box.serve() == local_logprobs()


def test_retries_end(box: Machine) -> None:
    box.hub.inject(error_page(503, AT_ONCE), download_of(WEIGHTS))
    message = box.refusal()
    assert "download failed" in message and "503" in message
    assert len(box.hub.downloads(WEIGHTS)) == TRIES


def test_retry_after_is_honoured(box: Machine) -> None:
    # The default pause would lead to a third request. A slow machine can only make the test pass.
    seconds, ends = 1, []

    def limit(answer: Answer) -> Answer:
        ends.append(time.monotonic() + seconds)
        if time.monotonic() >= ends[0]:
            return answer
        return error_page(429, {"Retry-After": str(seconds)})(answer)

    box.hub.inject(limit, download_of(WEIGHTS))
    assert box.serve() == local_logprobs()
    assert len(box.hub.downloads(WEIGHTS)) == 2


@pytest.mark.parametrize(
    "fault", [silence, hang_up, error_page(503, AT_ONCE), error_page(200)], ids=["silent", "closed", "503", "portal"]
)
def test_the_cache_stands_in_for_a_broken_hub(box: Machine, fault: Fault) -> None:
    box.serve()
    box.hub.inject(fault)
    # Both servers wait for the Hub at the same time, which halves the test's length.
    cached = box.launch(HF_HUB_ETAG_TIMEOUT="1")
    assert "download failed" in box.refusal(HF_HUB_ETAG_TIMEOUT="1", HF_HUB_CACHE=str(box.home / "empty"))
    assert cached.logprobs() == local_logprobs()
    assert warns_of_the_cache(cached.log) and box.commit in cached.log, cached.log


def test_a_lock_of_pythons_is_awaited(box: Machine) -> None:
    with WeakFileLock(lock_of_weights(box), timeout=DEADLINE_SECONDS):
        replica = waiting_replica(box)
        box.blob(WEIGHTS).parent.mkdir(parents=True, exist_ok=True)
        box.blob(WEIGHTS).write_bytes(FILES[WEIGHTS])
    assert replica.logprobs() == local_logprobs()
    assert not box.hub.downloads(WEIGHTS)


def test_sigterm_ends_a_wait_for_a_lock(box: Machine) -> None:
    with WeakFileLock(lock_of_weights(box), timeout=DEADLINE_SECONDS):
        assert waiting_replica(box).terminate() == 0


def test_a_second_replica_outwaits_a_slow_download(box: Machine) -> None:
    first = stalled_replica(box)
    second = waiting_replica(box)
    # Ten seconds is the default of both timeouts, and neither may apply to a lock.
    time.sleep(11)
    assert not second.has_ended(), second.log
    box.hub.released.set()
    assert first.logprobs() == second.logprobs() == local_logprobs()
    assert ranges(box) == [None, f"bytes={SIZE // 2}-"]


def test_a_second_replica_takes_over_from_one_that_died(box: Machine) -> None:
    first = stalled_replica(box)
    second = waiting_replica(box)
    first.close()
    assert second.logprobs() == local_logprobs()
    assert [wanted is None for wanted in ranges(box)] == [True, False]


def test_replicas_that_start_together_download_each_file_once(box: Machine) -> None:
    replicas = [box.launch() for _ in range(3)]
    assert [replica.logprobs() for replica in replicas] == [local_logprobs()] * 3
    assert sorted(request.file for request in box.hub.downloads()) == sorted(FILES)


def outside_the_cache(box: Machine) -> list[Path]:
    return [path for path in box.home.rglob("*") if not path.is_relative_to(box.cache) and path != box.hf_home]


@pytest.mark.parametrize("absolute", [False, True], ids=["relative", "absolute"])
@pytest.mark.parametrize("field", ["etag", "commit", "mirror's commit"])
def test_a_path_in_place_of_a_hash_is_refused(box: Machine, field: str, absolute: bool) -> None:
    # Both paths lead out of the cache, and stay in the test's own folder.
    path = str(box.home / "escaped") if absolute else "../../../escaped"
    honest = box.blob("config.json").name if field == "etag" else box.commit
    box.hub.mirror_status = 404 if field == "mirror's commit" else None
    if field != "etag":
        # A client that trusts the path must find files there, or the test would pass for the wrong reason.
        box.repo.refs[path] = box.commit

    def lie(answer: Answer) -> Answer:
        headers = {k: v if k == "Location" else v.replace(honest, path) for k, v in answer.headers.items()}
        return replace(answer, headers=headers, body=answer.body.replace(honest.encode(), path.encode()))

    box.hub.inject(lie)
    box.refusal()
    assert not outside_the_cache(box)


def test_a_path_in_place_of_a_revision_is_refused(box: Machine) -> None:
    box.repo.refs["../../../escaped"] = box.commit
    assert "../../../escaped" in box.refusal(ID, "--revision", "../../../escaped")
    assert not outside_the_cache(box)
