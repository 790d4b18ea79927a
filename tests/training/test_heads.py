"""Heads and hidden states against transformers and PEFT, on tiny checkpoints."""

import base64
import json
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import openai
import peft
import pytest
import requests
import torch
import transformers
from conftest import BINARY, FIXTURES, serving

TOLERANCE = 2e-4
# A defect that a test guards against must move its number by this much.
MOVED = 20 * TOLERANCE
FAMILIES = FIXTURES / "families"
DENSE = "qwen3"
LABELS = ["bad", "fair", "good"]
EOS = 2
# The chat template ends each turn with this token.
PAD = 3
# It fills two pages of the prefix cache.
PROMPT = [1] + [4 + 37 * place % 250 for place in range(40)]
QUERY = "Is the sky blue?"
DOCUMENTS = ["It is made of cheese.", "Yes.", "On a clear day it is, and at night it is black."]
CHAT = [{"role": "user", "content": QUERY}, {"role": "assistant", "content": "Yes."}]
SequenceClassifier = transformers.AutoModelForSequenceClassification


def load(loader: Any, folder: Path, **config: Any) -> Any:
    torch.manual_seed(0)
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **config).eval()


def randomize(model: Any, *parts: str) -> Any:
    for name, weight in model.named_parameters():
        if any(part in name for part in parts):
            torch.nn.init.normal_(weight, std=0.2)
    return model


def save(model: Any, folder: Path, family: str = DENSE) -> Path:
    model.save_pretrained(folder)
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        shutil.copy(FAMILIES / family / file, folder)
    return folder


def write(file: Path, content: Any) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def edit(file: Path, **changes: Any) -> None:
    write(file, json.loads(file.read_text()) | changes)


def tokenizer_of(folder: Path) -> Any:
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), bos_token="<s>")


@torch.no_grad()
def logits(model: Any, ids: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([ids])).logits[0]


@torch.no_grad()
def states(model: Any, ids: list[int]) -> torch.Tensor:
    return model.base_model(input_ids=torch.tensor([ids])).last_hidden_state[0]


