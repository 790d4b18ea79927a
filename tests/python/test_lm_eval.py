"""The lm-eval model, against lm-eval's own `hf` model."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest
from evals_model import FIXTURE, IMAGES, VISION_FIXTURE, copy_model
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from PIL import Image
from verirow import SamplingParams
from verirow.lm_eval import VerirowLM

TESTS = Path(__file__).resolve().parents[1]
TOLERANCE = 2e-4
STORY = "The cat sat on the mat, and a dog lay at the door of the old mill. "

Load = Callable[..., tuple[VerirowLM, HFLM]]


@pytest.fixture
def load(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Load]:
    """Loads both models with the same arguments."""
    default = copy_model(tmp_path_factory.mktemp("model"))
    loaded = []

    def load_both(folder: Path = default, **arguments: Any) -> tuple[VerirowLM, HFLM]:
        loaded.append(VerirowLM(str(folder), threads=1, **arguments))
        return loaded[-1], HFLM(str(folder), device="cpu", dtype="float32", **arguments)

    yield load_both
    for model in loaded:
        model.llm.close()


def requests(*arguments: tuple[Any, ...]) -> list[Instance]:
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def matching_scores(ours: VerirowLM, theirs: HFLM, *pairs: tuple[str, str]) -> list[float]:
    """Checks that the two models agree, and returns the log-likelihoods."""
    scores, flags = zip(*ours.loglikelihood(requests(*pairs)), strict=True)
    expected_scores, expected_flags = zip(*theirs.loglikelihood(requests(*pairs)), strict=True)
    assert scores == pytest.approx(expected_scores, abs=TOLERANCE)
    assert flags == expected_flags
    return list(scores)


def assert_apart(*scores: float) -> None:
    """Checks that mistaking any of these scores for another would fail a comparison."""
    assert min(high - low for low, high in pairwise(sorted(scores))) > 10 * TOLERANCE


def test_choices_share_a_context_and_keep_their_order(load: Load) -> None:
    ours, theirs = load()
    pairs = [("It is", " the cat"), ("A dog", " the cat"), ("It is", " the"), ("", "the cat"), ("It is", " 東京")]
    # The last two repeat the first, as the space at a context's end belongs to its continuation.
    pairs += [("It is", " the cat"), ("It is ", "the cat")]
    with patch.object(ours.llm, "likelihoods", wraps=ours.llm.likelihoods) as likelihoods:
        scores = matching_scores(ours, theirs, *pairs)
    assert_apart(*scores[:5])
    assert scores[5:] == [scores[0]] * 2
    likelihoods.assert_called_once()
    assert sorted(len(candidates) for candidates in likelihoods.call_args.args[1]) == [1, 1, 3]


def test_greedy_needs_every_token(load: Load) -> None:
    ours, theirs = load()
    context = ours.tok_encode(STORY)
    body = {"prompt": context, "max_tokens": 3, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    greedy = ours.llm.request("/v1/completions", body)["choices"][0]["token_ids"]
    asked = [(None, context, ids) for ids in (greedy, [*greedy[:2], greedy[2] ^ 1])]
    for model in (ours, theirs):
        assert [flag for _, flag in model._loglikelihood_tokens(asked)] == [True, False]


def test_a_context_may_have_more_choices_than_one_request_holds(load: Load) -> None:
    ours, theirs = load()
    scores = matching_scores(ours, theirs, *(("A", f"{number:04}") for number in range(1030)))
    assert_apart(scores[0], scores[1024], scores[-1])


def test_bos_is_added_as_in_transformers(load: Load, tmp_path: Path) -> None:
    with_bos, spelled = matching_scores(*load(), ("It is", " a cat"), ("<s>It is", " a cat"))
    (without_bos,) = matching_scores(*load(add_bos_token=False), ("It is", " a cat"))
    assert spelled == with_bos
    assert_apart(with_bos, without_bos)

    # This tokenizer has a BOS token but doesn't add it.
    folder = copy_model(tmp_path, tokenizer={"post_processor": None})
    assert matching_scores(*load(folder), ("It is", " a cat")) == [without_bos]
    assert matching_scores(*load(folder, add_bos_token=True), ("It is", " a cat")) == [with_bos]


def test_long_inputs_are_cut_at_the_same_token(load: Load) -> None:
    scores = []
    perplexities = []
    for max_length in (24, 25):
        ours, theirs = load(max_length=max_length)
        scores += matching_scores(ours, theirs, (STORY, "No"), (STORY, "It barked"))
        texts = requests((STORY,), ("Short",))
        totals = ours.loglikelihood_rolling(texts)
        assert totals == pytest.approx(theirs.loglikelihood_rolling(texts), abs=TOLERANCE)
        perplexities.append(totals[0])
    assert_apart(*scores)
    assert_apart(*perplexities)


def test_inputs_that_fill_the_models_context_keep_one_token_less(load: Load) -> None:
    ours, _ = load()
    _, theirs = load(max_length=ours.llm.max_model_len - 1)
    matching_scores(ours, theirs, (STORY * 6, "No"))


def test_chats_are_rendered_and_scored_as_in_transformers(load: Load) -> None:
    ours, theirs = load()
    chat = [{"role": "user", "content": "Who sat?"}, {"role": "assistant", "content": "It was"}]
    prompts = [ours.apply_chat_template(chat, closed) for closed in (True, False)]
    assert prompts == [theirs.apply_chat_template(chat, closed) for closed in (True, False)]
    assert_apart(*matching_scores(ours, theirs, *((prompt, " the cat") for prompt in prompts)))


def test_greedy_text_is_cut_as_in_transformers(load: Load) -> None:
    ours, theirs = load(max_length=48)

    def matching_text(context: str, **arguments: Any) -> str:
        asked = requests((context, {"max_gen_toks": 24, **arguments}))
        (text,) = ours.generate_until(asked)
        assert [text] == theirs.generate_until(asked)
        return text

    whole = matching_text(STORY)
    assert whole != load()[0].generate_until(requests((STORY, {"max_gen_toks": 24})))[0]
    assert whole != matching_text(STORY, repetition_penalty=5.0)
    stop = next(letter for letter in whole[3:] if letter.isascii() and letter not in whole[:3])
    assert matching_text(STORY, until=["never", stop]) == whole[: whole.index(stop)]

    ours, theirs = load(max_length=48, think_end_token=stop)
    assert matching_text(STORY) == whole.rsplit(stop, 1)[1].lstrip()


def test_repeats_are_separate_draws_that_the_seed_fixes() -> None:
    asked = requests(*[("It is", {"temperature": 1.0, "max_gen_toks": 8})] * 2)
    runs = []
    for seed in (1, 1, 2):
        model = VerirowLM(str(FIXTURE), threads=1, seed=seed)
        with model.llm:
            runs.append(model.generate_until(asked))
    assert runs[0] == runs[1]
    assert len({*runs[0], *runs[2]}) == 4


def test_results_reach_the_cache_as_they_are_made(load: Load, tmp_path: Path) -> None:
    ours, _ = load()
    cached = CachingLM(ours, str(tmp_path / "cache.db"))
    asked = {
        "loglikelihood": requests(("It is", " a cat")),
        "loglikelihood_rolling": requests((STORY,)),
        "generate_until": requests(("It is", {"until": ["."], "max_gen_toks": 4})),
    }
    # These calls go around the cache's wrapper, so only the model's hooks can fill it.
    answers = {method: getattr(ours, method)(each) for method, each in asked.items()}
    ours.llm.close()
    assert {method: getattr(cached, method)(each) for method, each in asked.items()} == answers


def test_images_take_the_places_of_their_marks() -> None:
    model = VerirowLM(str(VISION_FIXTURE), threads=1)
    images = [Image.open(IMAGES / name) for name in ("rgb.png", "photo-square.png")]
    chat = [{"role": "user", "content": "<image>Or<image>"}]
    # lm-eval pickles the requests that it caches.
    context = pickle.loads(pickle.dumps(model.apply_chat_template(chat)))
    greedy = {"until": [], "max_gen_toks": 8}
    with model.llm:
        asked = requests(*[(context, greedy, {"visual": visual}) for visual in (images, images[::-1])])
        answer, swapped = model.generate_until(asked)
        parts = [{"image_pil": images[0]}, {"type": "text", "text": "Or"}, {"image_pil": images[1]}]
        [output] = model.llm.chat([{"role": "user", "content": parts}], SamplingParams(temperature=0, max_tokens=8))
        assert answer == model.tokenizer.decode(output.outputs[0].token_ids, skip_special_tokens=True) != swapped

        for cause, arguments in [
            ("2 times, for 1", (context, greedy, {"visual": images[0]})),
            ("apply_chat_template", ("<image><image>", greedy, {"visual": images})),
            ("audio", (context, greedy, {"audio": [[0.0]]})),
            ("fit", (context, {"until": [], "max_gen_toks": model.max_length - 10}, {"visual": images})),
        ]:
            with pytest.raises(ValueError, match=cause):
                model.generate_until(requests(arguments))
        with pytest.raises(ValueError, match="images"):
            model.loglikelihood(requests((context, "a", {"visual": images})))


def test_what_cannot_be_honoured_is_named(load: Load) -> None:
    ours, _ = load()
    for name, value in [("num_beams", 4), ("typical_p", 0.5), ("max_gen_toks", 256)]:
        with pytest.raises(ValueError, match=name):
            ours.generate_until(requests(("It is", {"max_gen_toks": 4, name: value})))
    refused: dict[str, Any] = {"max_length": 257, "enable_thinking": True, "load_in_4bit": True, "peft": "adapter"}
    for name, value in refused.items():
        with pytest.raises((TypeError, ValueError), match=name):
            VerirowLM(str(FIXTURE), **{name: value})


# This is `python -m verirow.lm_eval`, without the half minute in which lm-eval indexes its own thousands of tasks.
RUN_WITHOUT_BUILT_IN_TASKS = """
import functools, runpy
from lm_eval.tasks import TaskManager
TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
runpy.run_module("verirow.lm_eval", run_name="__main__", alter_sys=True)
"""


def test_the_command_line_runs_a_task(load: Load, tmp_path: Path) -> None:
    folder = copy_model(tmp_path / "model")
    command = [sys.executable, "-c", RUN_WITHOUT_BUILT_IN_TASKS, "run", "--model", "verirow", "--device", "cpu"]
    command += ["--model_args", f"pretrained={folder},threads=1", "--tasks", "lmeval/facts_choice.yaml"]
    command += ["--batch_size", "auto", "--log_samples", "--output_path", str(tmp_path)]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    subprocess.run(command, cwd=TESTS / "clients", env={**os.environ, **offline}, check=True)

    ours, theirs = load(folder)
    (results,) = tmp_path.glob("*/results_*.json")
    assert json.loads(results.read_text("utf-8"))["config"]["system_fingerprint"] == ours.llm.fingerprint
    (samples,) = tmp_path.glob("*/samples_*.jsonl")
    sample = json.loads(samples.read_text("utf-8").splitlines()[0])
    pairs = [(sample["doc"]["question"], f" {choice}") for choice in sample["doc"]["choices"]]
    assert [float(score) for score, _ in sample["filtered_resps"]] == matching_scores(ours, theirs, *pairs)
