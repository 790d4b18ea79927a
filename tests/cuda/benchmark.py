"""Times whole requests on a model with random weights, and transformers' `generate` on the same files if it is
installed."""

import argparse
import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import random_model
from cases import run_cases
from serving import check_same_bits, distance, idle_time, prompts, score, serve
from workload import PROMPT_TOKENS, complete, model_folder, read_options

TIMED = ("--precision exact", "--precision fast", "--precision fast --quantization q8_0")
# An f16 cache's rounding would hide the error of the tensor cores' sums.
ONLY_SCORED = "--precision exact --kv-cache-dtype f32"


def median_seconds(rounds: int, *sides: Callable[[], object]) -> list[float]:
    """Returns each side's median time. The first side runs once to warm up and capture graphs, then they alternate."""
    sides[0]()
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, taken in zip(sides, times, strict=True):
            start = time.perf_counter()
            side()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def time_verirow(options: argparse.Namespace, url: str) -> None:
    def generate(streams: int, prompt_tokens: int, tokens: int, **settings: float) -> None:
        complete(url, prompts(streams, prompt_tokens), tokens, **settings)

    for streams in (1, options.streams):
        greedy = partial(generate, streams, PROMPT_TOKENS, options.tokens)
        sides = greedy, partial(greedy, logprobs=20), partial(greedy, temperature=0.8, top_p=0.95)
        plain, with_logprobs, sampled = median_seconds(options.rounds, *sides)
        print(
            f"  {streams} at once: {streams * options.tokens / plain:.1f} tokens a second; the top 20 logprobs cost "
            f"{with_logprobs / plain - 1:.1%}, and sampling with top_p {sampled / plain - 1:.1%}"
        )
        before = idle_time(url)
        greedy()
        seconds, steps = (total - earlier for total, earlier in zip(idle_time(url), before, strict=True))
        print(f"    the GPU waits {seconds / steps * 1e6:.0f} microseconds a step for the host")
        # The warm-up puts these prompts in the prefix cache, so the timed rounds only decode.
        long_prompts = prompts(streams, options.prefill)
        (seconds,) = median_seconds(options.rounds, partial(complete, url, long_prompts, options.tokens))
        print(f"    after {options.prefill} tokens each: {streams * options.tokens / seconds:.1f} tokens a second")
    (seconds,) = median_seconds(options.rounds, partial(generate, 4, options.prefill, 1))
    print(f"  prefill of 4 prompts of {options.prefill}: {4 * options.prefill / seconds:.0f} tokens a second")


def run_setting(options: argparse.Namespace, setting: str, text: list[int], scores: dict[str, list[float]]) -> None:
    start = time.perf_counter()
    with serve(model_folder(options), f"--speculation off {setting} {options.flags}") as url:
        print(f"{setting}: started in {time.perf_counter() - start:.0f} s")
        scores[setting] = score(url, text)
        if setting in TIMED:
            time_verirow(options, url)
        check_same_bits(url, text, options.streams)
        print("  the same bits alone, in a crowd and scored")


def time_transformers(options: argparse.Namespace, text: list[int], scores: dict[str, list[float]]) -> None:
    import torch
    import transformers
    from oracle import reference_scores

    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.disable_progress_bar()
    print(f"transformers {transformers.__version__} in bf16, on {device}")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder(options), dtype=torch.bfloat16).to(device)

    def generate(streams: int, prompt_tokens: int, tokens: int) -> None:
        ids = torch.tensor(prompts(streams, prompt_tokens), device=device)
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=1, **lengths).cpu()

    for streams in (1, options.streams):
        (seconds,) = median_seconds(options.rounds, partial(generate, streams, PROMPT_TOKENS, options.tokens))
        print(f"  {streams} at once: {streams * options.tokens / seconds:.1f} tokens a second")
    (seconds,) = median_seconds(options.rounds, partial(generate, 4, options.prefill, 1))
    print(f"  prefill of 4 prompts of {options.prefill}: {4 * options.prefill / seconds:.0f} tokens a second")

    scores["transformers in bf16"] = reference_scores(model, text)
    wanted = reference_scores(model.float(), text)
    print(f"Logprobs of {len(wanted)} tokens against transformers in f32, in nats")
    for name, found in scores.items():
        print("  {}: mean {:.1e}, worst {:.1e}".format(name, *distance(found, wanted)))


def main() -> None:
    options = read_options(__doc__)
    random.seed(0)
    text = prompts(1, options.prefill // 2)[0]
    scores: dict[str, list[float]] = {}
    sizes = random_model.tensors(options.shape)
    read_bytes = sum(random_model.byte_count(size) for name, size in sizes.items() if "embed_tokens" not in name)
    print(
        f"{options.bandwidth:.0f} GB/s would read 16-bit weights {options.bandwidth * 1e9 / read_bytes:.1f} times a second"
    )
    cases = {setting: partial(run_setting, options, setting, text, scores) for setting in (*TIMED, ONLY_SCORED)}
    if all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        cases["transformers"] = partial(time_transformers, options, text, scores)
    run_cases(cases)


if __name__ == "__main__":
    main()
