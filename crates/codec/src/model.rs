//! A model's folder as one value: its family, template, vocabulary and settings.

use std::{
    borrow::Cow,
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use serde_json::{Map, Value};

use crate::{
    Conversation, Error, Family, Message, Part, Recognition, Start, Tokenizer,
    extension::{RecentPrompts, Rendering},
    family::{Encoder, Marker, OwnPrompt, effort},
    folder,
    recognition::recognise,
    template::{self, Guard, Sources, Template},
    tokenizer::StretchCache,
};

/// The variables that transformers fills from the tokenizer's settings.
const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const SAMPLING_SETTINGS: [&str; 5] = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"];
const EFFORT: &str = "reasoning_effort";
/// A shorter prompt is encoded in a fraction of a millisecond, and would only crowd the cache.
const SHORTEST_CACHED_PROMPT: usize = 16 << 10;

/// What becomes of a marker that is spelled in the caller's strings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quoting {
    /// It stays text, so that a file which an agent reads cannot forge a turn. Only the family's markers for
    /// reasoning and calls stay markers, and only in an assistant's own content, reasoning and arguments.
    #[default]
    Guarded,
    /// It becomes the marker, as with the model's own tokenizer.
    Reference,
}

/// What stands for an image in a prompt. Only Kimi K3 has a choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ImagePlaceholder {
    /// What the model's own code writes.
    #[default]
    Makers,
    /// The token that the image's patches take the place of, once.
    PadToken,
}

/// A rendered conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    /// What the template wrote, which does not depend on the [`Quoting`].
    pub text: String,
    /// The text's ids.
    pub ids: Vec<u32>,
}

/// Renders conversations for one model.
pub struct Codec {
    folder: PathBuf,
    family: Family,
    recognition: Recognition,
    template_source: String,
    template_fingerprint: String,
    template: Template,
    /// Takes the place of the template, which is then empty.
    encoder: Option<Encoder>,
    /// Absent if the folder has only a template.
    vocabulary: Option<(Arc<Tokenizer>, Guard)>,
    recent: StretchCache,
    recent_prompts: RecentPrompts,
    end_ids: Vec<u32>,
    sampling_defaults: Map<String, Value>,
    /// Those of the family's efforts that the template does not refuse.
    efforts: OnceLock<Vec<&'static str>>,
}

impl Codec {
    /// Loads a model's folder, which needs no vocabulary. It needs a chat template, unless its maker ships code in
    /// place of one. The family is the one that reads the template's calls, unless one is given.
    pub fn open(folder: &Path, given: Option<Family>) -> Result<Self, Error> {
        folder::check(folder)?;
        let tokenizer_config = folder::read_json(&folder.join("tokenizer_config.json"))?;
        let config = folder::read_json(&folder.join("config.json"))?;
        let found = Sources::read(folder, &tokenizer_config)?;
        let guess = match (&found, given) {
            (Some(sources), Some(given)) => given.for_template(&sources.default),
            (Some(sources), None) => Family::of_template(&sources.default),
            (None, Some(given)) => given.refined_by(family_of_settings(&config, &tokenizer_config)),
            (None, None) => family_of_settings(&config, &tokenizer_config),
        };
        let PromptWriter { sources, fingerprint, encoder } =
            PromptWriter::choose(found, guess).ok_or_else(|| Error::NoTemplate(folder.into()))?;

        let special_tokens =
            special_tokens([&tokenizer_config, &folder::read_json(&folder.join("special_tokens_map.json"))?]);
        let template = Template::new(&sources, &special_tokens)?;
        let (family, recognition) =
            if given.is_some() { (guess, Recognition::Unchecked) } else { recognise(&template, guess) };
        let vocabulary = match Tokenizer::open(folder) {
            Ok(tokenizer) => {
                let guard = Guard::new(&tokenizer, family, &sources, &special_tokens)?;
                Some((Arc::new(tokenizer), guard))
            }
            Err(Error::NoVocabulary(_)) => None,
            Err(error) => return Err(error),
        };
        let generation = folder::read_json(&folder.join("generation_config.json"))?;
        let mut codec = Self {
            folder: folder.into(),
            family,
            recognition,
            template_fingerprint: fingerprint,
            template_source: sources.default,
            template,
            encoder,
            vocabulary,
            recent: StretchCache::default(),
            recent_prompts: RecentPrompts::default(),
            end_ids: Vec::new(),
            efforts: OnceLock::new(),
            sampling_defaults: sampling_defaults(&generation),
        };
        let eos = special_tokens
            .iter()
            .find(|(name, _)| name == "eos_token")
            .map(|(_, spelling)| spelling.as_str());
        codec.end_ids = codec.find_end_ids([&generation, &config, &config["text_config"]], eos);
        Ok(codec)
    }

