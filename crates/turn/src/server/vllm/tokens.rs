//! vLLM's token routes: `/v1/completions`, and `/inference/v1/generate` for a prompt with images.

use futures_util::{future::BoxFuture, stream::BoxStream};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::{
    Backend, Constraint, Endpoint, Error, ErrorKind, Job, Sampled, Sampling, ServedModel, Server,
    server::{
        Version,
        completions::{COMPLETIONS, Reader},
        token_route::{TokenRoute, not_blank_tokens},
    },
};

const GENERATE: TokenRoute = TokenRoute { path: "/inference/v1/generate", prompt_field: "token_ids" };

/// The first version whose [`GENERATE`] has `content_parts`. See `vllm/entrypoints/scale_out/`.
const OLDEST_WITH_IMAGES: Version = Version(0, 28, 0);

/// The fields that both routes read as the chat API does.
const FORWARDED: [&str; 3] = ["cache_salt", "priority", "kv_transfer_params"];

pub(super) struct VllmBackend {
    endpoint: Endpoint,
    model: String,
    context: Option<usize>,
    version: Option<Version>,
    /// Asked for when the first image comes. Absent inside if the server has [`GENERATE`] switched off.
    image_route: OnceCell<Option<ImageRoute>>,
}

struct ImageRoute {
    /// The server's sampling defaults, which this route does not apply by itself.
    sampling: Sampling,
}

impl VllmBackend {
    pub(super) fn new(server: &Server, model: &ServedModel) -> Self {
        Self {
            endpoint: server.endpoint.clone(),
            model: model.name.clone(),
            context: model.context,
            version: server.description.version,
            image_route: OnceCell::new(),
        }
    }

    /// `/v1/completions/render` shows the defaults, and is behind the same flag: without `--enable-scale-out`, both
    /// routes answer 403.
    async fn find_image_route(&self) -> Result<Option<ImageRoute>, Error> {
        if self.version.is_some_and(|version| version < OLDEST_WITH_IMAGES) {
            return Ok(None);
        }
        let request = self.endpoint.request(Method::POST, "/v1/completions/render");
        match self.endpoint.look_up(request.json(&json!({"model": self.model, "prompt": "Hello"}))).await {
            Ok(rendered) => {
                let defaults = rendered[0]["sampling_params"].as_object();
                Ok(Some(ImageRoute { sampling: defaults.map(Sampling::from_defaults).unwrap_or_default() }))
            }
            Err(error) if error.kind == ErrorKind::Refused => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn completions_settings(&self, job: &Job) -> Value {
        // What is left out, this route takes from the model's files and the operator's overrides.
        let mut settings = sampling_params(job, &job.sampling);
        settings["return_token_ids"] = true.into();
        if job.logprobs.is_some() {
            settings["return_tokens_as_token_ids"] = true.into();
        }
        self.with_common_fields(settings, job)
    }

    fn generate_settings(&self, job: &Job) -> Value {
        let mut sampling = job.sampling.clone();
        if let Some(Some(route)) = self.image_route.get() {
            sampling = sampling.or(&route.sampling);
        }
        let images: Vec<_> = job.images.iter().map(|url| json!({"type": "image_url", "url": url})).collect();
        let settings = json!({
            "sampling_params": sampling_params(job, &sampling.or(&job.model_sampling)),
            "content_parts": images,
        });
        self.with_common_fields(settings, job)
    }

    fn with_common_fields(&self, mut settings: Value, job: &Job) -> Value {
        settings["model"] = self.model.as_str().into();
        settings["stream"] = job.stream.into();
        if job.stream {
            settings["stream_options"] = json!({"include_usage": true});
        }
        job.passthrough.forward(&FORWARDED, &mut settings);
        settings
    }
}

impl Backend for VllmBackend {
    fn room(&self, prompt_tokens: usize) -> Option<usize> {
        Some(self.context?.saturating_sub(prompt_tokens))
    }

    fn generate(&self, job: Job) -> BoxStream<'static, Result<Sampled, Error>> {
        if job.images.is_empty() {
            let settings = self.completions_settings(&job);
            COMPLETIONS.generate(&self.endpoint, job, settings, Reader::default())
        } else {
            let settings = self.generate_settings(&job);
            GENERATE.generate(&self.endpoint, job, settings, Reader::default())
        }
    }

    fn forwarded_fields(&self) -> &'static [&'static str] {
        &FORWARDED
    }

    fn takes_images(&self) -> BoxFuture<'_, Result<bool, Error>> {
        Box::pin(async { Ok(self.image_route.get_or_try_init(|| self.find_image_route()).await?.is_some()) })
    }
}

fn sampling_params(job: &Job, sampling: &Sampling) -> Value {
    let mut params = Value::Object(sampling.clone().with_no_top_k_as(-1).to_json());
    if let Some(limit) = job.max_tokens {
        params["max_tokens"] = limit.into();
    }
    params["stop_token_ids"] = job.stop_ids.clone().into();
    params["skip_special_tokens"] = false.into();
    if let Some(count) = job.logprobs {
        params["logprobs"] = count.into();
    }
    match &job.constraint {
        // `min_tokens` bars every stop id. Under speculative decoding, vLLM 0.32 accepts it but refuses `logit_bias`.
        // See `_validate_spec_decode` in vllm/sampling_params.py.
        Some(Constraint::NotBlank | Constraint::NoCall) => {
            params["min_tokens"] = not_blank_tokens(job).into()
        }
        Some(Constraint::Json(schema)) => params["structured_outputs"] = json!({"json": schema}),
        Some(Constraint::Grammar(grammar)) => params["structured_outputs"] = json!({"grammar": grammar}),
        None => {}
    }
    params
}
