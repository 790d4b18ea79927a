//! Visits the reachable subschemas of a JSON schema.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

pub type Node = Map<String, Value>;
/// A visitor may change the node. Its error says what is wrong with that node.
type Visitor<'a> = &'a mut dyn FnMut(&mut Node) -> Result<(), String>;

/// `HOLDERS` are the keywords that hold a schema or a list of schemas. `NAMED_HOLDERS` hold schemas by name.
const HOLDERS: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"];
const NAMED_HOLDERS: [&str; 2] = ["properties", "patternProperties"];

/// Returns the JSON pointer in a node's `$ref`, or `None` if the reference has another form.
pub fn target(node: &Node) -> Option<String> {
    let fragment = node.get("$ref")?.as_str()?.strip_prefix('#')?;
    (fragment.is_empty() || fragment.starts_with('/')).then(|| percent_decode_str(fragment).decode_utf8_lossy().into())
}

fn step(name: &str) -> String {
    format!("/{}", name.replace('~', "~0").replace('/', "~1"))
}

struct Walk<'a> {
    visitor: Visitor<'a>,
    pointers: Vec<String>,
    has_other_references: bool,
}

impl Walk<'_> {
    /// Visits `value` and the schemas nested in it. An error has a JSON pointer relative to `value`, and the cause.
    fn descend(&mut self, value: &mut Value) -> Result<(), (String, String)> {
        let under = |steps: String, (rest, cause): (String, String)| (steps + &rest, cause);
        if let Value::Array(items) = value {
            let visit = |(index, item)| self.descend(item).map_err(|fault| under(format!("/{index}"), fault));
            return items.iter_mut().enumerate().try_for_each(visit);
        }
        let Value::Object(node) = value else { return Ok(()) };
        (self.visitor)(node).map_err(|cause| (String::new(), cause))?;
        match target(node) {
            Some(pointer) => self.pointers.push(pointer),
            None => self.has_other_references |= node.contains_key("$ref"),
        }
        for (keyword, held) in node {
            if HOLDERS.contains(&keyword.as_str()) {
                self.descend(held).map_err(|fault| under(step(keyword), fault))?;
            } else if NAMED_HOLDERS.contains(&keyword.as_str()) {
                for (name, schema) in held.as_object_mut().into_iter().flatten() {
                    self.descend(schema).map_err(|fault| under(step(keyword) + &step(name), fault))?;
                }
            }
        }
        Ok(())
    }
}

/// Calls `visitor` on every subschema that is reachable from `root`. One that is both nested and the target of a `$ref`
/// is visited more than once.
pub fn visit(root: &mut Value, visitor: Visitor) -> Result<(), String> {
    let mut walk = Walk { visitor, pointers: vec![String::new()], has_other_references: false };
    let mut seen = HashSet::new();
    let mut takes_all_definitions = false;
    while let Some(pointer) = walk.pointers.pop() {
        if let Some(part) = root.pointer_mut(&pointer).filter(|_| seen.insert(pointer.clone())) {
            walk.descend(part).map_err(|(rest, cause)| format!("at #{pointer}{rest}, {cause}"))?;
        }
        // A reference by anchor or id may mean any definition, so all definitions are visited.
        if walk.has_other_references && !std::mem::replace(&mut takes_all_definitions, true) {
            for keyword in ["$defs", "definitions"] {
                let names = root[keyword].as_object().into_iter().flat_map(Map::keys);
                walk.pointers.extend(names.map(|name| step(keyword) + &step(name)));
            }
        }
    }
    Ok(())
}
