//! Reads a schema's keywords into rules.

use std::collections::HashMap;
use std::rc::Rc;

use serde_json::Value;

use super::references::References;
use super::rules::{Kind, Members, Parts, Result, Rule, Term, UNBOUNDED};

const UNENFORCEABLE: [&str; 4] = ["unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"];
const MAX_PATH_BYTES: usize = 200;

struct Reader<'a> {
    parts: Parts<'a>,
    known: HashMap<*const Value, Term>,
    unread: Vec<(Term, &'a Value, String)>,
    /// The path of the part that is being read.
    path: String,
    references: References<'a>,
    /// Up to draft 7 of JSON Schema, keywords beside a `$ref` are ignored.
    is_old_draft: bool,
}

/// Returns the rules of every reachable subschema, and the term that stands for the whole schema.
pub fn read(schema: &Value) -> Result<(Parts<'_>, Term)> {
    let mut reader = Reader {
        parts: vec![Vec::new()],
        known: HashMap::new(),
        unread: Vec::new(),
        path: String::new(),
        references: References::of(schema),
        is_old_draft: schema["$schema"].as_str().is_some_and(|name| name.contains("draft-0")),
    };
    let root = reader.term(schema, "#");
    while let Some((term, schema, path)) = reader.unread.pop() {
        reader.path = path;
        reader.parts[term.part] = reader.rules(schema).map_err(|cause| format!("at {}, {cause}", reader.path))?;
    }
    Ok((reader.parts, root))
}

