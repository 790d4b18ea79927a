//! Checks the rules that an answer's logprobs must follow.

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

/// The top logprobs that the request asked for.
#[derive(Clone, Copy)]
pub struct Head {
    pub size: usize,
    /// Raw logprobs have exactly `size` alternatives. Processed logprobs may have fewer, after top-k or top-p.
    pub is_raw: bool,
}

impl Head {
    fn allows(self, found: usize) -> bool {
        found == self.size || (!self.is_raw && (1..self.size).contains(&found))
    }
}

/// Checks the logprobs of a chat choice, from a chunk or a whole reply, and returns its entries' positions.
pub fn chat(message: &Value, logprobs: &Value, top: Head) -> Result<Vec<u64>, &'static str> {
    for lane in ["content", "reasoning_content"] {
        let text = message[lane].as_str().unwrap_or_default();
        let entries = items(&logprobs[lane]);
        let tokens: String = entries.iter().filter_map(|entry| entry["token"].as_str()).collect();
        let bytes = entries.iter().flat_map(|entry| items(&entry["bytes"])).filter_map(Value::as_u64);
        let bytes: Vec<u8> = bytes.map(|byte| byte as u8).collect();
        ensure(tokens == text && String::from_utf8_lossy(&bytes) == text, "the entries don't join to the text")?;
    }
    let entries = ["content", "reasoning_content", "other"].into_iter().flat_map(|lane| items(&logprobs[lane]));
    let check = |entry: &Value| {
        let head = items(&entry["top_logprobs"]);
        ensure(top.allows(head.len()), "a head has the wrong size")?;
        ensure(head.is_sorted_by(|a, b| a["logprob"].as_f64() >= b["logprob"].as_f64()), "a head is out of order")?;
        let (own, others): (Vec<_>, Vec<_>) = head.iter().partition(|other| other["token_id"] == entry["token_id"]);
        ensure(own.iter().all(|own| own["logprob"] == entry["logprob"]), "a token disagrees with its head")?;
        check_mass(others.into_iter().chain([entry]).map(|token| &token["logprob"]))?;
        entry["position"].as_u64().ok_or("an entry has no position")
    };
    entries.map(check).collect()
}

/// Checks a completion's logprobs, and returns the number of entries. `sent` counts the characters of the choice before
/// `text`.
pub fn completion(text: &str, sent: usize, logprobs: &Value, top: Head) -> Result<usize, &'static str> {
    let lists = ["tokens", "token_logprobs", "top_logprobs", "text_offset"].map(|name| items(&logprobs[name]));
    let [tokens, chosen, heads, offsets] = lists;
    ensure(lists.iter().all(|list| list.len() == tokens.len()), "the lists of logprobs differ in length")?;
    // An echoed prompt's first token has no logprob, because nothing comes before it.
    let unscored = usize::from(sent == 0 && chosen.first().is_some_and(Value::is_null));
    for (logprob, head) in chosen.iter().zip(heads).skip(unscored) {
        check_mass([logprob].into_iter())?;
        let head: Vec<_> = head.as_object().into_iter().flat_map(|head| head.values()).collect();
        // The map also lists the chosen token if that isn't among the best.
        ensure(top.allows(head.len()) || head.len() == top.size + 1, "a head has the wrong size")?;
        ensure(head.contains(&logprob), "a token disagrees with its head")?;
        check_mass(head.into_iter())?;
    }
    // A token that doesn't advance the offset isn't part of the text.
    let end = Value::from(sent + text.chars().count());
    let shown =
        tokens.iter().zip(offsets).zip(offsets.iter().skip(1).chain([&end])).filter(|((_, from), to)| from != to);
    let mut joined = String::new();
    let mut at = sent;
    for ((token, from), _) in shown {
        ensure(*from == at, "an offset is wrong")?;
        let token = token.as_str().unwrap_or_default();
        joined.push_str(token);
        at += token.chars().count();
    }
    ensure(joined == text, "the entries don't join to the text")?;
    Ok(tokens.len())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_fault_of_a_chat_is_found() {
        let head = json!([{"token_id": 1, "logprob": -0.5}, {"token_id": 2, "logprob": -1.5}]);
        let entry = json!({"token": "é", "token_id": 1, "bytes": [195, 169], "logprob": -0.5, "position": 4, "top_logprobs": head});
        let check =
            |entry| chat(&json!({"content": "é"}), &json!({"content": [entry]}), Head { size: 2, is_raw: true });
        assert_eq!(check(entry.clone()), Ok(vec![4]));
        let faults = [
            ("/token", json!("e"), "join"),
            ("/bytes", json!([195]), "join"),
            ("/logprob", json!(-1.5), "disagrees"),
            ("/top_logprobs", json!([head[0]]), "size"),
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
    fn each_fault_of_a_completion_is_found() {
        let heads = json!([null, {"bc": -1}, {"x": -1, "<end>": -2}]);
        let lists = json!({"tokens": ["é", "bc", "<end>"], "token_logprobs": [null, -1, -2], "top_logprobs": heads, "text_offset": [0, 1, 3]});
        let check = |lists| completion("ébc", 0, &lists, Head { size: 1, is_raw: true });
        assert_eq!(check(lists.clone()), Ok(3));
        let faults = [
            ("/text_offset/1", json!(2), "offset"),
            ("/tokens/1", json!("bd"), "join"),
            ("/token_logprobs/1", json!(null), "not a number"),
            ("/token_logprobs/2", json!(-3), "disagrees"),
            ("/top_logprobs/1", json!({}), "size"),
            ("/top_logprobs/2/x", json!(-0.1), "more than one"),
        ];
        for (place, value, fault) in faults {
            let mut damaged = lists.clone();
            *damaged.pointer_mut(place).unwrap() = value;
            assert!(check(damaged).unwrap_err().contains(fault), "{place}");
        }
    }
}
