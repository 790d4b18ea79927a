"""A script in vLLM's style. mypy checks it against the package's types, and test_package.py runs it."""

import sys
from typing import assert_type

import numpy as np
from numpy.typing import NDArray
from verirow import LLM, Likelihoods, RequestOutput, SamplingParams
from verirow.inputs import TokensPrompt
from verirow.sampling_params import StructuredOutputsParams

llm = LLM(
    model=sys.argv[1],
    dtype="auto",
    trust_remote_code=True,
    tensor_parallel_size=1,
    gpu_memory_utilization=0.8,
    enforce_eager=True,
    max_model_len=128,
)
tokenizer = llm.get_tokenizer()
chat = [{"role": "user", "content": "Is the sky blue?"}]

text = assert_type(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True), str)
ids = assert_type(tokenizer.apply_chat_template(chat, add_generation_prompt=True), list[int])
assert tokenizer.encode(text, add_special_tokens=False) == ids

scoring = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
[scored] = assert_type(llm.generate([TokensPrompt(prompt_token_ids=ids)], scoring), list[RequestOutput])
assert scored.prompt_logprobs is not None and scored.prompt_logprobs[0] is None
last = scored.prompt_logprobs[-1]
assert last is not None and last[ids[-1]].decoded_token is None

likelihoods = assert_type(llm.likelihoods(TokensPrompt(prompt_token_ids=ids[:-1]), [ids[-1:]]), Likelihoods)
assert assert_type(likelihoods.logprobs, NDArray[np.float64])[0] == last[ids[-1]].logprob
assert len(assert_type(llm.likelihoods(["a", "b"], [["c"], ["d"]]), list[Likelihoods])) == 2

choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
for output in llm.chat(chat, choice):
    assert output.prompt == text
    print(output.outputs[0].text)
