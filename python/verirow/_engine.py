"""Guards the native model against threads, forks and interrupts, and runs lists of requests on it."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from . import _native
from ._bodies import Body, encode_body
from ._options import with_argument_names
from .errors import EngineError, RequestError

UseTqdm = bool | Callable[..., Any]

# The engine holds about this many sequences at once. That is enough to fill its steps, and bounds its memory.
WINDOW_SLOTS = 2048
# Work that ends sooner than this shows no progress bar.
_BAR_DELAY_SECONDS = 1.0

_logger = logging.getLogger("verirow")


class Engine:
    def __init__(self, flags: list[str]) -> None:
        try:
            self._model: _native.Model | None = _native.Model(flags)
        except RequestError as error:
            error.args = (with_argument_names(str(error)),)
            raise
        finally:
            log_warnings()
        self._process_id = os.getpid()
        # A signal handler or a progress bar may call back on the thread that holds the lock. That must not deadlock.
        self._lock = threading.RLock()
        self._is_busy = False

    @contextmanager
    def exclusive(self) -> Iterator[_native.Model]:
        """Waits until no other thread uses the model."""
        # This check comes first, because a fork may have copied the lock while another thread held it.
        if os.getpid() != self._process_id:
            raise EngineError(
                "This LLM was loaded before a fork, which doesn't copy its threads. Load an LLM in each process."
            )
        with self._lock:
            if self._model is None:
                raise EngineError("This LLM is closed.")
            if self._is_busy:
                raise EngineError("This LLM can't be used from within one of its own calls.")
            try:
                self._is_busy = True
                yield self._model
            except EngineError:
                # A signal handler can close the model in mid-call. The native model takes its stop for a panic.
                if self._model is None:
                    raise EngineError("This LLM was closed during the call.") from None
                raise
            finally:
                self._is_busy = False
                log_warnings()

    def close(self) -> None:
        if os.getpid() != self._process_id:
            return
        with self._lock:
            model = self._model
            self._model = None
            if model is not None:
                model.close()


def run_requests(
    model: _native.Model, path: str, body_of: Callable[[int], Body], count: int, *, as_json: bool, use_tqdm: UseTqdm
) -> list[Any]:
    """Returns each request's result, in order. Bodies are made as they are needed, and may be made twice."""
    results: list[Any] = [None] * count
    slots: dict[int, int] = {}
    used_slots = 0
    submitted = 0

    def fill_window() -> None:
        nonlocal used_slots, submitted
        while submitted < count and used_slots < WINDOW_SLOTS:
            with _naming_item(submitted, count):
                slots[submitted] = model.submit(submitted, path, encode_body(body_of(submitted)), as_json)
            used_slots += slots[submitted]
            submitted += 1

    # A second Ctrl-C may have cut short the clean-up of an earlier call.
    model.cancel_all()
    try:
        fill_window()
        # The rest is checked now, so that a bad last prompt doesn't waste the work on all the others.
        for index in range(submitted, count):
            with _naming_item(index, count):
                model.check(path, encode_body(body_of(index)))

        with _progress_bar(count, use_tqdm) as bar:
            while slots:
                ended = model.advance()
                for index, outcome in ended:
                    if isinstance(outcome, Exception):
                        with _naming_item(index, count):
                            raise outcome
                    results[index] = outcome
                    used_slots -= slots.pop(index)
                log_warnings()
                bar.update(len(ended))
                fill_window()
    finally:
        model.cancel_all()
    return results


@contextmanager
def _naming_item(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except (RequestError, EngineError) as error:
        if isinstance(error, RequestError):
            error.index = index
        if count > 1:
            error.args = (f"Item {index}: {error}",)
        raise


def _progress_bar(count: int, use_tqdm: UseTqdm) -> Any:
    if callable(use_tqdm):
        return use_tqdm(total=count, desc="Requests")
    return tqdm(total=count, desc="Requests", delay=_BAR_DELAY_SECONDS, disable=not use_tqdm, dynamic_ncols=True)


def log_warnings() -> None:
    for warning in _native.take_warnings():
        _logger.warning("%s", with_argument_names(warning))
