"""Tells Dynamo's router which pages the prefix cache has."""

from typing import Any

from .._results import Record


def _signed(page_hash: int) -> int:
    """Dynamo's publisher takes a hash as a signed 64-bit integer."""
    return int.from_bytes(page_hash.to_bytes(8), signed=True)


class CacheEventRelay:
    def __init__(self, publisher: Any, page_tokens: int) -> None:
        self._publisher = publisher
        self._page_tokens = page_tokens
        # The publisher has no event for an emptied cache, so that one removes each page by its hash.
        self._stored: set[int] = set()

    def publish(self, events: list[Record]) -> None:
        for event in events:
            is_cleared = event["type"] == "cleared"
            hashes = list(self._stored if is_cleared else map(_signed, event["hashes"]))
            if event["type"] == "stored":
                parent = None if event["parent"] is None else _signed(event["parent"])
                lengths = [self._page_tokens] * len(hashes)
                self._publisher.publish_stored(event["token_ids"].tolist(), lengths, hashes, parent)
                self._stored.update(hashes)
            elif hashes:
                self._publisher.publish_removed(hashes)
                self._stored.difference_update(hashes)
