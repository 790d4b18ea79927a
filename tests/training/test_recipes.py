"""The code in docs/recipes.md, run as it is written and held to transformers."""

import re
import runpy
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from conftest import FIXTURES, MODEL, serving
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

RECIPES = Path(__file__).resolve().parents[2] / "docs" / "recipes.md"
TINY_MODEL = FIXTURES / "families" / "llama3"
CLASSIFYING = "Classify by label probabilities"
NATS = 2e-4


@pytest.fixture(scope="module")
def url() -> Iterator[str]:
    with serving(MODEL) as address:
        yield address


def run_recipe(heading: str, url: str, folder: Path, teacher_url: str = "") -> dict[str, Any]:
    """Returns the variables that the first Python block under `heading` leaves."""
    section = RECIPES.read_text("utf-8").split(f"\n## {heading}\n")[1]
    code = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    script = folder / "recipe.py"
    urls = {"8000": url, "8001": teacher_url}
    script.write_text(re.sub(r"http://127\.0\.0\.1:(800[01])", lambda found: urls[found[1]], code), "utf-8")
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


def test_a_label_is_scored_without_the_line_break_after_its_turn(url: str, tmp_path: Path) -> None:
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


def test_the_judge_gives_each_question_the_answer_that_it_gets_alone(url: str, tmp_path: Path) -> None:
    recipe = run_recipe("Judge an answer", url, tmp_path)

    def ask(question: dict[str, Any], text: str) -> Any:
        return recipe["client"].decisions.create(model=recipe["model"], input=text, questions=[question]).answers[0]

    correct = recipe["correct"]
    helpful = recipe["helpful"]
    assert [correct.name, helpful.name] == ["correct", "helpful"]
    assert helpful.score == pytest.approx(sum(level.value * level.probability for level in helpful.probabilities))
    assert ask(recipe["questions"][0], recipe["transcript"]).probability == correct.probability
    assert ask(recipe["questions"][1], recipe["transcript"]).score == helpful.score
    assert ask(recipe["questions"][0], "Question: What is 2 + 2?\nAnswer: A fish.").probability != correct.probability


def test_a_reward_is_the_logit_of_the_chats_last_token(tmp_path: Path) -> None:
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(TINY_MODEL, num_labels=1, dtype=torch.float32)
    torch.nn.init.normal_(model.score.weight, std=0.3)
    folder = tmp_path / "reward"
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(TINY_MODEL / name, folder)
    with serving(str(folder)) as url:
        recipe = run_recipe("Score with a reward model", url, tmp_path)

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(TINY_MODEL / "tokenizer.json"))
    for chat, reward in zip(recipe["chats"], recipe["rewards"], strict=True):
        text = "<s>" + "".join(f"{message['role']}: {message['content']}<|eot|>" for message in chat)
        tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        with torch.no_grad():
            wanted = model(tokens).logits[0, 0]
            one_token_early = model(tokens[:, :-1]).logits[0, 0]
        assert abs(reward - wanted) < NATS
        assert min(abs(wanted.sigmoid() - wanted), abs(one_token_early - wanted)) > 10 * NATS


def test_the_teacher_scores_the_students_top_tokens_at_their_own_positions(tmp_path: Path) -> None:
    teacher_folder = FIXTURES / "families" / "qwen3"
    with serving(str(TINY_MODEL)) as url, serving(str(teacher_folder)) as teacher_url:
        recipe = run_recipe("Distill from a teacher", url, tmp_path, teacher_url)
    vocabulary = len(PreTrainedTokenizerFast(tokenizer_file=str(TINY_MODEL / "tokenizer.json")))
    reply = recipe["rollout"]["token_ids"]

    def rows_of(folder: Path) -> torch.Tensor:
        """Returns the logprobs that predict the prompt's last token, and then each token of the reply."""
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            logits = model(torch.tensor([recipe["prompt"] + reply[:-1]]), logits_to_keep=len(reply) + 1).logits[0]
        return logits[:, :vocabulary].double().log_softmax(-1)

    student = rows_of(TINY_MODEL)[1:]
    teacher = rows_of(teacher_folder)
    served = torch.tensor(recipe["teacher_logprobs"])
    assert len(served) == len(reply)
    for position, ids in enumerate(recipe["top_ids"]):
        assert (served[position, : len(ids)] - teacher[position + 1, ids]).abs().max() < NATS
    # A start that was one position early could not have passed.
    first_ids = recipe["top_ids"][0]
    assert (teacher[0, first_ids] - teacher[1, first_ids]).abs().max() > 10 * NATS
    reverse_kl = (student - teacher[1:])[range(len(reply)), reply]
    assert (torch.tensor(recipe["reverse_kl"]) - reverse_kl).abs().max() < 2 * NATS
    assert (torch.tensor(recipe["entropies"]) + (student.exp() * student).sum(-1)).abs().max() < NATS
