//! EAGLE-3 drafters, from rows to a checkpoint that vLLM and SGLang load.
//!
//! This crate owns a run's hidden states, the trainer, the checkpoint's formats, evaluation and replay. It
//! knows nothing of terminals, the model hub or any client's API, and decoding with a drafter is the engine's job.
//!
//! ```no_run
//! use std::{ops::ControlFlow, path::Path};
//!
//! use truetoken_drafter::{Extraction, Options, Source, Target, Training};
//!
//! # async fn example() -> Result<(), truetoken_drafter::Error> {
//! let model = Path::new("SmolLM2-135M-Instruct");
//! let target = Target::open("smol", model)?;
//! let codec = truetoken_codec::Codec::open(model, None)?;
//! let training = Training::prepare(&["run".into()], target, &codec, "drafter".as_ref(), &Options::default())?;
//!
//! let engine = truetoken_engine::Engine::load(model, Default::default())?;
//! Extraction::plan(training.corpus())?.run(Source::Engine(&engine), |_| {}).await?;
//! println!("{:?}", training.run(|_| ControlFlow::Continue(()))?.after);
//! # Ok(())
//! # }
//! ```

mod checkpoint;
mod corpus;
mod error;
pub mod eval;
mod extract;
mod files;
mod kernels;
mod launch;
mod model;
pub mod replay;
mod states;
mod target;
mod tensors;
mod train;
#[doc(hidden)]
pub mod workbench;

pub use checkpoint::convert;
pub use corpus::{Corpus, Selection};
pub use error::Error;
pub use extract::{Extraction, Source, detect_server};
pub use launch::{Launch, LaunchTarget};
pub use model::unroll;
pub use target::{Taps, Target};
pub use train::{Curve, Device, Loss, Norms, Options, Plan, Point, Report, Settings, Training, Validation};
