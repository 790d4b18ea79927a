"""The `verirow` model of lm-eval, which runs in lm-eval's own process.

Importing this module registers the model. `python -m verirow.lm_eval` is lm-eval's command line with that done.
"""

import ctypes
import hashlib
import json
import logging
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

# This import also registers lm-eval's own models. lm-eval would skip that once ours is in its registry.
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from verirow import LLM
from verirow._images import image_url

__all__ = ["VerirowLM"]

# lm-eval prints only the loggers below its own.
_logger = logging.getLogger("lm_eval.models.verirow")

# These are the engine's limits for one prompt's candidates. The second counts the prompt once for each candidate.
_MAX_CANDIDATES = 1024
_MAX_BRANCH_TOKENS = 2**25
# Results reach lm-eval's cache after each call, so an interrupted run loses at most this many prompts.
_PROMPTS_PER_CALL = 512
# This maps transformers' generation arguments to the fields of a completion.
_SAMPLING_FIELDS = {
    "min_new_tokens": "min_tokens",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# A task's text has this in the place of each image, whatever the model.
_IMAGE_MARK = "<image>"

_Ids = tuple[int, ...]
_Item = TypeVar("_Item")


class _RenderedChat(str):
    """A chat's text that keeps its messages. lm-eval has a chat rendered first, and hands over its images later."""

    messages: list[dict[str, str]]
    add_generation_prompt: bool


def _chunks(items: Sequence[_Item], size: int) -> Iterator[Sequence[_Item]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]


def _refuse_media(requests: list[Instance], text_arguments: int) -> None:
    """lm-eval appends a request's images and audio to its other arguments."""
    if any(len(request.args) > text_arguments for request in requests):
        raise ValueError("verirow can't score with images or audio. It takes images only in `generate_until` tasks.")


def _image_urls(media: dict[str, Any]) -> list[str]:
    for name in media:
        if name != "visual":
            raise ValueError(f"verirow can't honour a task's `{name}`.")
    images = media.get("visual")
    if images is None:
        return []
    return [image_url(image, "doc_to_image") for image in (images if isinstance(images, list | tuple) else [images])]


def _with_images(body: dict[str, Any], media: dict[str, Any] | None = None) -> dict[str, Any]:
    """A body gets its images only when it is about to run, since those of a whole task may not fit in memory."""
    urls = _image_urls(media or {})
    return {**body, "content_parts": [{"type": "image_url", "url": url} for url in urls]} if urls else body


def _has_gpu() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


@register_model("verirow")
class VerirowLM(TemplateLM):  # type: ignore[misc, unused-ignore]
    """A model that tokenizes, truncates and stops as lm-eval's `hf` model does.

    Args:
        pretrained: A checkpoint's folder, or its id on the Hugging Face Hub.
        max_length: Longer inputs lose their start. The default is the model's context length.
        max_gen_toks: The most tokens to generate for a task that sets no limit.
        add_bos_token: Whether a text begins with BOS. By default the tokenizer decides.
        prefix_token_id: The token that stands for an empty context. The default is BOS, or else EOS.
        think_end_token: A text or a token id. Only what follows its last occurrence in a reply is the answer.
        enable_thinking: The chat template's variable of that name.
        chat_template_args: Further variables for the chat template.
        seed: Fixes the draws of tasks that sample.
        device: `cpu` or `cuda`. `cuda:0`, which is lm-eval's default, takes a GPU only if there is one.
        batch_size: Has no effect, since the engine makes its own batches and no result depends on them.
        max_batch_size: Has no effect either.
        **options: Arguments for `verirow.LLM`, which refuses those that it can't honour.
    """

    # Without this, lm-eval refuses a task with images. The engine refuses them if the model takes none.
    MULTIMODAL = True

    def __init__(
        self,
        pretrained: str,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        seed: int = 1234,
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise ValueError(
                "`enable_thinking` needs `think_end_token`, or the reasoning would be graded as the answer."
            )
        for name in ("peft", "lora_modules"):
            if options.get(name):
                raise ValueError(f"verirow can't honour `{name}`. Give the adapter as `pretrained` instead.")
        if device == "cuda:0":
            device = "cuda" if _has_gpu() else "cpu"
            _logger.info("Running on the device `%s`.", device)
        if device is not None:
            options["device"] = device
        if options.get("revision") is not None:
            # lm-eval reads a revision that has only digits as a number.
            options["revision"] = str(options["revision"])
        self.llm = LLM(pretrained, **options)
        self.tokenizer = self.llm.get_tokenizer()

        self.max_length = max_length or self.llm.max_model_len
        if self.max_length > self.llm.max_model_len:
            self.llm.close()
            raise ValueError(f"`max_length` is {max_length}, which is more than the model's context holds.")
        # A scored token needs a place in the engine's context, even though it is no input.
        self._max_scoring_inputs = min(self.max_length, self.llm.max_model_len - 1)
        self.max_gen_toks = max_gen_toks
        self._name = str(pretrained)
        self._add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self._prefix_text = self.tokenizer.decode([self.prefix_token_id])
        if isinstance(think_end_token, str) and think_end_token.isdigit():
            think_end_token = int(think_end_token)
        self._think_end_token = think_end_token
        self._enable_thinking = enable_thinking
        self._template_variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_variables["enable_thinking"] = enable_thinking
        self._seeds = random.Random(seed)

    @property
    def eot_token_id(self) -> int:
        """The id of the tokenizer's EOS token."""
        if self.tokenizer.eos_token_id is None:
            raise ValueError("The tokenizer has no EOS token, so `prefix_token_id` must name the start of a text.")
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        """The token after which a text without a context is scored."""
        if self._prefix_token_id is not None:
            return self._prefix_token_id
        if self.tokenizer.bos_token_id is not None:
            return int(self.tokenizer.bos_token_id)
        return self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        """The key under which lm-eval caches rendered chats, so it covers the template and its variables."""
        rendering = json.dumps([self.tokenizer.chat_template, self._template_variables], sort_keys=True)
        return f"{self._name.replace('/', '__')}-{hashlib.sha256(rendering.encode()).hexdigest()[:12]}"

    def get_model_info(self) -> dict[str, str]:
        """Returns what lm-eval adds to the `config` of its results."""
        return {"system_fingerprint": self.llm.fingerprint}

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Renders a chat. Without a generation prompt, its last message stays open."""
        options = self._template_options(add_generation_prompt)
        text = _RenderedChat(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **options))
        text.messages = chat_history
        text.add_generation_prompt = add_generation_prompt
        return text

    def _template_options(self, add_generation_prompt: bool) -> dict[str, Any]:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return {**ending, **self._template_variables}

    def _encode_with_images(self, context: str, urls: list[str]) -> list[int]:
        """Returns the ids of a chat whose marks are replaced by images, with all of each image's tokens."""
        if not isinstance(context, _RenderedChat):
            raise ValueError("A task with images needs `--apply_chat_template`, since the template places them.")  # noqa: TRY004
        marks = sum(message["content"].count(_IMAGE_MARK) for message in context.messages)
        if marks != len(urls):
            raise ValueError(f"A context has `{_IMAGE_MARK}` {marks} times, for {len(urls)} images.")
        unplaced = iter(urls)
        messages = []
        for message in context.messages:
            parts: list[dict[str, str]] = []
            for index, text in enumerate(message["content"].split(_IMAGE_MARK)):
                if index > 0:
                    parts.append({"type": "image_url", "image_url": next(unplaced)})
                if text:
                    parts.append({"type": "text", "text": text})
            messages.append({**message, "content": parts})
        return self.tokenizer.apply_chat_template(messages, **self._template_options(context.add_generation_prompt))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """Tokenizes a text. By default, one that already spells BOS doesn't get a second."""
        if add_special_tokens is None:
            add_special_tokens = self._add_bos_token is not False and not string.startswith(self._prefix_text)
        ids: list[int] = self.tokenizer.encode(string, add_special_tokens=add_special_tokens)
        bos = self.tokenizer.bos_token_id
        if add_special_tokens and self._add_bos_token and bos is not None and ids[:1] != [bos]:
            return [bos, *ids]
        return ids

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """Scores each request's continuation after its context."""
        _refuse_media(requests, text_arguments=2)
        return list(super().loglikelihood(requests, disable_tqdm))

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str] | None, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Scores each continuation, and computes a context once for all of its continuations."""
        if self._enable_thinking and any(texts is not None for texts, _, _ in requests):
            raise ValueError(
                "`enable_thinking` would score the choices as reasoning. Use it only for tasks that generate."
            )
        window = self._max_scoring_inputs + 1
        askers: dict[_Ids, dict[_Ids, list[int]]] = {}
        truncated = 0
        for index, (texts, context, continuation) in enumerate(requests):
            if not context or not continuation:
                raise ValueError(f"The context or the continuation of {texts!r} has no tokens of its own.")
            room = window - len(continuation)
            if room < 1:
                raise ValueError(
                    f"A continuation has {len(continuation)} tokens, but `max_length` allows {window - 1}."
                )
            truncated += len(context) > room
            askers.setdefault(tuple(context[-room:]), {}).setdefault(tuple(continuation), []).append(index)
        if truncated:
            _logger.warning("%d contexts lose their start, to fit in %d tokens with their answer.", truncated, window)

        # Sorting puts contexts with the same few-shot examples together, while those are in the prefix cache.
        most_candidates = min(_MAX_CANDIDATES, _MAX_BRANCH_TOKENS // window)
        groups = [(ids, part) for ids in sorted(askers) for part in _chunks(list(askers[ids]), most_candidates)]
        answers: dict[int, tuple[float, bool]] = {}
        with tqdm(total=len(requests), desc="Scoring", disable=disable_tqdm) as progress:
            for chunk in _chunks(groups, _PROMPTS_PER_CALL):
                results = self.llm.likelihoods(
                    [{"prompt_token_ids": list(prompt)} for prompt, _ in chunk],
                    [[list(candidate) for candidate in candidates] for _, candidates in chunk],
                    use_tqdm=False,
                )
                for (prompt, candidates), result in zip(chunk, results, strict=True):
                    for candidate, logprob, is_greedy in zip(
                        candidates, result.logprobs, result.is_greedy, strict=True
                    ):
                        for index in askers[prompt][candidate]:
                            answers[index] = (float(logprob), bool(is_greedy))
                            texts = requests[index][0]
                            if texts is not None:
                                self.cache_hook.add_partial("loglikelihood", texts, answers[index])
                            progress.update()
        return [answers[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Scores whole texts, in windows that predict each token once."""
        _refuse_media(requests, text_arguments=1)
        totals: list[float] = []
        for chunk in _chunks(requests, _PROMPTS_PER_CALL):
            windows: list[tuple[None, list[int], list[int]]] = []
            owners: list[int] = []
            for owner, request in enumerate(chunk):
                ids = self.tok_encode(request.args[0])
                for window in get_rolling_token_windows(ids, self.prefix_token_id, self._max_scoring_inputs, 1):
                    context, continuation = make_disjoint_window(window)
                    windows.append((None, context, continuation))
                    owners.append(owner)
            sums = [0.0] * len(chunk)
            for owner, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows, disable_tqdm), strict=True):
                sums[owner] += logprob
            for request, total in zip(chunk, sums, strict=True):
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
            totals += sums
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Continues each context up to its first stop string."""
        # Every body is made first, so that a task with a bad argument fails before any work is done.
        work = [(request, self._completion(*request.args)) for request in requests]
        answers = []
        with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as progress:
            for chunk in _chunks(work, _PROMPTS_PER_CALL):
                bodies = [_with_images(body, *request.args[2:]) for request, body in chunk]
                replies = self.llm.request("/v1/completions", bodies, use_tqdm=False)
                for (request, body), reply in zip(chunk, replies, strict=True):
                    answer = self._answer(reply["choices"][0]["token_ids"], body["stop"])
                    self.cache_hook.add_partial("generate_until", request.args, answer)
                    answers.append(answer)
                progress.update(len(chunk))
        return answers

    def _completion(
        self, context: str, generation_kwargs: dict[str, Any], media: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Makes a completion's body. As in transformers, `generation_config.json` fills in what the task leaves out."""
        arguments = dict(normalize_gen_kwargs(generation_kwargs, self.max_gen_toks))
        max_tokens = arguments.pop("max_gen_toks")
        if max_tokens >= self.max_length:
            raise ValueError(f"`max_gen_toks` is {max_tokens}, which leaves no room in {self.max_length} tokens.")
        urls = _image_urls(media or {})
        ids = self._encode_with_images(context, urls) if urls else self.tok_encode(context) or [self.prefix_token_id]
        prompt = ids[max_tokens - self.max_length :]
        if len(prompt) < len(ids):
            if urls:
                raise ValueError(f"A context with images has {len(ids)} tokens, and only {len(prompt)} fit.")
            _logger.warning(
                "A context of %d tokens keeps its last %d, to leave room for a reply.", len(ids), len(prompt)
            )
        if "max_length" in arguments:
            max_tokens = arguments.pop("max_length") - len(prompt)
            if max_tokens < 1:
                raise ValueError(f"The task's `max_length` leaves no room after a context of {len(prompt)} tokens.")

        stops = [stop for stop in [*arguments.pop("until"), self.tokenizer.eos_token] if stop]
        body = {"prompt": prompt, "max_tokens": max_tokens, "stop": stops, "return_token_ids": True}
        if arguments.pop("do_sample"):
            # Each request has a seed of its own, since a task's repeats must be separate draws.
            body["seed"] = self._seeds.getrandbits(53)
        body["temperature"] = 0.0
        for name, value in arguments.items():
            if name in _SAMPLING_FIELDS:
                body[_SAMPLING_FIELDS[name]] = value
            elif value is not None and (name, value) != ("num_beams", 1):
                raise ValueError(f"verirow can't honour the generation argument `{name}`.")
        return body

    def _answer(self, ids: list[int], stops: list[str]) -> str:
        """Cuts the answer from a reply's tokens. lm-eval cuts overlapping stops in another order than the engine."""
        marker = self._think_end_token
        if isinstance(marker, int):
            if marker in ids:
                ids = ids[len(ids) - ids[::-1].index(marker) :]
            text = self.tokenizer.decode(ids, skip_special_tokens=True).lstrip()
            return str(postprocess_generated_text(text, stops, None))
        return str(postprocess_generated_text(self.tokenizer.decode(ids, skip_special_tokens=True), stops, marker))


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    # A task that imports this module would otherwise run it again, and register a second class under the same name.
    sys.modules["verirow.lm_eval"] = sys.modules[__name__]
    cli_evaluate()
