//! The pre-tokenizers of byte-level BPE, which split text into words. A GGUF file stores only a pre-tokenizer's name.

use serde_json::{Value, json};

const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const BEFORE_WORD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq)]
pub enum Splitter {
    Gpt2,
    SmolLm,
    Llama3,
    /// GPT-4's pre-tokenizer, also used by OLMo, Phi-4 and Granite 4. It splits like Llama 3's, but without
    /// `ignore_merges`.
    Gpt4,
    Qwen2,
    Qwen35,
    Gpt4o,
    Tekken,
}

/// The splitter for each supported value of `tokenizer.ggml.pre`.
pub const SPLITTERS: [(&str, Splitter); 15] = [
    ("gpt-2", Splitter::Gpt2),
    ("olmo", Splitter::Gpt2),
    ("smollm", Splitter::SmolLm),
    ("refact", Splitter::SmolLm),
    ("starcoder", Splitter::SmolLm),
    ("llama-bpe", Splitter::Llama3),
    ("llama3", Splitter::Llama3),
    ("llama-v3", Splitter::Llama3),
    ("smaug-bpe", Splitter::Llama3),
    ("dbrx", Splitter::Gpt4),
    ("qwen2", Splitter::Qwen2),
    ("deepseek-r1-qwen", Splitter::Qwen2),
    ("qwen35", Splitter::Qwen35),
    ("gpt-4o", Splitter::Gpt4o),
    ("tekken", Splitter::Tekken),
];

impl Splitter {
    pub fn steps(self) -> Value {
        let by_letters = |marks: &str, digits: &str| {
            let letters = if marks.is_empty() { r"\p{L}".to_owned() } else { format!(r"[\p{{L}}{marks}]") };
            format!(r"{CONTRACTION}|{BEFORE_WORD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{SPACES}")
        };
        let by_case = |ending: &str, digits: &str| {
            let words = format!("{BEFORE_WORD}{UPPER}*{LOWER}+{ending}|{BEFORE_WORD}{UPPER}+{LOWER}*{ending}");
            format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")
        };
        let pattern = match self {
            Self::Gpt2 => return json!([byte_level(true)]),
            Self::SmolLm => return json!([{"type": "Digits", "individual_digits": true}, byte_level(true)]),
            Self::Llama3 | Self::Gpt4 => by_letters("", r"\p{N}{1,3}"),
            Self::Qwen2 => by_letters("", r"\p{N}"),
            Self::Qwen35 => by_letters(r"\p{M}", r"\p{N}"),
            Self::Gpt4o => by_case(&format!("{CONTRACTION}?"), r"\p{N}{1,3}"),
            Self::Tekken => by_case("", r"\p{N}"),
        };
        split_by_pattern(&pattern)
    }

    pub fn composes_letters(self) -> bool {
        matches!(self, Self::Qwen2 | Self::Qwen35)
    }

    /// Returns BPE's `ignore_merges`: whether a word that is in the vocabulary becomes that token without any merging.
    pub fn takes_whole_words(self) -> bool {
        matches!(self, Self::Llama3 | Self::Gpt4o | Self::Tekken)
    }
}

/// Returns the steps of a byte-level pre-tokenizer whose words are the matches of `pattern`.
pub fn split_by_pattern(pattern: &str) -> Value {
    let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    json!([split, byte_level(false)])
}

pub fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex})
}
