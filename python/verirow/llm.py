"""The engine, in the caller's process."""

import dataclasses
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, Self, overload

from . import _native
from ._adapters import Adapters
from ._bodies import SEED_LIMIT, Body
from ._engine import Engine, UseTqdm, run_requests
from ._images import has_images, with_image_urls
from ._options import check_dtype, flags_of
from ._prompts import as_prompts, for_each, prompt_fields, text_of
from ._results import Record, prompt_attributes, request_output
from ._tensors import tensors_of
from .errors import EngineError, RequestError, _invalid
from .inputs import Conversation, PromptType, TextPrompt, TokensPrompt
from .lora.request import LoRARequest
from .outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Likelihoods,
    RequestOutput,
)
from .pooling_params import PoolingParams
from .sampling_params import SamplingParams
from .tokenizer import Tokenizer, Tools

LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Candidates = Sequence[str | Sequence[int]]
Prompts = PromptType | Conversation | Sequence[PromptType | Conversation]

_TOKENIZATION_FIELDS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
_DEFAULT_MAX_LORAS = 8
_COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"
# These routes fill in a body from the model's `generation_config.json`.
_ROUTES_WITH_DEFAULTS = (_COMPLETIONS, _CHAT, f"{_CHAT}/batch", "/v1/responses", "/v1/messages", "/invocations")
_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class LLM:
    """A model in this process. It gives the same bits as `verirow serve` does for the same requests.

    Any thread may call it, and calls take turns. To batch prompts, pass them in one call. A call releases the GIL, and
    Ctrl-C stops it and leaves the object usable. A refused request raises `RequestError`, and a fault `EngineError`.

    Args:
        model: A Hugging Face Hub id, a folder or a GGUF file.
        revision: The branch, tag or commit of a model on the Hub.
        dtype: `auto`, the checkpoint's own type, or `float32`, in which the CPU computes by default.
            See `precision` and `quantization`.
        seed: Gives a seed to each request that has none, from this one and the number of earlier prompts. A script so
            repeats its results, while equal prompts get separate draws. With `None`, such seeds are random.
        max_model_len: The most tokens in a prompt and its reply.
        chat_template: A Jinja template to use in place of the model's, as a file or as its text.
        max_loras: This many adapters stay loaded between calls, or 8 by default. So does vLLM's `max_cpu_loras`.
        **options: The engine's flags, such as `device`, `threads`, `precision`, `quantization`, `draft_model` and
            `kv_cache_tokens`. vLLM's arguments that can't change a result are accepted too.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        dtype: Any = "auto",
        seed: int | None = 0,
        max_model_len: int | Literal["auto"] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        max_loras: int | None = None,
        **options: Any,
    ) -> None:
        self._ignores_generation_config = options.get("generation_config") == "vllm"
        max_loras = _DEFAULT_MAX_LORAS if max_loras is None else max_loras
        self._adapters = Adapters(max(max_loras, options.pop("max_cpu_loras", None) or 0))
        with ExitStack() as files:
            if isinstance(chat_template, str) and ("{{" in chat_template or "{%" in chat_template):
                file = Path(files.enter_context(tempfile.TemporaryDirectory())) / "chat_template.jinja"
                file.write_text(chat_template, encoding="utf-8")
                chat_template = file
            named = {"model": model, "revision": revision, "max_model_len": max_model_len}
            self._engine = Engine(flags_of({**named, "chat_template": chat_template, **options}))
        with self._engine.exclusive() as native:
            self._tokenizer = Tokenizer(native.tokenizer())
            self._max_model_len = native.max_model_len()
            self._sampling_defaults = native.sampling_defaults()
            self._fingerprint = native.fingerprint()
            stated_dtype = native.stated_dtype()
        try:
            check_dtype(dtype, stated_dtype, options)
        except ValueError:
            self.close()
            raise
        self._seed = seed
        self._request_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("An LLM can't be pickled. Load one in each process.")

    def close(self) -> None:
        """Waits for a running call, and frees the model's memory. Closing it again does nothing."""
        self._engine.close()

    @property
    def fingerprint(self) -> str:
        """The `system_fingerprint` of the current weights. Equal fingerprints give equal bits."""
        return self._fingerprint

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self._max_model_len

    def get_tokenizer(self) -> Tokenizer:
        """Returns the model's tokenizer, which doesn't need transformers."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the parameters of a call that gives none, which come from the model's `generation_config.json`."""
        return SamplingParams() if self._ignores_generation_config else SamplingParams(**self._sampling_defaults)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, and returns the outputs in the order of the prompts.

        Args:
            prompts: A text, a `TextPrompt`, a `TokensPrompt`, or a list of them. The last two may have images.
            sampling_params: One for all prompts, or one for each.
            use_tqdm: Whether work of over a second shows a progress bar, or a function that makes the bar.
            lora_request: An adapter for all prompts, or one or `None` for each.
            priority: One number for each prompt. Lower ones are scheduled first.
            tokenization_kwargs: `add_special_tokens`, `truncate_prompt_tokens` and `truncation_side`.
        """
        items, _ = as_prompts(prompts)
        tokenization = _tokenization_fields(tokenization_kwargs)
        priorities: Sequence[int] = for_each(0 if priority is None else priority, len(items), "priority")

        def read_prompt(index: int) -> tuple[str | None, Body]:
            fields = prompt_fields(items[index], "prompt", allows_chat=False)
            return text_of(items[index]), {**fields, **tokenization, "priority": priorities[index]}

        try:
            return self._complete(_COMPLETIONS, read_prompt, len(items), sampling_params, use_tqdm, lora_request)
        except RequestError as error:
            # The caller gave the route's `content_parts` as `multi_modal_data`.
            if error.param and error.param.startswith("content_parts"):
                argument = error.param.replace("content_parts", "multi_modal_data.image").removesuffix(".url")
                _rename(error, error.param, argument)
            raise

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one chat or a list of chats, with the tokens of `/v1/chat/completions`.

        A grammar and stop strings so apply only after the reasoning. As in vLLM, a reply's text is all that the model
        wrote. To get its reasoning and tool calls parsed, call `request("/v1/chat/completions", ...)`.

        Args:
            messages: Their content may have `image_url` parts with `data:` URLs, and `image_pil` parts.
            chat_template: It must be the loaded template. To use another, give it to `LLM`.
            continue_final_message: The model continues the last message. It needs `add_generation_prompt=False`.
            tools: The tools that the prompt lists, in OpenAI's format.
            chat_template_kwargs: Further variables for the template, such as `enable_thinking`.
        """
        if chat_template not in (None, self._tokenizer.chat_template):
            raise _invalid("chat_template", "is part of the fingerprint, so it goes to `LLM(chat_template=...)`")
        if chat_template_content_format != "auto":
            raise _invalid("chat_template_content_format", "must be 'auto'")
        conversations, _ = as_prompts(messages, "messages")
        truncation = _tokenization_fields(tokenization_kwargs)
        template_fields = {
            "add_special_tokens": truncation.pop("add_special_tokens", None),
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }

        def read_prompt(index: int) -> tuple[str | None, Body]:
            fields = {"messages": with_image_urls(conversations[index]), **template_fields}
            # Rendering would decode and resize each image a second time, so such a chat's text comes from its ids.
            text = None if has_images(conversations[index]) else self._tokenizer._render(fields)[0]
            return text, {**fields, **truncation}

        outputs = self._complete(_CHAT, read_prompt, len(conversations), sampling_params, use_tqdm, lora_request)
        for output in outputs:
            if output.prompt is None:
                output.prompt = self._tokenizer.decode(output.prompt_token_id_array)
        return outputs

    @overload
    def likelihoods(
        self,
        prompts: str | TextPrompt | TokensPrompt | list[int] | Sequence[dict[str, Any]],
        candidates: Candidates,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        **fields: Any,
    ) -> Likelihoods: ...

    @overload
    def likelihoods(
        self,
        prompts: Sequence[PromptType | Conversation],
        candidates: Sequence[Candidates],
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        **fields: Any,
    ) -> list[Likelihoods]: ...

    def likelihoods(
        self,
        prompts: Any,
        candidates: Any,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        **fields: Any,
    ) -> Any:
        """Scores candidates after a prompt, as `/v1/likelihoods` does.

        Args:
            prompts: A text, a `TokensPrompt` or a list of chat messages, which gives one `Likelihoods`. A list of those
                gives a list.
            candidates: Texts or lists of token ids. With a list of prompts, it has one such list for each prompt.
            **fields: The route's other fields, such as `add_special_tokens` or `truncate_prompt_tokens`.
        """
        path = "/v1/likelihoods"
        _check_fields(path, fields, ["prompt", "messages"])
        items, is_single = as_prompts(prompts)
        lists = [candidates] if is_single else for_each(list(candidates), len(items), "candidates")

        def body_of(index: int) -> Body:
            return {**fields, **prompt_fields(items[index], "prompt", allows_chat=True), "candidates": lists[index]}

        _, records = self._run(path, body_of, len(items), use_tqdm, lora_request)
        results = [Likelihoods(**record) for record in records]
        return results[0] if is_single else results

    @overload
    def decide(
        self,
        input: str | Conversation,
        questions: Sequence[Mapping[str, Any]],
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        **fields: Any,
    ) -> dict[str, Any]: ...

    @overload
    def decide(
        self,
        input: Sequence[str | Conversation],
        questions: Sequence[Mapping[str, Any]],
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        **fields: Any,
    ) -> list[dict[str, Any]]: ...

    def decide(
        self, input: Any, questions: Any, *, use_tqdm: UseTqdm = True, lora_request: LoRARequests = None, **fields: Any
    ) -> Any:
        """Answers questions about an input, and returns the reply of `/v1/decisions`, whose `answers` are in order.

        Args:
            input: A text or a list of messages, which gives one reply. A list of those gives a list of replies.
            questions: OpenAI's question dicts. Each input gets all of them.
            **fields: The route's other fields, such as `x_rotations`.
        """
        path = "/v1/decisions"
        _check_fields(path, fields, [])
        inputs, is_single = as_prompts(input, "input")
        # A transcript may begin with an item that has no role, such as a tool call.
        if not is_single and inputs and isinstance(inputs[0], Mapping):
            inputs = [inputs]
            is_single = True

        def body_of(index: int) -> Body:
            return {**fields, "input": with_image_urls(inputs[index], "input"), "questions": questions}

        _, texts = self._run(path, body_of, len(inputs), use_tqdm, lora_request, as_json=True)
        replies = [json.loads(text) for text in texts]
        return replies[0] if is_single else replies

    def classify(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        **fields: Any,
    ) -> list[ClassificationRequestOutput]:
        """Runs a classifier or a reward model on texts, `TokensPrompt`s or chats. `fields` are those of `/classify`."""
        first, records = self._pool("/classify", prompts, pooling_params, use_tqdm, lora_request, fields)
        return [
            ClassificationRequestOutput(
                **prompt_attributes(record, number), outputs=ClassificationOutput(record["values"])
            )
            for number, record in enumerate(records, first)
        ]

    def embed(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        **fields: Any,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds texts, `TokensPrompt`s or chats. `fields` are those of `/v1/embeddings`."""
        first, records = self._pool("/v1/embeddings", prompts, pooling_params, use_tqdm, lora_request, fields)
        return [
            EmbeddingRequestOutput(**prompt_attributes(record, number), outputs=EmbeddingOutput(record["values"]))
            for number, record in enumerate(records, first)
        ]

    @overload
    def request(self, path: str, bodies: Mapping[str, Any], *, use_tqdm: UseTqdm = True) -> dict[str, Any]: ...

    @overload
    def request(
        self, path: str, bodies: Sequence[Mapping[str, Any]], *, use_tqdm: UseTqdm = True
    ) -> list[dict[str, Any]]: ...

    def request(self, path: str, bodies: Any, *, use_tqdm: UseTqdm = True) -> Any:
        """Runs one body or a list on any generating or judging route, and returns the server's replies.

        A body is read exactly as the server reads it, so one without a seed gets a random seed. It can't be streamed.
        """
        is_single = isinstance(bodies, Mapping)
        items = [bodies] if is_single else list(bodies)

        def body_of(index: int) -> Body:
            if not isinstance(items[index], Mapping):
                raise _invalid("bodies", f"must have dicts; got {type(items[index]).__name__}")
            return self._with_defaults(path, dict(items[index]))

        with self._engine.exclusive() as native:
            texts = run_requests(native, path, body_of, len(items), as_json=True, use_tqdm=use_tqdm)
        replies = [json.loads(text) for text in texts]
        return replies[0] if is_single else replies

    def update_weights(self, weights: str | os.PathLike[str] | Mapping[str, Any], label: str | None = None) -> None:
        """Replaces all the model's weights. If they are refused, the old ones stay. Ctrl-C waits for the update.

        Args:
            weights: A folder of safetensors files, or a dict like `model.state_dict()`. Its values are arrays in host
                memory with DLPack or the buffer protocol, in bfloat16, float16 or float32. No other thread may write
                to them during the call. The engine keeps no reference to them.
            label: The name of this version in a reply's `weight_versions`.
        """
        if not isinstance(weights, Mapping | str | os.PathLike):
            raise _invalid("weights", f"must be a folder or a dict of arrays; got {type(weights).__name__}")
        with self._engine.exclusive() as native:
            try:
                if isinstance(weights, Mapping):
                    native.update_from_tensors(tensors_of(weights), label)
                else:
                    native.update_from_folder(os.fspath(weights), label)
            finally:
                # An interrupt is raised after the update has taken effect. An engine that has stopped has no
                # fingerprint, and that error must not replace the one that is being raised.
                with suppress(EngineError):
                    self._fingerprint = native.fingerprint()

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Empties the prefix cache, and returns true.

        vLLM's arguments have no effect, since no request runs between calls and there is no external cache.
        """
        with self._engine.exclusive() as native:
            native.reset_prefix_cache()
        return True

    def _with_defaults(self, path: str, body: Body) -> Body:
        """With `generation_config="vllm"`, fills in the fields that the route would take from the model's file."""
        if self._ignores_generation_config and path in _ROUTES_WITH_DEFAULTS:
            for name, neutral in _NEUTRAL_SAMPLING.items():
                if body.get(name) is None:
                    body[name] = neutral
            if body.get("stop") is None and body.get("stop_sequences") is None:
                body["stop"] = []
        return body

    def _complete(
        self,
        path: str,
        read_prompt: Callable[[int], tuple[str | None, Body]],
        count: int,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: UseTqdm,
        lora_request: LoRARequests,
    ) -> list[RequestOutput]:
        """`read_prompt` returns a prompt's text, and its fields in the body."""
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params: Sequence[SamplingParams] = for_each(given, count, "sampling_params")
        adapters: Sequence[LoRARequest | None] = for_each(lora_request, count, "lora_request")
        texts: list[str | None] = [None] * count

        def body_of(index: int) -> Body:
            if not isinstance(params[index], SamplingParams):
                raise _invalid("sampling_params", f"must be verirow's; got {type(params[index]).__name__}")
            texts[index], fields = read_prompt(index)
            sampling = params[index]._chat_fields() if path == _CHAT else params[index]._fields()
            return self._with_defaults(path, {**sampling, **fields})

        try:
            first, records = self._run(path, body_of, count, use_tqdm, adapters, is_sampled=True)
        except RequestError as error:
            # The caller gave the chat route's `top_logprobs` as `logprobs`.
            if error.param == "top_logprobs":
                _rename(error, "top_logprobs", "logprobs")
            raise
        label = self._tokenizer._native.label
        return [
            request_output(record, first + index, texts[index], params[index], adapters[index], label)
            for index, record in enumerate(records)
        ]

    def _pool(
        self,
        path: str,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None,
        use_tqdm: UseTqdm,
        lora_request: LoRARequests,
        fields: Body,
    ) -> tuple[int, list[Record]]:
        fields |= _tokenization_fields(fields.pop("tokenization_kwargs", None))
        _check_fields(path, fields, ["input", "messages"])
        items, _ = as_prompts(prompts)
        params: Sequence[PoolingParams] = for_each(pooling_params or PoolingParams(), len(items), "pooling_params")

        def body_of(index: int) -> Body:
            own = {name: value for name, value in dataclasses.asdict(params[index]).items() if value is not None}
            return {**fields, **own, **prompt_fields(items[index], "input", allows_chat=True)}

        return self._run(path, body_of, len(items), use_tqdm, lora_request)

    def _run(
        self,
        path: str,
        body_of: Callable[[int], Body],
        count: int,
        use_tqdm: UseTqdm,
        lora_request: LoRARequests,
        *,
        as_json: bool = False,
        is_sampled: bool = False,
    ) -> tuple[int, list[Any]]:
        """Adds each body's adapter and seed. Returns the number of the first request, and the results."""
        adapters: Sequence[LoRARequest | None] = for_each(lora_request, count, "lora_request")
        with self._engine.exclusive() as native:
            self._adapters.load(native, adapters)
            first = self._request_count
            self._request_count += count

            def whole_body(index: int) -> Body:
                body = body_of(index)
                adapter = adapters[index]
                if adapter is not None:
                    body["model"] = adapter.lora_name
                if is_sampled and self._seed is not None:
                    body.setdefault("seed", _derived_seed(self._seed, first + index))
                return body

            return first, run_requests(native, path, whole_body, count, as_json=as_json, use_tqdm=use_tqdm)


def _rename(error: RequestError, field: str, argument: str) -> None:
    """Makes an error name the caller's argument in place of the route's field."""
    error.param = argument
    error.args = (str(error).replace(field, argument),)


def _derived_seed(engine_seed: int, request_number: int) -> int:
    """A hash keeps the requests of nearby engine seeds apart, which a sum would not."""
    digest = hashlib.sha256(f"{engine_seed} {request_number}".encode()).digest()
    return int.from_bytes(digest, "little") % SEED_LIMIT


def _tokenization_fields(given: Mapping[str, Any] | None) -> Body:
    fields = dict(given or {})
    for name in fields:
        if name not in _TOKENIZATION_FIELDS:
            raise _invalid(f"tokenization_kwargs.{name}", f"is not one of {', '.join(_TOKENIZATION_FIELDS)}")
    # `None` stands for a field that is left out, so it must not replace the value in the parameters.
    return {name: value for name, value in fields.items() if value is not None}


def _check_fields(path: str, fields: Body, prompt_names: list[str]) -> None:
    for name in fields:
        if name in prompt_names:
            raise _invalid(name, "is set from the prompts")
        if not _native.reads_field(path, name):
            raise _invalid(name, f"is no field of {path}")
