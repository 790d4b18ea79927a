//! Tests a head that is wider than its tokenizer, and has its largest logits in the padding.

use serde_json::json;

use crate::support::*;

#[test]
fn padding_is_never_chosen_listed_or_normalized_over() {
    check_padding("", 2e-4);
}

/// Checks that the padding is ignored. The dumped logits must be within `tolerance` of the reference's.
pub fn check_padding(flags: &str, tolerance: f64) {
    let model = TinyModel::random();
    let folder = model.save();
    let dumps = tempfile::tempdir().unwrap();
    let mut start = command(folder.path(), &format!("{flags} --draft-tokens 4 --dump-logits"));
    start.arg(dumps.path());
    let server = Server::spawn(start);
    let base = json!({
        "messages": [{"role": "user", "content": "abcabcab"}],
        "max_tokens": 40, "n": 3, "logprobs": true, "top_logprobs": 20, "ignore_eos": true, "seed": 5,
    });
    for options in [json!({"temperature": 0}), json!({"temperature": 2}), json!({"top_k": 2}), json!({"top_p": 0.5})] {
        let reply = server.post(CHAT, &merged(&base, options));
        for (index, choice) in list(&reply["choices"]).iter().enumerate() {
            let dump = Dump::read(dumps.path(), &reply, index);
            let tokens = ids(&dump.description["token_ids"]);
            let reference = model.deciding_rows(&ids(&dump.description["prompt_token_ids"]), &tokens);
            assert_eq!((entries(choice).len(), dump.rows.len(), dump.rows[0].len()), (40, 40, STRIDE));
            for (position, entry) in entries(choice).into_iter().enumerate() {
                let row = &dump.rows[position];
                assert!(
                    row.iter().zip(&reference[position]).all(|(dumped, wanted)| (dumped - wanted).abs() < tolerance)
                );
                let (real, padding) = row.split_at(VOCABULARY);
                assert!(padding.iter().all(|padding| real.iter().all(|real| padding > real)));

                let wanted = log_softmax(real);
                let over_stride = log_softmax(row);
                let mut ranking: Vec<usize> = (0..VOCABULARY).collect();
                ranking.sort_by(|&a, &b| real[b].total_cmp(&real[a]));
                let listed = list(&entry["top_logprobs"]);
                assert!(listed.iter().map(|entry| &entry["token_id"]).eq(ranking[..20].iter()));
                assert_eq!(entry["token_id"], tokens[position]);
                for entry in listed.iter().chain([entry]) {
                    let id = entry["token_id"].as_u64().unwrap() as usize;
                    let served = entry["logprob"].as_f64().unwrap();
                    assert!((served - wanted[id]).abs() <= 1e-6 * wanted[id].abs().max(1.0));
                    assert!((served - over_stride[id]).abs() > 1.0);
                }
            }
        }
    }
    assert!(server.metric("vllm:spec_decode_num_accepted_tokens_total", &[]) > 0.0);
}

#[test]
fn a_head_narrower_than_the_tokenizer_is_refused_by_name() {
    let mut model = TinyModel::random();
    // An added token may lack a row, so the head ends one before the last of the other tokens.
    model.config["vocab_size"] = (VOCABULARY - 5).into();
    let folder = model.save();
    let wanted = format!("the head of {} has 260 rows, fewer than the 261 ids", folder.path().display());
    assert!(refusal(command(folder.path(), "")).contains(&wanted));
}
