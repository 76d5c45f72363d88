//! Settles model, family and mode for a server. Every command connects here.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use truetoken_codec::{Codec, Family, Recognition};

use super::{Connection, connection::Setup};
use crate::{Dialect, Endpoint, Error, ErrorKind, Hosting, Mode, ServedModel, Server};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const NAME_THE_FILES: &str = "name the model's tokenizer and template with --model";

/// The operator's choice of mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ModeChoice {
    /// Token mode where it is possible, and else chat mode.
    #[default]
    Auto,
    /// Token mode alone. A request that it cannot serve is refused.
    Tokens,
    /// Chat mode alone.
    Chat,
}

/// A model's tokenizer and template.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    /// The hub id or folder that they came from.
    pub source: String,
    /// The files, opened.
    pub codec: Arc<Codec>,
}

/// Finds the files that a server says it loaded.
pub trait FileSource: Send + Sync {
    /// Whether this is something that [`FileSource::open`] could look for.
    fn can_find(&self, source: &str) -> bool;

    /// The files, or why they cannot be had.
    fn open<'a>(&'a self, source: &'a str) -> BoxFuture<'a, Result<Arc<Codec>, String>>;
}

/// What the operator has said about a server. Whatever is left out is asked of the server.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Connector {
    /// The kind of server.
    pub dialect: Option<Dialect>,
    /// The name that the server knows the model by.
    pub served_model: Option<String>,
    /// The model's files.
    pub files: Option<ModelFiles>,
    /// Where to look for them otherwise.
    pub file_source: Option<Arc<dyn FileSource>>,
    /// The model's output format.
    pub family: Option<Family>,
    /// The mode.
    pub mode: ModeChoice,
    /// The most tokens in a prompt and its completion together. A server that says less is believed.
    pub context: Option<usize>,
}

impl Connector {
    /// Token mode alone, with these files.
    pub fn for_token_mode(files: ModelFiles, served_model: Option<String>) -> Self {
        Self { files: Some(files), served_model, mode: ModeChoice::Tokens, ..Self::default() }
    }

    /// Asks the server about itself, and settles the rest.
    pub async fn connect(&self, endpoint: Endpoint) -> Result<Connection, Error> {
        let server = match Server::detect(endpoint.clone(), self.dialect).await {
            Err(error) if self.can_do_without_list(&error) => {
                tracing::warn!("going on without the upstream's list of models: {error}");
                Server::unlisted(endpoint, self.dialect.unwrap_or(Dialect::GENERIC))
            }
            detected => detected?,
        };
        if let Some(warning) = &server.description.warning {
            tracing::warn!("{warning}");
        }
        let connection = self.connect_to(server).await?;
        self.announce(&connection);
        Ok(connection)
    }

    /// Settles model, family and mode for a server that has been asked already.
    pub async fn connect_to(&self, server: Server) -> Result<Connection, Error> {
        let source = self.files.as_ref().map(|files| files.source.as_str());
        let name = choose_model(&server, self.served_model.as_deref(), source)?;
        let listed =
            name.as_deref().map(|name| server.resolve(name).unwrap_or_else(|| ServedModel::named(name)));

        let mut codec = self.files.as_ref().map(|files| Arc::clone(&files.codec));
        let mut has_token_mode = false;
        if self.mode != ModeChoice::Chat {
            match self.prepare_token_mode(&server, listed.as_ref(), &mut codec).await {
                Ok(()) => has_token_mode = true,
                Err(reason) if self.mode == ModeChoice::Tokens => {
                    return Err(Error::misconfigured(format!("cannot use token mode: {reason}")));
                }
                Err(reason) => tracing::info!("not using token mode: {reason}"),
            }
        } else if let Some(listed) = listed.filter(|listed| self.needs_template(&server, listed)) {
            codec = self.find_files(&listed).await.ok().map(|files| files.codec);
        }

        let setup = Setup::new(codec, self.family, self.mode, has_token_mode);
        Ok(Connection::to_server(server, name.as_deref(), setup.within_context(self.context)))
    }

