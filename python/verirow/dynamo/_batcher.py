"""Runs the native model's steps beside an event loop, and hands each request its new tokens."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import _native
from .._bodies import Body, encode_body
from .._engine import WINDOW_SLOTS, log_warnings
from .._results import Record
from ..errors import EngineError, RequestError


class Batcher:
    def __init__(self, model: _native.Model, on_cache_events: Callable[[list[Record]], None]) -> None:
        self._model = model
        self._on_cache_events = on_cache_events
        # With one thread, the model takes the calls in the order in which they were made.
        self._thread = ThreadPoolExecutor(1, "verirow-steps")
        self._indexes = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Record | Exception]] = {}
        self._used_slots = 0
        self._has_work = asyncio.Event()

    async def stream(self, body: Body) -> AsyncGenerator[Record]:
        """Yields the chunks of a `/v1/completions` request. Closing the generator cancels the request."""
        if self._used_slots >= WINDOW_SLOTS:
            raise RequestError(f"This worker already holds {WINDOW_SLOTS} sequences.", status=429)
        index = next(self._indexes)
        inbox = self._inboxes[index] = asyncio.Queue()
        slots = 0
        try:
            slots = await self._call(self._model.submit_stream, index, "/v1/completions", encode_body(body))
            self._used_slots += slots
            self._has_work.set()
            while True:
                chunk = await inbox.get()
                if isinstance(chunk, Exception):
                    raise chunk
                yield chunk
                if chunk["is_last"]:
                    return
        finally:
            self._inboxes.pop(index, None)
            self._used_slots -= slots
            self._thread.submit(self._model.cancel, index)

    async def run(self) -> None:
        """Ends only if the engine fails, after it has told every request so."""
        try:
            while True:
                await self._has_work.wait()
                await self._step()
        except EngineError as error:
            for inbox in self._inboxes.values():
                inbox.put_nowait(error)
            raise

    async def _step(self) -> None:
        # A request that arrives during the step sets this again.
        self._has_work.clear()
        chunks, events = await self._call(lambda: (self._model.advance(), self._model.take_cache_events()))
        self._on_cache_events(events)
        log_warnings()
        for index, chunk in chunks:
            if index not in self._inboxes:
                continue
            self._inboxes[index].put_nowait(chunk)
            # A request that has ended must not keep the steps going while its client is slow to read.
            if isinstance(chunk, Exception) or chunk["is_last"]:
                del self._inboxes[index]
        if self._inboxes:
            self._has_work.set()

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
