//! Reads the values of formats that write a string without quotes. Only the tool's schema tells the string `2024` from
//! the number.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use percent_encoding::percent_decode_str;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::cursor::{Cursor, TextEnd};
use super::values::Notation;

const NULL: u8 = 1;
const BOOLEAN: u8 = 2;
const INTEGER: u8 = 4;
const FRACTION: u8 = 8;
const STRING: u8 = 16;
const ARRAY: u8 = 32;
const OBJECT: u8 = 64;
const ANY: u8 = 127;
/// A regex for the texts that may be read as a value of each type.
const SPELLINGS: [(u8, &str); 6] = [
    (NULL, "null|None"),
    (BOOLEAN, "true|false|True|False"),
    (INTEGER, "-?(?:0|[1-9][0-9]*)"),
    (FRACTION, r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"),
    (ARRAY, r#"\[[\s"'\[\]{0-9tfnTFN-](?s:.*)"#),
    (OBJECT, r#"\{[\s"'}](?s:.*)"#),
];
/// The bytes after an opening bracket with which the regexes above go on.
const AFTER_BRACKET: &[u8] = b" \t\r\n\"'[]{0123456789tfnTFN-";
const AFTER_BRACE: &[u8] = b" \t\r\n\"'}";
/// References and branches are followed this deep.
const MAX_DEPTH: usize = 128;

/// The strings of `enum` and `const` that look like a value of another type. Many parameters may share a subschema, so
/// those of the nested subschemas are not copied.
#[derive(Default)]
struct Lookalikes {
    own: Vec<String>,
    nested: Vec<Arc<Lookalikes>>,
}

/// The types that a parameter's schema allows.
#[derive(Clone)]
pub(super) struct ValueTypes {
    types: u8,
    lookalikes: Option<Arc<Lookalikes>>,
}

impl Default for ValueTypes {
    fn default() -> Self {
        Self { types: ANY, lookalikes: None }
    }
}

fn type_named(name: &Value) -> u8 {
    match name.as_str().unwrap_or_default() {
        "null" => NULL,
        "boolean" => BOOLEAN,
        "integer" => INTEGER,
        "number" => INTEGER | FRACTION,
        "string" => STRING,
        "array" => ARRAY,
        "object" => OBJECT,
        _ => ANY,
    }
}

/// Returns the type of the value that a valid JSON text has.
fn type_of(json: &str) -> u8 {
    match json.as_bytes()[0] {
        b'n' => NULL,
        b't' | b'f' => BOOLEAN,
        b'"' => STRING,
        b'[' => ARRAY,
        b'{' => OBJECT,
        _ if json.contains(['.', 'e', 'E']) => FRACTION,
        _ => INTEGER,
    }
}

/// Returns the JSON for a text that is one whole value in JSON or in Python, but no string.
fn as_json(text: &str) -> Option<String> {
    if text.starts_with(['"', '\'']) || text.trim_ascii() != text {
        return None;
    }
    if serde_json::from_str::<IgnoredAny>(text).is_ok() {
        return Some(text.to_owned());
    }
    // A cursor needs a character after a word to know that the word has ended.
    let ended = format!("{text}\n");
    let mut cursor = Cursor::new(&ended, TextEnd::Whole, &[]);
    (cursor.value(Notation::Python, 0).is_ok() && cursor.is_at_end()).then_some(cursor.arguments)
}

fn target<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(&percent_decode_str(schema["$ref"].as_str()?.strip_prefix('#')?).decode_utf8_lossy())
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Finds the types that the subschemas of one tool allow, and looks at each only once.
struct Walk<'a> {
    root: &'a Value,
    known: HashMap<*const Value, ValueTypes>,
}

fn listed_types(values: &[Value], lookalikes: &mut Vec<String>) -> u8 {
    let mut types = 0;
    for value in values {
        types |= match value {
            Value::String(text) => {
                lookalikes.extend(as_json(text).map(|_| text.clone()));
                STRING
            }
            Value::Array(_) => ARRAY,
            Value::Object(_) => OBJECT,
            Value::Number(number) if number.is_f64() => INTEGER | FRACTION,
            _ => type_of(&value.to_string()),
        };
    }
    types
}

impl Walk<'_> {
    fn types(&mut self, schema: &Value, depth: usize) -> ValueTypes {
        if let Some(known) = self.known.get(&(schema as _)) {
            return known.clone();
        }
        if !schema.is_object() || depth > MAX_DEPTH {
            return ValueTypes { types: if *schema == false { 0 } else { ANY }, lookalikes: None };
        }
        // A reference that leads back here says nothing more.
        self.known.insert(schema, ValueTypes::default());
        let mut lookalikes = Lookalikes::default();
        let mut types = ANY;
        for keyword in ["$ref", "type", "const", "enum", "anyOf", "oneOf", "allOf"] {
            let Some(value) = schema.get(keyword) else { continue };
            let referred = target(self.root, schema);
            let mut nested = |inner: &Value| {
                let found = self.types(inner, depth + 1);
                lookalikes.nested.extend(found.lookalikes);
                found.types
            };
            types &= match keyword {
                "$ref" => referred.map_or(ANY, nested),
                "type" => one_or_many(value).iter().fold(0, |types, name| types | type_named(name)),
                "const" => listed_types(std::slice::from_ref(value), &mut lookalikes.own),
                "enum" => listed_types(one_or_many(value), &mut lookalikes.own),
                "allOf" => one_or_many(value).iter().fold(ANY, |types, part| types & nested(part)),
                _ => one_or_many(value).iter().fold(0, |types, branch| types | nested(branch)),
            };
        }
        let has_any = !lookalikes.own.is_empty() || !lookalikes.nested.is_empty();
        let found = ValueTypes { types, lookalikes: has_any.then(|| Arc::new(lookalikes)) };
        self.known.insert(schema, found.clone());
        found
    }
}

impl ValueTypes {
    /// These types take any text for a string.
    pub const TEXT: Self = Self { types: STRING, lookalikes: None };

    /// Returns the types of each parameter that a tool's schema declares, also through references and branches.
    pub fn of_parameters(root: &Value) -> IndexMap<String, Self> {
        let mut walk = Walk { root, known: HashMap::new() };
        let mut parameters = IndexMap::<String, Self>::new();
        let mut seen = HashSet::new();
        let mut pending = vec![root];
        while let Some(schema) = pending.pop() {
            if !seen.insert(schema as *const Value) {
                continue;
            }
            for (name, property) in schema["properties"].as_object().into_iter().flatten() {
                let found = walk.types(property, 0);
                let known = parameters.entry(name.clone()).or_insert(Self { types: 0, lookalikes: None });
                // A branch that says nothing about the type leaves it to the schema that has declared it.
                if known.types == 0 || found.types != ANY {
                    known.types |= found.types;
                    known.lookalikes = known.lookalikes.take().or(found.lookalikes);
                }
            }
            pending.extend(target(root, schema));
            pending
                .extend(["allOf", "anyOf", "oneOf"].iter().filter_map(|keyword| schema[keyword].as_array()).flatten());
        }
        parameters
    }

    /// Returns the listed strings that would otherwise be read as a value of another type.
    pub fn lookalikes(&self) -> Vec<&str> {
        let mut texts = Vec::new();
        let mut seen = HashSet::new();
        let mut pending = Vec::from_iter(self.lookalikes.as_ref().filter(|_| self.types != STRING));
        while let Some(lookalikes) = pending.pop() {
            if seen.insert(Arc::as_ptr(lookalikes)) {
                texts.extend(lookalikes.own.iter().map(String::as_str));
                pending.extend(&lookalikes.nested);
            }
        }
        texts
    }

    pub fn allows_strings(&self) -> bool {
        self.types & STRING != 0
    }

    /// Returns true if every value that begins with `start` is read as a string.
    pub fn is_string_from(&self, start: &str) -> bool {
        let may_be_scalar = start.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
        let opens = |bracket, wanted: u8| start.starts_with(bracket) && self.types & wanted != 0;
        self.types == STRING || (self.allows_strings() && !may_be_scalar && !opens('[', ARRAY) && !opens('{', OBJECT))
    }

    /// Returns the JSON for a whole value, or `None` if the text is a string as it stands.
    pub fn non_string(&self, text: &str) -> Option<String> {
        if !self.allows_strings() {
            return as_json(text.trim_ascii());
        }
        let begins_as_text = match text.as_bytes() {
            [b'[', next, ..] => !AFTER_BRACKET.contains(next),
            [b'{', next, ..] => !AFTER_BRACE.contains(next),
            _ => false,
        };
        as_json(text)
            .filter(|json| !begins_as_text && self.types & type_of(json) != 0 && !self.lookalikes().contains(&text))
    }

    /// Returns regexes that together match every text which [`Self::non_string`] reads as another type.
    pub fn non_string_spellings(&self) -> Vec<&'static str> {
        SPELLINGS.into_iter().filter(|(wanted, _)| self.types & wanted != 0).map(|(_, spelling)| spelling).collect()
    }
}

impl<'a> Cursor<'a> {
    /// Writes an unquoted value and moves to `after`, the text after its closing tag. If `after` is `None`, `text` is
    /// only the value's beginning, and it is written only if it is certain to be a string.
    pub(super) fn write_unquoted(&mut self, text: &'a str, after: Option<&'a str>, types: &ValueTypes) {
        if let Some(after) = after {
            self.rest = after;
            self.write(&types.non_string(text).unwrap_or_else(|| Value::from(text).to_string()));
        } else if types.is_string_from(text) {
            self.rest = &self.rest[text.len()..];
            self.write("\"");
            self.write_escaped(text);
        }
    }
}
