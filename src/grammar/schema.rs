//! Rewrites a JSON schema where llguidance would refuse it needlessly or get it wrong. Any value that fits the result
//! fits the original.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::{Value, json};

use super::patterns::PatternBudget;
use super::subschemas::{Node, target, visit};

const UNENFORCEABLE: [&str; 10] = [
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "not",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];
/// llguidance holds numbers as f64, and integer bounds as i64.
const EXACT_INTEGERS: u64 = 1 << 53;
const WIDEST_BOUND: f64 = 9.22e18;
/// A large bound is tightened by this fraction. It is several ULPs of an f64, which covers rounding and exclusive
/// bounds.
const BOUND_MARGIN: f64 = 1e-15;
const NOT_IN_FRAGMENT: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'[').add(b']').add(b'{').add(b'}').add(b'|').add(b'^');
/// Matches only real dates. llguidance's own date format also allows a year 0, and February 29 in every year.
pub(super) const REAL_DATE: &str = "(([1-9]...|.[1-9]..|..[1-9].|...[1-9])-(0[13-9]-..|1.-..|02-([01].|2[0-8]))\
                         |(..(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)";

/// Rewrites `schema`, which must be an object, into one that llguidance enforces correctly.
pub fn enforceable(schema: &Value, patterns: &mut PatternBudget) -> Result<Value, String> {
    let mut schema = schema.clone();
    let mut tags = Vec::new();
    let mut has_merged_objects = false;
    visit(&mut schema, &mut |node| {
        has_merged_objects |= merges_objects(node);
        check_keywords(node)?;
        patterns.spend(node)?;
        restate_numbers(node)?;
        restate_format(node);
        restate_tagged_union(node, &mut tags);
        if let Some(Value::String(reference)) = node.get_mut("$ref") {
            *reference = utf8_percent_encode(reference, NOT_IN_FRAGMENT).to_string();
        }
        Ok(())
    })?;
    for (pointer, tag) in tags {
        if let Some(Value::Object(branch)) = schema.pointer_mut(&pointer) {
            add_to_list(branch, "required", tag);
        }
    }
    // If an object is merged from several subschemas, `additionalProperties: false` in one would forbid the others'
    // properties.
    if !has_merged_objects {
        visit(&mut schema, &mut |node| {
            close_object(node);
            Ok(())
        })?;
    } else if let Some(root) = schema.as_object_mut().filter(|root| !merges_objects(root)) {
        close_object(root);
    }
    Ok(schema)
}

fn add_to_list(node: &mut Node, keyword: &str, item: Value) {
    if let Some(list) = node.entry(keyword).or_insert(json!([])).as_array_mut().filter(|list| !list.contains(&item)) {
        list.push(item);
    }
}

fn check_keywords(node: &mut Node) -> Result<(), String> {
    node.retain(|keyword, value| match keyword.as_str() {
        "uniqueItems" => *value != false,
        "propertyNames" => ![json!(true), json!({}), json!({"type": "string"})].contains(value),
        _ => true,
    });
    let found = UNENFORCEABLE.into_iter().find(|keyword| node.contains_key(*keyword));
    found.map_or(Ok(()), |keyword| Err(format!("`{keyword}` is not supported")))
}

fn inexact_integer(value: &Value) -> Option<&Value> {
    match value {
        Value::Array(items) => items.iter().find_map(inexact_integer),
        Value::Object(fields) => fields.values().find_map(inexact_integer),
        Value::Number(number) => {
            let whole = number.as_i128().unwrap_or_else(|| number.as_f64().unwrap_or_default() as i128);
            (whole.unsigned_abs() > EXACT_INTEGERS.into()).then_some(value)
        }
        _ => None,
    }
}

