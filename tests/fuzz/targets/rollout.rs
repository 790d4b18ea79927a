//! The public decoder of rollouts.
#![no_main]

use verirow::rollout::{Selection, decode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(choice) = serde_json::from_slice::<serde_json::Value>(bytes) else { return };
    for selection in [Selection::Sampled, Selection::Head(1), Selection::Head(usize::MAX), Selection::Support] {
        let Ok(rows) = decode(&choice, selection) else { continue };
        assert_eq!(Some(rows.len()), choice["token_ids"].as_array().map(Vec::len));
        assert!(rows.iter().all(|row| row.candidates.is_sorted_by(|a, b| a.logprob >= b.logprob)));
    }
});
