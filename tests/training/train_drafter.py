"""Trains a small EAGLE-3 drafter for SmolLM2-135M on a CPU, on chats that the model writes by itself.

It shows that a trained drafter's tokens are kept. It is too small to be worth serving.

usage: python tests/training/train_drafter.py SERVER_URL FOLDER    (needs torch, transformers and speculators)
"""

import random
import sys
from typing import Any

import requests
import torch
import transformers
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.losses import eager
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, CHATS_AT_ONCE, REPLY_TOKENS = 512, 64, 160
TAPS, DRAFT_VOCABULARY, PASSES = [2, 15, 27], 4096, 2
EPOCHS, LEARNING_RATE = 3, 1.5e-3
LOSS = {"kl_div": (eager.kl_div_loss, 1.0)}


def write_chats(url: str) -> list[list[int]]:
    """Given only the opening of a user's turn, the model makes up the question too."""

    def complete(prompts: list[list[int]], **options: Any) -> list[list[int]]:
        body = {"prompt": prompts, "seed": random.getrandbits(32), "return_token_ids": True, **options}
        return [choice["token_ids"] for choice in requests.post(f"{url}/v1/completions", json=body).json()["choices"]]

    tokenizer, chats = transformers.AutoTokenizer.from_pretrained(MODEL), []
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "@"}], tokenize=False, add_generation_prompt=True)
    opening, closing = (tokenizer.encode(part) for part in chat.split("@"))
    while len(chats) < CHATS:
        questions = complete([opening], n=CHATS_AT_ONCE, max_tokens=32)
        prompts = [opening + [token for token in question if token != closing[0]] + closing for question in questions]
        replies = complete(prompts, max_tokens=REPLY_TOKENS, temperature=0.8, top_p=0.95)
        chats += [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    return chats


def new_drafter(target: Any, chats: list[list[int]]) -> Any:
    layer = transformers.LlamaConfig(**target.config.to_diff_dict() | {"num_hidden_layers": 1})
    layer.tie_word_embeddings, layer._attn_implementation = False, "eager"
    about = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_config(target.config),
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=DRAFT_VOCABULARY,
        eagle_aux_hidden_state_layer_ids=TAPS,
        fc_norm=True,
        speculators_config=about,
    )
    counts = torch.tensor([token for chat in chats for token in chat]).bincount(minlength=layer.vocab_size)
    frequent = counts.topk(DRAFT_VOCABULARY).indices.sort().values
    drafter = Eagle3DraftModel(config)
    is_kept = torch.zeros(layer.vocab_size, dtype=torch.bool).index_fill(0, frequent, True)
    drafter.load_vocab_mappings(is_kept, frequent - torch.arange(DRAFT_VOCABULARY))
    drafter.load_verifier_weights()
    # transformers gives the last states already normed.
    drafter.verifier_norm = torch.nn.Identity()
    return drafter


def example(target: Any, chat: list[int]) -> dict[str, torch.Tensor]:
    """Pairs each position's states with the next token."""
    tokens = torch.tensor([chat])
    with torch.no_grad():
        states = target.model(tokens, output_hidden_states=True).hidden_states
    return {
        "hidden_states": torch.cat([states[tap][:, :-1] for tap in TAPS], -1),
        "input_ids": tokens[:, 1:],
        "verifier_last_hidden_states": states[-1][:, 1:],
        "document_ids": torch.zeros_like(tokens[:, 1:]),
    }


def main(url: str, folder: str) -> None:
    random.seed(0)
    torch.manual_seed(0)
    chats = write_chats(url)
    print(f"{sum(map(len, chats))} tokens", flush=True)
    target = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    examples, drafter = [example(target, chat) for chat in chats], new_drafter(target, chats).float()
    trained = [weight for weight in drafter.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, EPOCHS * len(chats), pct_start=0.05)
    for epoch in range(EPOCHS):
        total = 0.0
        for inputs in random.sample(examples, len(examples)):
            _, loss, _ = drafter(**inputs, ttt_steps=PASSES, ttt_step_loss_decay=0.8, loss_config=LOSS)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(examples):.3f}", flush=True)
    drafter.to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
