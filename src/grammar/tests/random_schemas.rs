//! Holds random schemas to an independent validator, in both directions.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use super::recognizer::{Recognizer, opened};
use crate::grammar::JsonSpacing;

/// Few names and values make it likely that keywords interact, and that a random value is valid.
const NAMES: [&str; 4] = ["a", "b", "ab", "é"];
const PATTERNS: [&str; 6] = ["^a", "b$", "^[ab]$", "^(?!a).", "é", "^((?!ab).)*$"];

struct Generator(ChaCha8Rng);

impl Generator {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    fn some<T>(&mut self, min: usize, max: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.0.random_range(min..=max)).map(|_| make(self)).collect()
    }

    fn named(&mut self, names: &[&str], mut make: impl FnMut(&mut Self) -> Value) -> Value {
        Map::from_iter(self.some(1, 3, |this| (this.pick(names).to_owned(), make(this)))).into()
    }

    fn number(&mut self) -> Value {
        self.pick(&[json!(0), json!(1), json!(2), json!(-1), json!(10), json!(1.5), json!(-0.25), json!(1e-7)])
    }

    fn value(&mut self, depth: usize) -> Value {
        match self.0.random_range(0..if depth == 0 { 5 } else { 10 }) {
            0 => self.pick(&[json!(null), json!(true), json!(false), json!([]), json!({})]),
            1 | 2 => self.number(),
            3 | 4 => self.pick(&["", "a", "b", "ab", "ba", "é", "a\"\n", "😀"]).into(),
            5 | 6 => self.some(1, 3, |this| this.value(depth - 1)).into(),
            _ => self.named(&NAMES, |this| this.value(depth - 1)),
        }
    }

    fn distinct_names(&mut self) -> Value {
        indexmap::IndexSet::<_>::from_iter(self.some(1, 2, |this| this.pick(&NAMES))).into_iter().collect()
    }

    fn keywords(&mut self, depth: usize) -> Value {
        let size = self.0.random_range(0..=3);
        let inner = |this: &mut Self| this.schema(depth - 1);
        match self.0.random_range(0..if depth == 0 { 10 } else { 26 }) {
            0..=2 => json!({"type": self.pick(&["null", "boolean", "integer", "number", "string", "array", "object"])}),
            3 => json!({"const": self.value(1)}),
            4 => json!({"enum": self.some(2, 4, |this| this.value(0))}),
            5 => json!({self.pick(&["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): self.number()}),
            6 => {
                json!({self.pick(&["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]): size})
            }
            7 => self.pick(&[
                json!({"multipleOf": 2}),
                json!({"uniqueItems": true}),
                json!({"uniqueItems": true, "type": "array"}),
            ]),
            8 => json!({"pattern": self.pick(&PATTERNS)}),
            9 => json!({"required": self.distinct_names()}),
            10..=12 => json!({"properties": self.named(&NAMES, inner)}),
            13 => json!({"patternProperties": self.named(&PATTERNS, inner)}),
            14..=17 => {
                json!({self.pick(&["additionalProperties", "items", "items", "contains", "propertyNames", "not"]): inner(self)})
            }
            18 => json!({"prefixItems": self.some(1, 2, inner)}),
            19 => json!({"contains": inner(self), self.pick(&["minContains", "maxContains"]): size}),
            20..=22 => json!({self.pick(&["anyOf", "oneOf", "allOf"]): self.some(2, 3, inner)}),
            23 => json!({"if": inner(self), "then": inner(self), "else": inner(self)}),
            24 => {
                json!({"dependentRequired": {self.pick(&NAMES): self.distinct_names()}, "dependentSchemas": self.named(&NAMES, inner)})
            }
            _ => json!({self.pick(&["items", "additionalProperties"]): {"$ref": "#"}}),
        }
    }

    fn schema(&mut self, depth: usize) -> Value {
        if depth < 2 && self.0.random_ratio(1, 12) {
            return self.0.random_bool(0.3).into();
        }
        let parts = self.some(1, 2 + depth / 2, |this| this.keywords(depth));
        Map::from_iter(parts.into_iter().flat_map(|part| part.as_object().cloned().unwrap())).into()
    }
}

/// Returns `None` if the validator refuses the schema itself.
pub fn validator(schema: &Value) -> Option<impl Fn(&Value) -> bool + use<>> {
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    compiler.add_resource("urn:schema", schema.clone()).ok()?;
    let index = compiler.compile("urn:schema", &mut schemas).ok()?;
    Some(move |value: &Value| schemas.validate(value, index).is_ok())
}

/// The validator has no look-ahead, so it gets these patterns in a form without it.
fn without_look_ahead(schema: &Value) -> Value {
    let text = schema
        .to_string()
        .replace("^(?!a).", "^[^a\\\\n\\\\r]")
        .replace("^((?!ab).)*$", "^([^a\\\\n\\\\r]|a+[^ab\\\\n\\\\r])*a*$");
    serde_json::from_str(&text).unwrap()
}

#[test]
fn a_random_schema_allows_exactly_its_valid_values() {
    let count = std::env::var("VERIROW_RANDOM_SCHEMAS").map_or(200, |count| count.parse().unwrap());
    let mut refused = 0;
    let mut verdicts = [0, 0];
    let mut replies = 0;
    for seed in 0..count {
        let mut generator = Generator(ChaCha8Rng::seed_from_u64(seed));
        let schema = generator.schema(2);
        let is_valid = validator(&without_look_ahead(&schema)).unwrap_or_else(|| panic!("{schema}"));
        let values = generator.some(24, 24, |this| this.value(2));
        let open = match Recognizer::of_schema(&opened(&schema), JsonSpacing::Bounded) {
            Ok(open) => open,
            Err(cause) if cause.contains("no value") => {
                assert_eq!(values.iter().find(|value| is_valid(value)), None, "seed {seed}: {schema}");
                continue;
            }
            Err(cause) => {
                assert!(cause.starts_with("at #") && cause.contains('`'), "seed {seed}: {schema}: {cause}");
                refused += 1;
                continue;
            }
        };
        for value in &values {
            assert_eq!(open.can_write(value), is_valid(value), "seed {seed}: {value} under {schema}");
            verdicts[usize::from(is_valid(value))] += 1;
        }
        let spacing = generator.pick(&[JsonSpacing::Bounded, JsonSpacing::Fixed]);
        let closed = Recognizer::of_schema(&schema, spacing).unwrap_or(open);
        for _ in 0..6 {
            let reply = closed.sample(&mut generator.0, "[]{}\",:ab01.", 60);
            let Some(reply) = reply.unwrap_or_else(|cause| panic!("seed {seed}: {schema}: {cause}")) else { continue };
            // The validator reads numbers as f64, and so can take a longer one for another than it is.
            if reply.split(|letter: char| !letter.is_ascii_digit() && letter != '.').any(|number| number.len() > 16) {
                continue;
            }
            assert!(is_valid(&serde_json::from_str(&reply).unwrap()), "seed {seed}: {reply} under {schema}");
            replies += 1;
        }
    }
    assert!(
        refused < count / 8 && verdicts.iter().all(|&found| found > 4 * count) && replies > 3 * count,
        "{refused} {verdicts:?} {replies}"
    );
}
