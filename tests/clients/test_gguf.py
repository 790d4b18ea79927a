"""GGUF files that llama.cpp's Python package wrote, against transformers and against that package's own reading."""

import json
import random
import shutil
import subprocess
from pathlib import Path
from typing import Any

import gguf
import httpx
import numpy as np
import pytest
import tokenizers
from conftest import BINARY, FIXTURES, MODEL, first_line, serving
from gguf import GGMLQuantizationType as Type
from gguf_writer import Encoder, all_as, read_tensors, write
from huggingface_hub import hf_hub_download

FAMILIES = FIXTURES / "families"
EXPECTED = json.loads((FAMILIES / "expected.json").read_text("utf-8"))
F32 = all_as(Type.F32)
TEXTS = ["It'S 12345.67  isn't\n\n\tit?\r\n", " é́ 你好 🙂 <|im_end|><think>x", "def f(x):\n    return  x**2  "]


def post(url: str, path: str, **body: object) -> Any:
    reply = httpx.post(url + path, json=body, timeout=120, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()


def scored(model: str, *flags: str) -> tuple[list[int], np.ndarray]:
    with serving(model, *flags) as url:
        options = {"echo": True, "logprobs": 0, "temperature": 0, "ignore_eos": True, "max_tokens": 0}
        logprobs = post(url, "/v1/completions", prompt=EXPECTED["text"], **options)["choices"][0]["logprobs"]
    return logprobs["token_ids"], np.array(logprobs["token_logprobs"][1:])


def refusal(model: str, *flags: str) -> str:
    command = [BINARY, "serve", "--port", "0", "--model", model, *flags]
    result = subprocess.run(command, check=False, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("family", "pre"), [("llama3", "gpt-2"), ("mistral", None), ("olmo2", "gpt-2"), ("qwen3", "gpt-2")]
)
def test_a_family_matches_transformers(tmp_path: Path, family: str, pre: str | None) -> None:
    ids, logprobs = scored(write(tmp_path / "m.gguf", FAMILIES / family, pre, F32))
    case = EXPECTED["cases"][family]
    assert ids == case["token_ids"][: -EXPECTED["new_tokens"]]
    assert np.abs(logprobs - case["logprobs"][: len(logprobs)]).max() < 1e-4


@pytest.mark.parametrize("file", sorted((FIXTURES / "gguf").iterdir()), ids=lambda file: file.stem)
def test_a_file_from_llama_cpps_converter_matches_transformers(file: Path) -> None:
    case = EXPECTED["cases"][file.stem]
    with serving(str(file)) as url:
        reply = post(url, "/v1/completions", prompt=case["token_ids"], echo=True, logprobs=0, max_tokens=0)
    distance = np.abs(np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:]) - case["logprobs"]).max()
    # A GGUF file's MXFP4 meets activations of 12 bits, where the others have 24.
    assert distance < (0.03 if file.stem.endswith("mxfp4") else 1e-4)


