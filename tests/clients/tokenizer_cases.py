"""The tokenizer settings of published models, over small vocabularies, as folders and as GGUF files."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from folder_cases import CONFIG, FAMILIES, SETTINGS, TEMPLATE, TOKENIZER, WEIGHTS, Folder, read_tensors, token, weights
from tokenizers.pre_tokenizers import ByteLevel

Json = dict[str, Any]

RECORDING = FAMILIES.with_name("tokenizers.json")
# Every vocabulary has this control token, and no template writes it.
SPARE = "<|spare|>"
PLAIN_TEXTS = [
    "",
    "The cat",
    " The  cat ",
    "\nIt'S   12345.67 isn't\n\n\tit?\r\n/a",
    "camelCase ÉTÉ 你好 🙂 कि",
]
MESSAGES = [
    {"role": "user", "content": "The cat"},
    {"role": "assistant", "content": " a  hat\n"},
    # C doesn't count an ideographic space as white space, and Unicode does.
    {"role": "user", "content": " \u3000 12 cats"},
]
TYPED_MESSAGES = [*MESSAGES[:2], {"role": "user", "content": f"\u3000{SPARE} a {SPARE}\n hat{SPARE}"}]
# No merge leads to this word, so only a tokenizer that looks whole words up first gives its id.
WHOLE_WORD = "zebra"
DECOMPOSED = "cafe\u0301"

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT4 = CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN2 = GPT4.replace("{1,3}", "")
QWEN3_5 = CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES
UPPER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
AFTER_WORDS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
GPT4O = rf"{UPPER}*{LOWER}+{CONTRACTION}?|{UPPER}+{LOWER}*{CONTRACTION}?|\p{{N}}{{1,3}}" + AFTER_WORDS
TEKKEN = rf"{UPPER}*{LOWER}+|{UPPER}+{LOWER}*|\p{{N}}" + AFTER_WORDS

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
JOIN_PIECES = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
PIECE_DECODER = {
    "type": "Sequence",
    "decoders": [*JOIN_PIECES, {"type": "Strip", "content": " ", "start": 1, "stop": 0}],
}

# These are the steps of a tokenizer.json.
GPT2_STEPS = {"pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL}
SPACE_BEFORE_EACH_PART = {
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]},
    "decoder": PIECE_DECODER,
}
SPACE_BEFORE_THE_TEXT = {
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    "decoder": PIECE_DECODER,
}
GEMMA_STEPS = {
    "normalizer": MARK_SPACES,
    "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
    "decoder": {"type": "Sequence", "decoders": JOIN_PIECES},
}


def splitting(pattern: str, normalizer: str | None = None) -> Json:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {
        "normalizer": normalizer and {"type": normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]},
        "decoder": BYTE_LEVEL,
    }


def special(*texts: str, **flags: bool) -> list[Json]:
    return [token(text, special=True, **flags) for text in texts]


@dataclass(frozen=True)
class Format:
    """A family's added tokens, and what its template writes around the messages."""

    added: list[Json]
    start: str
    user: tuple[str, str]
    assistant: tuple[str, str]
    names: dict[str, str]

    def template(self) -> str:
        around = json.dumps({"user": self.user, "assistant": self.assistant})
        turn = "{{ around[message.role][0] + message.content + around[message.role][1] }}"
        turns = "{% for message in messages %}" + turn + "{% endfor %}"
        return self.start + "{% set around = " + around + " %}" + turns + "{{ around.assistant[0] }}"

    def render(self, messages: list[Json]) -> str:
        turns = (message["content"].join(getattr(self, message["role"])) for message in messages)
        return self.start + "".join(turns) + self.assistant[0]

    def texts(self) -> list[str]:
        """Returns the plain texts, and then some with this family's tokens in them."""
        tokens = [added["content"] for added in self.added]
        return [*PLAIN_TEXTS, *(gap.join(tokens) + gap for gap in ("a", " a ", "\n\x0b\xa0 "))]

    def without_spare(self) -> "Format":
        """Renames the spare token. An oracle then reads its text as text, as the server does in a message."""
        renamed = [added | {"content": added["content"].replace(SPARE, "<|other|>")} for added in self.added]
        return replace(self, added=renamed)


