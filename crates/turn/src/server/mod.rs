//! The kinds of model server. Each keeps all its quirks in one module, behind [`ServerApi`].
//!
//! To add one, write its module and put it in [`SERVERS`]. Code outside this folder asks for [`Capabilities`], and
//! never which server it has.

mod cache_hits;
mod catalog;
mod completions;
mod drafts;
mod dynamo;
mod hidden_states;
mod ik_llama_cpp;
mod llama_cpp;
mod moonshot;
mod openai;
mod openrouter;
mod prompt_ids;
mod settings;
mod sglang;
mod sglang_router;
mod token_route;
mod version;
mod vllm;

use std::{fmt, future::ready, str::FromStr, sync::Arc};

use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use truetoken_codec::Family;

pub use self::{
    catalog::{ServedModel, Server},
    drafts::{DraftCounts, DraftSummary},
    hidden_states::{HiddenStates, StatesRequest},
    prompt_ids::PromptIds,
    settings::Settings,
};
use self::{hidden_states::HiddenStatesApi, version::Version};
use crate::{Backend, Endpoint, Error, Sampling, chat::ChatAttempt};

/// Every kind of server, in the order in which detection tries them. The last accepts anything.
static SERVERS: &[&dyn ServerApi] = &[
    &openrouter::OpenRouter,
    &moonshot::Moonshot,
    &vllm::Vllm,
    &sglang::Sglang,
    &sglang_router::SglangRouter,
    &dynamo::Dynamo,
    &ik_llama_cpp::IkLlamaCpp,
    &llama_cpp::LlamaCpp,
    &openai::OpenAi,
];

/// What a server's module supplies. The defaults describe a server that has only the chat API.
pub(crate) trait ServerApi: Sync {
    /// The name that `--dialect` takes.
    fn name(&self) -> &'static str;

    /// The name in sentences.
    fn title(&self) -> &'static str;

    /// Whether this answer to `GET /v1/models` comes from such a server.
    fn recognises(&self, signs: &Signs<'_>) -> bool;

    /// Whether a server that was recognised is one, by what [`Self::describe`] has found.
    fn is_confirmed_by(&self, _description: &Description) -> bool {
        true
    }

    fn capabilities(&self) -> Capabilities;

    /// The chat request for one attempt.
    fn chat_body(&self, attempt: &ChatAttempt) -> Value;

    /// Token mode for a model, if the server has [`Capabilities::token_ids`].
    fn backend(&self, _server: &Server, _model: &ServedModel) -> Option<Arc<dyn Backend>> {
        None
    }

    /// Why its token route cannot be used, where only trying it shows that. It is asked once for each connection.
    fn token_route_fault<'a>(
        &self,
        _endpoint: &'a Endpoint,
        _model: &'a str,
    ) -> BoxFuture<'a, Option<&'static str>> {
        Box::pin(ready(None))
    }

    /// What the server says of itself beyond the `cards` of its models.
    fn describe<'a>(
        &self,
        _endpoint: &'a Endpoint,
        _cards: &'a [Value],
    ) -> BoxFuture<'a, Result<Description, Error>> {
        Box::pin(ready(Ok(Description::default())))
    }

    /// A route that tells more of the server's health than its list of models does.
    fn health_route(&self) -> Option<&'static str> {
        None
    }

    /// The request to `/tokenize` for `text`, with no special tokens added.
    fn tokenize_body(&self, model: &str, text: &str) -> Value {
        json!({"model": model, "prompt": text, "add_special_tokens": false})
    }

    /// The prompt that the server makes of a chat request, if it has a route that shows it.
    fn prompt_ids<'a>(
        &self,
        _endpoint: &'a Endpoint,
        _chat_body: &'a Value,
    ) -> BoxFuture<'a, Option<PromptIds>> {
        Box::pin(ready(None))
    }

    /// Its version, and those of its settings that bear on its output.
    fn settings<'a>(&self, _endpoint: &'a Endpoint) -> BoxFuture<'a, Settings> {
        Box::pin(ready(Settings::default()))
    }

    /// See [`Server::ask_for_cache_hits`].
    fn ask_for_cache_hits(&self, _chat_body: &mut Value) {}

    /// The cached tokens of a prompt, where the `events` of its reply have them outside `usage`.
    fn cache_hits_in(&self, _events: &[Value], _description: &Description) -> Option<u64> {
        None
    }

    /// See [`Server::cache_hit_counter`].
    fn cache_hit_counter<'a>(&self, _endpoint: &'a Endpoint) -> BoxFuture<'a, Option<u64>> {
        Box::pin(ready(None))
    }

    /// The flags that give it a drafter whose drafts it reports.
    fn drafter_flags(&self) -> Option<&'static str> {
        None
    }

    /// Its own summary of its speculation.
    fn draft_summary<'a>(&self, _endpoint: &'a Endpoint) -> BoxFuture<'a, Option<DraftSummary>> {
        Box::pin(ready(None))
    }

    /// How it returns hidden states, if it can be launched to.
    fn hidden_states(&self) -> Option<&'static dyn HiddenStatesApi> {
        None
    }

    /// The adapter that `name` asks for on `base`, where the server has a spelling for that beside its list.
    fn adapter_in<'a>(&self, _name: &'a str, _base: &str) -> Option<&'a str> {
        None
    }
}

/// What a server is recognised by.
pub(crate) struct Signs<'a> {
    pub(crate) host: &'a str,
    /// Its `Server` header.
    pub(crate) software: &'a str,
    /// The first entry in its list of models, or null.
    pub(crate) card: &'a Value,
}

