//! Generates random prompts, so that the server's prefix cache doesn't hide the work.

use std::sync::LazyLock;

use rand::Rng;
use rand::seq::IndexedRandom;

/// These words are common enough to be one token each in most vocabularies.
const WORDS: &str = "air apple autumn baby bank bear bed bell bird boat book box bread bridge brother camp car castle \
    cat chair child city clock cloud coat coffee corn cow desert doctor dog door dream earth egg engine farm father \
    field fire fish flower forest fox friend game garden gift glass gold grass harbor hat hill horse house ice island \
    key king kitchen lake lamp letter light lion map market milk mirror money moon morning mother mountain music night \
    ocean paper park piano picture queen rain ring river road rock roof salt sand school sheep ship silver sister sky \
    snow song spring star station stone storm street summer sun table teacher tower town train tree valley village \
    wall water wheel wind window winter wolf wood";

pub fn words(count: usize, random: &mut impl Rng) -> String {
    static LIST: LazyLock<Vec<&str>> = LazyLock::new(|| WORDS.split(' ').collect());
    (0..count).filter_map(|_| LIST.choose(random).copied()).collect::<Vec<_>>().join(" ")
}
