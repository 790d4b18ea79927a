//! Kept drafts, replacements and last tokens each get the logprobs of the row that decided them.

use serde_json::{Value, json};

use crate::support::*;

const PROMPTS: [&str; 4] = ["abcabcabbaccab", "ccabacbbcaabacca", "bbbaaacccabcbacbabb", "cabbacabaabccbc"];

#[derive(Default)]
struct Seen {
    tokens: usize,
    /// These fields count the tokens whose logprob would be out of tolerance if it came from the next row, or from the
    /// next sequence's row.
    moved_by_neighbour: usize,
    moved_by_other_slot: usize,
}

fn check(model: &TinyModel, reply: &Value, greedy: bool, tolerance: f64, seen: &mut Seen) {
    let tokens: Vec<Vec<u32>> =
        list(&reply["choices"]).iter().map(|choice| ids(&choice["logprobs"]["token_ids"])).collect();
    let normalized = |(prompt, tokens): (&&str, &Vec<u32>)| -> Vec<_> {
        model.deciding_rows(&byte_ids(prompt), tokens).iter().map(|row| log_softmax(&row[..VOCABULARY])).collect()
    };
    let rows: Vec<_> = PROMPTS.iter().zip(&tokens).map(normalized).collect();
    for (slot, choice) in list(&reply["choices"]).iter().enumerate() {
        for (position, served) in floats(&choice["logprobs"]["token_logprobs"]).into_iter().enumerate() {
            let token = tokens[slot][position] as usize;
            let row = &rows[slot][position];
            assert!(
                (served - row[token]).abs() < tolerance,
                "slot {slot}, token {position}: {served} for {}",
                row[token]
            );
            let best = row.iter().copied().fold(f64::MIN, f64::max);
            let listed = choice["logprobs"]["top_logprobs"][position].as_object().unwrap().values();
            assert!((listed.filter_map(Value::as_f64).fold(f64::MIN, f64::max) - best).abs() < tolerance);
            assert!(!greedy || best - row[token] < tolerance);

            let moved = |other: &[f64]| usize::from((served - other[token]).abs() > tolerance);
            seen.tokens += 1;
            seen.moved_by_neighbour += moved(&rows[slot][(position + 1) % rows[slot].len()]);
            seen.moved_by_other_slot += moved(&rows[(slot + 1) % PROMPTS.len()][position]);
        }
    }
}

#[test]
fn every_token_has_its_own_row_at_every_draft_length() {
    check_own_rows("", 50, &[1, 4, 7], 1e-4);
}

pub fn check_own_rows(flags: &str, seeds: usize, lengths: &[usize], tolerance: f64) {
    let model = TinyModel::random();
    let folder = model.save();
    let base = json!({"prompt": PROMPTS, "max_tokens": 32, "logprobs": 1, "ignore_eos": true});
    let sampled = (0..seeds).map(|seed| merged(&base, json!({"temperature": 0.7, "seed": seed})));
    let requests: Vec<Value> = [merged(&base, json!({"temperature": 0}))].into_iter().chain(sampled).collect();
    let plain =
        Server::start(folder.path(), &format!("{flags} --speculation off")).post_together(COMPLETIONS, &requests);

    for length in lengths {
        let server = Server::start(folder.path(), &format!("{flags} --draft-tokens {length}"));
        let mut seen = Seen::default();
        for (index, request) in requests.iter().enumerate() {
            let reply = server.post(COMPLETIONS, request);
            check(&model, &reply, index == 0, tolerance, &mut seen);
            assert_eq!(bits(&reply), bits(&plain[index]));
        }
        assert!(seen.moved_by_neighbour.min(seen.moved_by_other_slot) * 100 > seen.tokens * 95);
        for label in ["greedy", "sampled"].into_iter().flat_map(|mode| [[mode, "accepted"], [mode, "rejected"]]) {
            assert!(server.metric("verirow_draft_tokens_total", &label) > 0.0, "{label:?} at length {length}");
        }
        // Some drafts were kept whole, so that the row after the last draft decided a token too.
        let last = format!("position=\"{}\"", length - 1);
        assert!(server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", &[&last]) > 0.0);
        let shared = ["sum", "count"].map(|part| server.metric(&format!("verirow_verify_batch_sequences_{part}"), &[]));
        assert!(shared[0] > 2.0 * shared[1], "drafts of several sequences share a batch: {shared:?}");
    }
}
