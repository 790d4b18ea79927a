"""The `verirow` provider of Inspect, which runs the model in Inspect's own process.

Inspect finds this module through an entry point, so `inspect eval --model verirow/ID` needs no import.
"""

import json
import queue
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import anyio
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageTool,
    ContentImage,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    Logprob,
    Logprobs,
    ModelAPI,
    ModelCall,
    ModelInfo,
    ModelOutput,
    ModelUsage,
    StopReason,
    TopLogprob,
    get_model_info,
    modelapi,
    set_model_info,
)
from inspect_ai.tool import ToolCall, ToolChoice, ToolFunction, ToolInfo

from verirow import LLM, RequestError

__all__ = ["VerirowAPI"]

_Json = dict[str, Any]

# This maps the fields of Inspect's config to those of a chat completion.
_FIELDS = {
    "frequency_penalty": "frequency_penalty",
    "logprobs": "logprobs",
    "max_tokens": "max_tokens",
    "num_choices": "n",
    "parallel_tool_calls": "parallel_tool_calls",
    "presence_penalty": "presence_penalty",
    "prompt_logprobs": "prompt_logprobs",
    "reasoning_effort": "reasoning_effort",
    "reasoning_tokens": "thinking_token_budget",
    "seed": "seed",
    "stop_seqs": "stop",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_logprobs": "top_logprobs",
    "top_p": "top_p",
}
# Inspect applies these itself, or else they can't change a reply. A field that is in neither table is refused.
_HARMLESS_FIELDS = {
    "adaptive_connections",
    "attempt_timeout",
    "cache",
    "cache_prompt",
    "fail_on_refusal",
    "internal_tools",
    "max_connections",
    "max_retries",
    "max_tool_output",
    "reasoning_history",
    "stream_idle_timeout",
    "system_message",
    "timeout",
}
# Inspect starts its samples one after another. A batch waits while they keep coming, but not for long.
_QUIET_SECONDS = 0.05
_GATHER_SECONDS = 1.0


@dataclass
class _Call:
    body: _Json
    reply: Future[_Json] = field(default_factory=Future)


