"""Keeps the adapters that calls ask for loaded, and unloads the least recently used."""

import os
from collections.abc import Iterable

from . import _native
from .errors import _invalid
from .lora.request import LoRARequest


class Adapters:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # The least recently used adapter comes first.
        self._loaded: dict[str, LoRARequest] = {}

    def load(self, model: _native.Model, requests: Iterable[LoRARequest | None]) -> None:
        """Loads all of one call's adapters, even if there are more than the capacity."""
        wanted = _by_name(requests)
        idle = [name for name in self._loaded if name not in wanted]
        excess = len(idle) + len(wanted) - self._capacity
        for name in idle[: max(excess, 0)]:
            del self._loaded[name]
            model.unload_adapter(name)
        for name, request in wanted.items():
            # The entry is absent during the load, so that an interrupt can't leave it naming other weights.
            previous = self._loaded.pop(name, None)
            if request != previous or request.load_inplace:
                model.unload_adapter(name)
                model.load_adapter(name, os.fspath(request.lora_path))
            self._loaded[name] = request


def _by_name(requests: Iterable[LoRARequest | None]) -> dict[str, LoRARequest]:
    wanted: dict[str, LoRARequest] = {}
    for request in requests:
        if request is None:
            continue
        if not isinstance(request, LoRARequest):
            raise _invalid("lora_request", f"must be a verirow.LoRARequest; got {type(request).__name__}")
        if wanted.setdefault(request.lora_name, request) != request:
            raise _invalid("lora_request", f"has two different adapters that are called {request.lora_name!r}")
    return wanted
