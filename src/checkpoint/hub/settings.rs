//! The environment variables of Python's `huggingface_hub`, with its defaults.

use std::path::PathBuf;
use std::time::Duration;

use url::Url;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Some environments disable a timeout by setting a huge number. We cap it so that the deadline doesn't overflow.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub struct Settings {
    pub endpoint: Url,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub is_offline: bool,
    /// The idle timeout for requests for a repository's or a file's metadata.
    pub metadata_timeout: Duration,
    /// The idle timeout during a download.
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_environment() -> Result<Self, String> {
        let user_cache = || folder("XDG_CACHE_HOME").unwrap_or_else(|| home_folder().join(".cache"));
        let home = folder("HF_HOME").unwrap_or_else(|| user_cache().join("huggingface"));
        let stored_token = || std::fs::read_to_string(folder("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored_token);
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let endpoint = Url::parse(&endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        Ok(Self {
            endpoint: endpoint.ok_or("HF_ENDPOINT must be an http or https URL")?,
            token: token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            cache: folder("HF_HUB_CACHE").or_else(|| folder("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()))
}

fn home_folder() -> PathBuf {
    std::env::home_dir().unwrap_or_else(std::env::temp_dir)
}

fn folder(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home_folder().join(rest)))
}

fn timeout(name: &str) -> Result<Duration, String> {
    let Some(value) = variable(name) else { return Ok(DEFAULT_TIMEOUT) };
    let given = value.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let given = given.filter(|given| !given.is_zero()).map(|given| given.min(LONGEST_TIMEOUT));
    given.ok_or_else(|| format!("{name} must be a positive number of seconds; got {value:?}"))
}