    /// The family whose markup the model writes.
    pub fn family(&self) -> Family {
        self.family
    }

    /// How the family was settled.
    pub fn recognition(&self) -> Recognition {
        self.recognition
    }

    /// Whether the prompt may depend on this template variable, such as `response_format`.
    pub fn reads_variable(&self, name: &str) -> bool {
        self.template_source.contains(name)
            || self.encoder.is_some_and(|encoder| encoder.variables.contains(&name))
    }

    /// Whether the chat template alone cannot give a prompt with tools, since code writes all or part of it.
    pub fn needs_code_for_tools(&self) -> bool {
        let format = self.family.0;
        let ignores_tools = !self.reads_variable("tools") && format.describe_tools(&[]).is_some();
        self.encoder.is_some() || format.rewrites_tools() || ignores_tools
    }

    /// The vocabulary, or an error that names the files that would give one.
    pub fn tokenizer(&self) -> Result<&Arc<Tokenizer>, Error> {
        self.vocabulary().map(|(tokenizer, _)| tokenizer)
    }

    /// The chat template's text, which is empty where code writes the prompt.
    pub fn template_source(&self) -> &str {
        &self.template_source
    }

    /// Every id that ends a turn, first the one that the template closes a turn with. Empty without a vocabulary.
    pub fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    /// Those of `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` that the model's maker set.
    pub fn sampling_defaults(&self) -> &Map<String, Value> {
        &self.sampling_defaults
    }

    /// The SHA-256 in hex of the vocabulary's file, if there is one, and of the template.
    pub fn fingerprints(&self) -> (Option<&str>, &str) {
        (self.vocabulary.as_ref().map(|(tokenizer, _)| tokenizer.fingerprint()), &self.template_fingerprint)
    }

    /// Renders as the model's own code does, with messages as they are given. `options` are template variables,
    /// and `add_generation_prompt` is true unless they say otherwise.
    pub fn render_json(
        &self,
        messages: &[Value],
        tools: &[Value],
        options: &Map<String, Value>,
    ) -> Result<String, Error> {
        check_depth(messages, tools, options)?;
        let mut variables = variables(messages.to_vec(), tools.to_vec(), options.clone());
        if let Some(encoder) = self.encoder {
            return Ok((encoder.write)(&variables, ImagePlaceholder::Makers)?.text);
        }
        self.family.0.prepare(&mut variables);
        self.template.render(&variables)
    }

    /// [`Self::render_json`], with the ids that the model's own code gives the prompt.
    pub fn encode_json(
        &self,
        messages: &[Value],
        tools: &[Value],
        options: &Map<String, Value>,
    ) -> Result<Prompt, Error> {
        if let Some(encoder) = self.encoder {
            check_depth(messages, tools, options)?;
            let variables = variables(messages.to_vec(), tools.to_vec(), options.clone());
            return self.run_encoder(encoder, &variables, ImagePlaceholder::Makers);
        }
        let text = self.render_json(messages, tools, options)?;
        Ok(Prompt { ids: self.tokenizer()?.encode(&text)?, text })
    }

