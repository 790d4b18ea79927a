"""Remembers where each prompt ended. A request that Dynamo migrates has its reply so far appended, with no mark."""

import hashlib

from ..errors import RequestError

_EXPIRY_SECONDS = 24 * 3600
_TIMEOUT_SECONDS = 1


def _digest(token_ids: list[int]) -> str:
    return hashlib.sha256(repr(token_ids).encode()).hexdigest()


class PromptLengths:
    def __init__(self, url: str | None) -> None:
        self._store = None
        if url is None:
            return
        try:
            import redis.asyncio

            self._store = redis.asyncio.from_url(
                url, decode_responses=True, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
            )
        except ImportError:
            raise RequestError("--shared-state needs the package redis") from None
        except ValueError:
            raise RequestError("--shared-state must be a URL such as redis://:PASSWORD@HOST:6379/0") from None
        self._store_error = redis.RedisError

    async def of(self, request_id: str, token_ids: list[int], needed_by: str) -> int:
        """Returns the length that the request's prompt had on its first worker. `needed_by` is a field's name."""
        if self._store is None:
            reason = "needs a worker with --shared-state, because a migrated request would otherwise change its tokens"
            raise RequestError(f"`{needed_by}` {reason}.", param=needed_by)
        key = f"verirow:dynamo:v1:{request_id}"
        try:
            if (stored := await self._store.get(key)) is not None:
                length, digest = stored.split()
                # A client can choose its request's id, and use it again for another prompt.
                if digest == _digest(token_ids[: int(length)]):
                    return int(length)
            await self._store.set(key, f"{len(token_ids)} {_digest(token_ids)}", ex=_EXPIRY_SECONDS)
        except self._store_error:
            raise RequestError(f"`{needed_by}` needs the shared store, which is down.", status=503) from None
        return len(token_ids)
