"""Measures how often the order of a choice's options changes its answer, with and without rotations.

usage: python tests/judging/order_bias.py target/release/verirow MODEL [SERVER FLAGS]

The texts and labels in questions.jsonl are model-written and model-labelled.
"""

import json
import random
import statistics
import sys
from pathlib import Path
from typing import Any

from serving import post, verirow

ROTATIONS = [1, 2, 255]


def decide(url: str, item: dict[str, Any], orders: list[list[str]], rotations: int) -> tuple[list[Any], int]:
    """Returns the answer for each order, and the request's tokens."""
    choices = [[{"value": option} for option in order] for order in orders]
    questions = [{"type": "choice", "instructions": item["question"], "choices": each} for each in choices]
    body = {"input": item["text"], "questions": questions, "x_rotations": rotations}
    reply = post(f"{url}/v1/decisions", body)
    return reply["answers"], reply["usage"]["input_tokens"]


def main(binary: str, model: str, *flags: str) -> None:
    lines = Path(__file__).with_name("questions.jsonl").read_text(encoding="utf-8").splitlines()
    items = [json.loads(line) for line in lines]
    shuffler = random.Random(0)
    orders = [[shuffler.sample(item["options"], len(item["options"])) for _ in range(2)] for item in items]
    with verirow(binary, model, *flags) as url:
        for rotations in ROTATIONS:
            results = [decide(url, item, own, rotations) for item, own in zip(items, orders, strict=True)]
            changed = sum(first["choice"] != second["choice"] for (first, second), _ in results)
            pairs = zip(items, results, strict=True)
            right = statistics.mean(answer["choice"] == item["answer"] for item, (own, _) in pairs for answer in own)
            mass = statistics.mean(answer["x_label_mass"] for answers, _ in results for answer in answers)
            tokens = statistics.mean(tokens for _, tokens in results)
            print(
                f"rotations {rotations}: another order changes {changed} of {len(items)} answers; {right:.0%} right; "
                f"label mass {mass:.2f}; {tokens:.0f} tokens for both orders",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
