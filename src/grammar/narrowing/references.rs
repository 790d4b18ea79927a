//! Finds what a `$ref` refers to, by pointer, anchor or id.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

pub struct References<'a> {
    root: &'a Value,
    by_id: HashMap<Url, &'a Value>,
    /// The absolute form of each `$ref`, by the address of the schema that has it.
    targets: HashMap<*const Value, Url>,
}

impl<'a> References<'a> {
    pub fn of(root: &'a Value) -> Self {
        let base = Url::parse("schema:/").expect("it is a URL");
        let mut references = Self { root, by_id: HashMap::from([(base.clone(), root)]), targets: HashMap::new() };
        references.index(root, &base);
        references
    }

    fn index(&mut self, value: &'a Value, outer: &Url) {
        // Ids are limited in length, because every reference stores a copy of its base URL.
        const MAX_ID_BYTES: usize = 512;
        let join = |base: &Url, text: &str| {
            base.join(text.strip_suffix('#').filter(|rest| !rest.is_empty()).unwrap_or(text)).ok()
        };
        let own = ["$id", "id"]
            .iter()
            .find_map(|key| join(outer, value[key].as_str()?))
            .filter(|id| id.as_str().len() <= MAX_ID_BYTES);
        let base = own.as_ref().unwrap_or(outer);
        let anchor = value["$anchor"].as_str().and_then(|name| join(base, &format!("#{name}")));
        for id in own.clone().into_iter().chain(anchor) {
            self.by_id.entry(id).or_insert(value);
        }
        self.targets.extend(value["$ref"].as_str().and_then(|text| Some((value as _, join(base, text)?))));
        let inner = value
            .as_array()
            .into_iter()
            .flatten()
            .chain(value.as_object().into_iter().flat_map(|members| members.values()));
        for child in inner {
            self.index(child, base);
        }
    }

    pub fn target(&self, referrer: &Value) -> Option<&'a Value> {
        let mut url = self.targets.get(&(referrer as _))?.clone();
        if let Some(named) = self.by_id.get(&url) {
            return Some(named);
        }
        let pointer = percent_decode_str(url.fragment()?).decode_utf8_lossy().into_owned();
        url.set_fragment(None);
        // Some schema generators give ids to subschemas but still use `#` to mean the whole document.
        let in_document = || {
            self.root.pointer(&pointer).filter(|_| referrer["$ref"].as_str().is_some_and(|text| text.starts_with('#')))
        };
        self.by_id.get(&url).and_then(|resource| resource.pointer(&pointer)).or_else(in_document)
    }
}
