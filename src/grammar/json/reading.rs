//! Reads a schema's keywords into rules.

use std::collections::HashMap;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use referencing::{Draft, Registry, Resolver};
use serde_json::Value;

use super::formula::{Atom, Count, Kind, Scope, Term, UNBOUNDED};
use super::{Result, formats, numbers, patterns};
use crate::grammar::cfg::Budget;
use crate::grammar::matcher::MAX_FORCED_BYTES;

const BASE_URI: &str = "json-schema:///";
const UNENFORCEABLE: [&str; 4] = ["unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"];
const MAX_PATH_BYTES: usize = 200;
const MAX_ID_BYTES: usize = 1024;
const SUBSCHEMA_WORK: usize = 32;
/// Schema generators leave these characters of a class's name unescaped in a `$ref`, although a URI can't have them.
const NOT_IN_FRAGMENT: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'[').add(b']').add(b'{').add(b'}').add(b'|').add(b'^');

pub enum Rule<'a> {
    Kinds(Vec<Kind>),
    /// The atom holds, or the value is of a kind that the atom doesn't apply to.
    Holds(Atom<'a>),
    /// The atom fails, or the value is of a kind that the atom doesn't apply to.
    Fails(Atom<'a>),
    Matches(Term),
    AnyOf(Vec<Term>),
    OneOf(Vec<Term>),
    /// The two outcomes of a condition, one of which must match.
    Either([Term; 2]),
}

#[derive(Default)]
pub struct Subschema<'a> {
    pub rules: Vec<Rule<'a>>,
    /// Where the subschema is, for error messages.
    pub path: String,
    /// The subschema's keyword that is the likeliest to make it costly.
    pub costly_keyword: Option<&'static str>,
}

/// A schema with an index of its ids and anchors. No other document is ever fetched.
pub struct Document {
    registry: Registry,
    draft: Draft,
}

impl Document {
    pub fn new(schema: &Value) -> Result<Self> {
        let draft = Draft::default().detect(schema).unwrap_or_default();
        check_ids(schema, if draft == Draft::Draft4 { "id" } else { "$id" }, 0)?;
        let resources = [(BASE_URI, draft.create_resource(schema.clone()))];
        let registry = Registry::options().draft(draft).build(resources);
        Ok(Self { registry: registry.map_err(|cause| format!("a `$ref` or `$id` can't be used: {cause}"))?, draft })
    }

    /// Returns every subschema that the JSON pointers lead to, and the term for each pointer.
    pub fn read<'a>(&'a self, pointers: &[&str], budget: &'a Budget) -> Result<(Vec<Subschema<'a>>, Vec<Term>)> {
        let resolver = self.registry.try_resolver(BASE_URI).map_err(|cause| cause.to_string())?;
        let root = resolver.lookup("#").map_err(|cause| cause.to_string())?.contents();
        let resolver = resolver.in_subresource(self.draft.create_resource_ref(root)).unwrap_or(resolver);
        let mut reader = Reader {
            subschemas: vec![Subschema::default()],
            known: HashMap::new(),
            unread: Vec::new(),
            path: String::new(),
            resolver,
            draft: self.draft,
            budget,
        };
        let mut terms = Vec::new();
        for pointer in pointers {
            let schema = root.pointer(pointer).ok_or_else(|| format!("#{pointer} is not in the schema"))?;
            terms.push(reader.queue(schema, format!("#{pointer}"), reader.resolver.clone()));
        }
        while let Some((term, schema, resolver)) = reader.unread.pop() {
            reader.path.clone_from(&reader.subschemas[term.index].path);
            reader.resolver = resolver;
            let rules = reader.rules(schema).map_err(|cause| format!("at {}, {cause}", reader.path))?;
            reader.subschemas[term.index].rules = rules;
        }
        Ok((reader.subschemas, terms))
    }
}

