"""Variants of the tiny checkpoints, made by exact steps so that every machine makes the same."""

import json
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np

FAMILIES = Path(__file__).resolve().parents[1] / "fixtures" / "families"
GGUFS = Path(__file__).resolve().parent / "gguf"
# As a key's new value, it takes the key out.
GONE = object()
DTYPES = {"uint16": "BF16", "float16": "F16", "float32": "F32", "int32": "I32"}

# Arrays of uint16 hold the bits of bf16 values.
Tensors = dict[str, np.ndarray]


def changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in (settings | changes).items() if value is not GONE}


def widened(values: np.ndarray) -> np.ndarray:
    """With low bits set, so that a loader that rounds them away gives other logprobs."""
    low_bits = (np.arange(values.size, dtype=np.uint32) * 40503 & 0xFFFF).reshape(values.shape)
    return (values.astype(np.uint32) << 16 | low_bits).view(np.float32)


def read_file(family: str) -> tuple[dict[str, Any], bytes]:
    """Returns the header's entries and the data of a family's safetensors file."""
    data = (FAMILIES / family / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return changed(json.loads(data[8:start]), {"__metadata__": GONE}), data[start:]


def ramp(rows: int, columns: int) -> np.ndarray:
    """Returns small values that differ from their neighbours, and that every machine computes alike."""
    return ((np.arange(rows * columns) * 37 % 23 - 11) / 64).astype(np.float32).reshape(rows, columns)


def read_tensors(family: str) -> Tensors:
    entries, data = read_file(family)
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], np.uint16).reshape(entry["shape"]).copy()
        for name, entry in sorted(entries.items())
    }


def tensor_file(tensors: Tensors) -> bytes:
    header, data = {}, b""
    for name, values in tensors.items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": DTYPES[values.dtype.name], "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


class Variants:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.count = scratch, 0

    def new_path(self, suffix: str = "") -> Path:
        self.count += 1
        return self.scratch / f"model{self.count}{suffix}"

    def folder(self, family: str, files: dict[str, Any] | None = None, **config: object) -> Path:
        """For each of `files`: a dict of changed keys, the whole text or bytes, or GONE."""
        folder = shutil.copytree(FAMILIES / family, self.new_path())
        for name, content in ({"config.json": config} | (files or {})).items():
            path = folder / name
            if content is GONE:
                path.unlink()
                continue
            if isinstance(content, dict):
                content = json.dumps(changed(json.loads(path.read_bytes()) if path.exists() else {}, content))
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return folder

    def with_tensors(self, family: str, tensors: Tensors, **config: object) -> Path:
        return self.folder(family, {"model.safetensors": tensor_file(tensors)}, **config)

    def adapter(self, family: str) -> Path:
        """Returns the folder of a LoRA adapter on the attention's output projections, which names its base model."""
        rank = 2
        tensors = {}
        for name, entry in sorted(read_file(family)[0].items()):
            is_of_text_model = not any(part in name for part in ("vision", "visual", "audio", "mtp"))
            if (
                name.endswith(("self_attn.o_proj.weight", "attn.c_proj.weight", "attention.dense.weight"))
                and is_of_text_model
            ):
                outputs, inputs = entry["shape"]
                module = "base_model.model." + name.removesuffix(".weight")
                tensors[f"{module}.lora_A.weight"] = ramp(rank, inputs)
                tensors[f"{module}.lora_B.weight"] = ramp(outputs, rank)
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 4, "base_model_name_or_path": str(FAMILIES / family)}
        folder = self.new_path()
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(config), "utf-8")
        (folder / "adapter_model.safetensors").write_bytes(tensor_file(tensors))
        return folder

    def sharded(self, family: str, files: dict[str, Any] | None = None) -> Path:
        tensors = read_tensors(family)
        places = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
        shards = {
            shard: tensor_file({name: values for name, values in tensors.items() if places[name] == shard})
            for shard in places.values()
        }
        index = {"model.safetensors.index.json": {"metadata": {}, "weight_map": places}}
        return self.folder(family, {"model.safetensors": GONE} | shards | index | (files or {}))

    def with_markers(self, template: str, *markers: str) -> Path:
        """The head of qwen3 has spare rows, so its tokenizer can gain tokens, with ids from 267."""
        added = json.loads((FAMILIES / "qwen3" / "tokenizer.json").read_bytes())["added_tokens"]
        added += [added[0] | {"id": 267 + at, "content": text, "special": False} for at, text in enumerate(markers)]
        files = {"tokenizer.json": {"added_tokens": added}, "chat_template.jinja": template}
        return self.folder("qwen3", files, max_position_embeddings=1024)

    def gguf(self, name: str, metadata: dict[str, Any], tensors: dict[str, Any] | None = None) -> Path:
        """A committed file with some keys and tensors changed."""
        reader, path = gguf.GGUFReader(GGUFS / f"{name}.gguf"), self.new_path(".gguf")
        fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        fields = changed(fields, metadata)
        writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
        for key, value in fields.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
        for key, (data, kind) in changed(stored, tensors or {}).items():
            writer.add_tensor(key, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
