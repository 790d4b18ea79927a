"""Small edits of the tiny checkpoints, of the kinds that published folders have."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "release"))

from checkpoints import FAMILIES, GONE, Variants, changed, read_tensors, tensor_file

RECORDING = FAMILIES.with_name("folders.json")
# The prompt is longer than every window, and its ids are in every vocabulary.
PROMPT = [1] + [4 + 37 * place % 250 for place in range(23)]
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER, SETTINGS, SPECIALS_MAP = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"


@dataclass(frozen=True)
class Folder:
    family: str
    # For each file: a dict of changed keys, the whole text or bytes, or GONE.
    files: dict[str, Any] = field(default_factory=dict)

    def write(self, scratch: Path) -> Path:
        nested = {name: content for name, content in self.files.items() if "/" in name}
        folder = Variants(scratch).folder(self.family, {name: self.files[name] for name in self.files.keys() - nested})
        for name, content in nested.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder


def configured(family: str, **config: object) -> Folder:
    return Folder(family, {CONFIG: config})


def weights(family: str, tensors: dict[str, Any]) -> bytes:
    return tensor_file(changed(read_tensors(family), tensors))


def storing(family: str, tensors: dict[str, Any], **config: object) -> Folder:
    return Folder(family, {WEIGHTS: weights(family, tensors), CONFIG: config})


def shards(family: str, first_also: dict[str, Any] | None = None) -> dict[str, Any]:
    """Two shards and their index. The second shard holds the final norm alone."""
    tensors = read_tensors(family)
    places = {name: SHARDS[name == NORM] for name in tensors}
    return {
        SHARDS[0]: weights(family, {NORM: GONE} | (first_also or {})),
        SHARDS[1]: tensor_file({NORM: tensors[NORM]}),
        INDEX: {"metadata": {}, "weight_map": places},
        WEIGHTS: GONE,
    }


def exact_f32(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
LLAMA, QWEN2, QWEN3 = Folder("llama3"), Folder("qwen2"), Folder("qwen3")
TABLE = read_tensors("llama3")[EMBEDDING]
VECTOR = np.linspace(0.5, 1.5, 32, dtype=np.float32)
OTHER_WEIGHTS = weights("llama3", {NORM: VECTOR})
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3_ROPE = json.loads((FAMILIES / "llama3" / CONFIG).read_bytes())["rope_scaling"]
# A fine-tune may train the rows of a few new tokens only. In bf16's bits, this is the last row times -8.
LAST_ROW_TRAINED = np.concatenate([TABLE[:-1], (TABLE[-1:] ^ 0x8000) + 0x180])

# Each folder, and then one that computes what a loader would if it missed the edit.
COMPUTED: dict[str, tuple[Folder, Folder]] = {
    "a tied flag over a trained head": (storing("llama3", {HEAD: TABLE[::-1]}), LLAMA),
    "a tied flag over a head that differs in its last row": (storing("llama3", {HEAD: LAST_ROW_TRAINED}), LLAMA),
    "a tied flag over a trained head in f32": (storing("llama3", {HEAD: exact_f32(TABLE[::-1])}), LLAMA),
    "a family that ties by default, over a trained head": (storing("smollm3", {HEAD: TABLE}), Folder("smollm3")),
    "a tied flag over a padded head": (
        configured("qwen3", tie_word_embeddings=True),
        storing("qwen3", {HEAD: GONE}, tie_word_embeddings=True),
    ),
    "a tied flag with only the head stored": (storing("llama3", {EMBEDDING: GONE, HEAD: TABLE[::-1]}), LLAMA),
    "rope_scaling beside rope_parameters": (configured("qwen3", rope_scaling=LINEAR, rope_theta=900.0), QWEN3),
    "yarn beside rope_parameters": (configured("qwen3", rope_scaling=LINEAR | {"rope_type": "yarn"}), QWEN3),
    # `rope_scaling` replaces all of `rope_parameters`, and so its theta too.
    "rope_scaling takes the outer theta": (
        configured("qwen3", rope_scaling=LINEAR),
        configured("qwen3", rope_parameters=LINEAR | {"rope_theta": 900.0}),
    ),
    "rope_scaling has its own theta": (
        configured("qwen3", rope_scaling=LINEAR | {"rope_theta": 50.0}),
        configured("qwen3", rope_scaling=LINEAR),
    ),
    "an empty rope_scaling leaves rope_parameters": (
        configured("qwen3", rope_scaling={}),
        configured("qwen3", rope_parameters=GONE),
    ),
    "an empty rope_parameters leaves rope_scaling": (
        configured("mistral", rope_parameters={}),
        configured("mistral", rope_scaling=None),
    ),
    "an outer original_max_position_embeddings": (configured("llama3", original_max_position_embeddings=200), LLAMA),
    "no original_max_position_embeddings": (
        configured("llama3", rope_scaling=changed(LLAMA3_ROPE, {"original_max_position_embeddings": GONE})),
        LLAMA,
    ),
    "llama has no window": (configured("mistral", model_type="llama"), Folder("mistral")),
    "qwen2 slides only when told to": (configured("qwen2", use_sliding_window=GONE), QWEN2),
    "olmo2's default theta and epsilon": (configured("olmo2", rope_theta=GONE), Folder("olmo2")),
    "smollm3's default theta": (configured("smollm3", rope_theta=GONE), configured("smollm3", rope_theta=1e4)),
}

# Each folder means just what the unedited one of its family does.
UNCHANGED: dict[str, Folder] = {
    "a tied head that is stored twice": storing("llama3", {HEAD: TABLE}),
    "a tied head that is stored again in f32": storing("llama3", {HEAD: exact_f32(TABLE)}),
    "stored rope tables": storing(
        "llama3", {f"model.{place}rotary_emb.inv_freq": VECTOR[:4] for place in ("", "layers.0.self_attn.")}
    ),
    "a vision tower": storing("llama3", {"vision_tower.embeddings.weight": VECTOR}),
    "copies in other formats": Folder(
        "llama3", dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "training_args.bin"], OTHER_WEIGHTS)
    ),
    "subfolders": Folder("llama3", {f"checkpoint-9/{WEIGHTS}": OTHER_WEIGHTS, "lora/adapter_config.json": "{}"}),
    "shards": Folder("llama3", shards("llama3")),
    "an index that names the single file": Folder(
        "llama3", {INDEX: {"metadata": {}, "weight_map": dict.fromkeys(read_tensors("llama3"), WEIGHTS)}}
    ),
    "a null rope_scaling beside rope_parameters": configured("qwen3", rope_scaling=None),
    "keys that only training reads": configured("llama3", attention_dropout=0.5, pretraining_tp=2, use_cache=False),
    "code that transformers doesn't run unasked": configured("llama3", auto_map={"AutoModelForCausalLM": "own.Model"}),
    "neutral generation settings": Folder(
        "llama3",
        {GENERATION: {"num_beams": 1, "typical_p": 1.0, "no_repeat_ngram_size": 0, "suppress_tokens": None}},
    ),
}

ADAPTER = tensor_file({"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": VECTOR[None]})

# What the refusal must name, the folder, and the same model without what lies unused.
UNUSED: dict[str, tuple[str, Folder, Folder]] = {
    "a bias of the head": ("lm_head.bias", storing("llama3", {"lm_head.bias": VECTOR}), LLAMA),
    "a value head": ("v_head.summary.weight", storing("llama3", {"v_head.summary.weight": VECTOR[None]}), LLAMA),
    "a norm of another family": (
        "model.layers.1.self_attn.q_norm.weight",
        storing("llama3", {"model.layers.1.self_attn.q_norm.weight": VECTOR[:8]}),
        LLAMA,
    ),
    "biases that the config turns off": (
        "_proj.bias",
        configured("llama3", attention_bias=False),
        storing("llama3", {name: GONE for name in read_tensors("llama3") if "bias" in name}, attention_bias=False),
    ),
    "a layer past the last": (
        "model.layers.2.",
        configured("llama3", num_hidden_layers=2),
        storing("llama3", {name: GONE for name in read_tensors("llama3") if ".2." in name}, num_hidden_layers=2),
    ),
    "a tensor in a shard that the index leaves out": (
        "score.weight",
        Folder("llama3", shards("llama3", {"score.weight": VECTOR[None]})),
        LLAMA,
    ),
    # The copy in the later shard wins, whatever the index says.
    "a tensor in two shards": (NORM, Folder("llama3", shards("llama3", {NORM: VECTOR})), LLAMA),
    # Saving in shards over an earlier save leaves this, and the single file wins.
    "shards beside the single file": (
        "-of-00002.safetensors",
        Folder("llama3", shards("llama3") | {WEIGHTS: OTHER_WEIGHTS}),
        Folder("llama3", {WEIGHTS: OTHER_WEIGHTS}),
    ),
    "a shard that the index doesn't name": (
        "model-00003-of-00003.safetensors",
        Folder("llama3", shards("llama3") | {"model-00003-of-00003.safetensors": OTHER_WEIGHTS}),
        LLAMA,
    ),
    "a second weights file": (
        "model.fp16.safetensors",
        Folder("llama3", {"model.fp16.safetensors": OTHER_WEIGHTS}),
        LLAMA,
    ),
    "an adapter": (
        "adapter_",
        Folder("llama3", {"adapter_config.json": {"peft_type": "LORA", "r": 1}, "adapter_model.safetensors": ADAPTER}),
        LLAMA,
    ),
    "an adapter in a pickle": (
        "adapter_",
        Folder("llama3", {"adapter_config.json": {"peft_type": "LORA", "r": 1}, "adapter_model.bin": b"pickle"}),
        LLAMA,
    ),
}


def tokenizer_file(family: str) -> dict[str, Any]:
    return json.loads((FAMILIES / family / TOKENIZER).read_bytes())


def token(content: str, **flags: bool) -> dict[str, Any]:
    unset = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word", "special"], False)
    return {"content": content} | unset | flags


def declaring(tokens: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Lists the tokens of tokenizer.json first, as transformers does when it saves."""
    known = {at: token(text, special=True) for at, text in enumerate(["<unk>", "<s>", "</s>", "<|eot|>"])}
    return {"added_tokens_decoder": known | tokens}


