"""Training loops: TRL's async client with adapters, and the recipe with whole weights."""

import asyncio
import json
import multiprocessing
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import aiohttp
import datasets
import peft
import pytest
import requests
import torch
from accelerate import Accelerator
from conftest import FIXTURES, serving
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_config import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TurnRecord, save_lora_adapter, select_adapter_sync

TINY_MODEL = str(FIXTURES / "families" / "llama3")
RECIPE = Path(__file__).resolve().parents[2] / "docs" / "grpo.py"
TRAINER_FLAGS = ("--logprobs-mode", "processed_logprobs", "--return-sampling-mask")
TEMPERATURE = 1.3
NATS = 2e-4
STEPS = 8


def rollout_loop(config: AsyncGRPOConfig, version: Any) -> AsyncRolloutLoop:
    unused = ["rollout_buffer", "token_allowance", "heartbeat_value", "failed_event", "exception_info_queue"]
    return AsyncRolloutLoop(
        config,
        TINY_MODEL,
        datasets.Dataset.from_dict({"prompt": ["a"]}),
        reward_funcs=[len],
        processing_class=PreTrainedTokenizerFast(tokenizer_file=f"{TINY_MODEL}/tokenizer.json"),
        eos_token_ids=[2, 3],
        model_version_value=version,
        lora_name="trl-policy",
        metrics_queue=None,
        **dict.fromkeys(unused),
    )


async def roll_out(loop: AsyncRolloutLoop, prompt: list[int]) -> list[TurnRecord]:
    async with aiohttp.ClientSession() as loop.session:
        await loop._check_sampling_replay()
        return await asyncio.gather(*(loop.generate_one_turn(prompt) for _ in range(16)))


def trainer_logprobs(model: Any, turn: TurnRecord) -> torch.Tensor:
    """With masks, each row is normalized over the tokens that the sampler could draw."""
    logits = model(torch.tensor([turn.prompt_ids + turn.output_ids[:-1]])).logits[0, -len(turn.output_ids) :]
    outside = torch.zeros_like(logits, dtype=torch.bool)
    for row, support in zip(outside, turn.output_sampling_mask or [], strict=False):
        row.fill_(True)[support] = False
    rows = (logits / TEMPERATURE).masked_fill(outside, -torch.inf).log_softmax(-1)
    return rows.gather(1, torch.tensor(turn.output_ids)[:, None])[:, 0]


@pytest.mark.parametrize("top_k", [0, 40])
def test_trls_async_client_trains_an_adapter(top_k: int, tmp_path: Path) -> None:
    torch.manual_seed(0)
    # TRL draws each request's seed from here.
    random.seed(0)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(TINY_MODEL, dtype=torch.float32), lora)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    with serving(TINY_MODEL, "--updates-from", str(tmp_path), "--max-loras", "6", *TRAINER_FLAGS) as url:
        sampling = {"temperature": TEMPERATURE, "top_k": top_k, "max_completion_length": 8}
        config = AsyncGRPOConfig(str(tmp_path), use_cpu=True, vllm_server_base_url=url, **sampling)
        accelerator, client, version = Accelerator(cpu=True), AsyncVLLMClient(url), multiprocessing.Value("i", 0)
        client.wait_for_server_ready()
        assert select_adapter_sync(client.get_server_info(), model, config)
        loop = rollout_loop(config, version)
        for step in range(1, STEPS + 1):
            # This is the order of the trainer's own sync, which itself needs a GPU.
            name = f"trl-policy-v{step}"
            client.pause()
            save_lora_adapter(model, accelerator, "default", str(tmp_path / ".vllm_lora" / name))
            client.load_lora_adapter(name, str(tmp_path / ".vllm_lora" / name))
            version.value = step
            client.resume()
            client.unload_lora_adapter(f"trl-policy-v{step - config.max_staleness - 1}")

            turns = asyncio.run(roll_out(loop, [1, 70, 71, 72]))
            assert loop.sampling_replay == (top_k > 0)
            assert all((turn.output_sampling_mask is not None) == (top_k > 0) for turn in turns)
            rewards = torch.tensor([sum(token % 2 for token in turn.output_ids) for turn in turns]).float()
            for turn, advantage in zip(turns, rewards - rewards.mean(), strict=True):
                logprobs = trainer_logprobs(model, turn)
                assert (logprobs - torch.tensor(turn.output_log_probs)).abs().max() < NATS
                (-advantage * logprobs.sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        # A server that had stayed one step behind would have failed.
        stale = max((trainer_logprobs(model, turn) - torch.tensor(turn.output_log_probs)).abs().max() for turn in turns)
        assert stale > 100 * NATS
        listed = [entry["id"] for entry in requests.get(f"{url}/v1/models").json()["data"]]
        assert listed == [TINY_MODEL, *(f"trl-policy-v{step}" for step in range(STEPS - 4, STEPS + 1))]


def test_a_few_steps_of_the_recipe() -> None:
    command = [sys.executable, RECIPE, "--steps", "3", "--prompts", "3"]
    steps = [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]
    assert len({step["fingerprint"] for step in steps}) == 3, steps
    assert all(step["logprob_gap"] < 1e-3 for step in steps), steps