def unit(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(values, dim=-1)


def gap(found: Any, wanted: torch.Tensor) -> float:
    found = torch.as_tensor(found)
    assert found.shape == wanted.shape
    return (found - wanted).abs().max().item()


def check(found: Any, wanted: torch.Tensor, *defects: torch.Tensor) -> None:
    assert gap(found, wanted) < TOLERANCE
    for defect in defects:
        assert gap(found, defect) > MOVED


def post(url: str, path: str, **body: Any) -> dict[str, Any]:
    reply = requests.post(url + path, json=body, timeout=60)
    assert reply.ok, reply.text
    return reply.json()


def refusal(url: str, path: str, **body: Any) -> str:
    reply = requests.post(url + path, json=body, timeout=60)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def pooled(url: str, **body: Any) -> Any:
    return post(url, "/pooling", **body)["data"][0]["data"]


def scores(url: str, **body: Any) -> list[float]:
    return [entry["score"] for entry in post(url, "/score", queries=QUERY, documents=DOCUMENTS, **body)["data"]]


def run(*arguments: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run([BINARY, *arguments], capture_output=True, text=True, timeout=120, check=False)


def load_error(folder: Path, *flags: str) -> str:
    ended = run("serve", "--port", "0", "--model", folder, *flags)
    assert ended.returncode == 1
    return ended.stderr


@dataclass
class Served:
    model: Any
    folder: Path
    url: str


@pytest.fixture(scope="module", params=[DENSE, "mixtral", "qwen3_5"])
def classifier(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Served]:
    model = load(SequenceClassifier, FAMILIES / request.param, id2label=dict(enumerate(LABELS)), pad_token_id=PAD)
    folder = save(randomize(model, "score"), tmp_path_factory.mktemp("classifier"), request.param)
    with serving(str(folder)) as url:
        yield Served(model, folder, url)


def test_a_classifier_pools_the_token_that_transformers_pools(classifier: Served) -> None:
    model = classifier.model
    with_pads = [*PROMPT[:9], PAD, *PROMPT[9:20], PAD, PAD]
    inputs = [PROMPT, with_pads, [PAD, PAD]]
    reply = post(classifier.url, "/classify", input=inputs)
    for ids, entry in zip(inputs, reply["data"], strict=True):
        wanted = logits(model, ids)
        check(entry["probs"], wanted.softmax(-1), wanted, wanted.sigmoid())
        assert (entry["label"], entry["num_classes"]) == (LABELS[wanted.argmax()], 3)
    assert reply["usage"]["prompt_tokens"] == sum(map(len, inputs))

    of_tokens = model.score(states(model, with_pads))
    found = pooled(classifier.url, input=with_pads, use_activation=False)
    check(found, logits(model, with_pads), of_tokens[-1], of_tokens[8])

    chat = tokenizer_of(classifier.folder).encode(f"user: {QUERY}<|eot|>assistant: Yes.<|eot|>")
    found = pooled(classifier.url, messages=CHAT, use_activation=False)
    check(found, logits(model, chat), model.score(states(model, chat))[-1])


def test_each_token_has_its_state_and_its_values(classifier: Served) -> None:
    wanted = states(classifier.model, PROMPT)
    found = pooled(classifier.url, input=PROMPT, task="token_embed")
    check(found, wanted, wanted.roll(1, 0), unit(wanted))
    packed = pooled(classifier.url, input=PROMPT, task="token_embed", encoding_format="base64")
    assert numpy.frombuffer(base64.b64decode(packed), "<f4").reshape(wanted.shape).tolist() == found
    of_head = classifier.model.score(wanted)
    check(pooled(classifier.url, input=PROMPT, task="token_classify"), of_head.softmax(-1), of_head)


@pytest.mark.parametrize("task", ["classify", "token_embed"])
def test_the_bits_depend_on_neither_the_batch_nor_the_cache(classifier: Served, task: str) -> None:
    def ask(inputs: list[list[int]], salt: str) -> tuple[Any, int]:
        reply = post(classifier.url, "/pooling", input=inputs, task=task, cache_salt=task + salt)
        return reply["data"][-1]["data"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    alone, cached = ask([PROMPT], "alone")
    assert cached == 0
    warm, cached = ask([PROMPT], "alone")
    assert cached > 0 and warm == alone
    assert ask([PROMPT[::-1], PROMPT[:35], [7], PROMPT], "batch")[0] == alone


def test_a_classifier_names_its_routes(classifier: Served) -> None:
    bodies = {
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": {"messages": CHAT},
        "/v1/responses": {"input": "a"},
        "/v1/likelihoods": {"prompt": "a", "candidates": ["b"]},
        "/v1/embeddings": {"input": "a"},
        "/rerank": {"query": "a", "documents": ["b"]},
    }
    for path, body in bodies.items():
        assert "It serves: /classify, /pooling" in refusal(classifier.url, path, **body), path
    assert "`normalize`" in refusal(classifier.url, "/pooling", input="a", normalize=False)
    assert "`input[1]` has 300 tokens" in refusal(classifier.url, "/classify", input=[[5], [5] * 300])


@pytest.fixture(scope="module")
def reranker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Served]:
    """A model with one label and no pad id, whose tokenizer separates a pair. It takes updates from its parent."""
    model = randomize(load(SequenceClassifier, FAMILIES / DENSE, num_labels=1, pad_token_id=None), "score")
    root = tmp_path_factory.mktemp("reranker")
    folder = save(model, root / "model")
    processor = json.loads((folder / "tokenizer.json").read_text())["post_processor"]
    separator = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = processor["pair"]
    edit(folder / "tokenizer.json", post_processor=processor | {"pair": [separator, first, separator, second]})
    with serving(str(folder), "--updates-from", str(root)) as url:
        yield Served(model, folder, url)


def test_a_cross_encoder_scores_and_ranks_pairs(reranker: Served) -> None:
    tokenizer = tokenizer_of(reranker.folder)

    def of_pairs(**options: Any) -> torch.Tensor:
        return torch.cat([logits(reranker.model, tokenizer(QUERY, text, **options).input_ids) for text in DOCUMENTS])

    wanted = of_pairs()
    found = scores(reranker.url)
    check(found, wanted.sigmoid(), wanted, of_pairs(add_special_tokens=False).sigmoid())
    truncated = scores(reranker.url, truncate_prompt_tokens=15, use_activation=False)
    check(truncated, of_pairs(truncation=True, max_length=15), wanted)

    results = post(reranker.url, "/v2/rerank", query=QUERY, documents=DOCUMENTS, top_n=2)["results"]
    best = wanted.argsort(descending=True)[:2].tolist()
    assert results == [{"index": i, "document": {"text": DOCUMENTS[i]}, "relevance_score": found[i]} for i in best]
    assert "`queries` must have 1 text" in refusal(reranker.url, "/score", queries=["a", "b"], documents=DOCUMENTS)

    # Without a pad id, the token with id 0 is pooled like any other.
    found = pooled(reranker.url, input=[*PROMPT, 0], use_activation=False)
    check(found, logits(reranker.model, [*PROMPT, 0]), logits(reranker.model, PROMPT))


def test_an_audit_finds_an_edited_value(reranker: Served, tmp_path: Path) -> None:
    bodies = {
        "/classify": {"input": DOCUMENTS},
        "/pooling": {"messages": CHAT, "task": "token_embed", "encoding_format": "base64"},
        "/rerank": {"query": QUERY, "documents": DOCUMENTS},
    }
    records = [
        {"path": path, "request": body, "reply": post(reranker.url, path, **body)} for path, body in bodies.items()
    ]

    def audit() -> subprocess.CompletedProcess[str]:
        (tmp_path / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return run("audit", tmp_path / "records.jsonl", "--model", reranker.folder)

    held = audit()
    assert held.returncode == 0, held.stdout + held.stderr
    records[0]["reply"]["data"][1]["probs"][0] += 1e-7
    failed = audit()
    assert failed.returncode == 1 and "data[1].probs[0]" in failed.stdout


def test_an_update_carries_a_new_head(reranker: Served) -> None:
    def update(folder: Path) -> requests.Response:
        return requests.post(f"{reranker.url}/update_weights", json={"weight_dir": str(folder)}, timeout=60)

    before = post(reranker.url, "/classify", input=PROMPT, use_activation=False)
    model = load(SequenceClassifier, reranker.folder)
    model.score.weight.data *= -2
    folder = save(model, reranker.folder.with_name("step"))
    assert update(folder).ok
    after = post(reranker.url, "/classify", input=PROMPT, use_activation=False)
    check(after["data"][0]["probs"], logits(model, PROMPT), logits(reranker.model, PROMPT))
    assert after["system_fingerprint"] != before["system_fingerprint"]

    edit(folder / "config.json", pad_token_id=PAD)
    assert "config.json: it differs" in update(folder).text
    assert update(reranker.folder).ok
    assert post(reranker.url, "/classify", input=PROMPT, use_activation=False)["data"] == before["data"]


def test_what_needs_an_lm_head_refuses_a_classifier(reranker: Served, tmp_path: Path) -> None:
    causal = FAMILIES / DENSE
    assert "leave out --draft-model" in load_error(reranker.folder, "--draft-model", "self")
    assert "can't generate drafts" in load_error(causal, "--draft-model", str(reranker.folder))
    (tmp_path / "texts.txt").write_text(QUERY)
    models = ["--reference", causal, "--candidate", reranker.folder]
    assert "no logprobs to compare" in run("compare", tmp_path / "texts.txt", *models, "--output", tmp_path).stderr


def make_adapter(base: Path, folder: Path, **config: Any) -> Any:
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_proj", "down_proj"])
    adapted = peft.get_peft_model(load(SequenceClassifier, base, **config), settings)
    randomize(adapted, "lora_B", "modules_to_save").save_pretrained(folder)
    return peft.PeftModel.from_pretrained(load(SequenceClassifier, base, **config), folder).eval()


def test_an_adapter_replaces_the_head_of_a_classifier(reranker: Served) -> None:
    folder = reranker.folder.with_name("adapter")
    adapted = make_adapter(reranker.folder, folder)
    post(reranker.url, "/load_lora_adapter", lora_name="tuned", lora_path=str(folder))
    adapted_states = states(adapted.get_base_model(), PROMPT)
    with_base_head = reranker.model.score(adapted_states[-1])
    found = pooled(reranker.url, model="tuned", input=PROMPT, use_activation=False)
    check(found, logits(adapted, PROMPT), with_base_head)
    with serving(str(folder)) as url:
        assert pooled(url, input=PROMPT, use_activation=False) == found


def test_a_generating_model_gives_states_and_takes_a_classifier_adapter(tmp_path: Path) -> None:
    base = FAMILIES / DENSE
    adapted = make_adapter(base, tmp_path, num_labels=4)
    wanted = states(load(transformers.AutoModelForCausalLM, base), PROMPT)
    with serving(str(base), "--lora-modules", f"judge={tmp_path}") as url:
        check(pooled(url, input=PROMPT), wanted[-1], wanted[-2], unit(wanted[-1]))
        check(pooled(url, input=PROMPT, use_activation=True), unit(wanted[-1]), wanted[-1])
        without_lora = adapted.get_base_model().score(wanted[-1]).softmax(-1)
        check(pooled(url, model="judge", input=PROMPT), logits(adapted, PROMPT).softmax(-1), without_lora)
        assert "It serves: /classify" in refusal(url, "/v1/completions", model="judge", prompt="a")
        assert "It serves: /v1/chat/completions" in refusal(url, "/classify", input="a")


def test_a_token_classifier_adds_its_bias(tmp_path: Path) -> None:
    model = randomize(load(transformers.AutoModelForTokenClassification, FAMILIES / DENSE), "score")
    wanted = logits(model, PROMPT)
    with serving(str(save(model, tmp_path))) as url:
        check(pooled(url, input=PROMPT, use_activation=False), wanted, wanted - model.score.bias)
        assert "It serves: /pooling (tasks token_classify" in refusal(url, "/classify", input="a")


def test_a_head_from_two_tokens_scores_pairs_through_a_template(tmp_path: Path) -> None:
    model = load(transformers.AutoModelForCausalLM, FAMILIES / DENSE)
    folder = save(model, tmp_path)
    edit(folder / "config.json", architectures=["Qwen3ForSequenceClassification"], classifier_from_token=["n", "y"])
    template = "{% for m in messages %}{{ {'query': 'Q', 'document': 'D'}[m.role] }}: {{ m.content }}\n{% endfor %}A:"
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = tokenizer_of(folder)
    no, yes = tokenizer.convert_tokens_to_ids(["n", "y"])

    def margins(form: str) -> torch.Tensor:
        rows = torch.stack([logits(model, tokenizer.encode(form.format(QUERY, text)))[-1] for text in DOCUMENTS])
        return rows[:, yes] - rows[:, no]

    wanted = margins("Q: {}\nD: {}\nA:")
    with serving(str(folder)) as url:
        check(scores(url, use_activation=False), wanted, -wanted, margins("{}{}"))
        # Each letter is a token. Truncation leaves the template whole, and the two texts share the rest.
        short = tokenizer.encode("Q: qqq\nD: zzz\nA:")
        pair = {"queries": "q" * 50, "documents": "z" * 60, "use_activation": False}
        found = post(url, "/score", **pair, truncate_prompt_tokens=len(short))["data"][0]["score"]
        rows = [logits(model, ids)[-1] for ids in [short, tokenizer.encode("Q: " + "q" * 50)[: len(short)]]]
        check(found, *(row[yes] - row[no] for row in rows))


def list_modules(folder: Path, *names: str) -> None:
    paths = ["", *(f"{index}_{name}" for index, name in enumerate(names[1:], 1))]
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{name}"} for path, name in zip(paths, names, strict=True)
    ]
    write(folder / "modules.json", modules)
    write(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True})


def save_embedder(folder: Path) -> Any:
    """Like Qwen3-Embedding, it names a causal class, has bare tensor names, and ends each text with a token."""
    model = load(transformers.AutoModel, FAMILIES / DENSE)
    save(model, folder)
    edit(folder / "config.json", architectures=["Qwen3ForCausalLM"], matryoshka_dimensions=[8], pad_token_id=EOS)
    processor = json.loads((folder / "tokenizer.json").read_text())["post_processor"]
    processor["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
    processor["special_tokens"]["</s>"] = {"id": "</s>", "ids": [EOS], "tokens": ["</s>"]}
    edit(folder / "tokenizer.json", post_processor=processor)
    list_modules(folder, "Transformer", "Pooling", "Normalize")
    return model


def test_an_embedding_model_serves_the_openai_client(tmp_path: Path) -> None:
    model = save_embedder(tmp_path)
    tokenizer = tokenizer_of(tmp_path)

    def embed(texts: list[str], position: int = -1, **options: Any) -> torch.Tensor:
        return torch.stack([states(model, tokenizer.encode(text, **options))[position] for text in texts])

    wanted = embed(DOCUMENTS)
    with serving(str(tmp_path), "--served-model-name", "embedder") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

        def ask(**options: Any) -> list[list[float]]:
            reply = client.embeddings.create(model="embedder", input=DOCUMENTS, **options)
            return [entry.embedding for entry in reply.data]

        check(ask(), unit(wanted), wanted, unit(embed(DOCUMENTS, position=-2)))
        assert ask() == ask(encoding_format="float")
        check(ask(dimensions=8), unit(wanted[:, :8]), unit(wanted)[:, :8])
        truncated = unit(embed(DOCUMENTS, truncation=True, max_length=5))
        check(ask(extra_body={"truncate_prompt_tokens": 5}), truncated, unit(wanted))
        query = embed([QUERY])[0]
        check(scores(url), unit(wanted) @ unit(query), wanted @ query)
        assert "`matryoshka_dimensions`" in refusal(url, "/v1/embeddings", input="a", dimensions=9)
        assert "It serves: /v1/embeddings, /score" in refusal(url, "/v1/completions", prompt="a")


def test_what_sentence_transformers_would_compute_otherwise_is_refused(tmp_path: Path) -> None:
    save_embedder(tmp_path / "model")
    modules = json.loads((tmp_path / "model/modules.json").read_text())
    dense = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    prompted = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    cases = {
        "Dense": ("modules.json", [*modules[:2], dense]),
        "mean": ("1_Pooling/config.json", {"pooling_mode": "mean"}),
        "do_lower_case": ("sentence_bert_config.json", {"max_seq_length": 8, "do_lower_case": True}),
        "default_prompt_name": ("config_sentence_transformers.json", prompted),
    }
    for index, (culprit, (file, content)) in enumerate(cases.items()):
        folder = shutil.copytree(tmp_path / "model", tmp_path / str(index))
        write(folder / file, content)
        assert culprit in load_error(folder)


def test_modules_change_nothing_about_generating(tmp_path: Path) -> None:
    folder = shutil.copytree(FAMILIES / DENSE, tmp_path / "model")

    def observe() -> tuple[str, str, int]:
        with serving(str(folder)) as url:
            reply = post(url, "/v1/completions", prompt=PROMPT, max_tokens=4, seed=1)
            status = requests.post(f"{url}/v1/embeddings", json={"input": "a"}, timeout=60).status_code
        return reply["system_fingerprint"], reply["choices"][0]["text"], status

    fingerprint, text, status = observe()
    assert status == 400
    list_modules(folder, "Transformer", "Pooling")
    assert observe() == (fingerprint, text, 200)
    list_modules(folder, "Transformer", "Pooling", "Dense")
    assert observe() == (fingerprint, text, 400)