    /// Renders and encodes a conversation, ready for the model to write the next turn. Messages that a
    /// recent prompt had are not encoded again.
    pub fn render(&self, conversation: &Conversation, quoting: Quoting) -> Result<Prompt, Error> {
        self.render_with_images(conversation, quoting, ImagePlaceholder::Makers)
    }

    /// [`Self::render`], for a server that expands this placeholder into each image.
    pub fn render_with_images(
        &self,
        conversation: &Conversation,
        quoting: Quoting,
        images: ImagePlaceholder,
    ) -> Result<Prompt, Error> {
        let rendering = Rendering { quoting, images };
        self.recent_prompts.render(conversation, rendering, self.tokenizer()?, |conversation| {
            self.render_whole(conversation, rendering)
        })
    }

    pub(crate) fn render_whole(
        &self,
        conversation: &Conversation,
        rendering: Rendering,
    ) -> Result<Prompt, Error> {
        let Rendering { quoting, images } = rendering;
        let to_json = if self.encoder.is_some() { encoder_message } else { template_message };
        let mut messages: Vec<Value> = conversation.messages.iter().map(to_json).collect();
        let tools: Vec<Value> = conversation.tools.iter().map(|tool| tool.as_json().clone()).collect();
        check_depth(&messages, &tools, &conversation.variables)?;
        self.family.0.mend_history(&mut messages);

        let mut options = conversation.variables.clone();
        options.extend(self.thinking_variables(conversation.thinking));
        if let Some(Value::String(asked)) = options.get(EFFORT) {
            match self.effort(asked) {
                Some(effort) => options.insert(EFFORT.into(), effort.into()),
                None => options.shift_remove(EFFORT),
            };
        }
        let variables = variables(messages, tools, options);
        match self.encoder {
            Some(encoder) => self.run_encoder(encoder, &variables, images),
            None => self.run_template(variables, quoting),
        }
    }

    /// An encoder makes no marker of the caller's text, so it needs no guard.
    fn run_encoder(
        &self,
        encoder: Encoder,
        variables: &Map<String, Value>,
        images: ImagePlaceholder,
    ) -> Result<Prompt, Error> {
        let pieces = (encoder.write)(variables, images)?;
        let ids = self.tokenizer()?.encode_pieces(&pieces, self.cache_for(&pieces.text))?;
        Ok(Prompt { text: pieces.text, ids })
    }

    fn cache_for(&self, prompt: &str) -> Option<&StretchCache> {
        (prompt.len() >= SHORTEST_CACHED_PROMPT).then_some(&self.recent)
    }

    fn run_template(&self, mut variables: Map<String, Value>, quoting: Quoting) -> Result<Prompt, Error> {
        let (tokenizer, guard) = self.vocabulary()?;
        self.family.0.prepare(&mut variables);
        let text = self.template.render(&self.with_tools_described(&variables))?;
        let cache = self.cache_for(&text);
        let ids = match quoting {
            Quoting::Reference => tokenizer.encode_cached(&text, cache)?,
            Quoting::Guarded => {
                match guard.masked_prompt(variables, |masked| self.with_tools_described(masked))? {
                    Some(masked) if !tokenizer.fits(&text, &masked) => return Err(Error::Unguardable),
                    masked => tokenizer.encode_guarded(&text, masked.as_deref().unwrap_or(&text), cache)?,
                }
            }
        };
        Ok(Prompt { text, ids })
    }

    /// Where the model's output begins with thinking on, off, or left to the template. For use when the prompt
    /// is not at hand; otherwise see [`Start::after`].
    pub fn start(&self, thinking: Option<bool>) -> Result<Start, Error> {
        let prompt = self.render_question(&self.thinking_variables(thinking))?;
        Ok(Start::after(&prompt, self.family))
    }

