"""The code in docs/recipes.md, run as it is written and held to transformers."""

import re
import runpy
from pathlib import Path
from typing import Any

import torch
from conftest import FIXTURES, MODEL, serving
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

RECIPES = Path(__file__).resolve().parents[2] / "docs" / "recipes.md"
TINY_MODEL = FIXTURES / "families" / "llama3"
CLASSIFYING = "Classify by label probabilities"
NATS = 2e-4


def run_recipe(heading: str, url: str, folder: Path) -> dict[str, Any]:
    """Returns the variables that the first Python block under `heading` leaves."""
    section = RECIPES.read_text("utf-8").split(f"\n## {heading}\n")[1]
    code = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    script = folder / "recipe.py"
    script.write_text(code.replace("http://127.0.0.1:8000", url), "utf-8")
    return runpy.run_path(str(script))


def token_logprobs(model: Any, prompt: list[int], answer: list[int]) -> torch.Tensor:
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
    return logits.double().log_softmax(-1)[range(len(answer)), answer]


def check_classifier(recipe: dict[str, Any], model: Any, tokenizer: Any, prompt: str, end: str, trailer: str) -> None:
    """The template writes `prompt`, a label, the end-of-turn token `end`, and the one token `trailer`."""
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False)
    answers = [tokenizer.encode(label + end + trailer, add_special_tokens=False) for label in recipe["labels"]]
    assert all(answer[-2] == tokenizer.convert_tokens_to_ids(end) for answer in answers)
    rows = [token_logprobs(model, prompt_ids, answer) for answer in answers]

    def label_logprobs(tokens: slice) -> torch.Tensor:
        return torch.stack([row[tokens].sum() for row in rows]).log_softmax(0)

    # Logarithms keep an error in a small probability in view.
    got = torch.tensor([recipe["probabilities"][label] for label in recipe["labels"]], dtype=torch.float64).log()
    expected = label_logprobs(slice(-1))
    assert (got - expected).abs().max() < NATS
    # A recipe that scored the trailer too, or left out the end of the turn, could not have passed.
    for wrong in (slice(None), slice(-2)):
        assert (label_logprobs(wrong) - expected).abs().max() > 10 * NATS


def test_a_label_is_scored_without_the_line_break_after_its_turn(tmp_path: Path) -> None:
    with serving(MODEL) as url:
        recipe = run_recipe(CLASSIFYING, url, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template([recipe["question"]], add_generation_prompt=True, tokenize=False)
    check_classifier(recipe, model, tokenizer, prompt, "<|im_end|>", "\n")


def test_a_label_ends_at_the_end_of_its_turn_where_that_is_not_the_eos_token(tmp_path: Path) -> None:
    # Like Phi-3's, this template ends each turn with one token and the whole chat with the tokenizer's `eos_token`.
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|eot|>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt else eos_token }}"
    )
    with serving(str(TINY_MODEL), "--chat-template", str(template)) as url:
        recipe = run_recipe(CLASSIFYING, url, tmp_path)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(TINY_MODEL / "tokenizer.json"))
    model = AutoModelForCausalLM.from_pretrained(TINY_MODEL, dtype=torch.float32)
    # The head has rows of padding, which the server leaves out of the softmax.
    model.resize_token_embeddings(len(tokenizer))
    prompt = f"user:{recipe['question']['content']}<|eot|>assistant:"
    check_classifier(recipe, model, tokenizer, prompt, "<|eot|>", "</s>")