struct Reader<'a> {
    subschemas: Vec<Subschema<'a>>,
    known: HashMap<*const Value, Term>,
    unread: Vec<(Term, &'a Value, Resolver<'a>)>,
    /// The path and the resolver of the subschema that is being read.
    path: String,
    resolver: Resolver<'a>,
    draft: Draft,
    budget: &'a Budget,
}

fn at_least<'a>(min: usize, scope: Scope<'a>, term: Term) -> Rule<'a> {
    Rule::Holds(Atom::Count(Count { scope, term, min }))
}

fn at_most<'a>(max: usize, scope: Scope<'a>, term: Term) -> Rule<'a> {
    Rule::Fails(Atom::Count(Count { scope, term, min: max.saturating_add(1) }))
}

fn every(scope: Scope<'_>, term: Term) -> Rule<'_> {
    at_most(0, scope, !term)
}

fn required(name: &str) -> Rule<'_> {
    at_least(1, Scope::Name(name), Term::ANY)
}

pub fn strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> Atom<'a> {
    let mut sorted = Vec::from_iter(texts);
    sorted.sort_unstable();
    sorted.dedup();
    Atom::Strings(sorted.into())
}

fn kind_of(value: &Value) -> Kind {
    match value {
        Value::Null => Kind::Null,
        Value::Bool(false) => Kind::False,
        Value::Bool(true) => Kind::True,
        Value::Number(_) => Kind::Number,
        Value::String(_) => Kind::String,
        Value::Array(_) => Kind::Array,
        Value::Object(_) => Kind::Object,
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn types(names: &[Value]) -> Result<Vec<Rule<'static>>> {
    let mut kinds = Vec::new();
    for name in names {
        match name.as_str().unwrap_or_default() {
            "null" => kinds.push(Kind::Null),
            "boolean" => kinds.extend([Kind::False, Kind::True]),
            "integer" | "number" => kinds.push(Kind::Number),
            "string" => kinds.push(Kind::String),
            "array" => kinds.push(Kind::Array),
            "object" => kinds.push(Kind::Object),
            _ => return Err(format!("has {name}, which is no type")),
        }
    }
    let mut rules = vec![Rule::Kinds(kinds)];
    if !names.iter().any(|name| name == "number") {
        rules.push(Rule::Holds(Atom::Integer));
    }
    Ok(rules)
}

fn well_formed<T>(value: Option<T>) -> Result<T> {
    value.ok_or_else(|| "has the wrong form".to_owned())
}

fn size(value: &Value) -> Result<usize> {
    let whole = value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0);
    well_formed(whole.map(|number| number as usize))
}

fn required_names(names: &Value) -> Result<Vec<Rule<'_>>> {
    one_or_many(names).iter().try_for_each(check_constant)?;
    one_or_many(names).iter().map(|name| well_formed(name.as_str().map(required))).collect()
}

impl<'a> Reader<'a> {
    fn add(&mut self, rules: Vec<Rule<'a>>) -> Term {
        self.subschemas.push(Subschema { rules, path: self.path.clone(), costly_keyword: None });
        Term { index: self.subschemas.len() - 1, is_negated: false }
    }

    /// Returns the term for a subschema, and queues it to be read if it is new.
    fn queue(&mut self, schema: &'a Value, mut path: String, resolver: Resolver<'a>) -> Term {
        const COSTLY: [&str; 11] = [
            "oneOf",
            "not",
            "if",
            "dependencies",
            "dependentSchemas",
            "dependentRequired",
            "patternProperties",
            "contains",
            "anyOf",
            "allOf",
            "pattern",
        ];
        if let Value::Bool(holds) = schema {
            return if *holds { Term::ANY } else { Term::NONE };
        }
        if let Some(term) = self.known.get(&(schema as _)) {
            return *term;
        }
        path.truncate(path.floor_char_boundary(MAX_PATH_BYTES));
        let costly_keyword = COSTLY.into_iter().find(|keyword| schema.get(keyword).is_some());
        let term = Term { index: self.subschemas.len(), is_negated: false };
        self.subschemas.push(Subschema { rules: Vec::new(), path, costly_keyword });
        self.known.insert(schema, term);
        self.unread.push((term, schema, resolver));
        term
    }