    /// The `reasoning_effort` that the template takes and that is nearest to the one `asked` for. `None` means
    /// that none should be sent.
    pub fn effort(&self, asked: &str) -> Option<String> {
        if effort::rank(asked).is_none() {
            // A template may have words of its own, such as Hy4's `no_think`.
            let quotings = [format!("'{asked}'"), format!("\"{asked}\"")];
            let is_named = quotings.iter().any(|quoted| self.template_source.contains(quoted));
            let is_known = is_named && self.reads_variable(EFFORT) && self.takes_effort(asked);
            return is_known.then(|| asked.into());
        }
        let levels = self.efforts.get_or_init(|| {
            self.family.0.efforts().iter().copied().filter(|level| self.takes_effort(level)).collect()
        });
        effort::nearest(asked, levels).map(String::from)
    }

    fn takes_effort(&self, level: &str) -> bool {
        let mut options = self.family.thinking_variables(true);
        options.insert(EFFORT.into(), level.into());
        self.render_question(&options).is_ok()
    }

    fn thinking_variables(&self, thinking: Option<bool>) -> Map<String, Value> {
        thinking.map(|thinks| self.family.thinking_variables(thinks)).unwrap_or_default()
    }

    /// The prompt for a single question, which shows how the template treats `options`.
    fn render_question(&self, options: &Map<String, Value>) -> Result<String, Error> {
        let question = serde_json::json!({"role": "user", "content": "Ready?"});
        self.render_json(&[question], &[], options)
    }

    pub(crate) fn vocabulary(&self) -> Result<&(Arc<Tokenizer>, Guard), Error> {
        self.vocabulary.as_ref().ok_or_else(|| Error::NoVocabulary(self.folder.clone()))
    }

    /// Declares the tools after the system text, if the template takes no notice of them.
    fn with_tools_described<'a>(&self, variables: &'a Map<String, Value>) -> Cow<'a, Map<String, Value>> {
        let tools = variables["tools"].as_array().filter(|_| !self.template_source.contains("tools"));
        let Some(text) = tools.and_then(|tools| self.family.0.describe_tools(tools)) else {
            return Cow::Borrowed(variables);
        };
        let mut variables = variables.clone();
        if let Value::Array(messages) = &mut variables["messages"] {
            let place =
                messages.iter().rposition(|message| message["role"] == "system").map_or(0, |at| at + 1);
            messages.insert(place, serde_json::json!({"role": "system", "content": text}));
        }
        Cow::Owned(variables)
    }

    fn find_end_ids(&self, configs: [&Value; 3], eos: Option<&str>) -> Vec<u32> {
        let Ok(tokenizer) = self.tokenizer() else { return Vec::new() };
        let closers = self.family.0.markers().iter().filter(|(_, meaning)| self.family.ends_turn(*meaning));
        let listed = configs.into_iter().flat_map(|config| match &config["eos_token_id"] {
            Value::Array(ids) => ids,
            id => std::slice::from_ref(id),
        });
        let all = (self.closing_marker(tokenizer).into_iter())
            .chain(closers.filter_map(|(spelling, _)| tokenizer.marker_id(spelling)))
            .chain(listed.filter_map(|id| u32::try_from(id.as_u64()?).ok()))
            .chain(eos.and_then(|spelling| tokenizer.marker_id(spelling)));
        let mut ids = Vec::new();
        for id in all {
            if tokenizer.bytes(id).is_some() && !ids.contains(&id) {
                ids.push(id);
            }
        }
        ids
    }

    /// The marker that the template writes after an answer. Many fine-tunes list it nowhere else.
    fn closing_marker(&self, tokenizer: &Tokenizer) -> Option<u32> {
        let turns = [("user", "Ready?"), ("assistant", "Quite ready."), ("user", "Go on.")];
        let messages = turns.map(|(role, content)| serde_json::json!({"role": role, "content": content}));
        let text = self.render_json(&messages, &[], &Map::new()).ok()?;
        let after = text.split_once(turns[1].1)?.1.trim_start();
        let mut markers = self.family.0.markers().iter();
        if markers.any(|&(spelling, meaning)| meaning == Marker::MessageClose && after.starts_with(spelling))
        {
            return None;
        }
        let spelled = tokenizer.marker_spellings().filter(|spelling| after.starts_with(spelling));
        tokenizer.marker_id(spelled.max_by_key(|spelling| spelling.len())?)
    }
}

