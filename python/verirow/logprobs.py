"""Logprobs as NumPy arrays, and as vLLM's dicts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class Logprob:
    """One token's logprob at one position. Ranks start at 1."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass(frozen=True, eq=False)
class LogprobArrays:
    """The logprobs of consecutive tokens, with one row for each. An impossible token has minus infinity.

    Attributes:
        start: The position of the first row's token. In a reply it is the number of resumed tokens, and in a
            prompt it is at least 1.
        token_ids: The tokens that were generated, or that the prompt has.
        logprobs: Their logprobs.
        ranks: Their ranks, which start at 1.
        top_token_ids: The likeliest tokens, best first, in the shape [tokens, k]. -1 pads a row with fewer than k
            possible tokens.
        top_logprobs: Their logprobs.
        named_token_ids: The request's `logprob_token_ids`, without repeats.
        named_logprobs: Their logprobs, in the shape [tokens, ids].
        named_ranks: Their ranks.
        entropies: Each row's entropy in nats, if the request has `return_entropy`.
    """

    start: int
    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32]
    top_token_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]
    named_token_ids: NDArray[np.int32]
    named_logprobs: NDArray[np.float32]
    named_ranks: NDArray[np.int32]
    entropies: NDArray[np.float32] | None

    def _distinct_ids(self) -> list[int]:
        ids = np.concatenate([self.token_ids, self.top_token_ids.ravel(), self.named_token_ids])
        distinct: list[int] = np.unique(ids[ids >= 0]).tolist()
        return distinct

    def _dicts(self, labels: Mapping[int, str]) -> list[dict[int, Logprob]]:
        """Each dict has the actual token first, then the top tokens in order, and then the named ones."""
        top_ranks = range(1, self.top_token_ids.shape[1] + 1)
        named_ids = self.named_token_ids.tolist()
        dicts = []
        for row, token in enumerate(self.token_ids.tolist()):
            entries = [
                (token, float(self.logprobs[row]), int(self.ranks[row])),
                *zip(self.top_token_ids[row].tolist(), self.top_logprobs[row].tolist(), top_ranks, strict=True),
                *zip(named_ids, self.named_logprobs[row].tolist(), self.named_ranks[row].tolist(), strict=True),
            ]
            position: dict[int, Logprob] = {}
            for token_id, logprob, rank in entries:
                if token_id >= 0 and token_id not in position:
                    position[token_id] = Logprob(logprob, rank, labels.get(token_id))
            dicts.append(position)
        return dicts
