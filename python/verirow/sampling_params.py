"""Says how tokens are chosen, and which logprobs are reported."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import ArrayLike

from ._bodies import Body
from ._params import Params
from .errors import _invalid

# The routes cap `max_tokens` at the room that is left in the context.
_REST_OF_CONTEXT = 2**63 - 1
# These lists may be sets, because no result is laid out in their order. `named_token_ids` reports the last one's.
_UNORDERED_FIELDS = ("allowed_token_ids", "bad_words", "stop", "stop_token_ids", "logprob_token_ids")


@dataclass
class StructuredOutputsParams(Params):
    """Constrains a reply. Set exactly one of `json`, `regex`, `choice`, `grammar` and `json_object`.

    Attributes:
        json: A JSON schema, or its text.
        grammar: A grammar in Lark or GBNF.
        json_object: If true, the reply is any JSON object.
        disable_any_whitespace: If true, JSON gets one space after each comma and colon, and no other white space.
        whitespace_pattern: A regex for the white space in JSON.
    """

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def _fields(self) -> Body:
        constraints = [self.json, self.regex, self.choice, self.grammar, self.json_object or None]
        if sum(constraint is not None for constraint in constraints) != 1:
            raise _invalid("structured_outputs", "must have exactly one of json, regex, choice, grammar, json_object")
        return _given_fields(self)


@dataclass(kw_only=True)
class SamplingParams(Params):
    """vLLM's sampling parameters, with its defaults. They are checked when a request uses them.

    Attributes:
        best_of: It must be `n`, if it is given.
        seed: The same seed gives the same tokens and bit-identical logprobs. Without one, the `LLM`'s seed decides.
        max_tokens: With `None`, only the context limits the reply. 0 only scores the prompt.
        logprobs: The number of top tokens to report beside each generated token, where -1 is the whole vocabulary.
        prompt_logprobs: The same, for the prompt's tokens.
        logprob_token_ids: Token ids to report at each position. For generated tokens, they replace the top tokens.
        prompt_logprob_token_ids: For each scored prompt token, the ids to score in its place. -1 pads a row.
        prompt_logprob_start: The first prompt position whose row is scored. That row predicts the token after it.
        detokenize: If false, a reply's text is empty, and its logprobs have no `decoded_token`.
        spaces_between_special_tokens: It has no effect, because no space is ever added between tokens.
        logprobs_mode: `raw` reports the model's own distribution, and `processed` the one that was sampled from. The
            default is the `LLM`'s, or else `raw`.
        return_entropy: Adds each row's entropy to the logprob arrays.
        resume_token_ids: The tokens that this request had already generated, or a list of them for each of its `n`
            completions. The output has only the rest. Give the earlier `seed` too.
    """

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Collection[int] | None = None
    bad_words: Collection[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    stop: str | Collection[str] | None = None
    stop_token_ids: Collection[int] | None = None
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: Collection[int] | None = None
    prompt_logprob_token_ids: ArrayLike | None = None
    prompt_logprob_start: int | None = None
    logprobs_mode: Literal["raw", "processed", "raw_logprobs", "processed_logprobs"] | None = None
    return_entropy: bool = False
    resume_token_ids: ArrayLike | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def clone(self) -> "SamplingParams":
        """Returns a deep copy."""
        return copy.deepcopy(self)

    def _fields(self) -> Body:
        """Returns the fields of a `/v1/completions` body."""
        fields = _given_fields(self)
        for name in ["detokenize", "spaces_between_special_tokens"]:
            fields.pop(name, None)
        fields.setdefault("max_tokens", _REST_OF_CONTEXT)
        for name in _UNORDERED_FIELDS:
            if isinstance(fields.get(name), AbstractSet):
                fields[name] = sorted(fields[name], key=_sort_key)
        if self.seed == -1:
            del fields["seed"]
        if self.logit_bias is not None:
            fields["logit_bias"] = {str(token): bias for token, bias in self.logit_bias.items()}
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            fields["structured_outputs"] = self.structured_outputs._fields()
        # In vLLM, naming ids is enough to get their logprobs.
        if self.logprob_token_ids is not None and len(self.logprob_token_ids) > 0:
            fields.setdefault("logprobs", 0)
        return fields

    def _chat_fields(self) -> Body:
        """Returns the fields of a `/v1/chat/completions` body, whose `logprobs` is only a switch."""
        fields = self._fields()
        count = fields.pop("logprobs", False)
        if count is not False:
            fields["logprobs"] = True
            fields["top_logprobs"] = 1 if count is True else count
        return fields


def _sort_key(item: Any) -> tuple[int, str]:
    """Orders ids by value. Unlike `<`, it takes items of any type, so that the route can refuse a bad one by name."""
    text = str(item)
    return len(text), text


def _given_fields(params: Any) -> Body:
    values = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    return {name: value for name, value in values.items() if value is not None}
