//! What is wrong with one line.

/// It is added to the problem of a line that may be a whole file whose lines end in CR.
const LINE_END_ADVICE: &str = "; a carriage return alone doesn't end a line, so save the file with LF or CRLF";

#[derive(Clone)]
pub struct LineProblem {
    /// The `code` of the error in a batch's output.
    pub code: &'static str,
    /// The rest of a sentence whose subject is the line, such as "has no `url`".
    pub predicate: String,
}

impl LineProblem {
    pub fn new(code: &'static str, predicate: impl Into<String>) -> Self {
        Self { code, predicate: predicate.into() }
    }

    /// Says how to end lines, if `line` has a carriage return before its end.
    pub(super) fn with_line_end_advice(mut self, line: &[u8]) -> Self {
        if line.trim_ascii().contains(&b'\r') {
            self.predicate += LINE_END_ADVICE;
        }
        self
    }
}
