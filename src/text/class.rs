//! Finds the tokenizer class that transformers' `AutoTokenizer` would pick, and applies that class's overrides of the
//! pipeline steps (normalizer, pre-tokenizer and decoder).

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::normalizers::NFC;
use tokenizers::{DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer};

/// For these model types, transformers takes `tokenizer.json` as it is, whichever class the folder names.
const GENERIC_MODELS: [&str; 10] =
    ["granite", "granitemoe", "ministral", "ministral3", "mistral", "mistral3", "mixtral", "olmo2", "olmo3", "phi3"];
/// These model types get Qwen's class, whichever class the folder names.
const ALWAYS_QWEN_MODELS: [&str; 4] = ["qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"];
const SENTENCEPIECE_TOKENS: [(&str, &str); 3] = [("unk_token", "<unk>"), ("bos_token", "<s>"), ("eos_token", "</s>")];

#[derive(Clone, Copy)]
pub enum Class {
    /// `tokenizer.json` is used as it is. This covers Gemma's class, whose steps equal those in Gemma's files.
    Generic,
    /// The classes of GPT-2 and Qwen. We keep the pre-tokenizer splits of `tokenizer.json`, which the model was trained
    /// with, although transformers 5 replaces them.
    ByteLevel,
    /// GPT-2's class for GPT-2 itself, whose files leave its special tokens to the class.
    Gpt2,
    GptNeoX,
    Llama,
    /// A tokenizer from `tekken.json`, which usually has no other file beside it.
    Tekken,
}

impl Class {
    /// `settings` are the contents of `tokenizer_config.json`, and `config` those of `config.json`.
    pub fn find(settings: &Map<String, Value>, config: &Value) -> Self {
        let model_type = config["model_type"].as_str().unwrap_or_default();
        let named = settings.get("tokenizer_class").and_then(Value::as_str).or(config["tokenizer_class"].as_str());
        // Without `trust_remote_code`, transformers doesn't run a folder's code, but it does use the class that it
        // names.
        let has_own_code =
            settings.get("auto_map").is_some_and(|map| map.is_array() || !map["AutoTokenizer"].is_null());
        match named.map(|name| name.trim_end_matches("Fast")) {
            _ if !has_own_code && GENERIC_MODELS.contains(&model_type) => Self::Generic,
            _ if !has_own_code && ALWAYS_QWEN_MODELS.contains(&model_type) => Self::ByteLevel,
            None | Some("GPT2Tokenizer") if model_type == "gpt2" => Self::Gpt2,
            None | Some("GPTNeoXTokenizer") if model_type == "gpt_neox" => Self::GptNeoX,
            Some("GPT2Tokenizer" | "Qwen2Tokenizer" | "Qwen3_5Tokenizer") => Self::ByteLevel,
            Some("LlamaTokenizer") => Self::Llama,
            None if model_type.starts_with("qwen") => Self::ByteLevel,
            _ => Self::Generic,
        }
    }

    /// Replaces the steps of `tokenizer.json` that the class overrides in transformers, and adds the class's default
    /// special tokens to `settings`. Returns a description of the new steps, which is empty if nothing changed.
    pub fn apply(self, tokenizer: &mut Tokenizer, settings: &mut Map<String, Value>) -> tokenizers::Result<String> {
        let prefix_space = settings.get("add_prefix_space").and_then(Value::as_bool);
        let is_legacy = settings.get("legacy").and_then(Value::as_bool) == Some(true);
        let before = steps(tokenizer);
        match self {
            Self::ByteLevel => set_prefix_space(tokenizer, prefix_space == Some(true))?,
            Self::Gpt2 | Self::GptNeoX => {
                set_prefix_space(tokenizer, prefix_space == Some(true))?;
                for name in ["unk_token", "bos_token", "eos_token"] {
                    settings.entry(name).or_insert("<|endoftext|>".into());
                }
                if matches!(self, Self::GptNeoX) {
                    settings.entry("pad_token").or_insert("<|padding|>".into());
                    tokenizer.with_normalizer(Some(NFC))?;
                    // This class never adds tokens around a text, whatever the files say.
                    tokenizer.with_post_processor(None::<PostProcessorWrapper>);
                    return Ok(json!([steps(tokenizer), "no post-processor"]).to_string());
                }
            }
            // Some checkpoints name this class for Llama 3's byte-level tokenizer. transformers then uses the file as
            // it is.
            Self::Llama if !before.to_string().contains(r#""ByteLevel""#) => {
                set_llama_steps(tokenizer, prefix_space != Some(false), is_legacy)?;
                for (name, text) in SENTENCEPIECE_TOKENS {
                    settings.entry(name).or_insert(text.into());
                }
            }
            Self::Tekken => {
                for (name, text) in SENTENCEPIECE_TOKENS.into_iter().chain([("pad_token", "<pad>")]) {
                    settings.entry(name).or_insert(text.into());
                }
            }
            Self::Generic | Self::Llama => {}
        }
        let after = steps(tokenizer);
        Ok(if after == before { String::new() } else { after.to_string() })
    }
}

fn steps(tokenizer: &Tokenizer) -> Value {
    json!([tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()])
}

fn set_prefix_space(tokenizer: &mut Tokenizer, adds_space: bool) -> tokenizers::Result<()> {
    let mut splitter = json!(tokenizer.get_pre_tokenizer());
    let last = if splitter["type"] == "Sequence" {
        splitter["pretokenizers"].as_array_mut().and_then(|all| all.last_mut())
    } else {
        Some(&mut splitter)
    };
    let Some(byte_level) = last.filter(|last| last["type"] == "ByteLevel") else {
        return if adds_space { Err("`add_prefix_space` needs a byte-level tokenizer".into()) } else { Ok(()) };
    };
    if byte_level["add_prefix_space"] != adds_space {
        byte_level["add_prefix_space"] = adds_space.into();
        tokenizer.with_pre_tokenizer(Some(PreTokenizerWrapper::deserialize(splitter)?));
    }
    Ok(())
}

fn set_llama_steps(tokenizer: &mut Tokenizer, adds_space: bool, is_legacy: bool) -> tokenizers::Result<()> {
    let scheme = match (adds_space, is_legacy) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    };
    let splitter = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if adds_space {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(PreTokenizerWrapper::deserialize(splitter)?));
    tokenizer.with_decoder(Some(DecoderWrapper::deserialize(json!({"type": "Sequence", "decoders": decoders}))?));
    Ok(())
}
