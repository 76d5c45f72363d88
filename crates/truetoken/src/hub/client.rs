//! The two requests that we make of the hub: what a revision of a repository holds, and one file of it.

use std::{
    fs::TryLockError,
    io::{self, Read},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use reqwest::{
    RequestBuilder, Response, StatusCode, Url,
    header::{CONTENT_TYPE, RANGE},
};
use serde::Deserialize;
use tokio::{fs, io::AsyncWriteExt};

use super::{
    Kind, Repository,
    cache::{self, Cache},
    is_plain_name,
    retry::{self, Retries},
    setting,
};
use crate::progress::Progress;

/// Short, as a machine without a network waits this long before it uses its cache.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);
const WEB_PAGE: &str = "a web page came in its place, as from a proxy or a network's sign-in; check those, and \
                        HF_ENDPOINT";

/// The commit that a revision is at, and its files.
#[derive(Deserialize)]
pub(super) struct Listing {
    #[serde(rename = "sha")]
    pub(super) commit: String,
    #[serde(rename = "siblings")]
    files: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    #[serde(rename = "rfilename")]
    name: String,
}

impl Listing {
    pub(super) fn names(&self) -> Vec<String> {
        self.files.iter().map(|file| file.name.clone()).collect()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.name == name)
    }

    pub(super) fn first_of(&self, names: &[&'static str]) -> Option<&'static str> {
        names.iter().copied().find(|name| self.has(name))
    }
}

/// Makes a download's [`Progress`] from the bytes that it has, and those that it will have.
type NewProgress = fn(u64, u64) -> Progress;

/// Asks the hub about one model or dataset, and fills its cache.
pub(super) struct Client<'a> {
    pub(super) repository: &'a Repository,
    cache: &'a Cache,
    http: reqwest::Client,
    endpoint: Url,
    token: Option<String>,
}

impl<'a> Client<'a> {
    pub(super) fn new(repository: &'a Repository, cache: &'a Cache) -> Result<Self> {
        let endpoint = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = Url::parse(&endpoint).ok().filter(Url::has_host);
        let endpoint = endpoint.context("HF_ENDPOINT is not a URL such as https://huggingface.co")?;
        let http = reqwest::Client::builder()
            .user_agent(concat!("truetoken/", env!("CARGO_PKG_VERSION")))
            .read_timeout(STALL_TIMEOUT)
            .build()?;
        Ok(Self { repository, cache, http, endpoint, token: cache::token() })
    }

    pub(super) async fn list(&self, retries: Retries) -> Result<Listing> {
        let Repository { kind, id, revision } = self.repository;
        let kind = kind.name();
        let unreachable = format!("there is no folder {id}, and the Hugging Face hub cannot be asked for it");
        let mut url = self.url(&format!("api/{kind}s/{id}/revision"));
        // One step, in which the slashes of `refs/pr/1` are escaped.
        url.path_segments_mut().expect("the endpoint has a host").push(revision);
        let request = self.get(url).timeout(LISTING_TIMEOUT);
        let response = retry::send(request, retries).await.context(unreachable.clone())?;

        if response.headers().get("x-error-code").is_some_and(|code| code == "RevisionNotFound") {
            bail!("{id} has no branch, tag or commit {revision}; check --revision");
        }
        // To those who may not see a private model, the hub does not say whether it exists.
        ensure!(
            !matches!(response.status().as_u16(), 401 | 403 | 404),
            "{} is neither a folder nor a {kind} on the Hugging Face hub; check the spelling, \
             or set HF_TOKEN if it is private",
            self.repository
        );
        let listing = read_listing(response).await.context(unreachable)?;
        ensure!(is_plain_name(&listing.commit), "the hub named no commit of {id}; check HF_ENDPOINT");
        Ok(listing)
    }

    /// Puts a small file in its snapshot, unless it is there. A gateway may be serving meanwhile.
    pub(super) async fn download(&self, listing: &Listing, name: &str) -> Result<()> {
        let fetched = self.fetch(&listing.commit, name, Progress::without_bar).await;
        fetched.with_context(|| format!("cannot fetch {name} of {}", self.repository))
    }

    /// As [`Client::download`], for a file that may take minutes.
    pub(super) async fn download_with_bar(&self, listing: &Listing, name: &str) -> Result<()> {
        let fetched = self.fetch(&listing.commit, name, Progress::new).await;
        fetched.with_context(|| format!("cannot fetch {name} of {}", self.repository))
    }

    /// A download that broke off goes on from what its partial file holds.
    async fn fetch(&self, commit: &str, name: &str, new_progress: NewProgress) -> Result<()> {
        let target = self.cache.snapshot(commit).join(name);
        if is_cached(&target) {
            return Ok(());
        }
        let partial = self.cache.partial(commit, name);
        let mut file = open_alone(&partial, &target).await.with_context(|| unwritable(&target))?;
        if is_cached(&target) {
            // Another process has fetched it meanwhile.
            _ = fs::remove_file(&partial).await;
            return Ok(());
        }

        let mut have = file.metadata().await?.len();
        let response = self.file_from(commit, name, have).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            have = 0;
            file.set_len(0).await.with_context(|| unwritable(&target))?;
        }
        // The hub's own answers name their commit. So a text file of prompts may begin as a page does.
        let is_from_hub = response.headers().contains_key("x-repo-commit");
        let total = response.content_length().map_or(0, |rest| have.saturating_add(rest));
        receive(response, &mut file, &target, new_progress(have, total)).await?;
        if !is_from_hub && begins_as_web_page(&partial) {
            file.set_len(0).await.with_context(|| unwritable(&target))?;
            bail!(WEB_PAGE);
        }
        file.sync_data().await.with_context(|| unwritable(&target))?;
        fs::rename(&partial, &target).await.with_context(|| unwritable(&target))
    }

    /// The file from byte `start` on, or all of it where the server will not give that range.
    async fn file_from(&self, commit: &str, name: &str, start: u64) -> Result<Response> {
        let url = self.url(&format!("{}/resolve/{commit}/{name}", self.page()));
        let mut request = self.get(url.clone());
        if start > 0 {
            request = request.header(RANGE, format!("bytes={start}-"));
        }
        let mut response = retry::send(request, Retries::Patient).await?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            response = retry::send(self.get(url), Retries::Patient).await?;
        }
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT if is_web_page(&response) => bail!(WEB_PAGE),
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(
                "the {} is gated; accept its terms at {}, and set HF_TOKEN to a token of that account",
                self.repository.kind.name(),
                self.url(&self.page())
            ),
            status => bail!("the hub answered {status}; try again later"),
        }
    }

    /// The path of the repository's page.
    fn page(&self) -> String {
        match self.repository.kind {
            Kind::Model => self.repository.id.clone(),
            Kind::Dataset => format!("datasets/{}", self.repository.id),
        }
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("the endpoint has a host").pop_if_empty().extend(path.split('/'));
        url
    }

    fn get(&self, url: Url) -> RequestBuilder {
        let request = self.http.get(url);
        match &self.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }
}