def roomy(settings: dict[str, Any], files: dict[str, Any] | None = None) -> Folder:
    """The head of qwen3 has spare rows, for ids from 267. This class takes tokenizer.json as it is."""
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    return Folder("qwen3", {SETTINGS: generic | settings} | (files or {}))


def like_llama2(model_type: str, **settings: object) -> Folder:
    """Files of that age put the first space in with a normalizer, so each piece between special tokens gets one."""
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    files = {
        TOKENIZER: {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None},
        SETTINGS: {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"} | settings,
        CONFIG: {"model_type": model_type},
    }
    return Folder("mistral", files)


CUTTING = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
PADDING = {"strategy": {"Fixed": 99}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
NAMING_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    "{{ image_token }}{{ pad_token }}{{ eos_token }}"
)
NAMING = {TEMPLATE: NAMING_TEMPLATE}
TEXTS = ["a cat <new> sat<other>on the<new>", " the  cat </s> a <|eot|>  the hat", "the Cat<NEW> ate  12, a cafe\u0301"]

# These give other ids than tokenizer.json does alone.
RETOKENIZED: dict[str, Folder] = {
    "a token of added_tokens_decoder": roomy(declaring({267: token("<new>")})),
    "a special token of added_tokens_decoder": roomy(declaring({267: token("<new>", special=True)})),
    "tokens that are listed out of order": roomy(declaring({268: token("<new>"), 267: token("<other>")})),
    "a token that strips spaces": roomy(declaring({267: token("<new>", lstrip=True, rstrip=True)})),
    "a token that is matched after the normalizer": roomy(
        declaring({267: token("<new>", normalized=True)}), {TOKENIZER: {"normalizer": {"type": "Lowercase"}}}
    ),
    "other flags for a token of tokenizer.json": roomy(declaring({3: token("<|eot|>", special=True, rstrip=True)})),
    "a piece of the vocabulary that is declared": roomy(
        declaring({tokenizer_file("qwen3")["model"]["vocab"]["the"]: token("the")})
    ),
    "tokens of added_tokens.json": roomy({}, {"added_tokens.json": {"<new>": 268, "<other>": 267}}),
    "a new pad_token": roomy({"pad_token": "<new>"}),
    "new named tokens, in transformers' order": roomy({"pad_token": "<new>", "unk_token": "<other>"}),
    "a token with a name of its own": roomy({"image_token": "<new>"}, NAMING),
    "additional_special_tokens": roomy({"additional_special_tokens": ["<other>", "<new>"]}),
    "a list of extra_special_tokens": roomy({"extra_special_tokens": ["<other>", "<new>"]}),
    "named extra_special_tokens": roomy({"extra_special_tokens": {"image_token": "<new>"}}, NAMING),
    "a new token of the special tokens' map": roomy({}, {SPECIALS_MAP: {"pad_token": {"content": "<new>"}}}),
    "a list in the special tokens' map": roomy({}, {SPECIALS_MAP: {"additional_special_tokens": ["<new>"]}}),
    "LlamaTokenizer": like_llama2("llama", legacy=False),
    "LlamaTokenizerFast without legacy": like_llama2("llama", tokenizer_class="LlamaTokenizerFast"),
    "LlamaTokenizer with legacy": like_llama2("llama", legacy=True),
    "LlamaTokenizer without a first space": like_llama2("llama", add_prefix_space=False),
    "GPT2Tokenizer with a first space": roomy(
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "unk_token": "<unk>"}
    ),
}

