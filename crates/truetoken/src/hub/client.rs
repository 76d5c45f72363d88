//! The two requests that we make of the hub: what a repository's main branch holds, and one file of it.

use std::{
    fs::TryLockError,
    io,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::{RequestBuilder, Response, StatusCode, header::RANGE};
use serde::Deserialize;
use tokio::{fs, io::AsyncWriteExt};

use super::{Kind, cache, is_plain_name, setting};

/// Short, as a machine without a network waits this long before it uses its cache.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How often a download logs its progress where there is no terminal to draw on.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// A commit of a repository.
#[derive(Deserialize)]
pub(super) struct Revision {
    #[serde(rename = "sha")]
    pub(super) commit: String,
    #[serde(rename = "siblings")]
    files: Vec<File>,
}

#[derive(Deserialize)]
struct File {
    #[serde(rename = "rfilename")]
    name: String,
}

impl Revision {
    pub(super) fn names(&self) -> Vec<String> {
        self.files.iter().map(|file| file.name.clone()).collect()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.name == name)
    }
}

/// Asks the hub about one model or dataset.
pub(super) struct Client<'a> {
    http: reqwest::Client,
    endpoint: String,
    token: Option<String>,
    kind: Kind,
    id: &'a str,
}

impl<'a> Client<'a> {
    pub(super) fn new(kind: Kind, id: &'a str) -> Result<Self> {
        let endpoint = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let http = reqwest::Client::builder()
            .user_agent(concat!("truetoken/", env!("CARGO_PKG_VERSION")))
            .read_timeout(STALL_TIMEOUT);
        Ok(Self {
            http: http.build()?,
            endpoint: endpoint.trim_end_matches('/').into(),
            token: cache::token(),
            kind,
            id,
        })
    }

    pub(super) async fn revision(&self) -> Result<Revision> {
        let (kind, id) = (self.kind.name(), self.id);
        let unreachable =
            || format!("there is no folder {id}, and the Hugging Face hub cannot be asked for it");
        let request = self.get(&format!("api/{kind}s/{id}/revision/main")).timeout(LISTING_TIMEOUT);
        let response = request.send().await.with_context(unreachable)?;
        // To those who may not see a private model, the hub does not say whether it exists.
        ensure!(
            !matches!(response.status().as_u16(), 401 | 403 | 404),
            "{id} is neither a folder nor a {kind} on the Hugging Face hub; check the spelling, \
             or set HF_TOKEN if it is private"
        );
        let revision: Revision =
            async { response.error_for_status()?.json().await }.await.with_context(unreachable)?;
        ensure!(is_plain_name(&revision.commit), "the hub named no commit of {id}; check HF_ENDPOINT");
        Ok(revision)
    }

    /// Puts a file at `target`, unless it is there. A download that broke off goes on from what `partial` holds.
    pub(super) async fn download(
        &self,
        commit: &str,
        name: &str,
        partial: &Path,
        target: &Path,
    ) -> Result<()> {
        if target.is_file() {
            return Ok(());
        }
        let unwritable =
            || format!("cannot write {}; make room, or set HF_HOME to another folder", target.display());
        let mut file = open_alone(partial, target).await.with_context(unwritable)?;
        if target.is_file() {
            // Another process has fetched it meanwhile.
            _ = fs::remove_file(partial).await;
            return Ok(());
        }

        let mut have = file.metadata().await?.len();
        let mut response = self.file_from(commit, name, have).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            have = 0;
            file.set_len(0).await.with_context(unwritable)?;
        }
        let mut progress = Progress::start(name, have, response.content_length().map(|rest| have + rest))?;
        let received = loop {
            match response.chunk().await {
                Ok(Some(chunk)) => {
                    file.write_all(&chunk).await.with_context(unwritable)?;
                    progress.advance(chunk.len());
                }
                end => break end.map_err(reqwest::Error::without_url),
            }
        };
        file.flush().await.with_context(unwritable)?;
        received.context("the download broke off; run the command again to resume it")?;
        file.sync_data().await.with_context(unwritable)?;
        fs::rename(partial, target).await.with_context(unwritable)
    }

    /// The file from byte `start` on, or all of it where the server will not give that range.
    async fn file_from(&self, commit: &str, name: &str, start: u64) -> Result<Response> {
        let name = name.replace('%', "%25").replace('#', "%23").replace('?', "%3F");
        let request = || self.get(&format!("{}/resolve/{commit}/{name}", self.page()));
        let first = if start > 0 { request().header(RANGE, format!("bytes={start}-")) } else { request() };
        // Errors lose their URL, since the hub redirects to a signed one.
        let mut response = first.send().await.map_err(reqwest::Error::without_url)?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            response = request().send().await.map_err(reqwest::Error::without_url)?;
        }
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(
                "the {} is gated; accept its terms at {}/{}, and set HF_TOKEN to a token of that account",
                self.kind.name(),
                self.endpoint,
                self.page()
            ),
            status => bail!("the hub answered {status}; try again later"),
        }
    }

    /// The path of the repository's page.
    fn page(&self) -> String {
        format!("{}{}", if self.kind == Kind::Dataset { "datasets/" } else { "" }, self.id)
    }

    fn get(&self, path: &str) -> RequestBuilder {
        let request = self.http.get(format!("{}/{path}", self.endpoint));
        match &self.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }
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
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    Ok(file.into())
}

/// A bar on a terminal, and a log line now and then elsewhere.
struct Progress {
    bar: ProgressBar,
    reported: Instant,
}

impl Progress {
    fn start(name: &str, have: u64, size: Option<u64>) -> Result<Self> {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = size.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style);
        let bar = bar.with_message(name.to_owned()).with_position(have).with_finish(ProgressFinish::AndClear);
        let progress = Self { bar, reported: Instant::now() };
        progress.report();
        Ok(progress)
    }

    fn advance(&mut self, bytes: usize) {
        self.bar.inc(bytes as u64);
        if self.reported.elapsed() >= REPORT_INTERVAL {
            self.reported = Instant::now();
            self.report();
        }
    }

    fn report(&self) {
        if self.bar.is_hidden() {
            let size = self.bar.length().map(|size| format!(" of {}", HumanBytes(size))).unwrap_or_default();
            tracing::info!("fetching {}: {}{size}", self.bar.message(), HumanBytes(self.bar.position()));
        }
    }
}
