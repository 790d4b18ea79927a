"""What `LLM`'s methods return. Every output can be pickled, and stays valid after the `LLM` is closed."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .logprobs import Logprob, LogprobArrays
from .lora.request import LoRARequest


class _LazyLogprobs:
    """Makes vLLM's dicts only for a caller that reads them, because they take an object for each entry."""

    def __init__(self, arrays: LogprobArrays, label: Callable[[int], str] | None) -> None:
        self.arrays = arrays
        self._label = label
        self._labels: dict[int, str] = {}

    def dicts(self) -> list[dict[int, Logprob]]:
        self._look_up_labels()
        return self.arrays._dicts(self._labels)

    def _look_up_labels(self) -> None:
        label = self._label
        if label is not None:
            self._labels = {token: label(token) for token in self.arrays._distinct_ids()}
            self._label = None

    def __getstate__(self) -> dict[str, Any]:
        # The tokenizer can't be pickled, so the texts that the dicts need go in its place.
        self._look_up_labels()
        return self.__dict__


# Each lazy value is a property of a base class, which a dataclass then declares as a field. The arrays are no fields.
# `dataclasses.asdict` therefore gives vLLM's keys and plain values.
class _CompletionArrays:
    token_id_array: NDArray[np.int32]
    _logprobs: _LazyLogprobs | None

    @cached_property
    def token_ids(self) -> list[int]:
        ids: list[int] = self.token_id_array.tolist()
        return ids

    @cached_property
    def logprobs(self) -> list[dict[int, Logprob]] | None:
        return self._logprobs.dicts() if self._logprobs else None

    @cached_property
    def cumulative_logprob(self) -> float | None:
        return float(self._logprobs.arrays.logprobs.sum(dtype=np.float64)) if self._logprobs else None


@dataclass(eq=False)
class CompletionOutput(_CompletionArrays):
    """One reply to a prompt.

    Attributes:
        text: All generated text, including any reasoning and tool calls. It doesn't include the prompt.
        token_ids: The generated tokens, including the one that ended the reply.
        token_id_array: `token_ids` as an array.
        cumulative_logprob: The sum of the generated tokens' logprobs, if the request has `logprobs`.
        logprobs: `logprob_arrays` as one dict for each token. Its first key is the generated token.
        finish_reason: `stop` or `length`.
        stop_reason: The stop string or stop token id that ended the reply. It is `None` at the end of the sequence.
        seed: A request with this seed gets this reply again, at the same `index`.
        routed_experts: With `enable_return_routed_experts`, the experts' ids in the shape [tokens - 1, layers, k].
    """

    index: int
    text: str
    token_ids: list[int] = field(init=False)
    cumulative_logprob: float | None = field(init=False)
    logprobs: list[dict[int, Logprob]] | None = field(init=False, repr=False)
    finish_reason: str
    stop_reason: int | str | None
    seed: int
    routed_experts: NDArray[Any] | None
    lora_request: LoRARequest | None
    ids: InitVar[NDArray[np.int32]]
    lazy_logprobs: InitVar[_LazyLogprobs | None]

    def __post_init__(self, ids: NDArray[np.int32], lazy_logprobs: _LazyLogprobs | None) -> None:
        self.token_id_array = ids
        self._logprobs = lazy_logprobs

    @property
    def logprob_arrays(self) -> LogprobArrays | None:
        """The generated tokens' logprobs, if the request has `logprobs`."""
        return self._logprobs.arrays if self._logprobs else None

    def finished(self) -> bool:
        """Returns true, because an `LLM` returns only whole replies."""
        return True


class _PromptArrays:
    prompt_token_id_array: NDArray[np.int32]

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        ids: list[int] = self.prompt_token_id_array.tolist()
        return ids


@dataclass(eq=False)
class _PromptOutput(_PromptArrays):
    request_id: str
    prompt_token_ids: list[int] = field(init=False)
    num_cached_tokens: int
    system_fingerprint: str
    ids: InitVar[NDArray[np.int32]]

    def __post_init__(self, ids: NDArray[np.int32]) -> None:
        self.prompt_token_id_array = ids

    @property
    def finished(self) -> bool:
        """This is true, because an `LLM` returns only whole outputs."""
        return True


class _PromptLogprobs:
    _prompt_logprobs: _LazyLogprobs | None = None

    @cached_property
    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        if self._prompt_logprobs is None:
            return None
        unscored = [None] * self._prompt_logprobs.arrays.start
        return [*unscored, *self._prompt_logprobs.dicts()]


@dataclass(eq=False)
class RequestOutput(_PromptOutput, _PromptLogprobs):
    """The replies to one prompt.

    Attributes:
        prompt: The prompt's text, which for a chat is the rendered template. A prompt of ids has none.
            For a chat with images, it is the text of `prompt_token_ids`, which have all of each image's tokens.
        prompt_token_id_array: `prompt_token_ids` as an array.
        prompt_logprobs: `prompt_logprob_arrays` as one dict for each prompt token. The first token, which nothing
            predicts, has `None`, and so do those that `prompt_logprob_start` skips.
        outputs: The `n` replies, in the order of their `index`.
        prompt_token_id_logprobs: The logprobs of `prompt_logprob_token_ids`, in their shape.
        system_fingerprint: Names the weights, the adapter and the set-up that the bits depend on.
        metrics: It is `None`, as in vLLM when it keeps no statistics.
    """

    prompt: str | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = field(init=False, repr=False)
    outputs: list[CompletionOutput]
    prompt_token_id_logprobs: NDArray[np.float32] | None
    lora_request: LoRARequest | None
    metrics: None = None

    @property
    def prompt_logprob_arrays(self) -> LogprobArrays | None:
        """The scored prompt tokens' logprobs, if the request has `prompt_logprobs`."""
        return self._prompt_logprobs.arrays if self._prompt_logprobs else None


@dataclass(eq=False)
class EmbeddingOutput:
    """One prompt's embedding."""

    embedding: NDArray[np.float32]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(eq=False)
class EmbeddingRequestOutput(_PromptOutput):
    """What `LLM.embed` returns for one prompt."""

    outputs: EmbeddingOutput


@dataclass(eq=False)
class ClassificationOutput:
    """One prompt's value for each label, in the order of the labels' ids."""

    probs: NDArray[np.float32]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(eq=False)
class ClassificationRequestOutput(_PromptOutput):
    """What `LLM.classify` returns for one prompt."""

    outputs: ClassificationOutput


@dataclass(frozen=True, eq=False)
class Likelihoods:
    """The scores of one prompt's candidates, in the order of the candidates.

    Attributes:
        logprobs: The sum of each candidate's `token_logprobs`.
        probabilities: The softmax of `logprobs`.
        is_greedy: Whether each of a candidate's tokens is the likeliest at its position. A tie goes to the lower id.
        token_ids: The ids that were scored. They begin with the prompt's last tokens if a candidate merges with those.
        total_probability: The probability that the model continues with any of the candidates.
        prompt_token_ids: The ids that every candidate's `token_ids` follow.
    """

    logprobs: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    is_greedy: NDArray[np.bool_]
    token_ids: list[NDArray[np.int32]]
    token_logprobs: list[NDArray[np.float32]]
    total_probability: float
    prompt_token_ids: NDArray[np.int32]
    system_fingerprint: str
