//! `bad_words` forbids the last token of each word where the reply ends with the tokens before it.

use serde_json::{Value, json};

use crate::support::*;

const WORDS: [&str; 3] = ["ab", "cca", "w"];

fn allowed_ids() -> Vec<u32> {
    [byte_ids("abcw"), vec![token_id(b" w")]].concat()
}

/// Lists what vLLM's rule makes of `WORDS`. Only "w" has a second spelling, because " w" is one token too.
fn banned_sequences() -> Vec<Vec<u32>> {
    vec![byte_ids("ab"), byte_ids("cca"), byte_ids("w"), vec![token_id(b" w")]]
}

fn request(prompt: &[u32], bad_words: Value) -> Value {
    let params = json!({"seed": 1, "max_tokens": 150, "logprobs": 0, "temperature": 2, "ignore_eos": true,
        "allowed_token_ids": allowed_ids(), "bad_words": bad_words});
    json!({"token_ids": prompt, "sampling_params": params})
}

#[test]
fn no_bad_word_is_generated_and_the_other_tokens_share_its_mass() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--logprobs-mode processed");
    // The prompt ends with the start of a word, which must not count.
    let prompt = byte_ids("abcca");
    let free = ids(&server.post(GENERATE, &request(&prompt, json!([])))["choices"][0]["token_ids"]);
    let reply = server.post(GENERATE, &request(&prompt, json!(WORDS)));
    let tokens = ids(&reply["choices"][0]["token_ids"]);
    for banned in banned_sequences() {
        let occurs_in = |tokens: &[u32]| tokens.windows(banned.len()).any(|window| window == banned);
        assert!(occurs_in(&free) && !occurs_in(&tokens), "{banned:?}");
    }

    let rows = TinyModel::random().deciding_rows(&prompt, &tokens);
    for (position, served) in sampled_logprobs(&reply["choices"][0]).into_iter().enumerate() {
        let mut row = vec![f64::NEG_INFINITY; VOCABULARY];
        for id in allowed_ids() {
            let extended = [&tokens[..position], &[id]].concat();
            if !banned_sequences().iter().any(|banned| extended.ends_with(banned)) {
                row[id as usize] = rows[position][id as usize] / 2.0;
            }
        }
        let expected = log_softmax(&row)[tokens[position] as usize];
        assert!((served - expected).abs() < 1e-4, "position {position}: {served} and not {expected}");
    }
}

#[test]
fn bad_words_keep_their_bits_with_drafts() {
    let folder = TinyModel::random().save();
    let plain = Server::start(folder.path(), "--speculation off");
    let drafting = Server::start(folder.path(), "--draft-tokens 4");
    let body = json!({"messages": [{"role": "user", "content": "abccab".repeat(5)}], "max_tokens": 150, "seed": 2,
        "logprobs": true, "top_logprobs": 3, "temperature": 2, "allowed_token_ids": allowed_ids(), "bad_words": WORDS});
    let reply = drafting.post(CHAT, &body);
    assert_eq!(bits(&reply), bits(&plain.post(CHAT, &body)));
    let (accepted, rejected) = drafts(&reply);
    assert!(accepted > 0 && rejected > 0);
    let text = reply["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(!WORDS.iter().any(|word| text.contains(word)), "{text}");
}

#[test]
fn a_malformed_list_is_refused_by_name() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    for (words, field) in [
        (json!("ab"), "bad_words"),
        (json!(vec!["a"; 257]), "bad_words"),
        (json!(["a", " "]), "bad_words[1]"),
        (json!(["a".repeat(257)]), "bad_words[0]"),
    ] {
        let (status, reply) = server.try_post(COMPLETIONS, &json!({"prompt": "a", "bad_words": words}));
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(field)));
    }
}