fn kinds(name: &Value) -> Result<Vec<Kind>> {
    Ok(match name.as_str().unwrap_or_default() {
        "null" => vec![Kind::Null],
        "boolean" => vec![Kind::Boolean],
        "integer" => vec![Kind::Integer],
        "number" => vec![Kind::Integer, Kind::Fraction],
        "string" => vec![Kind::String],
        "array" => vec![Kind::Array],
        "object" => vec![Kind::Object],
        _ => return Err(format!("{name} is no type")),
    })
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn as_count(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

fn required(names: &Value) -> Option<Vec<Rule<'_>>> {
    one_or_many(names).iter().map(|name| name.as_str().map(Rule::Required)).collect()
}

impl<'a> Reader<'a> {
    fn part(&mut self, rules: Vec<Rule<'a>>) -> Term {
        self.parts.push(rules);
        Term { part: self.parts.len() - 1, is_negated: false }
    }

    /// Returns the term for a subschema, and queues it if it is new. `steps` is its path for error messages, relative
    /// to the current subschema unless it begins with `#`.
    fn term(&mut self, schema: &'a Value, steps: &str) -> Term {
        if let Value::Bool(holds) = schema {
            return if *holds { Term::ANY } else { Term::NONE };
        }
        if let Some(term) = self.known.get(&(schema as _)) {
            return *term;
        }
        let mut path = if steps.starts_with('#') { steps.to_owned() } else { format!("{}/{steps}", self.path) };
        path.truncate(path.floor_char_boundary(MAX_PATH_BYTES));
        let term = self.part(Vec::new());
        self.known.insert(schema, term);
        self.unread.push((term, schema, path));
        term
    }

    fn inner(&mut self, schema: &'a Value, keyword: &str) -> Option<Term> {
        schema.get(keyword).map(|inner| self.term(inner, keyword))
    }

    fn list(&mut self, list: &'a Value, keyword: &str) -> Option<Vec<Term>> {
        let mut terms = Vec::new();
        for (index, item) in list.as_array()?.iter().enumerate() {
            terms.push(self.term(item, &format!("{keyword}/{index}")));
        }
        Some(terms)
    }

    fn named(&mut self, schema: &'a Value, keyword: &str) -> Option<Vec<(&'a str, Term)>> {
        let Some(map) = schema.get(keyword) else { return Some(Vec::new()) };
        let mut terms = Vec::new();
        for (name, item) in map.as_object()? {
            terms.push((name.as_str(), self.term(item, &format!("{keyword}/{name}"))));
        }
        Some(terms)
    }

    fn rules(&mut self, schema: &'a Value) -> Result<Vec<Rule<'a>>> {
        let keywords = schema.as_object().ok_or("a schema must be an object, true or false")?;
        let mut rules = Vec::new();
        let is_ignored = |keyword: &str| keyword != "$ref" && keywords.contains_key("$ref");
        for (keyword, value) in keywords {
            match keyword.as_str() {
                _ if self.is_old_draft && is_ignored(keyword) => {}
                keyword if UNENFORCEABLE.contains(&keyword) && *value != true => {
                    return Err(format!("`{keyword}` is not supported"));
                }
                "$ref" => {
                    let target = self
                        .references
                        .target(schema)
                        .ok_or_else(|| format!("the `$ref` {value} is not in the schema"))?;
                    rules.push(Rule::Holds(self.term(target, value.as_str().unwrap_or_default())));
                }
                "type" => {
                    rules.push(Rule::Kinds(one_or_many(value).iter().map(kinds).collect::<Result<Vec<_>>>()?.concat()))
                }
                keyword => rules.extend(
                    self.keyword(schema, keyword, value).ok_or_else(|| format!("`{keyword}` has the wrong form"))?,
                ),
            }
        }
        Ok(rules)
    }

    fn keyword(&mut self, schema: &'a Value, keyword: &str, value: &'a Value) -> Option<Vec<Rule<'a>>> {
        let first_of = |keywords: [&'static str; 3]| keywords.into_iter().find(|keyword| schema.get(keyword).is_some());
        let count = |keyword: &str, default| schema.get(keyword).map_or(Some(default), as_count);
        let sized = if keyword.ends_with("Length") {
            Kind::String
        } else if keyword.ends_with("Items") {
            Kind::Array
        } else {
            Kind::Object
        };
        let bound = |is_upper, is_exclusive| Some(Rule::Bound { limit: value.as_f64()?, is_upper, is_exclusive });
        Some(vec![match keyword {
            "const" => Rule::Values(std::slice::from_ref(value)),
            "enum" => Rule::Values(value.as_array()?),
            "minimum" => bound(false, schema["exclusiveMinimum"] == true)?,
            "maximum" => bound(true, schema["exclusiveMaximum"] == true)?,
            "exclusiveMinimum" | "exclusiveMaximum" if !value.is_boolean() => {
                bound(keyword == "exclusiveMaximum", true)?
            }
            "multipleOf" => Rule::MultipleOf(value.as_f64().filter(|step| *step > 0.0)?),
            "minLength" | "minItems" | "minProperties" => Rule::Size(sized, as_count(value)?, UNBOUNDED),
            "maxLength" | "maxItems" | "maxProperties" => Rule::Size(sized, 0, as_count(value)?),
            "pattern" => Rule::Pattern { text: value.as_str()?, is_negated: false },
            "format" => Rule::Format(value.as_str()?),
            "prefixItems" | "items" if value.is_array() => {
                let terms = self.list(value, keyword)?.into_iter().enumerate();
                return Some(terms.map(|(index, term)| Rule::Items(index..index + 1, term)).collect());
            }
            "items" => {
                Rule::Items(schema["prefixItems"].as_array().map_or(0, Vec::len)..UNBOUNDED, self.term(value, keyword))
            }
            "additionalItems" if schema["items"].is_array() => {
                Rule::Items(schema["items"].as_array()?.len()..UNBOUNDED, self.term(value, keyword))
            }
            "contains" => {
                Rule::Contains(self.term(value, keyword), count("minContains", 1)?, count("maxContains", UNBOUNDED)?)
            }
            "uniqueItems" if value.as_bool()? => Rule::Unique,
            _ if first_of(["properties", "patternProperties", "additionalProperties"]) == Some(keyword) => {
                Rule::Members(Rc::new(Members {
                    named: self.named(schema, "properties")?,
                    patterns: self.named(schema, "patternProperties")?,
                    other: self.inner(schema, "additionalProperties"),
                }))
            }
            "required" => return required(Some(value).filter(|names| names.is_array())?),
            "propertyNames" => Rule::Names(self.term(value, keyword)),
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                return value.as_object()?.iter().map(|(name, needs)| self.dependency(keyword, name, needs)).collect();
            }
            "allOf" => return Some(self.list(value, keyword)?.into_iter().map(Rule::Holds).collect()),
            "anyOf" => Rule::AnyOf(self.list(value, keyword)?.into()),
            "oneOf" => Rule::OneOf(self.list(value, keyword)?.into()),
            "not" => Rule::Holds(!self.term(value, keyword)),
            "if" => {
                let condition = self.term(value, keyword);
                Rule::AnyOf(Rc::new([(condition, "then"), (!condition, "else")].map(|(condition, keyword)| {
                    let terms = [condition].into_iter().chain(self.inner(schema, keyword));
                    self.part(terms.map(Rule::Holds).collect())
                })))
            }
            _ => return Some(Vec::new()),
        }])
    }

    fn dependency(&mut self, keyword: &str, name: &'a str, needs: &'a Value) -> Option<Rule<'a>> {
        let mut with_it = match needs {
            Value::Array(_) | Value::String(_) => required(needs)?,
            _ => vec![Rule::Holds(self.term(needs, &format!("{keyword}/{name}")))],
        };
        with_it.push(Rule::Required(name));
        Some(Rule::AnyOf(Rc::new([self.part(vec![Rule::Member(name, Term::NONE)]), self.part(with_it)])))
    }
}