    /// Returns the term for a subschema that is nested in the current one. `steps` is the path from there.
    fn nested(&mut self, schema: &'a Value, steps: &str) -> Term {
        let resolver = self.resolver.in_subresource(self.draft.create_resource_ref(schema));
        self.queue(schema, format!("{}/{steps}", self.path), resolver.unwrap_or_else(|_| self.resolver.clone()))
    }

    /// Charges for subschemas before they are added.
    fn charge(&self, subschemas: usize) -> Result<()> {
        self.budget
            .spend(SUBSCHEMA_WORK * subschemas)
            .map_err(|_| "passes the limit on the work of compiling".to_owned())
    }

    fn list(&mut self, list: &'a Value, keyword: &str) -> Result<Vec<Term>> {
        let items = well_formed(list.as_array())?.iter().enumerate();
        self.charge(items.len())?;
        Ok(items.map(|(index, item)| self.nested(item, &format!("{keyword}/{index}"))).collect())
    }

    fn rules(&mut self, schema: &'a Value) -> Result<Vec<Rule<'a>>> {
        let keywords = schema.as_object().ok_or("a schema must be an object, true or false")?;
        // Up to draft 7, the keywords beside a `$ref` are ignored.
        let reads_only_reference = self.draft <= Draft::Draft7 && keywords.contains_key("$ref");
        let mut rules = Vec::new();
        for (keyword, value) in keywords.iter().filter(|(keyword, _)| !reads_only_reference || *keyword == "$ref") {
            rules.extend(self.keyword(schema, keyword, value).map_err(|cause| format!("`{keyword}` {cause}"))?);
        }
        Ok(rules)
    }

    fn keyword(&mut self, schema: &'a Value, keyword: &str, value: &'a Value) -> Result<Vec<Rule<'a>>> {
        let minimum = |is_exclusive| well_formed(value.as_number()).map(|limit| Atom::Minimum { limit, is_exclusive });
        let rule = match keyword {
            _ if UNENFORCEABLE.contains(&keyword) && *value != true => return Err("is not supported".to_owned()),
            "$ref" => {
                let reference = well_formed(value.as_str())?;
                let found = self.resolver.lookup(&utf8_percent_encode(reference, NOT_IN_FRAGMENT).to_string());
                let (target, resolver, _) = found.map_err(|_| format!("{value} is not in the schema"))?.into_inner();
                Rule::Matches(self.queue(target, reference.to_owned(), resolver))
            }
            "type" => return types(one_or_many(value)),
            "const" => Rule::Matches(self.constants(std::slice::from_ref(value))?),
            "enum" => Rule::Matches(self.constants(well_formed(value.as_array())?)?),
            "allOf" => return Ok(self.list(value, keyword)?.into_iter().map(Rule::Matches).collect()),
            "anyOf" => Rule::AnyOf(self.list(value, keyword)?),
            "oneOf" => Rule::OneOf(self.list(value, keyword)?),
            "not" => Rule::Matches(!self.nested(value, keyword)),
            "if" if schema.get("then").or(schema.get("else")).is_some() => {
                let condition = self.nested(value, keyword);
                Rule::Either([(condition, "then"), (!condition, "else")].map(|(condition, keyword)| {
                    let outcome = schema.get(keyword).map_or(Term::ANY, |outcome| self.nested(outcome, keyword));
                    self.add(vec![Rule::Matches(condition), Rule::Matches(outcome)])
                }))
            }

            // Draft 4 makes a bound exclusive with a Boolean beside it.
            "minimum" => Rule::Holds(minimum(schema["exclusiveMinimum"] == true)?),
            "maximum" => Rule::Fails(minimum(schema["exclusiveMaximum"] != true)?),
            "exclusiveMinimum" if !value.is_boolean() => Rule::Holds(minimum(true)?),
            "exclusiveMaximum" if !value.is_boolean() => Rule::Fails(minimum(false)?),
            "multipleOf" => {
                let step = well_formed(value.as_number())?;
                numbers::check_step(step)?;
                Rule::Holds(Atom::MultipleOf(step))
            }

            "minLength" => Rule::Holds(Atom::MinLength(size(value)?)),
            "maxLength" => Rule::Fails(Atom::MinLength(size(value)?.saturating_add(1))),
            "pattern" => Rule::Holds(self.checked_pattern(well_formed(value.as_str())?)?),
            "format" => {
                return Ok(Vec::from_iter(
                    value.as_str().and_then(formats::pattern).map(Atom::Pattern).map(Rule::Holds),
                ));
            }
            _ => return self.container_keyword(schema, keyword, value),
        };
        Ok(vec![rule])
    }

