"""Turns images into the `data:` URLs that the routes read, without importing Pillow."""

import base64
import struct
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._bodies import BYTES, Body
from .errors import _invalid

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COLOR_TYPE_OF_CHANNELS = {3: 2, 4: 6}
_PNG_FILTER_UP = 2


def image_url(image: Any, param: str) -> str:
    """Returns the URL of a PIL image, an array of pixels or a file's bytes. An error names `param`."""
    if isinstance(image, BYTES):
        file = bytes(image)
    elif isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            wanted = "uint8 with the shape (height, width, 3)"
            raise _invalid(param, f"must be {wanted}, if it is an array; got {image.dtype} with {image.shape}")
        file = _png(image, param)
    # A caller who has a PIL image has imported Pillow.
    elif (pillow := sys.modules.get("PIL.Image")) and isinstance(image, pillow.Image):
        file = _png(_pixels(image, param), param)
    else:
        problem = f"must be a PIL image, a NumPy array or a file's bytes; got {type(image).__name__}"
        raise _invalid(param, f"{problem}. URLs, paths and embeddings are not supported")
    # The engine tells the format from the bytes.
    return f"data:;base64,{base64.b64encode(file).decode()}"


def _pixels(image: Any, param: str) -> NDArray[np.uint8]:
    """Converts a PIL image as transformers does. The engine then puts any transparency over white."""
    has_alpha = "A" in image.getbands() or image.info.get("transparency") is not None
    try:
        return np.asarray(image.convert("RGBA" if has_alpha else "RGB"))
    except (OSError, ValueError) as error:
        # Pillow reads a file only now, so it may turn out to be damaged or closed.
        raise _invalid(param, f"can't be read: {error}") from error


def _png(pixels: NDArray[np.uint8], param: str) -> bytes:
    """Writes only the pixels. An EXIF orientation would turn them, which transformers doesn't do to a PIL image."""
    height, width, channels = pixels.shape
    if pixels.size == 0:
        raise _invalid(param, "has no pixels")
    rows = pixels.reshape(height, width * channels)
    # Each row is stored as its difference from the row above, which even the fastest compression can shrink.
    filtered = np.full((height, 1 + width * channels), _PNG_FILTER_UP, np.uint8)
    filtered[:, 1:] = rows
    filtered[1:, 1:] -= rows[:-1]
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOR_TYPE_OF_CHANNELS[channels], 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + compressor.compress(filtered.data) + compressor.flush(), b"IEND"]
    return _PNG_SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def content_parts(multi_modal_data: Any) -> list[Body]:
    """Returns a prompt's images as the `content_parts` of a completion."""
    if multi_modal_data is None:
        return []
    if not isinstance(multi_modal_data, Mapping):
        raise _invalid("multi_modal_data", f"must be a dict; got {type(multi_modal_data).__name__}")
    for modality in multi_modal_data:
        if modality != "image":
            raise _invalid(f"multi_modal_data.{modality}", "is not supported; only `image` is")
    param = "multi_modal_data.image"
    given = multi_modal_data.get("image", [])
    if isinstance(given, list | tuple):
        urls = [image_url(image, f"{param}[{index}]") for index, image in enumerate(given)]
    else:
        urls = [image_url(given, param)]
    return [{"type": "image_url", "url": url} for url in urls]


def _parts_of(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(content) if isinstance(content, list | tuple) else []


def _is_image(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    # vLLM lets a part leave out its type.
    names = [part["type"]] if "type" in part else part
    return "image_pil" in names or "image_url" in names


def has_images(messages: Any) -> bool:
    if not isinstance(messages, list | tuple):
        return False
    return any(_is_image(part) for message in messages for part in _parts_of(message))


def with_image_urls(messages: Any, field: str = "messages") -> Any:
    """Returns the messages with their images as the route reads them. The route checks everything else.

    `field` is `messages` for a chat, and `input` for a decision.
    """
    if not has_images(messages):
        return messages
    converted = []
    for message_index, message in enumerate(messages):
        parts = _parts_of(message)
        for index, part in enumerate(parts):
            if _is_image(part):
                parts[index] = _route_part(part, field, f"{field}[{message_index}].content[{index}]")
        converted.append({**message, "content": parts} if parts else message)
    return converted


def _route_part(part: Mapping[str, Any], field: str, param: str) -> Body:
    url = part.get("image_url")
    if part.get("type") == "image_pil" or "image_pil" in part:
        if url is not None:
            raise _invalid(param, "can't have both `image_pil` and `image_url`")
        url = image_url(part.get("image_pil"), f"{param}.image_pil")
    converted = {**part, "type": "image_url" if field == "messages" else "input_image", "image_url": url}
    converted.pop("image_pil", None)
    if field == "input" and isinstance(url, Mapping):
        converted |= {"image_url": url.get("url"), "detail": url.get("detail")}
    return converted
