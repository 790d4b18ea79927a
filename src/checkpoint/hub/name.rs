//! Parses the name of a model on the Hub: `owner/name`, an optional path to a GGUF file, and an optional `@revision`.

#[derive(Debug, PartialEq)]
pub struct HubName<'a> {
    pub id: &'a str,
    pub gguf_file: Option<&'a str>,
    pub revision: Option<&'a str>,
}

impl<'a> HubName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (path, revision) = name.split_once('@').map_or((name, None), |(path, revision)| (path, Some(revision)));
        let with_file = path.match_indices('/').nth(1).map(|(slash, _)| (&path[..slash], &path[slash + 1..]));
        let with_file = with_file.filter(|(id, file)| is_id(id) && file.ends_with(".gguf") && is_inner_path(file));
        match with_file {
            Some((id, file)) => Some(Self { id, gguf_file: Some(file), revision }),
            None => (is_id(path) && !path.ends_with(".gguf")).then_some(Self { id: path, gguf_file: None, revision }),
        }
    }
}

fn is_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

/// Returns whether `path` stays inside its parent folder. Revisions, file names and ETags all become cache paths.
pub fn is_inner_path(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(char::is_control))
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_an_id_and_perhaps_a_file_and_a_revision() {
        let parts = |name| HubName::parse(name).map(|name| (name.id, name.gguf_file, name.revision));
        assert_eq!(parts("a/b"), Some(("a/b", None, None)));
        assert_eq!(parts("a/b@refs/pr/1"), Some(("a/b", None, Some("refs/pr/1"))));
        assert_eq!(parts("a/b/c.gguf@v1"), Some(("a/b", Some("c.gguf"), Some("v1"))));
        assert_eq!(parts("a/b/Q8_0/c.gguf"), Some(("a/b", Some("Q8_0/c.gguf"), None)));
        assert_eq!(["a", "a/b.gguf", "../b", "a/b/c", "a/b/../c.gguf"].map(parts), [None; 5]);
    }
}
