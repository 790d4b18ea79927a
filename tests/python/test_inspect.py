"""The Inspect provider, against Inspect's own `hf` provider.

Nothing here imports `verirow.inspect_ai`, so Inspect has to find it through the package's entry point.
"""

import asyncio
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import inspect_ai
import pytest
import verirow
from evals_model import FIXTURE, IMAGES, VISION_FIXTURE, copy_model
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    ContentAudio,
    ContentImage,
    ContentText,
    GenerateConfig,
    Model,
    ModelOutput,
    ResponseSchema,
    get_model,
    get_model_info,
)
from inspect_ai.tool import ToolCallError, ToolFunction, ToolInfo, ToolParams
from inspect_ai.util import JSONSchema

TOLERANCE = 2e-4
COLOUR = JSONSchema(type="string", enum=["red", "blue"])


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Model]:
    # Inspect writes traces and caches to the user's folders.
    home = str(tmp_path_factory.mktemp("home"))
    with (
        patch.dict(os.environ, XDG_DATA_HOME=home, XDG_CACHE_HOME=home),
        get_model(f"verirow/{FIXTURE}", threads=1, memoize=False) as loaded,
    ):
        yield loaded


def generate(model: Model, prompt: Any, **config: Any) -> ModelOutput:
    return asyncio.run(model.generate(prompt, config=GenerateConfig(**{"max_tokens": 8, **config})))


def top_logprobs(output: ModelOutput) -> list[float]:
    return [top.logprob for entry in output.choices[0].logprobs.content for top in entry.top_logprobs]


def test_an_evaluation_equals_that_of_transformers(model: Model, tmp_path: Path) -> None:
    question = ChatMessageUser(content="Who sat on the mat?")
    chats = [
        [question],
        [ChatMessageSystem(content="Be brief."), question],
        [question, ChatMessageUser(content="Well?")],
    ]

    def evaluate(evaluated: Model, **config: Any) -> list[ModelOutput]:
        task = inspect_ai.Task(dataset=[Sample(input=chat) for chat in chats])
        config |= {"max_tokens": 12, "logprobs": True, "top_logprobs": 3, "max_connections": len(chats)}
        (log,) = inspect_ai.eval(task, evaluated, log_dir=str(tmp_path), display="none", **config)
        assert log.status == "success", log.error
        return [sample.output for sample in log.samples]

    ours = evaluate(model, temperature=0)
    folder = copy_model(tmp_path / "model")
    theirs = evaluate(get_model(f"hf/{folder}", device="cpu", dtype="float32", do_sample=False))
    for output, expected in zip(ours, theirs, strict=True):
        assert output.completion == expected.completion
        assert top_logprobs(output) == pytest.approx(top_logprobs(expected), abs=TOLERANCE)
        assert output.usage == expected.usage
        assert output.metadata["system_fingerprint"] == model.api.llm.fingerprint
    # A dropped message, or a reply that went to the wrong sample, would have failed the comparison.
    for other in ours[1:]:
        assert top_logprobs(other) != pytest.approx(top_logprobs(ours[0]), abs=10 * TOLERANCE)


def test_calls_share_a_batch_and_a_bad_one_fails_alone(model: Model) -> None:
    configs = [GenerateConfig(max_tokens=8, seed=seed) for seed in range(6)]
    alone = [generate(model, "Hello", seed=config.seed).completion for config in configs]
    assert len(set(alone)) == len(configs)
    configs.insert(2, GenerateConfig(temperature=9))

    async def together() -> list[Any]:
        calls = [model.api.generate([ChatMessageUser(content="Hello")], [], "none", config) for config in configs]
        return [output for output, _ in await asyncio.gather(*calls)]

    # A long wait keeps a busy machine from splitting the batch.
    with (
        patch("verirow.inspect_ai._QUIET_SECONDS", 0.5),
        patch.object(model.api.llm, "request", wraps=model.api.llm.request) as request,
    ):
        outputs = asyncio.run(together())
    assert len(request.call_args_list[0].args[1]) == len(configs)
    assert outputs.pop(2).param == "temperature"
    assert [output.completion for output in outputs] == alone


def test_looking_up_the_context_length_loads_no_second_model(model: Model, tmp_path: Path) -> None:
    name = f"verirow/{copy_model(tmp_path)}"
    with patch("verirow.inspect_ai.LLM", wraps=verirow.LLM) as load, get_model(name, max_model_len=100):
        assert get_model_info(name).context_length == 100
    load.assert_called_once()