# These keep the ids of tokenizer.json, though a reader might think otherwise.
NOT_RETOKENIZED: dict[str, Folder] = {
    "add_bos_token and add_eos_token": roomy({"add_bos_token": False, "add_eos_token": True}),
    "add_bos_token without a post-processor": roomy({"add_bos_token": True}, {TOKENIZER: {"post_processor": None}}),
    "add_prefix_space for the generic class": roomy({"add_prefix_space": True}),
    "truncation and padding": roomy({}, {TOKENIZER: {"truncation": CUTTING, "padding": PADDING}}),
    "clean_up_tokenization_spaces": roomy({"clean_up_tokenization_spaces": True}),
    "older files beside added_tokens_decoder": roomy(
        declaring({}), {"added_tokens.json": {"<new>": 267}, SPECIALS_MAP: {"additional_special_tokens": ["<other>"]}}
    ),
    "LlamaTokenizer for mistral": like_llama2("mistral", legacy=False),
    "LlamaTokenizer over a byte-level file": roomy({"tokenizer_class": "LlamaTokenizerFast"}),
}

# The ids of plain texts stay, and the rendered chat is what is at stake.
TEMPLATED: dict[str, Folder] = {
    "the special tokens' map wins without added_tokens_decoder": roomy(
        {}, NAMING | {SPECIALS_MAP: {"eos_token": "<|eot|>", "pad_token": "<unk>"}}
    ),
    "the special tokens' map is unread beside added_tokens_decoder": roomy(
        declaring({}), NAMING | {SPECIALS_MAP: {"eos_token": "<|eot|>", "pad_token": "<unk>"}}
    ),
    "LlamaTokenizer's default names": Folder(
        "mistral",
        NAMING | {CONFIG: {"model_type": "llama"}, SETTINGS: '{"tokenizer_class": "LlamaTokenizer"}'},
    ),
    "the template's file wins": roomy({"chat_template": "other"}),
    "chat_template.json is for processors": roomy(
        {"chat_template": NAMING_TEMPLATE}, {TEMPLATE: GONE, "chat_template.json": {"chat_template": "other"}}
    ),
}

