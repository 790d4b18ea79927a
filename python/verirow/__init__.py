"""verirow's engine in your own process, with vLLM's spellings and the server's bits.

from verirow import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
print(llm.generate("The sky is", SamplingParams(temperature=0))[0].outputs[0].text)
"""

from . import _native
from .errors import EngineError, RequestError
from .inputs import TextPrompt, TokensPrompt
from .llm import LLM
from .logprobs import Logprob, LogprobArrays
from .lora.request import LoRARequest
from .outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Likelihoods,
    RequestOutput,
)
from .pooling_params import PoolingParams
from .sampling_params import SamplingParams, StructuredOutputsParams
from .tokenizer import Tokenizer

__version__ = _native.VERSION

__all__ = [
    "LLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineError",
    "Likelihoods",
    "LoRARequest",
    "Logprob",
    "LogprobArrays",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "Tokenizer",
    "TokensPrompt",
]
