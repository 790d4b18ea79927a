//! Intersects regular languages in a form on which llguidance's work stays bounded.

use llguidance::derivre::RegexAst;

/// llguidance multiplies out the alternatives of an intersection's operands in one step, which none of its limits can
/// interrupt. That work is exponential in the number of operands, so a plain intersection has at most this many.
const MAX_OPERANDS: usize = 4;

pub fn intersection(languages: impl IntoIterator<Item = RegexAst>) -> RegexAst {
    let mut operands = Vec::new();
    for language in languages {
        match language {
            RegexAst::And(inner) => operands.extend(inner),
            other => operands.push(other),
        }
    }
    if operands.len() > MAX_OPERANDS {
        // The complement of a union means the same, and has only one alternative for each byte.
        let complement = |language| RegexAst::Not(Box::new(language));
        let excluded = operands.drain(1..).map(complement).collect();
        operands.push(complement(RegexAst::Or(excluded)));
    }
    if operands.len() == 1 { operands.remove(0) } else { RegexAst::And(operands) }
}
