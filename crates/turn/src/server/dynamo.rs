//! NVIDIA Dynamo's frontend, as of 1.6.1. The sources named here are in its crate `dynamo-llm`.

use std::sync::Arc;

use futures_util::{future::BoxFuture, stream::BoxStream};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Capabilities, ServedModel, Server, ServerApi, Signs,
    completions::{self, COMPLETIONS, Choice},
    openai::OpenAi,
    token_route::{ReplyReader, not_blank_tokens},
};
use crate::{
    Backend, Constraint, Endpoint, Error, ErrorKind, Job, JobEnd, Sampled,
    chat::{ChatAttempt, remove_field},
};

const IDS_FIELD: &str = "completion_token_ids";

/// It refuses any field that it does not know (`protocols/openai/validate.rs`), and takes a priority as a hint.
const FORWARDED: [&str; 2] = ["cache_salt", "priority"];

pub(super) struct Dynamo;

impl ServerApi for Dynamo {
    fn name(&self) -> &'static str {
        "dynamo"
    }

    fn title(&self) -> &'static str {
        "Dynamo"
    }

    /// NVIDIA's hosted API names the same owner, but no context.
    fn recognises(&self, signs: &Signs<'_>) -> bool {
        signs.card["owned_by"] == "nvidia" && signs.card["context_window"].is_u64()
    }

    fn capabilities(&self) -> Capabilities {
        // Its workers may be SGLang.
        Capabilities { trusts_token_ids: true, continues_turns: false, ..Capabilities::ENGINE }
    }

    fn chat_body(&self, attempt: &ChatAttempt) -> Value {
        OpenAi.chat_body(attempt)
    }

    fn backend(&self, server: &Server, model: &ServedModel) -> Option<Arc<dyn Backend>> {
        let endpoint = server.endpoint.clone();
        Some(Arc::new(DynamoBackend { endpoint, model: model.name.clone(), context: model.context }))
    }

    /// Older versions, and one whose `nvext` is switched off, ignore the request for ids, and show no other sign.
    fn token_route_fault<'a>(
        &self,
        endpoint: &'a Endpoint,
        model: &'a str,
    ) -> BoxFuture<'a, Option<&'static str>> {
        let body = json!({"model": model, "prompt": "Hello", "max_tokens": 1, "nvext": {"extra_fields": [IDS_FIELD]}});
        Box::pin(async move {
            let lacks_ids =
                match endpoint.look_up(endpoint.request(Method::POST, COMPLETIONS.path).json(&body)).await {
                    Ok(reply) => !reply["nvext"][IDS_FIELD].is_array(),
                    Err(error) => error.kind == ErrorKind::Refused,
                };
            lacks_ids.then_some(
                "Dynamo returns no token ids; upgrade it, and leave its `nvext` and completions on",
            )
        })
    }
}

struct DynamoBackend {
    endpoint: Endpoint,
    model: String,
    context: Option<usize>,
}

impl DynamoBackend {
    fn settings(&self, job: &Job) -> Value {
        let mut settings = Value::Object(job.sampling.clone().with_no_top_k_as(-1).to_json());
        settings["model"] = self.model.as_str().into();
        settings["stop_token_ids"] = job.stop_ids.clone().into();
        settings["skip_special_tokens"] = false.into();
        settings["nvext"] = json!({"extra_fields": [IDS_FIELD]});
        settings["stream"] = job.stream.into();
        if job.stream {
            settings["stream_options"] = json!({"include_usage": true});
        }
        if let Some(limit) = job.max_tokens {
            settings["max_tokens"] = limit.into();
        }
        if let Some(count) = job.logprobs {
            settings["logprobs"] = count.into();
            settings["return_tokens_as_token_ids"] = true.into();
        }
        match &job.constraint {
            Some(Constraint::NotBlank | Constraint::NoCall) => {
                settings["min_tokens"] = not_blank_tokens(job).into()
            }
            Some(Constraint::Json(schema)) => settings["guided_json"] = schema.clone(),
            Some(Constraint::Grammar(grammar)) => settings["guided_grammar"] = grammar.as_str().into(),
            None => {}
        }
        job.passthrough.forward(&FORWARDED, &mut settings);
        if let Some(priority) = remove_field(&mut settings, "priority") {
            settings["nvext"]["agent_hints"] = json!({"priority": priority});
        }
        settings
    }
}

impl Backend for DynamoBackend {
    fn room(&self, prompt_tokens: usize) -> Option<usize> {
        Some(self.context?.saturating_sub(prompt_tokens))
    }

    fn generate(&self, job: Job) -> BoxStream<'static, Result<Sampled, Error>> {
        let settings = self.settings(&job);
        let reader = Reader { stop_ids: job.stop_ids.clone(), has_stopped: false, inner: Default::default() };
        COMPLETIONS.generate(&self.endpoint, job, settings, reader)
    }

    /// Its `SamplingOptions` have no such field. See `protocols/common.rs`.
    fn dropped_fields(&self) -> &'static [&'static str] {
        &["logit_bias"]
    }

    fn forwarded_fields(&self) -> &'static [&'static str] {
        &FORWARDED
    }
}

#[derive(Deserialize)]
struct Reply {
    choices: Vec<Choice>,
    #[serde(default)]
    usage: Value,
    nvext: Option<Extension>,
}

#[derive(Deserialize)]
struct Extension {
    completion_token_ids: Option<Vec<u32>>,
}

struct Reader {
    stop_ids: Vec<u32>,
    /// Whether the last id so far is one of those.
    has_stopped: bool,
    inner: completions::Reader,
}

impl ReplyReader for Reader {
    type Reply = Reply;

    fn read(&mut self, Reply { mut choices, usage, nvext }: Reply) -> Result<Vec<Sampled>, Error> {
        if let Some(choice) = choices.first_mut() {
            choice.token_ids = nvext.and_then(|nvext| nvext.completion_token_ids);
            if let Some(last) = choice.token_ids.iter().flatten().next_back() {
                self.has_stopped = self.stop_ids.contains(last);
            }
            // A job that its worker cancelled ends with `stop` too. See `protocols/common.rs`.
            if choice.finish_reason.as_deref() == Some("stop") && !self.has_stopped {
                return Err(Error::aborted());
            }
        }
        self.inner.read(completions::Reply { choices, usage })
    }

    fn end(self) -> Option<JobEnd> {
        self.inner.end()
    }
}