async fn read_listing(response: Response) -> Result<Listing> {
    ensure!(response.status().is_success(), "the hub answered {}; try again later", response.status());
    ensure!(!is_web_page(&response), WEB_PAGE);
    Ok(response.json().await.map_err(reqwest::Error::without_url)?)
}

/// Appends the body to `file`, which keeps whatever came before a failure.
async fn receive(
    mut response: Response,
    file: &mut fs::File,
    target: &Path,
    mut progress: Progress,
) -> Result<()> {
    if !progress.has_bar() {
        tracing::info!("{}", status(target, &progress));
    }
    let received = loop {
        let chunk = match response.chunk().await {
            Ok(Some(chunk)) => chunk,
            Ok(None) => break Ok(()),
            Err(error) => break Err(error.without_url()),
        };
        file.write_all(&chunk).await.with_context(|| unwritable(target))?;
        progress.show(progress.done() + chunk.len() as u64, |progress| status(target, progress));
    };
    file.flush().await.with_context(|| unwritable(target))?;
    received.context("the download broke off; run the command again to resume it")
}

fn status(target: &Path, progress: &Progress) -> String {
    let name = target.file_name().unwrap_or_default().display();
    let mut status = format!("fetching {name}: {}", HumanBytes(progress.done()));
    if progress.total() > 0 {
        status += &format!(" of {}", HumanBytes(progress.total()));
        if progress.elapsed() >= Duration::from_secs(1) {
            status += &format!(", {} left", progress.time_left());
        }
    }
    status
}

fn unwritable(target: &Path) -> String {
    format!("cannot write {}; make room, or set HF_HOME to another folder", target.display())
}

/// A page that was stored in a file's place is fetched again. Links are those of other tools, and left alone.
fn is_cached(target: &Path) -> bool {
    target.is_file() && (target.is_symlink() || !begins_as_web_page(target))
}

fn is_web_page(response: &Response) -> bool {
    let content_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    content_type.is_some_and(|kind| kind.to_ascii_lowercase().starts_with("text/html"))
}

fn begins_as_web_page(path: &Path) -> bool {
    let mut start = Vec::new();
    _ = std::fs::File::open(path).and_then(|file| file.take(512).read_to_end(&mut start));
    let start = String::from_utf8_lossy(&start).to_ascii_lowercase();
    let start = start.trim_start_matches('\u{feff}').trim_start();
    start.starts_with("<!doctype html") || start.starts_with("<html")
}

/// Opens `partial` for appending, once no other process is writing it.
async fn open_alone(partial: &Path, target: &Path) -> io::Result<fs::File> {
    for folder in [partial, target].into_iter().filter_map(Path::parent) {
        fs::create_dir_all(folder).await?;
    }
    let file = std::fs::File::options().create(true).append(true).open(partial)?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        tracing::info!("waiting for another process to fetch {}", target.display());
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
    }
    Ok(file.into())
}
