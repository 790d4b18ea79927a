//! Prompts that differ, so that no cache hides the work.

use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use crate::scenario::{Prompt, WORDS_MARK};

/// Common enough to be one token each in most vocabularies.
const WORDS: &str = "air apple autumn baby bank bear bed bell bird boat book box bread bridge brother camp car castle \
    cat chair child city clock cloud coat coffee corn cow desert doctor dog door dream earth egg engine farm father \
    field fire fish flower forest fox friend game garden gift glass gold grass harbor hat hill horse house ice island \
    key king kitchen lake lamp letter light lion map market milk mirror money moon morning mother mountain music night \
    ocean paper park piano picture queen rain ring river road rock roof salt sand school sheep ship silver sister sky \
    snow song spring star station stone storm street summer sun table teacher tower town train tree valley village \
    wall water wheel wind window winter wolf wood";

pub struct Prompts {
    words: Vec<&'static str>,
    random: ChaCha8Rng,
}

impl Prompts {
    pub fn new(seed: u32) -> Self {
        Self { words: WORDS.split(' ').collect(), random: ChaCha8Rng::seed_from_u64(seed.into()) }
    }

    pub fn make(&mut self, prompt: &Prompt, count: usize) -> Vec<String> {
        let mut one = || {
            let words: Vec<_> =
                (0..prompt.words).filter_map(|_| self.words.choose(&mut self.random).copied()).collect();
            prompt.text.replace(WORDS_MARK, &words.join(" "))
        };
        (0..count).map(|_| one()).collect()
    }
}
