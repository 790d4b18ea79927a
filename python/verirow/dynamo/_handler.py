"""Answers one of the front end's requests with chunks of token ids and logprobs."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from dynamo.llm.exceptions import EngineShutdown, HttpError, InvalidArgument

from .._results import Record
from ..errors import EngineError, RequestError
from ._batcher import Batcher
from ._prompt_lengths import PromptLengths
from ._requests import body_of, field_that_needs_prompt_length, resumed

Chunk = dict[str, Any]


class Handler:
    def __init__(self, batcher: Batcher, prompt_lengths: PromptLengths, label: Callable[[int], str]) -> None:
        self._batcher = batcher
        self._prompt_lengths = prompt_lengths
        self._label = label

    async def generate(self, request: dict[str, Any], context: Any) -> AsyncIterator[Chunk]:
        try:
            body = body_of(request, context.id())
            if (field := field_that_needs_prompt_length(body)) is not None:
                body = resumed(body, await self._prompt_lengths.of(context.id(), body["prompt"], field))
            generated_tokens = 0
            async with aclosing(self._batcher.stream(body)) as records:
                async for record in records:
                    if context.is_stopped():
                        return
                    for output in record["outputs"]:
                        chunk = self._new_tokens(output)
                        generated_tokens += len(chunk["token_ids"])
                        if output["is_finished"]:
                            chunk |= _ending(output, len(request["token_ids"]), generated_tokens)
                        # The front end may end the reply at any chunk, for a stop string, so each has these.
                        chunk["engine_data"] = {
                            "seed": body["seed"],
                            "system_fingerprint": output["system_fingerprint"],
                        }
                        yield chunk
        except RequestError as error:
            raise (
                InvalidArgument(str(error)) if error.status == 400 else HttpError(error.status, str(error))
            ) from None
        except EngineError as error:
            # This makes Dynamo migrate the request.
            raise EngineShutdown(str(error)) from None

    def _new_tokens(self, output: Record) -> Chunk:
        completion = output["completion"]
        chunk = {"index": output["index"], "token_ids": completion["token_ids"].tolist()}
        if (arrays := completion["logprobs"]) is not None:
            chunk["log_probs"] = arrays["logprobs"].tolist()
            chunk["top_logprobs"] = [self._head(arrays, row) for row in range(len(chunk["token_ids"]))]
        return chunk

    def _head(self, arrays: Record, row: int) -> list[Chunk]:
        """Lists a position's top tokens, and then the sampled one if it isn't among them."""
        top = zip(arrays["top_token_ids"][row].tolist(), arrays["top_logprobs"][row].tolist(), strict=True)
        # A row with fewer possible tokens is padded with the id -1.
        entries = {token_id: (rank, logprob) for rank, (token_id, logprob) in enumerate(top, 1) if token_id >= 0}
        sampled = (arrays["ranks"][row].item(), arrays["logprobs"][row].item())
        entries.setdefault(arrays["token_ids"][row].item(), sampled)
        return [
            {"rank": rank, "token_id": token_id, "token": self._label(token_id), "logprob": logprob}
            for token_id, (rank, logprob) in entries.items()
        ]


def _ending(output: Record, prompt_tokens: int, generated_tokens: int) -> Chunk:
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated_tokens,
        "total_tokens": prompt_tokens + generated_tokens,
        "prompt_tokens_details": {"cached_tokens": output["num_cached_tokens"]},
    }
    return {"finish_reason": output["completion"]["finish_reason"], "completion_usage": usage}
