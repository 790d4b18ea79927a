//! A byte-level tokenizer: ids 0 to 255 are bytes, then come a few pairs of bytes, two special tokens and the
//! two markers of reasoning.

use serde_json::{Map, Value, json};

const PAIRS: [[u8; 2]; 5] = [*b" w", [0xe2, 0x82], [0xac, b'k'], *b"xS", *b"Py"];
pub const END_ID: u32 = 256 + PAIRS.len() as u32 + 1;
pub const THINKING_IDS: [u32; 2] = [END_ID + 1, END_ID + 2];
pub const VOCABULARY: usize = END_ID as usize + 3;

const TEMPLATE: &str = "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\
    {% endfor %}{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}";

pub fn byte_ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

pub fn token_id(bytes: &[u8]) -> u32 {
    match bytes {
        [byte] => (*byte).into(),
        pair => 256 + PAIRS.iter().position(|known| known == pair).unwrap() as u32,
    }
}

fn spelled(bytes: &[u8]) -> String {
    let letter = |&byte: &u8| match u32::from(byte) {
        code @ 0..=32 => code + 256,
        code @ 127..=160 => code + 162,
        173 => 323,
        code => code,
    };
    bytes.iter().map(|byte| char::from_u32(letter(byte)).unwrap()).collect()
}

pub fn tokenizer_json() -> Value {
    let tokens = (0..=255).map(|byte| spelled(&[byte])).chain(PAIRS.map(|pair| spelled(&pair)));
    let vocab: Map<String, Value> = tokens.enumerate().map(|(id, token)| (token, id.into())).collect();
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let added = |(id, content)| {
        json!({"id": id, "content": content, "special": id <= END_ID, "single_word": false, "lstrip": false,
               "rstrip": false, "normalized": false})
    };
    json!({
        "version": "1.0",
        "added_tokens": (END_ID - 1..).zip(["<|start|>", "<|end|>", "<think>", "</think>"]).map(added).collect::<Value>(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": PAIRS.map(|pair| pair.map(|byte| spelled(&[byte])))},
    })
}

pub fn tokenizer_config() -> Value {
    json!({"eos_token": "<|end|>", "chat_template": TEMPLATE})
}

/// Makes the ids from `first` on stand for these bytes, so that a short script can say anything.
pub fn respelled_tokenizer(first: u32, tokens: &[&[u8]]) -> Value {
    let mut json = tokenizer_json();
    let vocab = json["model"]["vocab"].as_object_mut().unwrap();
    for (id, bytes) in (first..).zip(tokens) {
        vocab.retain(|_, known| *known != id);
        vocab.insert(spelled(bytes), id.into());
    }
    json
}