def rewrite(source: str, target: Path, changes: dict[str, Any], **options: Any) -> None:
    """Copies a file, but for the values in `changes`."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *changes):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in changes.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, np.array(tensor.data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_vocabulary_of_gemma_4s_kind_has_its_own_merges_and_no_first_space(tmp_path: Path) -> None:
    original = tokenizers.Tokenizer.from_file(str(FAMILIES / "mistral" / "tokenizer.json"))
    original.normalizer, original.pre_tokenizer = tokenizers.normalizers.Replace(" ", "▁"), None
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    changes = {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    pieces = write(tmp_path / "pieces.gguf", FAMILIES / "mistral", None, F32)
    rewrite(pieces, tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": value for key, value in changes.items()})
    with serving(str(tmp_path / "m.gguf")) as url:
        for text in [*TEXTS, EXPECTED["text"]]:
            ids = post(url, "/tokenize", prompt=text)["tokens"]
            assert ids == original.encode(text).ids and post(url, "/detokenize", tokens=ids[1:])["prompt"] == text


def test_a_split_file_is_served_from_its_first_part(tmp_path: Path) -> None:
    rewrite(
        write(tmp_path / "whole.gguf", FAMILIES / "qwen3", "gpt-2", F32), tmp_path / "m.gguf", {}, split_max_tensors=14
    )
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    assert np.array_equal(scored(str(first))[1], scored(str(tmp_path / "whole.gguf"))[1])
    assert "give the first, whose name ends in -00001-of-00003.gguf" in refusal(str(second))
    third.replace(second)
    assert "is not part 2 of 3" in refusal(str(first))
    second.unlink()
    assert f"its part {second}: No such file" in refusal(str(first))


@pytest.mark.parametrize(("family", "kind"), [("qwen2", Type.F16), ("smollm3", Type.BF16)])
def test_a_family_matches_its_folder_without_what_gguf_cannot_say(tmp_path: Path, family: str, kind: Type) -> None:
    folder = shutil.copytree(FAMILIES / family, tmp_path / "folder")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"use_sliding_window": False, "no_rope_layer_interval": 4}))
    assert (
        np.abs(scored(write(tmp_path / "m.gguf", folder, "gpt-2", all_as(kind)))[1] - scored(str(folder))[1]).max()
        < 1e-4
    )


def random_blocks(widen: bool) -> Encoder:
    """Each matrix gets random bytes of the next type, with small scales."""
    kinds = [Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q5_0, Type.Q5_1, Type.Q4_0, Type.Q4_1, Type.Q8_0]
    kinds = [*kinds, Type.Q2_K, Type.Q3_K, Type.IQ4_NL, Type.IQ4_XS, Type.MXFP4] * 2
    generator = np.random.default_rng(1)

    def encode(name: str, values: np.ndarray) -> tuple[Type, np.ndarray]:
        kind = Type.Q4_K if "ffn_gate" in name or "ffn_up" in name else kinds.pop()
        size, stored = gguf.GGML_QUANT_SIZES[kind]
        blocks = generator.integers(0, 256, (values.size // size, stored), np.uint8)
        scales = {
            Type.Q4_K: [2e-4, 15e-4], Type.Q5_K: [1e-4, 15e-4], Type.Q6_K: [4e-5], Type.Q8_0: [7e-4],
            Type.Q4_0: [0.01], Type.Q5_0: [0.005], Type.Q4_1: [0.01, -0.075], Type.Q5_1: [0.005, -0.078],
            Type.Q2_K: [4e-3, 6e-3], Type.Q3_K: [1e-3], Type.IQ4_NL: [7e-4], Type.IQ4_XS: [4e-5], Type.MXFP4: [],
        }[kind]  # fmt: skip
        if kind == Type.MXFP4:
            blocks[:, 0] = 120 + blocks[:, 0] % 3
        else:
            is_last = kind in (Type.Q2_K, Type.Q3_K, Type.Q6_K)
            blocks.view(np.float16)[:, slice(-len(scales), None) if is_last else slice(len(scales))] = scales
        blocks = blocks.reshape(len(values), -1)
        return (Type.F32, gguf.dequantize(blocks, kind)) if widen else (kind, blocks)

    return encode


def test_mixed_types_give_the_logprobs_of_their_dequantized_values(tmp_path: Path) -> None:
    wider = {32: 256, 40: 512, 16: 128, 267: 267}
    tensors = read_tensors(FAMILIES / "smollm3")
    tensors = {name: np.ones([wider[size] for size in values.shape], np.float32) for name, values in tensors.items()}
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    quantized, widened = (
        write(tmp_path / f"{widen}.gguf", FAMILIES / "smollm3", "gpt-2", random_blocks(widen), tensors, **sizes)
        for widen in (False, True)
    )
    served, wanted = scored(quantized)[1], scored(widened)[1]
    # Only the rounding of activations lies between them.
    assert 0 < np.abs(served - wanted).mean() < 0.03 * wanted.std()
    assert np.array_equal(served, scored(quantized, "--cpu-kernels", "portable", "--max-batch-tokens", "5")[1])
    assert "already quantized" in refusal(quantized, "--quantization", "q8_0")


def test_a_real_q8_0_file_chats_as_quantizing_at_load_does(tmp_path: Path, url: str) -> None:
    folder = Path(hf_hub_download(MODEL, "model.safetensors")).parent
    request = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0, "seed": 1}
    choices = []
    for model in ([write(tmp_path / "m.gguf", folder, "smollm", all_as(Type.Q8_0))], [MODEL, "--quantization", "q8_0"]):
        with serving(*model) as address:
            choices += post(address, "/v1/chat/completions", **request, logprobs=True, max_tokens=300)["choices"]
            assert all(post(address, "/tokenize", prompt=text) == post(url, "/tokenize", prompt=text) for text in TEXTS)
    assert choices[0] == choices[1]
    assert "Paris" in choices[0]["message"]["content"] and choices[0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("model", "pre"), [("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"), ("allenai/OLMo-2-0425-1B-Instruct", "dbrx")]
)
def test_a_published_vocabulary_tokenizes_as_its_original(tmp_path: Path, model: str, pre: str) -> None:
    folder = shutil.copytree(FAMILIES / "smollm3", tmp_path / "folder")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(model, name), folder)
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    size = original.get_vocab_size()
    tensors = read_tensors(folder) | {"model.embed_tokens.weight": np.ones((size, 32), np.float32)}
    with serving(write(tmp_path / "m.gguf", folder, pre, F32, tensors, vocab_size=size)) as url:
        for text in TEXTS:
            assert post(url, "/tokenize", prompt=text)["tokens"] == original.encode(text).ids


def test_a_chat_gets_the_start_token_and_the_ends_that_the_file_implies(tmp_path: Path) -> None:
    folder = shutil.copytree(FAMILIES / "llama3", tmp_path / "folder")
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text("utf-8").replace("<|eot|>", "<|endoftext|>"), "utf-8")
    for template in ("{{ messages[0].content }}", "{{ bos_token + messages[0].content }}"):
        (folder / "chat_template.jinja").write_text(template)
        with serving(write(tmp_path / "m.gguf", folder, "gpt-2", F32)) as url:
            options = {"allowed_token_ids": [3], "max_tokens": 5, "return_token_ids": True}
            reply = post(url, "/v1/chat/completions", messages=[{"role": "user", "content": "a"}], **options)
        assert reply["prompt_token_ids"] == [1, 68] and reply["choices"][0]["finish_reason"] == "stop"


def test_what_cannot_be_served_is_named(tmp_path: Path) -> None:
    path, folder = tmp_path / "m.gguf", FAMILIES / "qwen3"

    def with_tensor(name: str) -> str:
        return write(path, folder, "gpt-2", F32, read_tensors(folder) | {name: np.ones(32, np.float32)})

    assert "has the type 22, one of the IQ types" in refusal(
        write(path, folder, "gpt-2", lambda *_: (Type.IQ2_S, np.zeros((1, 82), np.uint8)))
    )
    assert '"mamba" is not supported' in refusal(write(path, folder, "gpt-2", F32, model_type="mamba"))
    assert '"falcon" is not supported' in refusal(write(path, folder, "falcon", F32))
    assert '"blk.0.ffn_gate_inp.weight" is not supported' in refusal(with_tensor("blk.0.ffn_gate_inp.weight"))
    assert "down_proj.bias: this architecture has no use" in refusal(with_tensor("blk.0.ffn_down.bias"))
    assert "not a GGUF file" in refusal(str(folder / "config.json"))
    assert "no such file" in refusal(str(tmp_path / "none.gguf"))


def test_a_cut_file_is_refused_and_a_damaged_one_never_panics(tmp_path: Path) -> None:
    path = tmp_path / "m.gguf"
    whole = Path(write(path, FAMILIES / "llama3", "gpt-2", F32)).read_bytes()
    header = gguf.GGUFReader(path).data_offset
    for size in (4, 30, 500, header - 40, header + 40, len(whole) - 40):
        path.write_bytes(whole[:size])
        assert "cut short" in refusal(str(path))
    offset = gguf.GGUFReader(write(path, FAMILIES / "llama3", "gpt-2", F32), "r+").tensors[3].field.parts[-1]
    offset += 32
    assert "doesn't follow the one before it" in refusal(str(path))
    generator, refused = random.Random(1), 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[generator.choice([*range(700), *range(header - 2500, header)])] = generator.choice([0, 1, 7, 128, 255])
        path.write_bytes(damaged)
        command = [BINARY, "serve", "--port", "0", "--model", path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
            line = first_line(server)
            if " INFO " in line:
                server.kill()
                continue
            assert line.startswith("error: ") and len(line) < 1100 and "panic" not in line, line
            assert not server.stdout.read() and server.wait(timeout=60) == 1
            refused += 1
    assert refused > 75
