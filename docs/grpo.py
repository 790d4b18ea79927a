"""GRPO on a CPU, in one process. verirow makes the rollouts, and takes each step's weights from the trainer's memory.

python docs/grpo.py    # needs verirow, torch and transformers
"""

import argparse
import json
import random
import re
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from verirow import LLM, RequestOutput, SamplingParams

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--prompts", type=int, default=6, help="in each step")
parser.add_argument("--group", type=int, default=8, help="rollouts of each prompt")
options = parser.parse_args()

llm = LLM(options.model, max_model_len=64, kv_cache_tokens=4096)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0)
draws = random.Random(0)


def rewards_of(group: RequestOutput, answer: int) -> torch.Tensor:
    """A reply is right if the first number in it is the answer."""
    return torch.tensor([float(re.findall(r"\d+", reply.text)[:1] == [str(answer)]) for reply in group.outputs])


def padded(rows: list[Any]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)


def add_gradient(group: RequestOutput, rewards: torch.Tensor) -> float:
    """Returns the largest gap between the engine's logprobs and the trainer's."""
    replies = padded([reply.token_ids for reply in group.outputs])
    sampled = padded([reply.logprob_arrays.logprobs for reply in group.outputs])
    is_token = padded([[True] * len(reply.token_ids) for reply in group.outputs])
    tokens = torch.cat([torch.tensor(group.prompt_token_ids).expand(len(replies), -1), replies[:, :-1]], dim=1)
    logits = model(tokens, logits_to_keep=replies.shape[1]).logits
    gaps = (logits.log_softmax(-1).gather(2, replies[..., None])[..., 0] - sampled) * is_token
    # Each step's rollouts come from its own weights, so the ratios are 1 and need no clipping.
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    (-gaps.exp() * advantages[:, None]).sum().div(is_token.sum()).backward()
    return gaps.abs().max().item()


for step in range(options.steps):
    llm.update_weights(model.state_dict(), label=f"step_{step}")
    tasks = [(draws.randint(1, 9), draws.randint(1, 9), draws.getrandbits(32)) for _ in range(options.prompts)]
    prompts = [f"What is {a} plus {b}? The answer is" for a, b, _ in tasks]
    params = [SamplingParams(n=options.group, max_tokens=4, logprobs=0, seed=seed) for _, _, seed in tasks]
    groups = llm.generate(prompts, params, use_tqdm=False)
    rewards = [rewards_of(group, a + b) for group, (a, b, _) in zip(groups, tasks, strict=True)]
    gap = max(map(add_gradient, groups, rewards))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    figures = {"reward": round(torch.cat(rewards).mean().item(), 3), "logprob_gap": float(f"{gap:.2g}")}
    print(json.dumps({"step": step, **figures, "fingerprint": llm.fingerprint}), flush=True)
