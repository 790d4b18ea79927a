"""How an `LLM` lives in a process: interrupts, threads, forks and closing."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from conftest import FIXTURES
from tqdm import tqdm
from verirow import LLM, EngineError, SamplingParams

MODEL = FIXTURES / "families" / "qwen3"
SHORT = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
# Two million tokens take many calls into the engine on any machine.
LONG = SamplingParams(n=2048, max_tokens=250, ignore_eos=True)
LONG_PROMPTS = ["a", "b", "c", "d"]


@pytest.fixture
def llm() -> Iterator[LLM]:
    with LLM(MODEL, threads=2, kv_cache_tokens=8192) as loaded:
        yield loaded


def tokens(llm: LLM, prompt: str = "a") -> list[int]:
    return llm.generate(prompt, SHORT)[0].outputs[0].token_ids


def bar_that_calls(callback: Any) -> Any:
    class Bar(tqdm):
        def update(self, n: int = 1) -> None:
            callback(n)

    return lambda **options: Bar(disable=True, **options)


def test_ctrl_c_stops_the_call_and_leaves_nothing_behind(llm: LLM) -> None:
    wanted = tokens(llm)
    ended = []

    def interrupt(count: int) -> None:
        ended.append(count)
        if len(ended) == 1:
            threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()

    # A shell starts its background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(LONG_PROMPTS, LONG, use_tqdm=bar_that_calls(interrupt))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sum(ended) < len(LONG_PROMPTS)
    ended.clear()
    outputs = llm.generate(["a", "a"], SHORT, use_tqdm=bar_that_calls(ended.append))
    assert [output.outputs[0].token_ids for output in outputs] == [wanted, wanted] and sum(ended) == 2


def test_closing_from_a_signal_handler_is_not_reported_as_a_panic(llm: LLM) -> None:
    previous = signal.signal(signal.SIGUSR1, lambda *_: llm.close())
    try:
        with pytest.raises(EngineError, match="closed during the call"):
            llm.generate(LONG_PROMPTS, LONG, use_tqdm=bar_that_calls(lambda _: signal.raise_signal(signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_the_gil_is_free_while_the_model_runs(llm: LLM) -> None:
    gate = threading.Lock()
    gate.acquire()
    has_run = []

    def other_thread() -> None:
        with gate:
            has_run.append(True)

    class Seen(Exception):
        pass

    def look(_: int) -> None:
        if has_run:
            raise Seen
        if not looks:
            gate.release()
        looks.append(True)
        assert len(looks) < 200, "the other thread never ran"

    looks: list[bool] = []
    thread = threading.Thread(target=other_thread, daemon=True)
    thread.start()
    # With this interval Python never takes the GIL from a thread, so the other one runs only if the engine releases it.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        with pytest.raises(Seen):
            llm.generate(LONG_PROMPTS, LONG, use_tqdm=bar_that_calls(look))
    finally:
        sys.setswitchinterval(interval)


def test_calls_from_several_threads_take_turns(llm: LLM) -> None:
    prompts = [f"Number {number}" for number in range(24)]
    wanted = [tokens(llm, prompt) for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: tokens(llm, prompt), prompts)) == wanted
    with pytest.raises(EngineError, match="within one of its own calls"):
        llm.generate("a", use_tqdm=bar_that_calls(lambda _: tokens(llm)))


FORKING = """
import gc, os, sys
from verirow import LLM, EngineError, SamplingParams

def tokens(llm):
    return llm.generate("a", SamplingParams(seed=1))[0].outputs[0].token_ids

llm = LLM(sys.argv[1], threads=2)
kept_until_exit = LLM(sys.argv[1], threads=2)
wanted = tokens(llm)
if os.fork() == 0:
    try:
        tokens(llm)
    except EngineError as error:
        print(error)
    llm.close()
    del llm
    gc.collect()
    assert tokens(LLM(sys.argv[1], threads=2)) == wanted
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
assert tokens(llm) == wanted
"""


def test_a_forked_child_gets_an_error_and_can_load_its_own_model() -> None:
    assert "before a fork" in subprocess.check_output([sys.executable, "-c", FORKING, MODEL], text=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("is_explicit", [True, False])
def test_closing_or_dropping_frees_the_engine_and_keeps_the_outputs(is_explicit: bool) -> None:
    def resident_bytes() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    llm = LLM(MODEL, threads=2, kv_cache_tokens=1 << 16)
    tokenizer = llm.get_tokenizer()
    [output] = llm.generate("a", SamplingParams(logprobs=1))
    # These prompts fill about 14 MB of the KV cache, at 896 bytes for each token.
    llm.generate([[4 + number] * 250 for number in range(64)], SamplingParams(max_tokens=1))
    before = resident_bytes()
    if is_explicit:
        llm.close()
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            tokens(llm)
    else:
        del llm
    assert before - resident_bytes() > 8 << 20
    assert output.outputs[0].logprobs[0] and tokenizer.decode(tokenizer.encode("a"), skip_special_tokens=True) == "a"
