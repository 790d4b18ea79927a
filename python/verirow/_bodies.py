"""Writes a request's body as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from .errors import RequestError

Body = dict[str, Any]

BYTES = (bytes, bytearray, memoryview)

# Like a seed that the server picks, ours is exact in any JSON parser.
SEED_LIMIT = 1 << 53


def _plain(value: Any) -> Any:
    """Converts NumPy's and PyTorch's values, ranges, and mappings other than `dict`."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it has a value of the type {type(value).__name__}")


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain)


def _encode(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def encode_body(body: Body) -> bytes:
    try:
        return _encode(body)
    except (TypeError, ValueError) as error:
        param = _first_bad_field(body)
        raise RequestError(f"`{param or 'body'}` can't be written as JSON: {error}.", param=param) from None


def _first_bad_field(body: Body) -> str | None:
    for name, value in body.items():
        try:
            _encode(value)
        except (TypeError, ValueError):
            return name
    return None
