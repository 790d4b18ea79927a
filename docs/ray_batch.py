"""Answers a file of prompts on a Ray cluster, with one copy of the model in each worker.

    python ray_batch.py prompts.jsonl answers/ --model HuggingFaceTB/SmolLM2-360M-Instruct --workers 8

Each input line has an `id` and a `prompt`. The answers are Parquet files, whose rows come in any order.
"""

import argparse
from typing import Any

import ray.data
from verirow import LLM, SamplingParams


class Answerer:
    """Holds the model for as long as its worker lives."""

    def __init__(self, model: str, threads: int) -> None:
        self.llm = LLM(model, threads=threads)
        # With a seed, a reply depends on its prompt alone, and not on the worker or the batch that it falls into.
        self.params = SamplingParams(max_tokens=64, temperature=0.8, seed=0, logprobs=0)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        chats = [[{"role": "user", "content": str(prompt)}] for prompt in batch["prompt"]]
        replies = [result.outputs[0] for result in self.llm.chat(chats, self.params, use_tqdm=False)]
        return {
            "id": batch["id"],
            "text": [reply.text for reply in replies],
            "logprob": [reply.cumulative_logprob for reply in replies],
            "fingerprint": [self.llm.fingerprint] * len(replies),
        }


def answer(source: str, output: str, model: str, workers: int, threads: int, batch_size: int) -> None:
    """Reads the JSON lines in `source`, and writes their answers to the folder `output`."""
    # Ray hands whole blocks to its workers, so one small file would otherwise keep only one of them busy.
    prompts = ray.data.read_json(source).repartition(target_num_rows_per_block=batch_size)
    answers = prompts.map_batches(
        Answerer,
        fn_constructor_args=(model, threads),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads,
        batch_size=batch_size,
    )
    answers.write_parquet(output)


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a file of prompts on a Ray cluster.")
    parser.add_argument("source", help="a file or folder of JSON lines")
    parser.add_argument("output", help="the folder for the answers")
    parser.add_argument("--model", required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="the cores of each worker")
    parser.add_argument("--batch-size", type=int, default=256)
    answer(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
