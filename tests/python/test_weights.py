"""Weight updates, adapters and heads, with tensors and checkpoints from transformers and PEFT."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peft
import pytest
import torch
import transformers
from conftest import FIXTURES
from torch.testing._internal.two_tensor import TwoTensor
from verirow import LLM, PoolingParams, RequestError, SamplingParams
from verirow.lora.request import LoRARequest

# Its head is tied to its embedding.
MODEL = FIXTURES / "families" / "llama3"
PROMPT = [1, 70, 71, 72, 90, 13]
TENSOR = "model.layers.1.mlp.up_proj.weight"
NATS = 2e-4


@pytest.fixture
def llm() -> Iterator[LLM]:
    with LLM(MODEL, threads=1) as loaded:
        yield loaded


def trained(dtype: torch.dtype = torch.float32) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model


def save(model: Any, folder: Path) -> Path:
    model.save_pretrained(folder)
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        shutil.copy(MODEL / file, folder)
    return folder


def scores(llm: LLM, lora_request: LoRARequest | None = None) -> list[float]:
    [output] = llm.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=0), lora_request=lora_request)
    return output.prompt_logprob_arrays.logprobs.tolist()


@torch.no_grad()
def wanted_scores(model: Any) -> Any:
    rows = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    return pytest.approx(rows.gather(1, torch.tensor(PROMPT[1:])[:, None])[:, 0].tolist(), abs=NATS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_state_dict_gives_the_bits_of_its_folder(llm: LLM, dtype: torch.dtype, tmp_path: Path) -> None:
    model = trained(dtype)
    model.save_pretrained(tmp_path)
    first = (llm.fingerprint, scores(llm))
    llm.update_weights(tmp_path)
    of_folder = (llm.fingerprint, scores(llm))
    assert of_folder[0] != first[0] and of_folder[1] != first[1]

    parameters = dict(model.named_parameters())
    strided = {name: weight.detach().t().contiguous().t() for name, weight in parameters.items()}
    dicts = [model.state_dict(), parameters, strided]
    if dtype == torch.float32:
        dicts.append({name: memoryview(weight.detach().numpy()) for name, weight in parameters.items()})
    if dtype != torch.bfloat16:
        dicts.append({f"_orig_mod.{name}": weight.numpy() for name, weight in strided.items()})
    for weights in dicts:
        llm.update_weights(MODEL)
        assert llm.fingerprint == first[0]
        llm.update_weights(weights, label="step_1")
        assert (llm.fingerprint, scores(llm)) == of_folder
    reply = llm.request("/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": {"max_tokens": 1}})
    assert reply["choices"][0]["weight_versions"][0]["version"] == "step_1"


def test_the_engine_keeps_its_own_copy(llm: LLM) -> None:
    model = trained()
    wanted = wanted_scores(model)
    llm.update_weights(model.state_dict())
    for weight in model.state_dict().values():
        weight.zero_()
    assert scores(llm) == wanted


class OnGpu:
    device = "cuda:0"

    def __dlpack__(self) -> None:
        pytest.fail("device memory was exported")

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0


class WithoutData:
    """Exports a null pointer, and has no storage that could be checked instead."""

    def __init__(self, like: torch.Tensor) -> None:
        self._tensor = like.clone()
        self._tensor.untyped_storage().resize_(0)

    def __dlpack__(self) -> Any:
        return self._tensor.__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


def view_of_shrunk_storage(like: torch.Tensor, kept_bytes: int) -> torch.Tensor:
    flat = torch.ones(1024 + like.numel())
    view = flat[1024:].view(like.shape)
    flat.untyped_storage().resize_(kept_bytes)
    return view


def test_a_lazy_negation_is_applied(llm: LLM) -> None:
    weights = trained().state_dict()
    llm.update_weights(weights)
    wanted = llm.fingerprint
    negated = torch.complex(weights[TENSOR], -weights[TENSOR]).conj().imag
    assert negated.is_neg()
    llm.update_weights(weights | {TENSOR: negated})
    assert llm.fingerprint == wanted


def test_bad_weights_are_refused_by_name_and_the_old_ones_stay(llm: LLM) -> None:
    good = trained().state_dict()
    before = (llm.fingerprint, scores(llm))
    one_value_short = 4 * (1024 + good[TENSOR].numel() - 1)
    cases = [
        ({name: weight for name, weight in good.items() if name != TENSOR}, f"{TENSOR}: .*no such tensor"),
        (good | {"model.extra.weight": good[TENSOR]}, "model.extra.weight: .*no use"),
        (good | {TENSOR: good[TENSOR][1:]}, f"{TENSOR}: its shape"),
        (good | {TENSOR: good[TENSOR].double()}, f"{TENSOR}: its type is F64"),
        (good | {TENSOR: good[TENSOR].numpy().astype(">f4")}, f"{TENSOR}: .*byte order"),
        (good | {TENSOR: good[TENSOR] / 0}, f"{TENSOR}: .*not finite"),
        (good | {TENSOR: good[TENSOR].tolist()}, f"{TENSOR}: a list"),
        (good | {TENSOR: OnGpu()}, f"{TENSOR}: .*cuda:0"),
        (good | {TENSOR: view_of_shrunk_storage(good[TENSOR], 0)}, f"{TENSOR}: it has no data.*full_tensor"),
        (good | {TENSOR: view_of_shrunk_storage(good[TENSOR], one_value_short)}, f"{TENSOR}: its storage has"),
        (good | {TENSOR: TwoTensor(good[TENSOR], good[TENSOR])}, f"{TENSOR}: it has no data.*full_tensor"),
        (good | {TENSOR: WithoutData(good[TENSOR])}, f"{TENSOR}: it has no data"),
        (MODEL / "missing", "missing: there is no such"),
    ]
    for weights, message in cases:
        with pytest.raises(RequestError, match=message):
            llm.update_weights(weights)
        assert (llm.fingerprint, scores(llm)) == before


def test_adapters_load_on_use_and_the_least_recently_used_goes(tmp_path: Path) -> None:
    wanted = []
    for seed in range(2):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(trained(), config)
        model.save_pretrained(tmp_path / str(seed))
        wanted.append(wanted_scores(model))
    with LLM(MODEL, threads=1, enable_lora=True, max_loras=1) as llm:
        base = trained()
        llm.update_weights(base.state_dict())
        first = LoRARequest("policy", 1, tmp_path / "0")
        assert scores(llm, first) == wanted[0]
        assert scores(llm, LoRARequest("policy", 2, tmp_path / "1")) == wanted[1]
        assert scores(llm) == wanted_scores(base)
        body = {"model": "policy", "prompt": PROMPT, "max_tokens": 1}
        assert llm.request("/v1/completions", body)["model"] == "policy"
        assert scores(llm, LoRARequest("other", 3, tmp_path / "0")) == wanted[0]
        with pytest.raises(RequestError) as refusal:
            llm.request("/v1/completions", body)
        assert refusal.value.status == 404


def test_classify_has_the_routes_bits(tmp_path: Path) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=3, dtype=torch.float32)
    with LLM(save(model, tmp_path), threads=1) as llm:
        outputs = llm.classify(["It works.", "It leaks."])
        reply = llm.request("/classify", {"input": ["It works.", "It leaks."]})
        assert [output.outputs.probs.tolist() for output in outputs] == [entry["probs"] for entry in reply["data"]]
        [raw] = llm.classify(PROMPT, pooling_params=PoolingParams(use_activation=False))
    assert raw.outputs.probs.tolist() == pytest.approx(model(torch.tensor([PROMPT])).logits[0].tolist(), abs=NATS)


def test_embed_has_the_routes_bits(tmp_path: Path) -> None:
    model = trained().model
    save(model, tmp_path)
    steps = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in steps]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))
    with LLM(tmp_path, threads=1) as llm:
        [output] = llm.embed({"prompt_token_ids": PROMPT})
        served = llm.request("/v1/embeddings", {"input": PROMPT})["data"][0]["embedding"]
    assert output.outputs.embedding.dtype == np.float32 and output.outputs.embedding.tolist() == served
    state = model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    assert served == pytest.approx((state / state.norm()).tolist(), abs=NATS)
