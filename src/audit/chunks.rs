//! Joins a stream's chunks into one reply, since where they were cut depends on the run.

use serde_json::{Map, Value};

/// Each chunk has a further part of these texts. Any other text is whole.
const GROWING_TEXTS: [&str; 5] = ["text", "content", "reasoning", "reasoning_content", "arguments"];

pub fn join(chunks: Vec<Value>) -> Value {
    let mut whole = Value::Object(Map::new());
    chunks.into_iter().filter(Value::is_object).for_each(|chunk| add(&mut whole, chunk, ""));
    whole
}

fn add(whole: &mut Value, part: Value, key: &str) {
    match (whole, part) {
        (_, Value::Null) => {}
        (Value::Object(members), Value::Object(later)) => {
            for (key, value) in later {
                let key = if key == "delta" { "message".to_owned() } else { key };
                let empty =
                    value.is_object().then(|| Map::new().into()).or(value.is_array().then(|| Value::Array(Vec::new())));
                add(members.entry(&key).or_insert(empty.unwrap_or_default()), value, &key);
            }
        }
        (Value::Array(items), Value::Array(later)) if key == "choices" || key == "tool_calls" => {
            for item in later {
                let index = item["index"].as_u64();
                let place = items.partition_point(|known| known["index"].as_u64() < index);
                if items.get(place).is_none_or(|known| known["index"] != item["index"]) {
                    items.insert(place, Map::new().into());
                }
                add(&mut items[place], item, "");
            }
        }
        (Value::Array(items), Value::Array(later)) => items.extend(later),
        (Value::String(text), Value::String(later)) if GROWING_TEXTS.contains(&key) => *text += &later,
        (whole, part) => *whole = part,
    }
}
