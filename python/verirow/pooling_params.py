"""Says how `embed` and `classify` read a prompt's values."""

from dataclasses import dataclass

from ._params import Params


@dataclass(kw_only=True)
class PoolingParams(Params):
    """vLLM's pooling parameters.

    Attributes:
        use_activation: If false, a classifier gives its logits, and an embedding isn't scaled to length one.
        dimensions: Cuts an embedding to this width. Only a Matryoshka model allows that.
        truncate_prompt_tokens: Keeps only this many tokens from the prompt's start.
    """

    use_activation: bool | None = None
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
