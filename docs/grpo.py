"""GRPO on a CPU. verirow makes the rollouts, and takes each step's weights from a folder.

verirow serve --model HuggingFaceTB/SmolLM2-135M-Instruct --updates-from /tmp/grpo &
python docs/grpo.py --folder /tmp/grpo    # needs torch and transformers
"""

import argparse
import json
import random
import re
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--folder", type=Path, required=True, help="the server's --updates-from")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--prompts", type=int, default=6, help="in each step")
parser.add_argument("--group", type=int, default=8, help="rollouts of each prompt")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0)
draws = random.Random(0)


def post(path: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(options.url + path, json.dumps(body).encode()) as reply:
        return json.load(reply)


def publish(version: str) -> None:
    folder = options.folder.absolute() / version
    model.save_pretrained(folder)
    post("/update_weights", {"weight_dir": str(folder)})
    shutil.rmtree(folder)


def roll_out(task: tuple[int, int, int]) -> tuple[list[int], list[dict[str, Any]], torch.Tensor]:
    """Returns a prompt, its rollouts and their rewards. A reply is right if the first number in it is the sum."""
    a, b, seed = task
    prompt = tokenizer.encode(f"What is {a} plus {b}? The answer is")
    params = {"n": options.group, "max_tokens": 4, "logprobs": 0, "seed": seed}
    choices = post("/inference/v1/generate", {"token_ids": prompt, "sampling_params": params})["choices"]
    numbers = [re.findall(r"\d+", tokenizer.decode(choice["token_ids"])) for choice in choices]
    return prompt, choices, torch.tensor([float(found[:1] == [str(a + b)]) for found in numbers])


def add_gradient(prompt: list[int], choices: list[dict[str, Any]], rewards: torch.Tensor) -> float:
    """Returns the largest gap between the server's logprobs and the trainer's."""

    def padded(rows: list[list[Any]]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    replies = padded([choice["token_ids"] for choice in choices])
    served = padded([[entry["logprob"] for entry in choice["logprobs"]["content"]] for choice in choices])
    is_token = padded([[True] * len(choice["token_ids"]) for choice in choices])
    tokens = torch.cat([torch.tensor(prompt).expand(len(choices), -1), replies[:, :-1]], dim=1)
    logits = model(tokens, logits_to_keep=replies.shape[1]).logits
    gaps = (logits.log_softmax(-1).gather(2, replies[..., None])[..., 0] - served) * is_token
    # Each step's rollouts come from its own weights, so the ratios are 1 and need no clipping.
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    (-gaps.exp() * advantages[:, None]).sum().div(is_token.sum()).backward()
    return gaps.abs().max().item()


for step in range(options.steps):
    publish(f"step_{step}")
    tasks = [(draws.randint(1, 9), draws.randint(1, 9), draws.getrandbits(32)) for _ in range(options.prompts)]
    with ThreadPoolExecutor(options.prompts) as pool:
        groups = list(pool.map(roll_out, tasks))
    gap = max([add_gradient(*group) for group in groups])
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    reward = torch.cat([rewards for _, _, rewards in groups]).mean().item()
    print(json.dumps({"step": step, "reward": round(reward, 3), "logprob_gap": float(f"{gap:.2g}")}), flush=True)