class _Batcher:
    """Gathers concurrent chat completions, and runs them together on a thread of its own."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._waiting: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="verirow")

    async def complete(self, body: _Json) -> _Json:
        call = _Call(body)
        self._waiting.put(call)
        self._thread.submit(self._run_waiting)
        try:
            # The default limiter would cap a batch at 40 calls, and starve Inspect's own threads.
            limiter = anyio.CapacityLimiter(1)
            reply: _Json = await anyio.to_thread.run_sync(call.reply.result, abandon_on_cancel=True, limiter=limiter)
            return reply
        finally:
            # A sample that was cancelled while it waited is never computed.
            call.reply.cancel()

    def close(self) -> None:
        self._thread.shutdown()

    def _run_waiting(self) -> None:
        if self._waiting.empty():
            return
        calls = []
        deadline = time.monotonic() + _GATHER_SECONDS
        while time.monotonic() < deadline:
            try:
                calls.append(self._waiting.get(timeout=_QUIET_SECONDS))
            except queue.Empty:
                break
        wanted = [call for call in calls if call.reply.set_running_or_notify_cancel()]
        if wanted:
            self._run(wanted)

    def _run(self, calls: list[_Call]) -> None:
        try:
            replies = self._llm.request("/v1/chat/completions", [call.body for call in calls], use_tqdm=False)
        except Exception as error:  # noqa: BLE001
            if len(calls) == 1:
                calls[0].reply.set_exception(error)
                return
        else:
            for call, reply in zip(calls, replies, strict=True):
                call.reply.set_result(reply)
            return
        # One bad request fails the whole call. Halving finds it, and the others still run in batches.
        middle = len(calls) // 2
        self._run(calls[:middle])
        self._run(calls[middle:])


class VerirowAPI(ModelAPI):  # type: ignore[misc, unused-ignore]
    """A model for Inspect. Each call is a chat completion, and gets the reply that the server would give.

    Args:
        model_name: A checkpoint's folder, or its id on the Hugging Face Hub.
        base_url: Must be None, since there is no server.
        api_key: Must be None too. The Hub's token comes from `HF_TOKEN`.
        config: The model's default config.
        model_path: A folder to load instead. `model_name` is then only a label.
        do_sample: False decodes greedily, whatever the temperature.
        enable_thinking: The chat template's variable of that name.
        **options: Arguments for `verirow.LLM`, which refuses those that it can't honour.
    """

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        *,
        model_path: str | None = None,
        do_sample: bool = True,
        enable_thinking: bool | None = None,
        **options: Any,
    ) -> None:
        config = config or GenerateConfig()
        super().__init__(model_name=model_name, base_url=base_url, api_key=api_key, config=config)
        if base_url is not None:
            raise ValueError("verirow can't honour `base_url`. To reach a server, use the provider `openai-api`.")
        # Inspect makes a second instance with a placeholder key, only to look up the model's name. It expects that
        # to fail for some providers, and failing here keeps it from loading the weights twice.
        if api_key is not None:
            raise ValueError("verirow can't honour `api_key`. Put the Hub's token in `HF_TOKEN`.")
        # A config that we refuse should fail before the weights are loaded.
        _config_fields(config)
        self.llm = LLM(model_path or model_name, **options)
        self._tokenizer = self.llm.get_tokenizer()
        self._max_model_len = self.llm.max_model_len
        self._batcher = _Batcher(self.llm)
        self._do_sample = do_sample
        self._enable_thinking = enable_thinking

        # Inspect's compaction needs the context length, and would otherwise guess it.
        name = f"verirow/{model_name}"
        info = get_model_info(name) or ModelInfo()
        if info.context_length is None or info.context_length > self._max_model_len:
            set_model_info(name, info.model_copy(update={"context_length": self._max_model_len}))

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> tuple[ModelOutput | Exception, ModelCall]:
        """Returns the reply or the refusal, with the request and reply for Inspect's log."""
        body = {"messages": [_message(message) for message in input], **_config_fields(config)}
        if tools:
            body["tools"] = [_tool(tool) for tool in tools]
            body["tool_choice"] = _tool_choice(tool_choice)
        if not self._do_sample:
            body["temperature"] = 0
        if self._enable_thinking is not None:
            variables = body.get("chat_template_kwargs", {})
            body["chat_template_kwargs"] = {"enable_thinking": self._enable_thinking, **variables}

        try:
            reply = await self._batcher.complete(body)
        except RequestError as error:
            call = ModelCall.create(body, {"error": {"message": str(error), "param": error.param, "code": error.code}})
            if error.code == "context_length_exceeded":
                # Inspect's agents look for this stop reason, to shorten the chat or to end the sample.
                return ModelOutput.from_content(self.model_name, "", "model_length", error=str(error)), call
            return error, call
        output = ModelOutput(
            model=self.model_name,
            choices=[self._choice(choice, reply) for choice in reply["choices"]],
            usage=_usage(reply["usage"]),
            metadata={"system_fingerprint": reply["system_fingerprint"], "seed": reply.get("seed")},
        )
        return output, ModelCall.create(body, reply)

    async def tokenize(self, text: str) -> list[int]:
        """Returns the ids of a text, without BOS."""
        ids: list[int] = await anyio.to_thread.run_sync(lambda: self._tokenizer.encode(text, add_special_tokens=False))
        return ids

    async def count_text_tokens(self, text: str) -> int:
        """Counts with the model's tokenizer. Inspect's own estimate would download another."""
        return len(await self.tokenize(text))

    def max_tokens(self) -> int:
        """The default length of a reply, which is that of the `hf` provider."""
        return 2048

    def max_connections(self) -> int:
        """The default number of calls in a batch."""
        return 64

    def connection_key(self) -> str:
        """Gives each model its own `max_connections`."""
        return str(self.model_name)

    def collapse_user_messages(self) -> bool:
        """Has Inspect join consecutive user messages, as it does for the `hf` provider."""
        return True

    def close(self) -> None:
        """Waits for the running batch, and frees the model."""
        self._batcher.close()
        self.llm.close()

    def _choice(self, choice: _Json, reply: _Json) -> ChatCompletionChoice:
        message = choice["message"]
        text = message.get("content") or ""
        reasoning = message.get("reasoning_content")
        calls = [_tool_call(call) for call in message.get("tool_calls") or []]
        return ChatCompletionChoice(
            message=ChatMessageAssistant(
                content=[ContentReasoning(reasoning=reasoning), ContentText(text=text)] if reasoning else text,
                tool_calls=calls or None,
                model=self.model_name,
                source="generate",
            ),
            stop_reason=self._stop_reason(choice, reply["usage"]["prompt_tokens"]),
            logprobs=_logprobs(choice.get("logprobs")),
            prompt_logprobs=_prompt_logprobs(reply.get("prompt_logprobs")),
        )

    def _stop_reason(self, choice: _Json, prompt_tokens: int) -> StopReason:
        match choice["finish_reason"]:
            case "stop":
                return "stop"
            case "tool_calls":
                return "tool_calls"
            case "length" if prompt_tokens + len(choice["token_ids"]) >= self._max_model_len:
                return "model_length"
            case "length":
                return "max_tokens"
            case _:
                return "unknown"