GENERATION_RULES = {
    "begin_suppress_tokens": [5],
    "bad_words_ids": [[5, 6]],
    "sequence_bias": [[[5], -9.0]],
    "no_repeat_ngram_size": 2,
    "forced_bos_token_id": 5,
    "min_new_tokens": 4,
    "min_length": 4,
    "num_beams": 2,
    "top_h": 0.4,
    "typical_p": 0.5,
}

# What the refusal must name, and the folder. No flag serves these.
REFUSED: dict[str, tuple[str, Folder]] = {
    "dynamic beside rope_parameters": ("dynamic", configured("qwen3", rope_scaling=LINEAR | {"rope_type": "dynamic"})),
    "rope_scaling that loses the theta": ("rope_theta", configured("qwen3", rope_scaling=LINEAR, rope_theta=GONE)),
    "a partial rotation beside rope_parameters": (
        "partial_rotary_factor",
        configured("qwen3", rope_scaling=LINEAR | {"partial_rotary_factor": 0.5}),
    ),
    "a rope type that only GGUF files have": (
        "divisors",
        configured("llama3", rope_scaling={"rope_type": "divisors", "divisors": [2.0]}),
    ),
    "a class with another head": (
        "ForQuestionAnswering",
        configured("qwen2", architectures=["Qwen2ForQuestionAnswering"]),
    ),
    "a classifier without its head": (
        "score.weight",
        configured("qwen2", architectures=["Qwen2ForSequenceClassification"]),
    ),
    "settings for single layers": (
        "per_layer_config",
        configured("llama3", per_layer_config={"1": {"rms_norm_eps": 0.5}}),
    ),
    "another config file": (
        "configuration_files",
        Folder(
            "qwen2",
            {
                CONFIG: {"configuration_files": ["config.4.0.0.json"]},
                "config.4.0.0.json": json.loads((FAMILIES / "qwen2" / CONFIG).read_bytes()) | {"rope_theta": 9.0},
            },
        ),
    ),
    "another weights file": (
        "transformers_weights",
        Folder("llama3", {CONFIG: {"transformers_weights": "new.safetensors"}, "new.safetensors": OTHER_WEIGHTS}),
    ),
    "another tokenizer file": (
        "fast_tokenizer_files",
        roomy(
            {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]},
            {"tokenizer.4.0.0.json": tokenizer_file("qwen3") | {"post_processor": None}},
        ),
    ),
    # transformers takes null for false, and attends both ways.
    "a null is_causal": ("is_causal", configured("llama3", is_causal=None)),
    "a tied flag over a head of another shape": (HEAD, storing("llama3", {HEAD: TABLE[:-1]})),
    # transformers gives these the next free id, which isn't the one that was trained.
    "a declared token after a gap": ("<new>", roomy(declaring({270: token("<new>")}))),
    "a declared token whose id is taken": ("<new>", roomy(declaring({3: token("<new>", special=True)}))),
    "split_special_tokens": ("split_special_tokens", roomy({"split_special_tokens": True})),
    "merges that are dropped at random": (
        "dropout",
        roomy({}, {TOKENIZER: {"model": tokenizer_file("qwen3")["model"] | {"dropout": 0.5}}}),
    ),
} | {key: (key, Folder("llama3", {GENERATION: {key: value}})) for key, value in GENERATION_RULES.items()}
