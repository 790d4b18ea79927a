//! The Hub's HTTP protocol. Each call makes one attempt, and retrying is up to the caller.

use std::collections::BTreeSet;
use std::io::Read;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Request};
use ureq::{Agent, Body};
use url::Url;

use super::error::HubError;
use super::name::{is_commit, is_inner_path};
use super::settings::Settings;

const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 64 << 20;

type Response = ureq::http::Response<Body>;

pub struct Revision {
    pub commit: String,
    /// The names of all the commit's files, if the Hub lists them. Some mirrors don't.
    pub files: Option<BTreeSet<String>>,
}

pub struct RemoteFile {
    pub etag: String,
    pub bytes: Option<u64>,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Option<Vec<Sibling>>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

pub struct Client {
    id: String,
    endpoint: Url,
    token: Option<String>,
    metadata_agent: Agent,
    download_agent: Agent,
}

impl Client {
    pub fn new(id: &str, settings: Settings) -> Self {
        Self {
            id: id.to_owned(),
            metadata_agent: agent(settings.metadata_timeout),
            download_agent: agent(settings.download_timeout),
            endpoint: settings.endpoint,
            token: settings.token,
        }
    }

    /// Finds the commit that `revision` currently points to. If a mirror lacks the listing API, we read the commit from
    /// the response headers for `known_file`.
    pub fn resolve(&self, revision: &str, known_file: &str) -> Result<Revision, HubError> {
        let url = self.url(["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]));
        let mut response = self.send(&self.metadata_agent, Method::GET, url, 0)?;
        let lacks_route = [404, 405].contains(&response.status().as_u16()) && error_code(&response).is_none();
        let (commit, files) = if lacks_route {
            let response = self.send(&self.metadata_agent, Method::HEAD, self.file_url(revision, known_file), 0)?;
            // The response names the commit even if the file is missing.
            let commit = header(&response, "x-repo-commit").map(str::to_owned);
            (commit.ok_or_else(|| check(&response).err().unwrap_or(HubError::Malformed("commit")))?, None)
        } else {
            check(&response)?;
            let json = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
            let listing: Listing = serde_json::from_slice(&json.map_err(HubError::transfer)?)
                .map_err(|_| HubError::Malformed("list of files"))?;
            (listing.sha, listing.siblings.map(|all| all.into_iter().map(|file| file.rfilename).collect()))
        };
        if is_commit(&commit) { Ok(Revision { commit, files }) } else { Err(HubError::Malformed("commit")) }
    }

    /// Returns a file's ETag and size, or `None` if the commit has no such file.
    pub fn describe(&self, commit: &str, file: &str) -> Result<Option<RemoteFile>, HubError> {
        let response = self.send(&self.metadata_agent, Method::HEAD, self.file_url(commit, file), 0)?;
        if response.status() == 404 && error_code(&response).is_none_or(|code| code == "EntryNotFound") {
            return Ok(None);
        }
        check(&response)?;
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| is_inner_path(etag) && !etag.contains('/')).ok_or(HubError::Malformed("ETag"))?;
        // The `Content-Length` of a redirect is not the file's size.
        let length = header(&response, "content-length").filter(|_| response.status().is_success());
        let bytes = header(&response, "x-linked-size").or(length).and_then(|bytes| bytes.parse().ok());
        Ok(Some(RemoteFile { etag: etag.to_owned(), bytes }))
    }

    /// Requests a file from `offset` on. Also returns the body's actual offset, since a server may ignore `Range`.
    pub fn read(&self, commit: &str, file: &str, offset: u64) -> Result<(u64, impl Read + use<>), HubError> {
        let mut response = self.send(&self.download_agent, Method::GET, self.file_url(commit, file), offset)?;
        if response.status() == 416 {
            response = self.send(&self.download_agent, Method::GET, self.file_url(commit, file), 0)?;
        }
        check(&response)?;
        let start = match response.status().as_u16() {
            200 => Some(0),
            206 => header(&response, "content-range")
                .and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()),
            _ => None,
        };
        let start = start.filter(|&start| start <= offset).ok_or(HubError::Malformed("range"))?;
        Ok((start, response.into_body().into_reader()))
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        self.url(self.id.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    /// Sends a request and follows redirects by hand, for two reasons. The token must go only to the configured
    /// endpoint, and a large file's ETag and size are in the headers of the redirect to its storage.
    fn send(&self, agent: &Agent, method: Method, mut url: Url, offset: u64) -> Result<Response, HubError> {
        for _ in 0..MAX_REDIRECTS {
            let mut request =
                Request::builder().method(&method).uri(url.as_str()).header("accept-encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let response = agent.run(request.body(()).map_err(HubError::transfer)?).map_err(HubError::transfer)?;
            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            let Some(location) = location else { return Ok(response) };
            if method == Method::HEAD && header(&response, "x-linked-size").is_some() {
                return Ok(response);
            }
            url = url.join(location).map_err(|_| HubError::Malformed("redirect"))?;
        }
        Err(HubError::Malformed("redirect"))
    }
}

fn agent(silence: Duration) -> Agent {
    let config = Agent::config_builder()
        .tls_config(crate::tls::client_config())
        .user_agent(concat!("verirow/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(silence))
        .timeout_connect(Some(silence))
        .timeout_per_read(Some(silence))
        .timeout_per_write(Some(silence));
    config.build().into()
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn error_code(response: &Response) -> Option<&str> {
    header(response, "x-error-code")
}

fn check(response: &Response) -> Result<(), HubError> {
    match (response.status().as_u16(), error_code(response)) {
        (200..=399, _) => Ok(()),
        (_, Some("RevisionNotFound")) => Err(HubError::NoRevision),
        (401 | 403 | 404, _) => Err(HubError::Refused),
        (status, _) => {
            let seconds = header(response, "retry-after").and_then(|seconds| seconds.parse().ok());
            Err(HubError::Status { status, retry_after: seconds.map(Duration::from_secs) })
        }
    }
}