# The decorator returns a function, so the class is registered here and stays a class.
modelapi("verirow")(VerirowAPI)


def _config_fields(config: GenerateConfig) -> _Json:
    """Returns the request's fields for a config, or refuses the config."""
    # The number of a choice's ids tells a full context from `max_tokens`.
    fields: _Json = {"return_token_ids": True}
    for name, value in config:
        if value is None or name in _HARMLESS_FIELDS or name == "extra_body":
            continue
        if name in _FIELDS:
            fields[_FIELDS[name]] = value
        elif name == "logit_bias":
            fields[name] = {str(token): bias for token, bias in value.items()}
        elif name == "response_schema":
            schema = value.json_schema.model_dump(mode="json", exclude_none=True)
            described = {"name": value.name, "description": value.description, "strict": value.strict}
            fields["response_format"] = {"type": "json_schema", "json_schema": {**described, "schema": schema}}
        elif value and (name, value) != ("best_of", 1):
            raise ValueError(f"verirow can't honour `{name}` in Inspect's config.")
    return {**fields, **(config.extra_body or {})}


def _message(message: ChatMessage) -> _Json:
    parts = [ContentText(text=message.content)] if isinstance(message.content, str) else message.content
    if isinstance(message, ChatMessageTool) and message.error is not None:
        parts = [part for part in parts if not isinstance(part, ContentText) or part.text]
        parts.append(ContentText(text=f"Error: {message.error.message}"))
    content: list[_Json] = []
    thoughts = []
    for part in parts:
        if isinstance(part, ContentText):
            content.append({"type": "text", "text": part.text})
        elif isinstance(part, ContentImage):
            # Inspect has already turned a sample's files and URLs into `data:` URLs.
            content.append({"type": "image_url", "image_url": {"url": part.image, "detail": part.detail}})
        elif isinstance(part, ContentReasoning) and not part.redacted:
            thoughts.append(part.reasoning)
        else:
            raise ValueError(f"verirow can't read this `{part.type}` content in a message of the {message.role}.")
    result: _Json = {"role": message.role, "content": content}
    if all(part["type"] == "text" for part in content):
        result["content"] = "\n".join(part["text"] for part in content)
    if thoughts:
        result["reasoning_content"] = "\n".join(thoughts)
    if isinstance(message, ChatMessageAssistant) and message.tool_calls:
        result["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in message.tool_calls
        ]
    if isinstance(message, ChatMessageTool):
        result["tool_call_id"] = message.tool_call_id
    return result


def _tool(tool: ToolInfo) -> _Json:
    parameters = tool.parameters.model_dump(mode="json", exclude_none=True)
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _tool_choice(choice: ToolChoice) -> str | _Json:
    if isinstance(choice, ToolFunction):
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice == "any" else str(choice)


def _tool_call(call: _Json) -> ToolCall:
    name = call["function"]["name"]
    text = call["function"]["arguments"]
    try:
        arguments = json.loads(text)
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return ToolCall(id=call["id"], function=name, arguments=arguments)
    # Inspect shows this to the model, which may then try again.
    return ToolCall(id=call["id"], function=name, arguments={}, parse_error=f"The arguments are no JSON object: {text}")


def _logprobs(lists: _Json | None) -> Logprobs | None:
    """Lists every generated token in order, as the `hf` provider does, so reasoning and calls are included."""
    if lists is None:
        return None
    entries = [entry for name in ("reasoning_content", "content", "other") for entry in lists.get(name) or []]
    entries.sort(key=lambda entry: entry["position"])
    return Logprobs(content=[Logprob.model_validate(entry) for entry in entries])


def _prompt_logprobs(positions: list[_Json | None] | None) -> Logprobs | None:
    if positions is None:
        return None
    content = []
    for position in positions:
        # The first token has no logprob. At the other positions, the prompt's own token comes first.
        if position is not None:
            own, *others = (
                TopLogprob(token=item["decoded_token"], logprob=item["logprob"]) for item in position.values()
            )
            content.append(Logprob(token=own.token, logprob=own.logprob, top_logprobs=others or None))
    return Logprobs(content=content)


def _usage(usage: _Json) -> ModelUsage:
    """Counts cached tokens as input too, so that a sample's usage doesn't depend on the other samples."""
    return ModelUsage(
        input_tokens=usage["prompt_tokens"],
        output_tokens=usage["completion_tokens"],
        total_tokens=usage["total_tokens"],
    )
