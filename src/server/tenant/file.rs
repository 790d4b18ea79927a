//! Parses the tenants file. Errors never quote the file's lines, because any part of the file may be an API key.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use toml::{Table, Value};

use super::account::Policy;

const FORMAT_VERSION: i64 = 1;
const FIELDS: [&str; 9] = [
    "name",
    "keys",
    "key_sha256",
    "training_keys",
    "training_key_sha256",
    "weight",
    "max_concurrent",
    "max_queued",
    "tokens_per_minute",
];
/// An error doesn't quote an unknown field's name if it is longer than this, since it may be a key.
const MAX_QUOTED_BYTES: usize = 20;
const DEFAULT_NAME: &str = "default";

#[derive(Debug, thiserror::Error)]
pub enum TenantsError {
    #[error("--api-key: {0}")]
    ApiKey(String),
    #[error("{}: {source}", path.display())]
    Unreadable { path: PathBuf, source: std::io::Error },
    #[error("{}: {mistake}", path.display())]
    Invalid { path: PathBuf, mistake: String },
}

pub type KeyDigest = [u8; 32];

pub fn digest(key: &[u8]) -> KeyDigest {
    Sha256::digest(key).into()
}

#[derive(Debug, PartialEq)]
pub struct TenantSpec {
    pub name: String,
    /// The digests of the tenant's API keys. An empty list lets every caller in.
    pub keys: Vec<KeyDigest>,
    /// The subset of `keys` that may also call the training routes.
    pub training_keys: Vec<KeyDigest>,
    pub policy: Policy,
}

impl TenantSpec {
    /// Creates the only tenant of a server that has no tenants file.
    pub fn sole(key: Option<&str>) -> Result<Self, TenantsError> {
        let keys = key.map(|key| plain_key(key.trim())).into_iter().collect::<Result<Vec<_>, _>>();
        let keys = keys.map_err(TenantsError::ApiKey)?;
        Ok(Self { name: DEFAULT_NAME.to_owned(), training_keys: keys.clone(), keys, policy: Policy::default() })
    }

    pub fn read_file(path: &Path) -> Result<Vec<Self>, TenantsError> {
        let bytes = std::fs::read(path).map_err(|source| TenantsError::Unreadable { path: path.to_owned(), source })?;
        Self::parse_text(&bytes).map_err(|mistake| TenantsError::Invalid { path: path.to_owned(), mistake })
    }

    #[cfg(fuzzing)]
    pub fn parse_file(bytes: &[u8]) -> Option<Vec<Self>> {
        Self::parse_text(bytes).ok()
    }

    fn parse_text(bytes: &[u8]) -> Result<Vec<Self>, String> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or("it is not UTF-8 text; save the file as UTF-8")?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let file: Table = text.parse().map_err(|error: toml::de::Error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
            format!("line {}: {}", before.iter().filter(|&&byte| byte == b'\n').count() + 1, error.message())
        })?;
        known_fields(&file, &["version", "tenant"])?;
        if file.get("version").is_some_and(|version| version.as_integer() != Some(FORMAT_VERSION)) {
            return Err(format!("`version` must be {FORMAT_VERSION}"));
        }
        let tables = file.get("tenant").and_then(Value::as_array).filter(|tables| !tables.is_empty());
        let numbered = tables.ok_or("it has no [[tenant]] table")?.iter().zip(1..);
        let specs: Vec<_> = numbered.map(|(table, number)| Self::parse(table, number)).collect::<Result<_, _>>()?;

        let mut names = HashSet::new();
        let mut owners = HashMap::new();
        for Self { name, keys, .. } in &specs {
            if !names.insert(name) {
                return Err(format!("two tenants are named `{name}`"));
            }
            if let Some(other) = keys.iter().filter_map(|key| owners.insert(key, name)).find(|other| *other != name) {
                return Err(format!("the tenants `{other}` and `{name}` have a key in common"));
            }
        }
        Ok(specs)
    }

    fn parse(table: &Value, number: usize) -> Result<Self, String> {
        let is_plain = |name: &&str| {
            (1..=64).contains(&name.len())
                && name.chars().all(|letter| letter.is_alphanumeric() || "-_.@ ".contains(letter))
        };
        let (Some(table), Some(name)) = (table.as_table(), table.get("name").and_then(Value::as_str).filter(is_plain))
        else {
            return Err(format!("tenant {number} needs a `name` of 1 to 64 letters, digits, spaces and -_.@"));
        };
        let read = || {
            known_fields(table, &FIELDS)?;
            let training_keys =
                [keys(table, "training_keys", plain_key)?, keys(table, "training_key_sha256", hashed_key)?].concat();
            let keys = [keys(table, "keys", plain_key)?, keys(table, "key_sha256", hashed_key)?, training_keys.clone()]
                .concat();
            if keys.is_empty() {
                return Err("it needs `keys` or `key_sha256`".to_owned());
            }
            Ok(Self { name: name.to_owned(), keys, training_keys, policy: policy(table)? })
        };
        read().map_err(|cause: String| format!("tenant `{name}`: {cause}"))
    }
}

fn known_fields(table: &Table, known: &[&str]) -> Result<(), String> {
    let Some(field) = table.keys().find(|field| !known.contains(&field.as_str())) else { return Ok(()) };
    let is_word =
        field.len() <= MAX_QUOTED_BYTES && field.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
    let field = if is_word { format!("the field `{field}`") } else { "a field".to_owned() };
    Err(format!("{field} is none of {}", known.join(", ")))
}