    /// The served model's files with a vocabulary that is the server's, which rows need even in chat mode.
    pub async fn files_of(&self, connection: &Connection) -> Result<ModelFiles, Error> {
        let (Some(model), Some(server)) = (connection.model(), connection.server()) else {
            return Err(Error::misconfigured("a run holds one model's turns; name it with --served-model"));
        };
        let files = match (&self.files, model.codec(), self.findable_source(model.listed())) {
            (Some(files), ..) => files.clone(),
            (None, Some(codec), Some(source)) => {
                ModelFiles { source: source.into(), codec: Arc::clone(codec) }
            }
            _ => self.find_files(model.listed()).await.map_err(|reason| {
                Error::misconfigured(format!("rows need the model's tokenizer, but {reason}"))
            })?,
        };
        // Token mode has made this check already.
        if connection.mode() == Mode::Chat && server.capabilities().hosting == Hosting::Own {
            check_vocabulary(server, model.name(), &files.codec).await.map_err(Error::misconfigured)?;
        }
        Ok(files)
    }

    /// With the model's name given, a list that is broken, or closed to our key, can be done without.
    fn can_do_without_list(&self, error: &Error) -> bool {
        let is_broken = error.kind == ErrorKind::Broken && matches!(error.status, Some(200 | 500));
        let is_closed = error.kind == ErrorKind::Unauthorized && self.dialect.is_some();
        self.served_model.is_some() && (is_broken || is_closed)
    }

    /// Whether chat mode would have to read the model as `plain` without its template.
    fn needs_template(&self, server: &Server, listed: &ServedModel) -> bool {
        let is_unknown = self.files.is_none() && self.family.is_none() && listed.family == Family::PLAIN;
        is_unknown && server.capabilities().hosting == Hosting::Own
    }

    /// Finds the model's files if `codec` is empty, and says why token mode cannot be used if it cannot.
    async fn prepare_token_mode(
        &self,
        server: &Server,
        listed: Option<&ServedModel>,
        codec: &mut Option<Arc<Codec>>,
    ) -> Result<(), String> {
        if !server.capabilities().token_ids {
            return Err(no_token_ids(server.dialect));
        }
        if let Some(reason) = &server.description.no_token_mode {
            return Err(reason.clone());
        }
        let listed =
            listed.ok_or("the upstream does not list exactly one model; choose one with --served-model")?;
        let codec = match codec {
            Some(codec) => codec,
            None => codec.insert(self.find_files(listed).await?.codec),
        };
        check_vocabulary(server, &listed.name, codec).await?;
        if let Some(fault) = server.dialect.0.token_route_fault(&server.endpoint, &listed.name).await {
            return Err(fault.into());
        }
        // The server's own parsers may know the markup that we don't.
        if self.mode == ModeChoice::Tokens || codec.family() != Family::PLAIN {
            return Ok(());
        }
        if matches!(codec.recognition(), Recognition::Unreadable { guess } if guess != Family::PLAIN) {
            return Err("the model writes its turns in a format that we don't know".into());
        }
        if codec.template_source().to_lowercase().contains("think") {
            return Err("the model reasons in a format that we don't know".into());
        }
        Ok(())
    }

    async fn find_files(&self, listed: &ServedModel) -> Result<ModelFiles, String> {
        let (Some(file_source), Some(source)) = (&self.file_source, self.findable_source(listed)) else {
            return Err(format!("the upstream does not say where its files are; {NAME_THE_FILES}"));
        };
        let codec =
            file_source.open(source).await.map_err(|reason| format!("{reason}; or {NAME_THE_FILES}"))?;
        Ok(ModelFiles { source: source.into(), codec })
    }

