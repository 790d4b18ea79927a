//! Pairs the input and output lines of an OpenAI batch by their `custom_id`.

use std::collections::HashMap;

use serde_json::Value;

use super::Error;
use super::record::Exchange;
use super::stored::StoredRecords;
use super::verdict::{Verdict, unknown};
use crate::batch_lines::{Line, LineProblem, LineReader, Members};
use crate::lines::{LineFile, LineLocation, parse_json};

/// The most characters of a failed request's error that a finding quotes.
const QUOTED_ERROR_CHARACTERS: usize = 200;

/// A line of the output, or a line of the input that no output answers.
struct Entry<'a> {
    file: &'a LineFile,
    line: LineLocation,
    custom_id: Option<String>,
    /// The line of the input that has the request, or else the reason why there is no pair to check.
    request: Result<LineLocation, String>,
}

struct InputLine {
    line: LineLocation,
    /// The number of a later line with the same id.
    repeated_at: Option<usize>,
    /// The index of the entry for the first output with this id.
    answered_by: Option<usize>,
}

/// The entries are the outputs' lines in order, followed by the input's lines that have no partner.
pub struct BatchFiles<'a> {
    input: &'a LineFile,
    entries: Vec<Entry<'a>>,
}

fn cause_of(problem: LineProblem) -> String {
    format!("it {}", problem.predicate)
}

fn location_of(line: &Line) -> LineLocation {
    LineLocation::new(line.number, line.offset, line.text.as_deref().unwrap_or_default())
}

/// Reads a line's id without building its body.
fn custom_id(line: &Line) -> Result<String, String> {
    let text = line.text.as_deref().map_err(|problem| cause_of(problem.clone()))?;
    Members::parse(text).and_then(|members| members.custom_id()).map_err(cause_of)
}

/// An output has no id if its input was unreadable. Its error then says more than the lack of an id does.
fn custom_id_of_output(line: &Line) -> Result<String, String> {
    custom_id(line).map_err(|cause| {
        let output = line.text.as_deref().ok().and_then(|text| parse_json(text).ok());
        match output {
            Some(output) if !output["error"].is_null() => failure_of(&output).unwrap_or(cause),
            _ => cause,
        }
    })
}

impl<'a> BatchFiles<'a> {
    pub fn open(input: &'a LineFile, outputs: &'a [LineFile]) -> Result<Self, Error> {
        let mut inputs: HashMap<String, InputLine> = HashMap::new();
        let mut unpaired = Vec::new();
        let mut reader = LineReader::of_input(input.open()?);
        while let Some(read) = reader.next_line().map_err(|error| input.error(error))? {
            let line = location_of(&read);
            let id = match custom_id(&read) {
                Ok(id) => id,
                Err(cause) => {
                    unpaired.push(Entry { file: input, line, custom_id: None, request: Err(cause) });
                    continue;
                }
            };
            if let Some(first) = inputs.get_mut(&id) {
                first.repeated_at.get_or_insert(line.number);
                let cause = format!("line {} has the same `custom_id`", first.line.number);
                unpaired.push(Entry { file: input, line, custom_id: Some(id), request: Err(cause) });
            } else {
                inputs.insert(id, InputLine { line, repeated_at: None, answered_by: None });
            }
        }

        let mut files = Self { input, entries: Vec::new() };
        for file in outputs {
            let mut reader = LineReader::of_output(file.open()?);
            while let Some(read) = reader.next_line().map_err(|error| file.error(error))? {
                let line = location_of(&read);
                let id = custom_id_of_output(&read);
                let request = id.clone().and_then(|id| files.pair_next_output(inputs.get_mut(&id)));
                files.entries.push(Entry { file, line, custom_id: id.ok(), request });
            }
        }

        for (id, InputLine { line, answered_by, .. }) in inputs {
            if answered_by.is_none() {
                let cause = "no output has this `custom_id`".to_owned();
                unpaired.push(Entry { file: input, line, custom_id: Some(id), request: Err(cause) });
            }
        }
        unpaired.sort_by_key(|entry| entry.line.number);
        files.entries.extend(unpaired);
        Ok(files)
    }