    fn container_keyword(&mut self, schema: &'a Value, keyword: &str, value: &'a Value) -> Result<Vec<Rule<'a>>> {
        let items_after = |keyword: &str| Scope::Items(schema[keyword].as_array().map_or(0, Vec::len), UNBOUNDED);
        let mut rules = Vec::new();
        match keyword {
            "minItems" => rules.push(at_least(size(value)?, Scope::ALL_ITEMS, Term::ANY)),
            "maxItems" => rules.push(at_most(size(value)?, Scope::ALL_ITEMS, Term::ANY)),
            "prefixItems" | "items" if value.is_array() => {
                let terms = self.list(value, keyword)?.into_iter().enumerate();
                rules.extend(terms.map(|(index, term)| every(Scope::Items(index, index + 1), term)));
            }
            "items" => rules.push(every(items_after("prefixItems"), self.nested(value, keyword))),
            "additionalItems" if schema["items"].is_array() => {
                rules.push(every(items_after("items"), self.nested(value, keyword)));
            }
            "contains" => {
                let term = self.nested(value, keyword);
                rules.push(at_least(schema.get("minContains").map_or(Ok(1), size)?, Scope::ALL_ITEMS, term));
                if let Some(max) = schema.get("maxContains") {
                    rules.push(at_most(size(max)?, Scope::ALL_ITEMS, term));
                }
            }
            "uniqueItems" if well_formed(value.as_bool())? => {
                rules.push(Rule::Holds(Atom::Unique(self.known[&(schema as _)])));
            }

            "minProperties" => rules.push(at_least(size(value)?, Scope::ALL_KEYS, Term::ANY)),
            "maxProperties" => rules.push(at_most(size(value)?, Scope::ALL_KEYS, Term::ANY)),
            "required" => return required_names(well_formed(Some(value).filter(|names| names.is_array()))?),
            "properties" => {
                for (name, property) in well_formed(value.as_object())? {
                    self.charge(1)?;
                    check_name(name)?;
                    let term = self.nested(property, &format!("{keyword}/{name}"));
                    rules.extend([Rule::Holds(Atom::Declares(name)), every(Scope::Name(name), term)]);
                }
            }
            "patternProperties" => {
                for (pattern, property) in well_formed(value.as_object())? {
                    let keys = Rule::Holds(self.checked_pattern(pattern)?);
                    let keys = self.add(vec![keys]);
                    let term = self.nested(property, &format!("{keyword}/{pattern}"));
                    rules.extend([Rule::Holds(Atom::Opens), every(Scope::Keys(keys), term)]);
                }
            }
            "additionalProperties" => {
                let keys_of =
                    |keyword: &str| schema[keyword].as_object().into_iter().flatten().map(|(key, _)| key.as_str());
                let covered = keys_of("patternProperties").map(Atom::Pattern).chain([strings(keys_of("properties"))]);
                let others = self.add(covered.map(Rule::Fails).collect());
                rules.push(every(Scope::Keys(others), self.nested(value, keyword)));
                if *value != false {
                    rules.push(Rule::Holds(Atom::Opens));
                }
            }
            "propertyNames" => rules.push(every(Scope::Keys(!self.nested(value, keyword)), Term::NONE)),
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                for (name, needs) in well_formed(value.as_object())? {
                    self.charge(3)?;
                    let with_it = match needs {
                        Value::Array(_) | Value::String(_) => self.add(required_names(needs)?),
                        _ => self.nested(needs, &format!("{keyword}/{name}")),
                    };
                    let without_it = self.add(vec![every(Scope::Name(name), Term::NONE)]);
                    let with_it = self.add(vec![required(name), Rule::Matches(with_it)]);
                    rules.push(Rule::Either([without_it, with_it]));
                }
            }
            // OpenAPI requires this property, and pydantic refuses a value without it even if it has a default.
            "discriminator" if schema.get("oneOf").or(schema.get("anyOf")).is_some() => {
                rules.extend(value["propertyName"].as_str().map(required));
            }
            _ => {}
        }
        Ok(rules)
    }

    /// Returns a term that only `values` match.
    fn constants(&mut self, values: &'a [Value]) -> Result<Term> {
        self.charge(1 + values.iter().filter(|value| value.is_array() || value.is_object()).count())?;
        let mut branches = Vec::new();
        let mut scalar_kinds = Vec::new();
        for value in values {
            let mut rules = vec![Rule::Kinds(vec![kind_of(value)])];
            match value {
                Value::Array(items) => {
                    let sizes = [at_least, at_most].map(|bound| bound(items.len(), Scope::ALL_ITEMS, Term::ANY));
                    rules.extend(sizes);
                    for (index, item) in items.iter().enumerate() {
                        rules.push(every(Scope::Items(index, index + 1), self.constants(std::slice::from_ref(item))?));
                    }
                }
                Value::Object(members) => {
                    let others = self.add(vec![Rule::Fails(strings(members.keys().map(String::as_str)))]);
                    rules.push(every(Scope::Keys(others), Term::NONE));
                    for (name, member) in members {
                        rules.push(at_least(1, Scope::Name(name), self.constants(std::slice::from_ref(member))?));
                    }
                }
                _ => {
                    check_constant(value)?;
                    if !scalar_kinds.contains(&kind_of(value)) {
                        scalar_kinds.push(kind_of(value));
                    }
                    continue;
                }
            }
            branches.push(self.add(rules));
        }
        let numbers = Atom::Numbers(values.iter().filter_map(Value::as_number).collect());
        let texts = strings(values.iter().filter_map(Value::as_str));
        let scalars = self.add(vec![Rule::Kinds(scalar_kinds), Rule::Holds(numbers), Rule::Holds(texts)]);
        if branches.is_empty() {
            return Ok(scalars);
        }
        branches.push(scalars);
        Ok(self.add(vec![Rule::AnyOf(branches)]))
    }

    fn checked_pattern(&self, pattern: &'a str) -> Result<Atom<'a>> {
        patterns::check(pattern, self.budget)?;
        Ok(Atom::Pattern(pattern))
    }
}

/// Fails if the ids around some subschema are too long. Each nested id and reference stores a copy of them.
fn check_ids(value: &Value, keyword: &str, outer_bytes: usize) -> Result<()> {
    let bytes = outer_bytes + value[keyword].as_str().map_or(0, str::len);
    if bytes > MAX_ID_BYTES {
        return Err(format!("a subschema's `{keyword}` and those around it take more than {MAX_ID_BYTES} bytes"));
    }
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    members.chain(value.as_array().into_iter().flatten()).try_for_each(|inner| check_ids(inner, keyword, bytes))
}

fn check_name(name: &str) -> Result<()> {
    check_constant(&name.into())
}

fn check_constant(value: &Value) -> Result<()> {
    if value.is_f64() && value.as_f64().is_some_and(|number| number.abs() >= i64::MAX as f64) {
        return Err(format!("has the number {value}, which is beyond 64 bits and may be rounded; make it a string"));
    }
    if value.is_string() && value.to_string().len() > MAX_FORCED_BYTES {
        return Err(format!("has a string of more than {MAX_FORCED_BYTES} bytes"));
    }
    Ok(())
}
