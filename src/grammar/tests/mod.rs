//! Tests which texts a grammar accepts, by comparing it with an independent definition of its language.

mod key_order;
mod maskbench;
mod random_schemas;
pub(super) mod recognizer;
mod schemas;

use recognizer::Recognizer;

use super::Source;

/// Returns every text of at most `longest` characters that can be made from `letters`.
fn texts(letters: &str, longest: usize) -> Vec<String> {
    let longer = |texts: &Vec<String>| {
        Some(texts.iter().flat_map(|text| letters.chars().map(move |letter| format!("{text}{letter}"))).collect())
    };
    std::iter::successors(Some(vec![String::new()]), longer).take(longest + 1).flatten().collect()
}

#[test]
fn gbnf_takes_exactly_its_sentences_where_a_rule_could_also_go_on() {
    // Each `0` could either continue `num` or begin the literal after it.
    let rules = "root ::= num \"0é\" end\nnum ::= [01]+\nend ::= \"\"";
    let is_sentence = |text: &str, most_pairs: usize| {
        let Some((number, end)) = text.split_once("0é") else { return false };
        let is_nested = (0..=most_pairs).any(|pairs| end == "(".repeat(pairs) + &")".repeat(pairs));
        is_nested && !number.is_empty() && number.chars().all(|letter| "01".contains(letter))
    };
    for (recursion, most_pairs) in [("", 0), (" | \"(\" end \")\"", 9)] {
        let grammar = Recognizer::of_source(Source::Grammar(format!("{rules}{recursion}")));
        for text in texts("01é()", 5).into_iter().chain(["10é(())".to_owned(), "10é(()".to_owned()]) {
            assert_eq!(grammar.takes(&text), is_sentence(&text, most_pairs), "{text:?} with {recursion:?}");
        }
    }
}
