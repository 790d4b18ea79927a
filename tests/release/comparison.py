"""What a build must keep of a recording.

An object may gain keys. A list keeps its length and order, and any other value its type and bits. So observers write a
set that may grow as an object, and a map whose order counts as a list of pairs.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

Observation = dict[str, Any]


def as_set(names: Iterable[str]) -> dict[str, bool]:
    return dict.fromkeys(sorted(names), True)


def kind_of(value: object) -> str:
    """Stands for a value that varies by nature."""
    return f"<{type(value).__name__}>"


def differences(recorded: Any, observed: Any, path: str = "") -> Iterator[str]:
    if isinstance(recorded, dict) and isinstance(observed, dict):
        for key, value in recorded.items():
            if key in observed:
                yield from differences(value, observed[key], f"{path}[{key}]")
            else:
                yield f"{path}[{key}] is gone"
    elif isinstance(recorded, list) and isinstance(observed, list):
        if len(recorded) != len(observed):
            yield f"{path} had {len(recorded)} items and has {len(observed)}"
        for index, pair in enumerate(zip(recorded, observed, strict=False)):
            yield from differences(*pair, f"{path}[{index}]")
    # A float's text names its bits, and tells 0.0 from -0.0, 1 from 1.0, and 1 from true.
    elif (was := json.dumps(recorded)) != (now := json.dumps(observed)):
        yield f"{path} was {was:.200} and is {now:.200}"
