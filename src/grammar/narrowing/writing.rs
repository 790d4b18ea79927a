//! Writes the cases as a JSON schema, with one entry in `$defs` for each list of terms that applies to some value.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value, json};

use super::cases::{Cases, Solver};
use super::reading::read;
use super::rules::{Kind, Result, Rule, Term};
use super::scalars::numbers;

const MAX_WRITTEN_BYTES: usize = 1 << 20;
/// A definition is inlined if it is no longer than this and refers to no other definition.
const INLINE_BYTES: usize = 48;

pub struct Narrowed {
    pub schema: Value,
    /// The keys of the arrays whose `uniqueItems` must be enforced while decoding. The empty key means every array.
    pub distinct_keys: BTreeSet<String>,
}

/// One case as a schema.
pub struct Form {
    pub schema: Value,
    /// The definitions that every value of this schema must contain a value of.
    pub needs: Vec<usize>,
    /// This is set for an array whose `uniqueItems` must be enforced while decoding, because its schema doesn't do so.
    pub is_guarded: bool,
}

impl From<Value> for Form {
    fn from(schema: Value) -> Self {
        Self { schema, needs: Vec::new(), is_guarded: false }
    }
}

pub struct Writer<'a> {
    pub solver: Solver<'a>,
    definitions: Vec<Vec<Term>>,
    numbers: HashMap<Vec<Term>, usize>,
    /// The keys under which each definition is used.
    uses: BTreeSet<(usize, &'a str)>,
}

/// Returns a bare number that stands in for a definition until `link` replaces it. It can't be confused with a user's
/// constant, because constants are always wrapped in `enum` or `const`.
pub fn placeholder(definition: usize) -> Value {
    definition.into()
}

impl<'a> Writer<'a> {
    pub fn definition(&mut self, terms: &[Term], key: &'a str) -> usize {
        let number = *self.numbers.entry(self.solver.simplified(terms)).or_insert_with_key(|terms| {
            self.definitions.push(terms.clone());
            self.definitions.len() - 1
        });
        self.uses.insert((number, key));
        number
    }

    pub fn cases(&mut self, terms: &[Term]) -> Result<Cases<'a>> {
        Ok(self.solver.cases(terms)?.expect("nothing is being split"))
    }

    fn forms(&mut self, terms: &[Term]) -> Result<Vec<Form>> {
        if terms.is_empty() {
            return Ok(vec![json!({}).into()]);
        }
        let cases = self.cases(terms)?;
        let mut forms = Vec::new();
        let mut constants = Vec::new();
        let mut of_numbers = Vec::new();
        for case in cases.iter() {
            match (self.solver.listed_values(case)?, case.kind) {
                (Some(values), _) => constants.extend(values),
                (None, Kind::String) => forms.push(self.solver.string(case)?.into()),
                (None, Kind::Array | Kind::Object)
                    if case.rules.iter().any(|rule| matches!(rule, Rule::NotValues(_))) => {}
                (None, Kind::Array) => forms.extend(self.array(case)?),
                (None, Kind::Object) => forms.extend(self.object(case)?),
                (None, _) => of_numbers.push(case),
            }
        }
        forms.extend(numbers(&of_numbers).into_iter().map(Form::from));
        if !constants.is_empty() {
            forms.push(json!({"enum": constants}).into());
        }
        let mut seen = BTreeSet::new();
        forms.retain(|form: &Form| seen.insert(form.schema.to_string()));
        Ok(forms)
    }
}

/// Drops the forms that need a definition that no finite value satisfies.
fn keep_finite(definitions: &mut [Vec<Form>]) {
    let mut is_finite = vec![false; definitions.len()];
    let mut has_grown = true;
    while std::mem::take(&mut has_grown) {
        for (number, forms) in definitions.iter().enumerate().rev() {
            if !is_finite[number] && forms.iter().any(|form| form.needs.iter().all(|&need| is_finite[need])) {
                is_finite[number] = true;
                has_grown = true;
            }
        }
    }
    for forms in definitions {
        forms.retain(|form| form.needs.iter().all(|&need| is_finite[need]));
    }
}

fn placeholders(schema: &mut Value) -> Vec<&mut Value> {
    let held =
        schema.as_object_mut().into_iter().flatten().flat_map(|(keyword, value)| match (keyword.as_str(), value) {
            ("properties" | "patternProperties", Value::Object(members)) => members.values_mut().collect(),
            ("prefixItems", Value::Array(items)) => items.iter_mut().collect(),
            ("items" | "additionalProperties", value) => vec![value],
            _ => Vec::new(),
        });
    held.filter(|value| value.is_number()).collect()
}

fn link(mut definitions: Vec<Vec<Form>>) -> Value {
    let use_of = |(number, forms): (usize, &mut Vec<Form>)| {
        let is_short = |form: &mut Form| {
            placeholders(&mut form.schema).is_empty() && form.schema.to_string().len() <= INLINE_BYTES
        };
        let is_inline = number > 0 && forms.len() == 1 && is_short(&mut forms[0]);
        match &forms[..] {
            [] => false.into(),
            [only] if is_inline => only.schema.clone(),
            _ => json!({"$ref": format!("#/$defs/{number}")}),
        }
    };
    let uses = Vec::from_iter(definitions.iter_mut().enumerate().map(use_of));
    let mut written = Map::new();
    for (number, forms) in definitions.into_iter().enumerate().filter(|(number, _)| uses[*number].get("$ref").is_some())
    {
        let mut schemas = Vec::from_iter(forms.into_iter().map(|form| form.schema));
        for place in schemas.iter_mut().flat_map(placeholders) {
            *place = uses[place.as_u64().expect("it is a definition's number") as usize].clone();
        }
        let schema = if schemas.len() == 1 { schemas.remove(0) } else { json!({"anyOf": schemas}) };
        written.insert(number.to_string(), schema);
    }
    json!({"$ref": "#/$defs/0", "$defs": written})
}

/// Narrows `schema`. `key` is the name that the whole value is written under, or empty. This needs a deep stack.
pub fn narrow(schema: &Value, key: &str) -> Result<Narrowed> {
    let (parts, root) = read(schema)?;
    let mut writer =
        Writer { solver: Solver::new(&parts), definitions: Vec::new(), numbers: HashMap::new(), uses: BTreeSet::new() };
    writer.definition(&[root], key);
    let mut definitions = Vec::new();
    let mut bytes = 0;
    while let Some(terms) = writer.definitions.get(definitions.len()).cloned() {
        let forms = writer.forms(&terms)?;
        bytes += 32 + forms.iter().map(|form| form.schema.to_string().len()).sum::<usize>();
        if bytes > MAX_WRITTEN_BYTES {
            return Err(format!("with its choices written out, it takes more than {MAX_WRITTEN_BYTES} bytes"));
        }
        definitions.push(forms);
    }
    keep_finite(&mut definitions);
    if definitions[0].is_empty() {
        return Err("no value that the server can write fits it".to_owned());
    }
    let guarded = writer.uses.iter().filter(|(number, _)| definitions[*number].iter().any(|form| form.is_guarded));
    Ok(Narrowed { distinct_keys: guarded.map(|(_, key)| (*key).to_owned()).collect(), schema: link(definitions) })
}