    /// Returns the request of the output that is about to become an entry. `input` is the line that has its id.
    fn pair_next_output(&self, input: Option<&mut InputLine>) -> Result<LineLocation, String> {
        let Some(input) = input else { return Err("no input has this `custom_id`".to_owned()) };
        if let Some(earlier) = input.answered_by {
            return Err(format!("{} has the same `custom_id`", self.entries[earlier].file_and_line()));
        }
        input.answered_by = Some(self.entries.len());
        match input.repeated_at {
            Some(later) => Err(format!("lines {} and {later} of the input have this `custom_id`", input.line.number)),
            None => Ok(input.line),
        }
    }
}

impl Entry<'_> {
    fn file_and_line(&self) -> String {
        format!("{} line {}", self.file.0.display(), self.line.number)
    }
}

impl StoredRecords for BatchFiles<'_> {
    fn count(&self) -> usize {
        self.entries.len()
    }

    fn bytes(&self, index: usize) -> usize {
        self.entries[index].line.bytes
    }

    fn place(&self, index: usize) -> String {
        let entry = &self.entries[index];
        match &entry.custom_id {
            Some(id) => format!("{} ({id:?})", entry.file_and_line()),
            None => entry.file_and_line(),
        }
    }

    fn read(&self, index: usize) -> Result<Result<Exchange, Verdict>, Error> {
        let Entry { file, line, request, .. } = &self.entries[index];
        Ok(match request {
            Ok(request) => exchange_of(&self.input.read_again(*request)?, &file.read_again(*line)?),
            Err(cause) => unknown(cause.as_str()),
        })
    }
}

/// Returns what an output says of its request's failure, or `None` if the request succeeded.
fn failure_of(output: &Value) -> Option<String> {
    let status = &output["response"]["status_code"];
    let error = &output["error"];
    if status.as_f64() == Some(200.0) && error.is_null() {
        return None;
    }
    // OpenAI puts a refusal in the body, and vLLM puts it in `error`, either as a reply or as a string.
    let in_body = &output["response"]["body"]["error"]["message"];
    let messages = [error, &error["message"], &error["error"]["message"], in_body];
    let message = messages.into_iter().find_map(Value::as_str).unwrap_or("it gives no reason");
    let message: String = message.chars().take(QUOTED_ERROR_CHARACTERS).collect();
    let status = status.as_u64().map(|status| format!(" with status {status}")).unwrap_or_default();
    Some(format!("the request failed{status}: {message}"))
}

/// Parses a line that has each of its members once. `subject` is what a finding calls the line.
fn parse_line(subject: &str, text: &str) -> Result<Value, Verdict> {
    let checked = Members::parse(text).and_then(|members| members.check_none_is_repeated());
    checked.map_err(|problem| Verdict::Unknown(format!("{subject} {}", problem.predicate)))?;
    parse_json(text).map_err(Verdict::Unknown)
}

fn exchange_of(input: &str, output: &str) -> Result<Exchange, Verdict> {
    let mut output = parse_line("it", output)?;
    if let Some(failure) = failure_of(&output) {
        return unknown(failure);
    }
    let mut input = parse_line("its input", input)?;
    let take = |line: &mut Value, pointer: &str| line.pointer_mut(pointer).map(Value::take).unwrap_or_default();
    let reply = take(&mut output, "/response/body");
    let method = take(&mut input, "/method");
    let path = take(&mut input, "/url");
    let request = take(&mut input, "/body");
    if !(method.is_null() || method == "POST") || !path.is_string() || !request.is_object() {
        return unknown("its input needs the `method` POST, a `url` and a `body`");
    }
    if !reply.is_object() {
        return unknown("its `response` has no `body`");
    }
    Ok(Exchange { path, request, reply })
}
