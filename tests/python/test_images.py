"""Images in each method, against the server and against the pixels that transformers takes from a PIL image."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest
import requests
from conftest import FIXTURES, serving
from PIL import Image
from transformers.image_transforms import convert_to_rgb
from verirow import LLM, RequestError, RequestOutput, SamplingParams

MODEL = str(FIXTURES / "vision" / "qwen3_5")
IMAGES = FIXTURES / "images"
FILES = [IMAGES / "photo-square.png", IMAGES / "rgb.png"]
PIXELS = np.zeros((40, 40, 3), np.uint8)
FIELDS = {"seed": 1, "max_tokens": 4, "prompt_logprobs": 0}
PARAMS = SamplingParams(logprobs=0, **FIELDS)


@pytest.fixture(scope="module")
def llm() -> Iterator[LLM]:
    with LLM(MODEL, threads=1) as loaded:
        yield loaded


def chat_of(*parts: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def pil_part(image: Any) -> dict[str, Any]:
    return {"type": "image_pil", "image_pil": image}


def prompt_of(images: Any, placeholders: int = 1) -> dict[str, Any]:
    marks = "<|vision_start|><|image_pad|><|vision_end|>" * placeholders
    text = f"<|im_start|>user\n{marks}What is it?<|im_end|>\n<|im_start|>assistant\n<think>\n"
    return {"prompt": text, "multi_modal_data": {"image": images}}


def bits(output: RequestOutput) -> tuple[list[int], list[float], list[float]]:
    generated = output.outputs[0].logprob_arrays.logprobs
    return output.prompt_token_ids, output.prompt_logprob_arrays.logprobs.tolist(), generated.tolist()


def test_every_form_of_an_image_has_the_servers_bits(llm: LLM) -> None:
    urls = [f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}" for file in FILES]
    url_chat = chat_of(*({"type": "image_url", "image_url": {"url": url}} for url in urls))
    question = {"type": "predicate", "name": "cat", "instructions": "Is it a cat?"}
    with serving(MODEL, "--threads", "1") as address:

        def post(path: str, **body: Any) -> Any:
            reply = requests.post(address + path, json=body, timeout=60)
            assert reply.ok, reply.text
            return reply.json()

        served = post("/v1/chat/completions", messages=url_chat, logprobs=True, return_token_ids=True, **FIELDS)
        likelihoods = post("/v1/likelihoods", messages=url_chat, candidates=["a cat"])
        decision_input = [{"role": "user", "content": [{"type": "input_image", "image_url": urls[0]}]}]
        decision = post("/v1/decisions", model=MODEL, input=decision_input, questions=[question])

    ids = served["prompt_token_ids"]
    scored = [row[str(token)]["logprob"] for token, row in zip(ids[1:], served["prompt_logprobs"][1:], strict=True)]
    entries = [entry for channel in served["choices"][0]["logprobs"].values() for entry in channel or []]
    entries.sort(key=lambda entry: entry["position"])
    expected = (ids, scored, [entry["logprob"] for entry in entries])

    images = [Image.open(file) for file in FILES]
    pil_chat = chat_of(*map(pil_part, images))
    chats = llm.chat([url_chat, pil_chat, chat_of({"image_url": urls[0]}, {"image_pil": images[1]})], PARAMS)
    tokenizer = llm.get_tokenizer()
    assert tokenizer.encode(chats[0].prompt) == ids
    assert tokenizer.apply_chat_template(pil_chat, add_generation_prompt=True) == ids
    assert pil_chat[0]["content"][0] == pil_part(images[0])

    prompt = prompt_of(images, 2)
    prompts = [
        prompt,
        prompt_of([FILES[0].read_bytes(), np.asfortranarray(images[1])], 2),
        {**prompt, "prompt_token_ids": tokenizer.encode(prompt["prompt"])},
        {**prompt, "prompt_token_ids": ids},
    ]
    assert [bits(output) for output in [*chats, *llm.generate(prompts, PARAMS)]] == [expected] * 7
    assert llm.likelihoods(pil_chat, ["a cat"]).logprobs.tolist() == [likelihoods["data"][0]["logprob"]]
    decided = llm.decide([{"role": "user", "content": [pil_part(images[0])]}], [question])
    assert decided["answers"] == decision["answers"]


@pytest.mark.parametrize(
    "name",
    ["rgba.png", "palette-alpha.png", "rgb-trns.png", "one-bit.png", "cmyk.jpg", "orientation-6.jpg", "animated.gif"],
)
def test_a_pil_image_has_the_pixels_that_transformers_takes(llm: LLM, name: str) -> None:
    with Image.open(IMAGES / name) as image:
        pixels = convert_to_rgb(image, return_numpy=True)
        ours, theirs, mirrored = llm.generate([prompt_of(each) for each in (image, pixels, pixels[:, ::-1])], PARAMS)
    assert bits(ours) == bits(theirs) != bits(mirrored)


@pytest.mark.parametrize(
    ("param", "call"),
    [
        ("multi_modal_data.video", lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"video": [PIXELS]}})),
        ("multi_modal_data.image", lambda llm: llm.generate(prompt_of(str(FILES[0])))),
        ("multi_modal_data.image", lambda llm: llm.generate(prompt_of(PIXELS.astype(np.float32)))),
        ("multi_modal_data.image", lambda llm: llm.generate(prompt_of({"image_embeds": PIXELS}))),
        ("multi_modal_data.image[0]", lambda llm: llm.generate(prompt_of([None]))),
        ("multi_modal_data.image[1]", lambda llm: llm.generate(prompt_of([PIXELS, b"no image"], 2))),
        ("prompt", lambda llm: llm.generate(prompt_of([PIXELS, PIXELS], 1))),
        ("mm_processor_kwargs", lambda llm: llm.generate(prompt_of(PIXELS) | {"mm_processor_kwargs": {"size": 1}})),
        ("multi_modal_data", lambda llm: llm.likelihoods(prompt_of(PIXELS), ["a"])),
        ("messages[0].content[0].image_url", lambda llm: llm.chat(chat_of({"image_url": "cat.png"}))),
        ("messages[0].content[0].type", lambda llm: llm.chat(chat_of({"type": "image_embeds", "image_embeds": "AA"}))),
        ("tokenize", lambda llm: llm.get_tokenizer().apply_chat_template(chat_of(pil_part(PIXELS)), tokenize=False)),
    ],
)
def test_what_cannot_be_honoured_is_named(llm: LLM, param: str, call: Any) -> None:
    with pytest.raises(RequestError) as refusal:
        call(llm)
    assert refusal.value.param == param
    assert f"`{param}`" in str(refusal.value)
