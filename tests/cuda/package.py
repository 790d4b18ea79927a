"""Checks that the Python package gives the server's bits on a GPU, also after it takes new weights."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy
import random_model
from cases import run_cases
from serving import post, prompts, serve

sys.path.insert(0, str(Path(__file__).resolve().with_name("python")))
from verirow import LLM, SamplingParams

PROMPTS = prompts(3, 20)
LIKELIHOODS = {"prompt": PROMPTS[0], "candidates": [[5, 6], [7]]}


def check_generation(llm: LLM, url: str) -> None:
    params = SamplingParams(seed=1, max_tokens=6, logprobs=2, return_entropy=True)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], params, use_tqdm=False)
    for output, prompt in zip(outputs, PROMPTS, strict=True):
        body = {"prompt": prompt, "seed": 1, "max_tokens": 6, "logprobs": 2, "return_entropy": True}
        reply = json.loads(post(url, body))
        served = reply["choices"][0]["logprobs"]
        arrays = output.outputs[0].logprob_arrays
        assert output.system_fingerprint == reply["system_fingerprint"] and "cuda" in output.system_fingerprint
        assert list(output.outputs[0].token_ids) == served["token_ids"]
        assert numpy.array_equal(arrays.logprobs, numpy.float32(served["token_logprobs"]))
        assert numpy.array_equal(arrays.entropies, numpy.float32(served["entropies"]))
        params.resume_token_ids = served["token_ids"][:2]
        (rest,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        assert numpy.array_equal(rest.outputs[0].logprob_arrays.logprobs, arrays.logprobs[2:])
    print("generate: the server's tokens, logprobs and entropies, also when it resumes")


def check_route(llm: LLM, url: str, path: str, body: dict[str, object]) -> None:
    assert llm.request(path, body)["data"] == json.loads(post(url, body, path))["data"]
    print(f"{path}: the server's data")


def check_update(llm: LLM, url: str, folder: Path) -> None:
    served = json.loads(post(url, LIKELIHOODS, "/v1/likelihoods"))["data"]
    draws = numpy.random.default_rng(0)
    sizes = random_model.tensors("tiny")
    llm.update_weights({name: draws.normal(0, 0.1, size).astype(numpy.float16) for name, size in sizes.items()})
    assert llm.request("/v1/likelihoods", LIKELIHOODS)["data"] != served
    llm.update_weights(str(folder))
    assert llm.request("/v1/likelihoods", LIKELIHOODS)["data"] == served
    print("update_weights: other bits with other tensors, and the server's again with its folder")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        random_model.write(Path(name), "tiny")
        with serve(Path(name), "--kv-cache-tokens 8192") as url, LLM(name, device="cuda", kv_cache_tokens=8192) as llm:
            run_cases(
                {
                    "generate": partial(check_generation, llm, url),
                    "likelihoods": partial(check_route, llm, url, "/v1/likelihoods", LIKELIHOODS),
                    "states": partial(check_route, llm, url, "/pooling", {"input": PROMPTS, "task": "embed"}),
                    "update": partial(check_update, llm, url, Path(name)),
                }
            )


if __name__ == "__main__":
    main()