def test_stop_reasons(model: Model) -> None:
    endless = {"temperature": 0, "logit_bias": {model.api.llm.get_tokenizer().encode("x")[-1]: 100}}
    assert generate(model, "Hello", **endless).stop_reason == "max_tokens"
    assert generate(model, "Hello", stop_seqs=["xx"], **endless).stop_reason == "stop"
    filled = generate(model, "z" * 240, max_tokens=100, **endless)
    assert filled.stop_reason == "model_length"
    assert filled.usage.total_tokens == 256
    assert generate(model, "z" * 300).stop_reason == "model_length"


def test_schemas_choices_and_prompt_logprobs(model: Model) -> None:
    schema = ResponseSchema(name="colour", json_schema=COLOUR)
    output = generate(model, "Hello", response_schema=schema, num_choices=3, max_tokens=32, seed=1, prompt_logprobs=1)
    assert [json.loads(choice.message.text) in COLOUR.enum for choice in output.choices] == [True] * 3
    assert "".join(entry.token for entry in output.choices[0].prompt_logprobs.content) == "user: Hello<|eot|>"


def test_a_tool_is_called_and_its_result_reaches_the_model(tmp_path: Path) -> None:
    # The tools' description needs a longer context than the fixture has.
    copy_model(tmp_path, config={"max_position_embeddings": 2048})
    parameters = ToolParams(properties={"colour": COLOUR}, required=["colour"])
    tools = [ToolInfo(name=name, description="Colours it.", parameters=parameters) for name in ("paint", "dye")]
    chat = [ChatMessageUser(content="Go on.")]

    with get_model(f"verirow/{tmp_path}", config=GenerateConfig(max_tokens=200, seed=1), threads=1) as model:
        output = asyncio.run(model.generate(chat, tools, ToolFunction("dye")))
        assert output.stop_reason == "tool_calls"
        (call,) = output.message.tool_calls
        assert call.function == "dye"
        assert call.arguments in ({"colour": "red"}, {"colour": "blue"})

        error = ToolCallError("unknown", "The vat is dry.")
        chat += [ChatMessageAssistant(content="", tool_calls=[call])]
        chat += [ChatMessageTool(content="", tool_call_id=call.id, function="dye", error=error)]
        output = asyncio.run(model.generate(chat, tools, config=GenerateConfig(max_tokens=1, prompt_logprobs=1)))
    prompt = "".join(entry.token for entry in output.choices[0].prompt_logprobs.content)
    for text in ("paint", json.dumps(call.arguments), "The vat is dry."):
        assert text in prompt


@pytest.mark.usefixtures("model")
def test_a_samples_image_file_reaches_the_model(tmp_path: Path) -> None:
    file = IMAGES / "rgb.png"
    message = ChatMessageUser(content=[ContentText(text="See"), ContentImage(image=str(file)), ContentText(text="it.")])
    parts = [{"type": "text", "text": "See"}, {"image_pil": file.read_bytes()}, {"type": "text", "text": "it."}]
    fields = {"temperature": 0, "max_tokens": 4}
    with get_model(f"verirow/{VISION_FIXTURE}", threads=1, memoize=False) as seeing:
        task = inspect_ai.Task(dataset=[Sample(input=[message])])
        [log] = inspect_ai.eval(task, seeing, log_dir=str(tmp_path), display="none", logprobs=True, **fields)
        params = verirow.SamplingParams(logprobs=0, **fields)
        [expected] = seeing.api.llm.chat([{"role": "user", "content": parts}], params)[0].outputs
    logprobs = [entry.logprob for entry in log.samples[0].output.choices[0].logprobs.content]
    assert logprobs == expected.logprob_arrays.logprobs.tolist()


def test_what_cannot_be_honoured_is_named(model: Model) -> None:
    for name, value in [("best_of", 2), ("verbosity", "low"), ("reasoning_summary", "concise")]:
        with pytest.raises(ValueError, match=name):
            generate(model, "Hello", **{name: value})
    with pytest.raises(RuntimeError, match="is an image"):
        generate(model, [ChatMessageUser(content=[ContentImage(image="data:image/png;base64,AAAA")])])
    with pytest.raises(ValueError, match="audio"):
        generate(model, [ChatMessageUser(content=[ContentAudio(audio="data:audio/wav;base64,AAAA", format="wav")])])
    with pytest.raises((TypeError, ValueError), match="hidden_states"):
        get_model(f"verirow/{FIXTURE}", hidden_states=True)