/// What one running server says of itself. Whatever it leaves open is read from its list of models.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Description {
    pub(crate) version: Option<Version>,
    /// Why this version of it has no token mode.
    pub(crate) no_token_mode: Option<String>,
    /// What its operator should know, such as that it is older than we support.
    pub(crate) warning: Option<String>,
    /// Where it loaded its tokenizer from.
    pub(crate) source: Option<String>,
    /// The most tokens that one request may hold, where that is less than its list says.
    pub(crate) context: Option<usize>,
    /// The family that its template, parsers or architecture show.
    pub(crate) family: Option<Family>,
    /// The family that its vocabulary suggests. Related families share theirs, so any other sign outranks this.
    pub(crate) vocabulary_family: Option<Family>,
    pub(crate) sees_images: Option<bool>,
    /// The sampling settings that it was launched with, where a request must repeat them.
    pub(crate) sampling: Sampling,
    /// Whether it was told to disregard the model's `generation_config.json`.
    pub(crate) ignores_model_sampling: bool,
    /// Whether it has no parsers, and puts a prefill after its prompt just as it is, markup included.
    pub(crate) continues_raw_text: bool,
    /// Whether a request can, and must, bound the whitespace in constrained JSON.
    pub(crate) takes_whitespace_limit: bool,
    /// See [`Backend::dropped_fields`].
    pub(crate) dropped_fields: &'static [&'static str],
}

/// What a kind of server can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Who runs it.
    pub hosting: Hosting,
    /// Whether it takes and returns token ids.
    pub token_ids: bool,
    /// Whether it hands ids to the model unchecked, so that one outside the vocabulary ends it.
    pub trusts_token_ids: bool,
    /// Whether it takes a `tool_choice` that forces a call.
    pub forces_calls: bool,
    /// Whether it refuses any sampling values but its own.
    pub fixed_sampling: bool,
    /// Whether it passes each request to one of several providers, which the request can choose among.
    pub routes_providers: bool,
    /// Whether it may take attachments other than images, audio and video, such as PDFs.
    pub takes_files: bool,
    /// Whether we know how to have it continue a turn.
    pub continues_turns: bool,
    /// Whether a whole reply that continues a turn begins with the text that it was given.
    pub repeats_prefill: bool,
    /// Whether its `/metrics` counts drafts, over all requests.
    pub draft_counters: bool,
    /// Its name for the limit on a turn's tokens.
    pub token_limit_field: &'static str,
}

impl Capabilities {
    /// A server of which nothing is known but that it has the chat API.
    const UNKNOWN: Self = Self {
        hosting: Hosting::Unknown,
        token_ids: false,
        trusts_token_ids: false,
        forces_calls: true,
        fixed_sampling: false,
        routes_providers: false,
        takes_files: true,
        continues_turns: false,
        repeats_prefill: false,
        draft_counters: false,
        token_limit_field: "max_tokens",
    };

    /// What the inference engines have in common.
    const ENGINE: Self = Self {
        hosting: Hosting::Own,
        token_ids: true,
        takes_files: false,
        continues_turns: true,
        ..Self::UNKNOWN
    };
}

/// Who runs a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hosting {
    /// The operator. It serves just what it lists, costs nothing to ask, and may restart with another model.
    Own,
    /// A company that we know. It charges for requests, and may accept names that it does not list.
    Service,
    /// Anyone.
    Unknown,
}

/// A kind of server.
#[derive(Clone, Copy)]
pub struct Dialect(pub(crate) &'static dyn ServerApi);

impl Dialect {
    /// The kind that a server's host name alone shows, before it is asked anything.
    pub fn of_host(host: &str) -> Self {
        Self::recognise(&Signs { host, software: "", card: &Value::Null })
    }

    /// Any OpenAI-compatible server that is of no other kind.
    pub const GENERIC: Self = Self(&openai::OpenAi);

    /// vLLM. This and the next three are for advice to people; behaviour follows [`Dialect::capabilities`].
    pub const VLLM: Self = Self(&vllm::Vllm);
    /// SGLang.
    pub const SGLANG: Self = Self(&sglang::Sglang);
    /// llama.cpp.
    pub const LLAMA_CPP: Self = Self(&llama_cpp::LlamaCpp);
    /// ik_llama.cpp.
    pub const IK_LLAMA_CPP: Self = Self(&ik_llama_cpp::IkLlamaCpp);

    /// Every kind.
    pub fn all() -> impl Iterator<Item = Self> {
        SERVERS.iter().map(|&api| Self(api))
    }

    /// The name that `--dialect` takes.
    pub fn name(self) -> &'static str {
        self.0.name()
    }

    /// The name in sentences, such as `SGLang`.
    pub fn title(self) -> &'static str {
        self.0.title()
    }

    /// What such a server can do.
    pub fn capabilities(self) -> Capabilities {
        self.0.capabilities()
    }

    /// The flags that give such a server a drafter whose drafts it reports.
    pub fn drafter_flags(self) -> Option<&'static str> {
        self.0.drafter_flags()
    }

    fn recognise(signs: &Signs<'_>) -> Self {
        Self::all().find(|dialect| dialect.0.recognises(signs)).unwrap_or(Self::GENERIC)
    }
}

impl FromStr for Dialect {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::all().find(|dialect| dialect.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Self::all().map(Self::name).collect();
            format!("choose one of {}", names.join(", "))
        })
    }
}

impl PartialEq for Dialect {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Dialect {}

impl fmt::Display for Dialect {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl fmt::Debug for Dialect {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
