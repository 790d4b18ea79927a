//! What must hold of an answer's logprobs.

use serde_json::Value;

/// Rounding may take a distribution's mass this far past one.
const MASS_TOLERANCE: f64 = 1e-4;

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn ensure(holds: bool, fault: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(fault) }
}

fn check_mass<'a>(logprobs: impl Iterator<Item = &'a Value>) -> Result<(), &'static str> {
    let mass: Option<f64> = logprobs.map(|logprob| logprob.as_f64().map(f64::exp)).sum();
    ensure(mass.ok_or("a logprob is not a number")? <= 1.0 + MASS_TOLERANCE, "probabilities add up to more than one")
}

/// Checks a chunk's choice, or a whole reply's, and returns its entries' positions.
pub fn chat(message: &Value, logprobs: &Value, top: usize) -> Result<Vec<u64>, &'static str> {
    for lane in ["content", "reasoning_content"] {
        let (text, entries) = (message[lane].as_str().unwrap_or_default(), items(&logprobs[lane]));
        let tokens: String = entries.iter().filter_map(|entry| entry["token"].as_str()).collect();
        let bytes = entries.iter().flat_map(|entry| items(&entry["bytes"])).filter_map(Value::as_u64);
        let bytes: Vec<u8> = bytes.map(|byte| byte as u8).collect();
        ensure(tokens == text && String::from_utf8_lossy(&bytes) == text, "the entries don't join to the text")?;
    }
    let entries = ["content", "reasoning_content", "other"].into_iter().flat_map(|lane| items(&logprobs[lane]));
    let check = |entry: &Value| {
        let head = items(&entry["top_logprobs"]);
        ensure(head.len() <= top && head.is_empty() == (top == 0), "a head has the wrong size")?;
        ensure(head.is_sorted_by(|a, b| a["logprob"].as_f64() >= b["logprob"].as_f64()), "a head is out of order")?;
        let (own, others): (Vec<_>, Vec<_>) = head.iter().partition(|other| other["token_id"] == entry["token_id"]);
        ensure(own.iter().all(|own| own["logprob"] == entry["logprob"]), "a token disagrees with its head")?;
        check_mass(others.into_iter().chain([entry]).map(|token| &token["logprob"]))?;
        entry["position"].as_u64().ok_or("an entry has no position")
    };
    entries.map(check).collect()
}

/// `sent` counts the characters of the choice before `text`. Returns the number of entries.
pub fn completion(text: &str, sent: usize, logprobs: &Value) -> Result<usize, &'static str> {
    let lists = ["tokens", "token_logprobs", "top_logprobs", "text_offset"].map(|name| items(&logprobs[name]));
    let [tokens, _, heads, offsets] = lists;
    ensure(lists.iter().all(|list| list.len() == tokens.len()), "the lists of logprobs differ in length")?;
    heads.iter().filter_map(Value::as_object).try_for_each(|head| check_mass(head.values()))?;
    // A token that doesn't advance the offset is in no text.
    let end = Value::from(sent + text.chars().count());
    let shown =
        tokens.iter().zip(offsets).zip(offsets.iter().skip(1).chain([&end])).filter(|((_, from), to)| from != to);
    let (mut joined, mut at) = (String::new(), sent);
    for ((token, from), _) in shown {
        ensure(*from == at, "an offset is wrong")?;
        let token = token.as_str().unwrap_or_default();
        joined.push_str(token);
        at += token.chars().count();
    }
    ensure(joined == text, "the entries don't join to the text").map(|()| tokens.len())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_fault_of_a_chat_is_found() {
        let head = json!([{"token_id": 1, "logprob": -0.5}, {"token_id": 2, "logprob": -1.5}]);
        let entry = json!({"token": "é", "token_id": 1, "bytes": [195, 169], "logprob": -0.5, "position": 4, "top_logprobs": head});
        let check = |entry| chat(&json!({"content": "é"}), &json!({"content": [entry]}), 2);
        assert_eq!(check(entry.clone()), Ok(vec![4]));
        let faults = [
            ("/token", json!("e"), "join"),
            ("/bytes", json!([195]), "join"),
            ("/logprob", json!(-1.5), "disagrees"),
            ("/top_logprobs", json!([]), "size"),
            ("/top_logprobs/1/logprob", json!(-0.1), "order"),
            ("/top_logprobs/1/logprob", json!(-0.6), "more than one"),
            ("/top_logprobs/1/logprob", json!(null), "not a number"),
        ];
        for (place, value, fault) in faults {
            let mut damaged = entry.clone();
            *damaged.pointer_mut(place).unwrap() = value;
            assert!(check(damaged).unwrap_err().contains(fault), "{place}");
        }
    }

    #[test]
    fn a_completions_offsets_must_match_its_text() {
        let lists = |offsets: [u32; 3]| json!({"tokens": ["é", "bc", "<end>"], "token_logprobs": [-1, -1, -1], "top_logprobs": [null, {}, {}], "text_offset": offsets});
        assert_eq!(completion("ébc", 5, &lists([5, 6, 8])), Ok(3));
        assert!(completion("ébc", 5, &lists([5, 7, 8])).is_err() && completion("ébd", 5, &lists([5, 6, 8])).is_err());
    }
}