    fn findable_source<'a>(&self, listed: &'a ServedModel) -> Option<&'a str> {
        let file_source = self.file_source.as_ref()?;
        listed
            .source
            .as_deref()
            .into_iter()
            .chain([listed.name.as_str()])
            .find(|source| file_source.can_find(source))
    }

    fn announce(&self, connection: &Connection) {
        let Some(server) = connection.server() else { return };
        let model = connection.model().map(|model| model.name());
        let of_files = self.files.as_ref().map(|files| files.codec.family());
        let family = connection.model().map(|model| model.family()).or(self.family).or(of_files);
        if family.is_none() {
            tracing::warn!(
                "each model's family is read from its name, and an unknown one is `plain`; --family sets it"
            );
        } else if self.family.is_none() {
            self.explain_family(connection);
        }
        tracing::info!(
            upstream = server.endpoint.to_string(),
            dialect = %server.dialect,
            version = server.version(),
            model,
            family = family.map(Family::name),
            mode = connection.mode().name(),
            "connected"
        );
    }

    /// Tells the operator where the model's files overruled a guess, or no family reads its calls.
    fn explain_family(&self, connection: &Connection) {
        let Some((model, codec)) = connection.model().and_then(|model| Some((model, model.codec()?))) else {
            return connection.warn_if_plain();
        };
        let family = codec.family();
        match codec.recognition() {
            Recognition::Unreadable { .. } => {
                let consequence = if self.mode == ModeChoice::Tokens {
                    "are refused; --mode auto leaves them to the server's own parsers"
                } else {
                    "are served in chat mode, by the server's own parsers"
                };
                return tracing::warn!(
                    "no family reads the calls that the model's template writes, so it is read as `plain`, and \
                     requests with `tools` {consequence}"
                );
            }
            Recognition::Corrected { guess } => tracing::info!(
                "the model's template looks like `{guess}`, but it is `{family}` that reads its calls, so that is used"
            ),
            _ => connection.warn_if_plain(),
        }
        let by_name = model.listed().family;
        if by_name != family && by_name != Family::PLAIN {
            tracing::info!(
                "the model's name or server suggests `{by_name}`, but its files are `{family}`, and they win"
            );
        }
    }
}

/// The one model to ask, or `None` if each request must name its own. `files` is the source of the model's files.
pub fn choose_model(
    server: &Server,
    served_model: Option<&str>,
    files: Option<&str>,
) -> Result<Option<String>, Error> {
    // Adapters come and go, and are asked for by name.
    let bases: Vec<_> = server.models.iter().filter(|model| model.base.is_none()).collect();
    let chosen = match (served_model, files, bases.as_slice()) {
        (Some(name), ..) if server.may_serve(name) => name,
        (Some(name), ..) => return Err(choose_one(server, &format!("does not serve {name:?}"))),
        (None, _, [only]) => &only.name,
        (None, Some(files), [_, ..]) => {
            let by_name = bases.iter().find(|model| model.name.eq_ignore_ascii_case(files));
            let by_source = bases.iter().find(|model| model.source.as_deref() == Some(files));
            &by_name.or(by_source).ok_or_else(|| choose_one(server, "has several models"))?.name
        }
        (None, _, []) => {
            tracing::warn!(
                "the upstream lists no models; if requests fail, check that --upstream is its API's URL"
            );
            return Ok(None);
        }
        (None, None, _) => return Ok(None),
    };
    Ok(Some(chosen.into()))
}

fn choose_one(server: &Server, problem: &str) -> Error {
    const SHOWN: usize = 10;
    let names: Vec<_> = server.models.iter().take(SHOWN).map(|model| format!("{:?}", model.name)).collect();
    let more = if server.models.len() > SHOWN { " and more" } else { "" };
    Error::misconfigured(format!(
        "the upstream {problem}; give --served-model one of {}{more}",
        names.join(", ")
    ))
}

fn no_token_ids(dialect: Dialect) -> String {
    if dialect != Dialect::GENERIC {
        return format!("{} returns no token ids", dialect.title());
    }
    let able = Dialect::all().filter(|dialect| dialect.capabilities().token_ids);
    let titles: Vec<_> = able.map(Dialect::title).collect();
    format!(
        "it needs one of {}, and the upstream seems to be none of them; if it is, say so with --dialect",
        titles.join(", ")
    )
}

async fn check_vocabulary(server: &Server, model: &str, codec: &Codec) -> Result<(), String> {
    let tokenizer = codec.tokenizer().map_err(|error| error.to_string())?;
    if server.shares_vocabulary(model, tokenizer).await == Some(false) {
        return Err("the upstream's vocabulary is another; name its model with --model".into());
    }
    Ok(())
}

/// Calls `reach` until it succeeds, or fails in a way that `is_worth_waiting` is not. It waits a second between
/// tries, or as long as the server asks.
pub async fn retry_while<T, F: Future<Output = Result<T, Error>>>(
    mut reach: impl FnMut() -> F,
    mut is_worth_waiting: impl FnMut(&Error) -> bool,
) -> Result<T, Error> {
    loop {
        match reach().await {
            Err(error) if is_worth_waiting(&error) => {
                tokio::time::sleep(error.retry_after.unwrap_or(RETRY_INTERVAL).max(RETRY_INTERVAL)).await;
            }
            outcome => return outcome,
        }
    }
}