fn restate_numbers(node: &mut Node) -> Result<(), String> {
    if let Some(number) = ["const", "enum"].into_iter().find_map(|keyword| inexact_integer(node.get(keyword)?)) {
        return Err(format!("the number {number} is beyond 2^53 and would be rounded; make it a string"));
    }
    for (keyword, outward) in
        [("minimum", -1.0), ("exclusiveMinimum", -1.0), ("maximum", 1.0), ("exclusiveMaximum", 1.0)]
    {
        let Some(value) = node.get_mut(keyword) else { continue };
        let Some(bound) = value.as_f64().filter(|bound| bound.abs() >= EXACT_INTEGERS as f64) else { continue };
        let reach = outward * bound - bound.abs() * BOUND_MARGIN;
        if reach < -WIDEST_BOUND {
            return Err(format!("`{keyword}` leaves only numbers beyond {WIDEST_BOUND:e}"));
        }
        *value = (outward * reach.min(WIDEST_BOUND)).into();
        if reach < 0.0 {
            // llguidance can't handle an unbounded range that starts at such a large bound, so we add the other bound.
            node.entry(if outward < 0.0 { "maximum" } else { "minimum" }).or_insert((-outward * WIDEST_BOUND).into());
        }
    }
    Ok(())
}

/// Tightens or drops a node's `format`. JSON Schema treats a format that a validator doesn't know as an annotation.
fn restate_format(node: &mut Node) {
    let Some(format) = node.get("format").and_then(Value::as_str) else { return };
    let pattern = match format {
        "duration" | "email" | "hostname" | "ipv4" | "ipv6" | "uri" | "uuid" => return,
        "date" => format!("^{REAL_DATE}"),
        // The pattern rules out a leap second, because few programs can parse one.
        "date-time" => format!("^{REAL_DATE}.{{7}}[0-5]"),
        "time" => "^.{6}[0-5]".to_owned(),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            let pattern = format!("^.{{14}}{}.{{4}}[89abAB]", &format[4..]);
            node["format"] = "uuid".into();
            pattern
        }
        _ => return drop(node.shift_remove("format")),
    };
    if *node.entry("pattern").or_insert(pattern.as_str().into()) != pattern {
        add_to_list(node, "allOf", json!({"pattern": pattern}));
    }
}

/// Turns a `oneOf` with a `discriminator` into an `anyOf`, and notes the tag that each branch must require. The
/// branches exclude each other once their tag is present, so it is required even if it has a default.
fn restate_tagged_union(node: &mut Node, tags: &mut Vec<(String, Value)>) {
    let tag = node.get("discriminator").map(|union| union["propertyName"].clone()).filter(Value::is_string);
    let branches = node.get("oneOf").and_then(Value::as_array).filter(|_| !node.contains_key("anyOf"));
    let pointers: Option<Vec<_>> = branches.and_then(|all| all.iter().map(|one| target(one.as_object()?)).collect());
    let (Some(tag), Some(pointers)) = (tag, pointers) else { return };
    tags.extend(pointers.into_iter().map(|pointer| (pointer, tag.clone())));
    // llguidance can't follow a recursive `$ref` that has other keywords beside it.
    node.shift_remove("discriminator");
    let branches = node.shift_remove("oneOf");
    node.extend(branches.map(|branches| ("anyOf".to_owned(), branches)));
}

fn merges_objects(node: &Node) -> bool {
    let has = |keywords: &[&str]| keywords.iter().filter(|keyword| node.contains_key(**keyword)).count();
    let own = has(&["properties", "patternProperties", "required", "minProperties", "items", "prefixItems"]).min(1);
    let listed = node.get("allOf").and_then(Value::as_array).map_or(0, Vec::len);
    own + listed + has(&["$ref", "anyOf", "oneOf", "const", "enum"]) > 1
}

/// Forbids properties that the node doesn't name. Otherwise a model can make up properties until it is cut off.
fn close_object(node: &mut Node) {
    let Some(named) = node.get("properties").and_then(Value::as_object).filter(|named| !named.is_empty()) else {
        return;
    };
    let mut required = node.get("required").and_then(Value::as_array).into_iter().flatten();
    let names_all = required.all(|name| name.as_str().is_some_and(|name| named.contains_key(name)));
    if names_all && !node.contains_key("patternProperties") && !node.contains_key("minProperties") {
        node.entry("additionalProperties").or_insert(false.into());
    }
}
