//! Runs a Llama-architecture model on the CPU: the weights, the forward pass, the KV cache, batching,
//! sampling under token masks, log-probabilities, hidden states, and speculation from suffixes or an
//! EAGLE-3 drafter.
//!
//! It deals in token ids only, and must not know about text, templates, model families or the network.
//!
//! A request's tokens depend on the model and the request alone. Batching, the number of threads, the way a
//! prompt is cut into chunks, the reuse of cached prefixes and drafts change no bit of any sum.
//!
//! ```no_run
//! use truetoken_engine::{Engine, Event, Options, Request};
//!
//! let engine = Engine::load("SmolLM2-135M-Instruct".as_ref(), Options::default())?;
//! let request = Request { prompt: vec![1, 4093, 198], max_tokens: 64, ..Default::default() };
//! let mut generation = engine.generate(request)?;
//! while let Some(Event::Tokens(ids)) = generation.blocking_next() {
//!     println!("{ids:?}");
//! }
//! # Ok::<(), truetoken_engine::Error>(())
//! ```

mod cache;
mod checkpoint;
mod config;
mod engine;
mod error;
mod kernels;
mod logprobs;
mod mask;
mod memory;
mod model;
mod request;
mod rope;
mod sampler;
mod scheduler;
mod speculation;
pub mod tensors;

pub use config::{DrafterConfig, ModelConfig};
pub use engine::{Engine, Options};
pub use error::Error;
pub use kernels::Simd;
pub use logprobs::{Logprobs, ScoredToken};
pub use mask::TokenMask;
pub use request::{Event, Finish, Generation, Request, Sampling};
pub use rope::Rope;
pub use speculation::{SimulatedPass, Simulation, Speculation};