impl fmt::Debug for Codec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Codec")
            .field("folder", &self.folder)
            .field("family", &self.family)
            .finish_non_exhaustive()
    }
}

/// What a folder's prompts are written by.
struct PromptWriter {
    sources: Sources,
    fingerprint: String,
    encoder: Option<Encoder>,
}

impl PromptWriter {
    /// The folder's template, unless it has none, or a port that the family's own writer is more exact than.
    fn choose(found: Option<Sources>, family: Family) -> Option<Self> {
        let fingerprint = found.as_ref().map(Sources::fingerprint);
        let is_wanted = found.as_ref().is_none_or(|sources| family.0.is_inexact_port(&sources.default));
        let mut encoder = None;
        let sources = match family.0.own_prompt().filter(|_| is_wanted) {
            Some(OwnPrompt::Template(text)) => Sources { default: text.into(), tool_use: None },
            Some(OwnPrompt::Encoder(own)) => {
                encoder = Some(own);
                Sources::default()
            }
            None => found?,
        };
        Some(Self { fingerprint: fingerprint.unwrap_or_else(|| sources.fingerprint()), sources, encoder })
    }
}

/// The family of a folder that has no template, by its architecture or its added tokens.
fn family_of_settings(config: &Value, tokenizer_config: &Value) -> Family {
    let of_architecture = config["model_type"].as_str().and_then(Family::of_architecture);
    of_architecture
        .unwrap_or_else(|| Family::of_template(&tokenizer_config["added_tokens_decoder"].to_string()))
}

/// All that a template or an encoder is given.
pub(crate) fn variables(
    messages: Vec<Value>,
    tools: Vec<Value>,
    mut options: Map<String, Value>,
) -> Map<String, Value> {
    options.insert("messages".into(), messages.into());
    options.insert("tools".into(), if tools.is_empty() { Value::Null } else { tools.into() });
    options.entry("documents").or_insert(Value::Null);
    options.entry("add_generation_prompt").or_insert(true.into());
    options
}

/// Refuses variables that nest too deeply, before anything walks or copies them.
fn check_depth(messages: &[Value], tools: &[Value], options: &Map<String, Value>) -> Result<(), Error> {
    messages.iter().chain(tools).chain(options.values()).try_for_each(template::check_depth)
}

/// Text parts stay apart, since an encoder takes each on its own.
fn encoder_message(message: &Message) -> Value {
    let mut json = message.to_json();
    if message.content.len() > 1 {
        json.insert("content".into(), message.content.iter().map(Part::to_json).collect());
    }
    json.into()
}

/// Text parts become one string even if they carry fields such as `cache_control`, as many templates take no list.
fn template_message(message: &Message) -> Value {
    let mut json = message.to_json();
    if !message.has_media() && json.get("content").is_some_and(Value::is_array) {
        json.insert("content".into(), message.text().into());
    }
    json.into()
}

/// Each special token's name and spelling, from the first file that has it as a string or as `{content}`.
fn special_tokens(files: [&Value; 2]) -> Vec<(String, String)> {
    let mut tokens = Vec::new();
    for name in SPECIAL_TOKENS {
        let spelling = files.iter().find_map(|file| file[name].as_str().or(file[name]["content"].as_str()));
        tokens.extend(spelling.map(|spelling| (name.into(), spelling.into())));
    }
    tokens
}

fn sampling_defaults(generation_config: &Value) -> Map<String, Value> {
    let set = SAMPLING_SETTINGS.into_iter().filter(|name| generation_config[name].is_number());
    set.map(|name| (name.into(), generation_config[name].clone())).collect()
}