fn keys(table: &Table, field: &str, read: fn(&str) -> Result<KeyDigest, String>) -> Result<Vec<KeyDigest>, String> {
    let items: &[Value] = match table.get(field) {
        None => &[],
        Some(Value::Array(items)) => items,
        Some(value) => std::slice::from_ref(value),
    };
    let one = |(item, number): (&Value, usize)| {
        let key = item.as_str().ok_or_else(|| "it must be a quoted string".to_owned()).and_then(read);
        key.map_err(|cause| format!("entry {number} of `{field}`: {cause}"))
    };
    items.iter().zip(1..).map(one).collect()
}

fn plain_key(key: &str) -> Result<KeyDigest, String> {
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("a key must be printable ASCII without spaces, and not empty".to_owned());
    }
    Ok(digest(key.as_bytes()))
}

fn hashed_key(hex: &str) -> Result<KeyDigest, String> {
    let digits: Option<Vec<u8>> = hex.chars().map(|digit| Some(digit.to_digit(16)? as u8)).collect();
    let digits = digits.filter(|digits| digits.len() == 64).ok_or("it must be 64 hexadecimal digits")?;
    let hashed = std::array::from_fn(|index| digits[2 * index] << 4 | digits[2 * index + 1]);
    // A script produces the hash of an empty key when its variable is unset.
    if hashed == digest(b"") { Err("it is the hash of an empty key".to_owned()) } else { Ok(hashed) }
}

fn policy(table: &Table) -> Result<Policy, String> {
    let count = |field: &str, least: i64| {
        let read = |value: &Value| value.as_integer().filter(|count| (least..=1 << 40).contains(count));
        let wanted = || format!("`{field}` must be an integer from {least} to 2^40");
        table.get(field).map(|value| read(value).map(|count| count as usize).ok_or_else(wanted)).transpose()
    };
    let default = Policy::default();
    let weight = table
        .get("weight")
        .map_or(Some(default.weight), |value| value.as_float().or(value.as_integer().map(|weight| weight as f64)));
    let max_concurrent = count("max_concurrent", 1)?;
    Ok(Policy {
        weight: weight
            .filter(|weight| (0.001..=1e6).contains(weight))
            .ok_or("`weight` must be a number from 0.001 to 1000000")?,
        max_concurrent,
        // Without `max_concurrent`, every request passes through the queue, which must then hold at least one.
        max_queued: count("max_queued", i64::from(max_concurrent.is_none()))?.unwrap_or(default.max_queued),
        tokens_per_minute: count("tokens_per_minute", 1)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file in version 1 of the format, which every later release must read the same.
    const FILE: &str = r#"
[[tenant]]
name = "research"
keys = ["sk-SECRET-1", "sk-SECRET-2"]
weight = 2
max_concurrent = 8
max_queued = 0
tokens_per_minute = 60_000

[[tenant]]
name = "evals"
key_sha256 = ["BA7816BF8F01CFEA414140DE5DAE2223b00361a396177a9cb410ff61f20015ad"]
"#;

    #[test]
    fn a_file_reads_the_same_when_saved_on_windows() {
        let limited = Policy { weight: 2.0, max_concurrent: Some(8), max_queued: 0, tokens_per_minute: Some(60_000) };
        let wanted = [
            TenantSpec {
                name: "research".into(),
                keys: vec![digest(b"sk-SECRET-1"), digest(b"sk-SECRET-2")],
                training_keys: Vec::new(),
                policy: limited,
            },
            TenantSpec {
                name: "evals".into(),
                keys: vec![digest(b"abc")],
                training_keys: Vec::new(),
                policy: Policy::default(),
            },
        ];
        for text in [FILE.to_owned(), format!("\u{feff}version = 1\r\n{}", FILE.replace('\n', "\r\n"))] {
            assert_eq!(TenantSpec::parse_text(text.as_bytes()).unwrap(), wanted);
        }
    }

    #[test]
    fn mistakes_are_named_and_no_key_is_quoted() {
        let mistakes = [
            ("weight", "wieght", "tenant `research`: the field `wieght` is none of"),
            ("weight = 2", "weight = 0", "`weight` must be a number"),
            ("weight = 2", "weight = \"sk-SECRET-3\"", "`weight` must be a number"),
            ("weight = 2", "sk-SECRET-3 = 2", "a field is none of"),
            ("\"sk-SECRET-2\"", "sk-SECRET-2", "line 4: "),
            ("sk-SECRET-2", "sk SECRET", "entry 2 of `keys`: a key must be printable"),
            ("sk-SECRET-2", "abc", "`research` and `evals` have a key in common"),
            ("BA78", "sk-SECRET", "entry 1 of `key_sha256`: it must be 64 hexadecimal"),
            ("key_sha256", "# ", "tenant `evals`: it needs `keys`"),
            ("evals", "research", "two tenants are named"),
            ("evals", "a\\nb", "tenant 2 needs a `name`"),
            ("max_concurrent = 8", "", "`max_queued` must be an integer from 1"),
            (FILE, "", "it has no [[tenant]]"),
            (FILE, "version = 2", "`version` must be 1"),
        ];
        for (from, to, wanted) in mistakes {
            let error = TenantSpec::parse_text(FILE.replace(from, to).as_bytes()).unwrap_err();
            assert!(error.contains(wanted) && !error.contains("SECRET"), "{error}");
        }
    }
}
