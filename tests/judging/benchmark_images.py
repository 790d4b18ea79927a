"""Times the first token after a photo with SmolVLM, beside transformers in float32 on the same cores.

usage: python tests/judging/benchmark_images.py target/release/verirow    (needs torch, transformers and Pillow)
"""

import base64
import io
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from benchmark import describe, timed
from PIL import Image
from serving import verirow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = (Path(__file__).parents[1] / "fixtures/images/photo-wide.jpg").read_bytes()
ROUNDS = 3


def time_ours(url: str, question: str) -> float:
    image = {"type": "image_url", "image_url": {"url": base64.b64encode(PHOTO).decode()}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    return timed(f"{url}/v1/chat/completions", {"messages": messages, "max_tokens": 1})[0]


def time_transformers(model: Any, processor: Any, question: str) -> float:
    start = time.perf_counter()
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(PHOTO))], return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1)
    return time.perf_counter() - start


def main(binary: str) -> None:
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    results = defaultdict(list)
    for _ in range(ROUNDS):
        results["transformers"].append(time_transformers(model, processor, "What animal is this?"))
        for precision in ["exact", "fast"]:
            with verirow(binary, MODEL, "--precision", precision) as url:
                results[precision].append(time_ours(url, "What animal is this?"))
                results[f"{precision}, cached"].append(time_ours(url, "What color are its eyes?"))
    for name, seconds in results.items():
        speeds = [theirs / ours for theirs, ours in zip(results["transformers"], seconds, strict=True)]
        print(f"{name}: {describe(seconds)} s, {describe(speeds)} times transformers' speed")


if __name__ == "__main__":
    main(*sys.argv[1:])