LLAMA2_NAMES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
MISTRAL = Format(special("<unk>", "<s>", "</s>", SPARE), "<s>", (" [INST] ", " [/INST]"), (" ", "</s>"), LLAMA2_NAMES)
MISTRAL3 = replace(MISTRAL, added=MISTRAL.added + special("[INST]", "[/INST]"), user=("[INST] ", "[/INST]"))
PHI3 = Format(
    [
        *special("<unk>", "<s>"),
        token("</s>", rstrip=True),
        *special("<|endoftext|>"),
        *special("<|assistant|>", "<|end|>", "<|user|>", SPARE, rstrip=True),
    ],
    "",
    ("<|user|>\n", "<|end|>\n"),
    ("<|assistant|>\n", "<|end|>\n"),
    LLAMA2_NAMES | {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
)
PHI4_MINI = Format(
    special("<|endoftext|>") + special("<|assistant|>", "<|end|>", "<|user|>", SPARE, rstrip=True),
    "",
    ("<|user|>", "<|end|>"),
    ("<|assistant|>", "<|end|>"),
    dict.fromkeys(LLAMA2_NAMES, "<|endoftext|>"),
)
PHI4 = Format(
    special("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|im_sep|>", SPARE, lstrip=True, rstrip=True),
    "",
    ("<|im_start|>user<|im_sep|>", "<|im_end|>"),
    ("<|im_start|>assistant<|im_sep|>", "<|im_end|>"),
    {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"},
)
CHATML = Format(
    [*special("<|endoftext|>", "<|im_start|>", "<|im_end|>", SPARE), token("<tool_call>")],
    "",
    ("<|im_start|>user\n", "<|im_end|>\n"),
    ("<|im_start|>assistant\n", "<|im_end|>\n"),
    {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"},
)
LLAMA3 = Format(
    special("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", SPARE),
    "<|begin_of_text|>",
    ("<|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|>"),
    ("<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
    {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
)
OLMO = Format(
    special("<|endoftext|>", SPARE),
    "<|endoftext|>",
    ("<|user|>\n", "\n"),
    ("<|assistant|>\n", "<|endoftext|>\n"),
    dict.fromkeys(LLAMA2_NAMES, "<|endoftext|>"),
)
GRANITE = Format(
    special("<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", SPARE),
    "",
    ("<|start_of_role|>user<|end_of_role|>", "<|end_of_text|>\n"),
    ("<|start_of_role|>assistant<|end_of_role|>", "<|end_of_text|>\n"),
    dict.fromkeys(LLAMA2_NAMES, "<|end_of_text|>"),
)
GEMMA_NAMES = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk", "mask")}
GEMMA3 = Format(
    [*special(*GEMMA_NAMES.values(), "<start_of_turn>", "<end_of_turn>", SPARE), token("\n"), token("\n\n")],
    "<bos>",
    ("<start_of_turn>user\n", "<end_of_turn>\n"),
    ("<start_of_turn>model\n", "<end_of_turn>\n"),
    GEMMA_NAMES,
)
GEMMA4 = Format(
    special(*GEMMA_NAMES.values(), "<|turn>", "<turn|>", SPARE),
    "<bos>",
    ("<|turn>user\n", "<turn|>\n"),
    ("<|turn>model\n", "<turn|>\n"),
    GEMMA_NAMES,
)
HARMONY = Format(
    special("<|startoftext|>", "<|return|>", "<|channel|>", "<|start|>", "<|end|>", "<|message|>", SPARE),
    "",
    ("<|start|>user<|message|>", "<|end|>"),
    ("<|start|>assistant<|channel|>final<|message|>", "<|end|>"),
    {"bos_token": "<|startoftext|>", "eos_token": "<|return|>"},
)


def vocabulary(form: Format, is_byte_level: bool) -> tuple[list[str], list[list[str]]]:
    """Returns the tokens and the merges. Any two neighbours in a sample merge, so that a missing split changes ids."""
    samples = [*PLAIN_TEXTS, *(message["content"] for message in TYPED_MESSAGES), DECOMPOSED, " a", "  "]
    if is_byte_level:
        spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        spelled = [word for sample in samples for word, _ in spell(sample)]
        letters = sorted(ByteLevel.alphabet())
    else:
        spelled = [line.replace(" ", "▁") for sample in samples for line in sample.splitlines()]
        letters = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(set("".join(spelled) + WHOLE_WORD))
    pairs = sorted({word[at : at + 2] for word in spelled for at in range(len(word) - 1)})
    tokens = [added["content"] for added in form.added] + letters + pairs + [WHOLE_WORD]
    return tokens, [list(pair) for pair in pairs]


def is_by_token(name: str) -> bool:
    """Returns true for a tensor that has a row for each token."""
    return any(stem in name for stem in ("embed_tokens", "lm_head", "token_embd")) or name == "output.weight"


@dataclass(frozen=True)
class FolderCase:
    family: str
    form: Format
    steps: Json
    settings: Json
    adds_start: bool = False
    takes_whole_words: bool = False
    config: Json = field(default_factory=dict)
    # These added tokens come after the embedding's last row.
    without_rows: tuple[str, ...] = ()

    def tokenizer(self) -> Json:
        is_byte_level = self.steps["decoder"] == BYTE_LEVEL
        tokens, merges = vocabulary(self.form, is_byte_level)
        ids = {text: at for at, text in enumerate(tokens)}
        added = [entry | {"id": ids[entry["content"]]} for entry in self.form.added]
        added += [entry | {"id": at} for at, entry in enumerate(special(*self.without_rows), len(tokens))]
        model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": not is_byte_level}
        file = {"added_tokens": added, "model": model | {"ignore_merges": self.takes_whole_words}} | self.steps
        if self.adds_start:
            start = self.form.names["bos_token"]
            parts = [{"SpecialToken": {"id": start, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
            file["post_processor"] = {
                "type": "TemplateProcessing",
                "single": parts,
                "pair": [*parts, {"Sequence": {"id": "B", "type_id": 1}}],
                "special_tokens": {start: {"id": start, "ids": [ids[start]], "tokens": [start]}},
            }
        return file

    def write(self, scratch: Path) -> Path:
        tokenizer = self.tokenizer()
        rows = len(tokenizer["model"]["vocab"])
        tensors = {
            name: np.resize(values, (rows, values.shape[1]))
            for name, values in read_tensors(self.family).items()
            if is_by_token(name)
        }
        config = json.loads((FAMILIES / self.family / CONFIG).read_bytes()) | self.config
        sizes = config.get("text_config", config)
        sizes |= {key: rows for key in sizes if key.startswith("vocab_size")}
        declared = {entry["id"]: {key: entry[key] for key in token("")} for entry in tokenizer["added_tokens"]}
        files = {
            CONFIG: config,
            WEIGHTS: weights(self.family, tensors),
            TOKENIZER: json.dumps(tokenizer),
            SETTINGS: json.dumps({"added_tokens_decoder": declared} | self.form.names | self.settings),
            TEMPLATE: self.form.template(),
        }
        return Folder(self.family, files).write(scratch)


@dataclass(frozen=True)
class GgufCase:
    # This file of tests/fixtures/gguf or tests/release/gguf gives the weights.
    model: str
    form: Format
    # These keys are under `tokenizer.ggml`.
    settings: Json
    name: str = "Model"
    # The converter gave these control tokens the type of a normal one.
    mistyped: tuple[str, ...] = ()

    def add_tokenizer(self, writer: gguf.GGUFWriter) -> int:
        """Returns the number of tokens."""
        tokens, merges = vocabulary(self.form, self.settings["model"] == "gpt2")
        kinds = {text: gguf.TokenType.BYTE for text in tokens if text.startswith("<0x")}
        for added in self.form.added:
            if added["content"] not in self.mistyped:
                kinds[added["content"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        writer.add_token_list(tokens)
        writer.add_token_types([kinds.get(text, gguf.TokenType.NORMAL) for text in tokens])
        if self.settings["model"] == "llama":
            writer.add_token_scores([-float(at) for at in range(len(tokens))])
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_bos_token_id(tokens.index(self.form.names["bos_token"]))
        writer.add_eos_token_id(tokens.index(self.form.names["eos_token"]))
        writer.add_chat_template(self.form.template())
        for key, value in self.settings.items():
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
        return len(tokens)

    def write(self, path: Path) -> Path:
        reader = gguf.GGUFReader(next(FAMILIES.parents[1].glob(f"*/gguf/{self.model}.gguf")))
        writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
        writer.add_name(self.name)
        for key, value in reader.fields.items():
            if not key.startswith(("GGUF.", "general.", "tokenizer.")):
                writer.add_key_value(key, value.contents(), *value.types[:2])
        rows = self.add_tokenizer(writer)
        for tensor in reader.tensors:
            data = np.resize(tensor.data, (rows, tensor.data.shape[1])) if is_by_token(tensor.name) else tensor.data
            writer.add_tensor(tensor.name, np.array(data), raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


LLAMA_CLASS = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
GPT2_CLASS = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False}
QWEN2_CLASS = {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": False}
GEMMA_CLASS = {"tokenizer_class": "GemmaTokenizer"}
GENERIC_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
LEGACY = LLAMA_CLASS | {"legacy": True}
FIRST_SPACE = {"add_prefix_space": True}
OWN_CODE = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}

FOLDERS = {
    "Llama 2": FolderCase("llama3", MISTRAL, SPACE_BEFORE_EACH_PART, LLAMA_CLASS, adds_start=True),
    "Llama 3": FolderCase("llama3", LLAMA3, splitting(GPT4), GENERIC_CLASS, adds_start=True, takes_whole_words=True),
    "SmolLM3": FolderCase("smollm3", CHATML, splitting(GPT4), GENERIC_CLASS, takes_whole_words=True),
    "Mistral 7B v0.1": FolderCase("mistral", MISTRAL, SPACE_BEFORE_EACH_PART, LEGACY, adds_start=True),
    "Mistral 7B v0.3": FolderCase("mistral", MISTRAL3, SPACE_BEFORE_THE_TEXT, LLAMA_CLASS, adds_start=True),
    "Mistral NeMo": FolderCase(
        "mistral", MISTRAL3, splitting(TEKKEN), GENERIC_CLASS, adds_start=True, takes_whole_words=True
    ),
    "Mixtral as first published": FolderCase("mixtral", MISTRAL, SPACE_BEFORE_EACH_PART, LEGACY, adds_start=True),
    "Mixtral with Metaspace": FolderCase("mixtral", MISTRAL, SPACE_BEFORE_THE_TEXT, LLAMA_CLASS, adds_start=True),
    "Mixtral with Metaspace and legacy": FolderCase(
        "mixtral", MISTRAL3, SPACE_BEFORE_THE_TEXT, LEGACY, adds_start=True
    ),
    "Phi-3": FolderCase("phi3", PHI3, SPACE_BEFORE_EACH_PART, LLAMA_CLASS),
    "Phi-4": FolderCase("phi3", PHI4, splitting(GPT4), GPT2_CLASS),
    "Phi-4-mini": FolderCase("phi3", PHI4_MINI, splitting(GPT4O), GPT2_CLASS),
    "Qwen2": FolderCase("qwen2", CHATML, splitting(QWEN2, "NFC"), QWEN2_CLASS),
    "DeepSeek-R1-Distill-Qwen": FolderCase("qwen2", CHATML, splitting(QWEN2, "NFC"), LEGACY, adds_start=True),
    "Qwen3": FolderCase("qwen3", CHATML, splitting(QWEN2, "NFC"), QWEN2_CLASS),
    "Qwen3-MoE": FolderCase("qwen3_moe", CHATML, splitting(QWEN2, "NFC"), QWEN2_CLASS),
    "Qwen3.5": FolderCase("qwen3_5_moe-multimodal", CHATML, splitting(QWEN3_5, "NFC"), QWEN2_CLASS),
    "OLMo 2": FolderCase("olmo2", OLMO, splitting(GPT4), GPT2_CLASS),
    "OLMo 3": FolderCase("olmo3", CHATML, splitting(GPT4), GPT2_CLASS),
    "Granite 3": FolderCase("granitemoe", GRANITE, GPT2_STEPS, GPT2_CLASS),
    "Granite 4": FolderCase("granite", GRANITE, splitting(GPT4), GPT2_CLASS),
    "Gemma 3": FolderCase("gemma3", GEMMA3, GEMMA_STEPS, GEMMA_CLASS, adds_start=True),
    "Gemma 4": FolderCase("gemma4", GEMMA4, GEMMA_STEPS, GEMMA_CLASS),
    "gpt-oss": FolderCase("gpt_oss", HARMONY, splitting(GPT4O), GENERIC_CLASS, takes_whole_words=True),
    # The rest are the other ways in which AutoTokenizer finds a class.
    "LlamaTokenizer for granite": FolderCase("granite", MISTRAL, SPACE_BEFORE_EACH_PART, LLAMA_CLASS),
    "a first space for olmo3": FolderCase("olmo3", CHATML, GPT2_STEPS, GPT2_CLASS | FIRST_SPACE),
    "a first space for qwen3's own class": FolderCase("qwen3", CHATML, splitting(QWEN2, "NFC"), FIRST_SPACE),
    "a first space that only the file has": FolderCase(
        "llama3", CHATML, GPT2_STEPS | {"pre_tokenizer": BYTE_LEVEL | FIRST_SPACE}, GPT2_CLASS
    ),
    "a class in config.json": FolderCase(
        "llama3", MISTRAL, SPACE_BEFORE_EACH_PART, {}, config={"tokenizer_class": "LlamaTokenizer"}
    ),
    "a class beside code that isn't run": FolderCase(
        "mistral", MISTRAL, SPACE_BEFORE_EACH_PART, LLAMA_CLASS | OWN_CODE
    ),
}

PIECES = {"model": "llama", "pre": "default", "add_bos_token": True}


def byte_level(pre: str, **settings: bool) -> Json:
    return {"model": "gpt2", "pre": pre} | settings


GGUFS = {
    "Llama 3": GgufCase("llama-rope-freqs", LLAMA3, byte_level("llama-bpe")),
    "SmolLM2": GgufCase("llama-rope-freqs", CHATML, byte_level("smollm", add_bos_token=False)),
    "SmolLM3": GgufCase("smollm3", CHATML, byte_level("smaug-bpe")),
    "Mixtral 8x7B": GgufCase("mixtral", MISTRAL, PIECES),
    "Mixtral 8x22B and Mistral 7B v0.3": GgufCase("mixtral", MISTRAL3, PIECES | {"add_space_prefix": True}),
    "Mistral NeMo": GgufCase("llama-window", MISTRAL3, byte_level("tekken", add_space_prefix=False)),
    "Phi-3": GgufCase("phi3", PHI3, PIECES, name="Phi3"),
    "Phi-3.5": GgufCase("phi3", PHI3, PIECES | {"add_bos_token": False}, name="microsoft_Phi-3.5-mini-instruct"),
    "Phi-3 under another name": GgufCase("phi3", PHI3, PIECES),
    "Phi-4": GgufCase("phi3", PHI4, byte_level("dbrx"), name="Phi 4"),
    "Phi-4-mini": GgufCase("phi3", PHI4_MINI, byte_level("gpt-4o", add_bos_token=False), name="Phi 4 Mini Instruct"),
    "Qwen3": GgufCase("qwen3", CHATML, byte_level("qwen2", add_bos_token=False)),
    "Qwen3.5": GgufCase("qwen3_5", CHATML, byte_level("qwen35")),
    "OLMo 3": GgufCase("olmo3", CHATML, byte_level("dbrx")),
    "Granite 3": GgufCase("granitemoe", GRANITE, byte_level("refact", add_bos_token=False)),
    "Gemma 3": GgufCase("gemma3-six-layers", GEMMA3, PIECES | {"add_space_prefix": False}),
    "Gemma 4": GgufCase("gemma4", GEMMA4, {"model": "gemma4", "add_space_prefix": False, "add_bos_token": True}),
    "Gemma 4 as first converted": GgufCase(
        "gemma4", GEMMA4, {"model": "gemma4", "add_space_prefix": False, "add_bos_token": False}
    ),
    "gpt-oss": GgufCase("gpt_oss-mxfp4", HARMONY, byte_level("gpt-4o")),
    "an end token of the normal type": GgufCase("mixtral", CHATML, PIECES, mistyped=("<|im_end|>",)),
}
