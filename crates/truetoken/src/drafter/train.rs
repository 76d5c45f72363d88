//! `truetoken drafter train`

use std::{
    io::{self, Write},
    num::NonZeroUsize,
    ops::ControlFlow,
    path::PathBuf,
    task::{Context, Waker},
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use truetoken_drafter::{
    Device, Launch, LaunchTarget, Loss, Norms, Options, Plan, Report, Training, Validation,
};

use super::{extract, launch, status};
use crate::{
    generate::within,
    hub,
    progress::Progress,
    terminal::{count, counted, print_json, printable},
};

#[derive(clap::Args)]
#[group(id = "train")]
#[command(after_help = "\
Examples:
  truetoken drafter train run --model HuggingFaceTB/SmolLM2-135M-Instruct --out drafter
  truetoken drafter train run capture --model HuggingFaceTB/SmolLM2-135M-Instruct --out drafter --drop-cut
  truetoken drafter train run --model moonshotai/Kimi-K2.5 --out tuned --init drafter --device cuda")]
pub(super) struct Args {
    #[command(flatten)]
    states: extract::Args,

    /// The drafter's folder. If it holds an unfinished run, that is resumed
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Start from this drafter, a folder, with its shape, vocabulary, taps and norms
    #[arg(long, value_name = "DRAFTER", conflicts_with_all = ["taps", "draft_vocabulary", "norms"])]
    init: Option<PathBuf>,

    /// Where to train
    #[arg(long, default_value = "cpu")]
    device: DeviceChoice,

    /// Passes over the rows [default: 3, and up to 20 for a small run]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..), help_heading = "Training")]
    epochs: Option<u16>,

    /// How many tokens ahead the drafter learns to draft [default: 3, or 4 from hidden size 2,048]
    #[arg(long, value_name = "N", help_heading = "Training")]
    draft_steps: Option<NonZeroUsize>,

    /// How many tokens it can propose [default: enough for 99.5% of those generated, up to 32,000]
    #[arg(long, value_name = "N", help_heading = "Training")]
    draft_vocabulary: Option<NonZeroUsize>,

    /// About how many generated tokens go into one update [default: 512, or 8,192 from hidden size 2,048]
    #[arg(long, value_name = "N", help_heading = "Training")]
    batch_tokens: Option<NonZeroUsize>,

    /// The peak learning rate [default: 1 / hidden size, and a quarter of that with --init]
    #[arg(long, value_name = "RATE", help_heading = "Training")]
    #[arg(value_parser = within(f64::MIN_POSITIVE..=f64::MAX, "a rate above 0, such as 1e-4"))]
    learning_rate: Option<f64>,

    /// Where the drafter has norms [default: eagle3]
    #[arg(long, help_heading = "Training")]
    norms: Option<NormsChoice>,

    /// How many of the latest tokens it attends to, or 0 for all [default: 2,048 if a row has over 8,192, else 0]
    #[arg(long, value_name = "N", help_heading = "Training")]
    window: Option<usize>,

    /// What training lowers [default: cross-entropy]
    #[arg(long, help_heading = "Training")]
    loss: Option<LossChoice>,

    /// Hold out this share of the turns, such as 0.1 [default: 0.05, up to about 256 turns]
    #[arg(long, value_name = "SHARE", help_heading = "Training")]
    #[arg(value_parser = within(f64::MIN_POSITIVE..1.0, "a share above 0 and below 1, such as 0.1"))]
    validation: Option<f64>,

    /// Decides the first weights and the order of the rows
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Training")]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceChoice {
    /// All cores, in f32
    Cpu,
    /// The first visible NVIDIA GPU, in bf16; needs a build with `--features cuda`
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum NormsChoice {
    /// Only in its block
    Eagle3,
    /// Also on each tap, and on what one draft step hands to the next
    #[value(name = "eagle3.1")]
    Eagle31,
}

#[derive(Clone, Copy, ValueEnum)]
enum LossChoice {
    /// With the model's distribution
    CrossEntropy,
    /// The hybrid LK loss, which aims at the acceptance rate; only on the CPU
    Lk,
}

impl Args {
    fn options(&self) -> Options {
        let mut options = Options::default();
        options.selection = self.states.selection();
        options.init = self.init.clone();
        options.device = match self.device {
            DeviceChoice::Cpu => Device::Cpu,
            DeviceChoice::Cuda => Device::Cuda,
        };
        options.epochs = self.epochs.and_then(|epochs| NonZeroUsize::new(epochs.into()));
        options.draft_steps = self.draft_steps;
        options.draft_vocabulary = self.draft_vocabulary;
        options.batch_tokens = self.batch_tokens;
        options.learning_rate = self.learning_rate;
        options.norms = self.norms.map(|norms| match norms {
            NormsChoice::Eagle3 => Norms::Eagle3,
            NormsChoice::Eagle31 => Norms::Eagle31,
        });
        options.window = self.window;
        options.loss = self.loss.map(|loss| match loss {
            LossChoice::CrossEntropy => Loss::CrossEntropy,
            LossChoice::Lk => Loss::Lk,
        });
        options.validation = self.validation;
        options.seed = self.seed;
        options
    }
}

pub(super) async fn run(args: Args) -> Result<()> {
    let (target, codec) = args.states.open_model().await?;
    let model = args.states.pinned_model();
    let launch_target = LaunchTarget::of(&target, hub::split_revision(&model).1, codec.family());
    let training = Training::prepare(&args.states.runs, target, &codec, &args.out, &args.options())?;
    args.states.extract(training.corpus(), &codec).await?;

    let plan = training.plan().clone();
    announce(&plan);
    let report = tokio::task::block_in_place(|| train_until_signalled(training, &plan))?;
    let step = count(report.step);
    ensure!(
        report.step == plan.steps,
        "interrupted, and saved at step {step}. The same command goes on from here"
    );

    let launch = Launch::for_target(&launch_target, &args.out)?;
    let name = args.out.to_string_lossy();
    if args.states.json {
        let Report { before, after, .. } = report;
        return print_json(
            &json!({"out": name, "plan": plan, "before": before, "after": after, "launch": launch}),
        );
    }
    let out = &mut io::stdout();
    let held_out = counted(plan.validation_rows, "held-out row");
    writeln!(out, "{} is trained, after {}. On {held_out}:", printable(&name), counted(plan.steps, "step"))?;
    for (when, results) in [("before", &report.before), ("after", &report.after)] {
        if let Some(results) = results {
            writeln!(out, "  {when:<6}  {}", describe(results))?;
        }
    }
    launch::print(out, &launch)
}

fn announce(plan: &Plan) {
    tracing::info!(
        "training {:.1} million weights, with {}, on {} in {}: {} in {}",
        plan.parameters as f64 / 1e6,
        counted(plan.settings.draft_vocabulary, "draft token"),
        counted(plan.training_tokens, "token"),
        counted(plan.training_rows, "row"),
        counted(plan.settings.epochs, "epoch"),
        counted(plan.steps, "step"),
    );
    if plan.resumed_steps > 0 {
        tracing::info!("resuming after step {}", count(plan.resumed_steps));
    }
}

/// SIGINT or SIGTERM ends training after the step in hand.
fn train_until_signalled(training: Training, plan: &Plan) -> Result<Report> {
    let mut signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    let mut progress = Progress::new(plan.resumed_steps as u64, plan.steps as u64);
    let mut smoothed: Option<f64> = None;
    let report = training.run(|point| {
        if let Some(loss) = point.loss {
            let loss = smoothed.insert(smoothed.map_or(loss, |before| 0.9 * before + 0.1 * loss));
            progress
                .show(point.step as u64, |progress| format!("{}, loss {loss:.3}", status(progress, "steps")));
        }
        if let Some(results) = &point.validation {
            progress.suspend(|| tracing::info!("step {}: {}", count(point.step), describe(results)));
        }
        let mut context = Context::from_waker(Waker::noop());
        let is_signalled = signals.iter_mut().any(|signal| signal.poll_recv(&mut context).is_ready());
        if is_signalled { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    Ok(report?)
}

fn describe(results: &Validation) -> String {
    let accuracy: Vec<_> = results.accuracy.iter().map(|share| format!("{:.1}%", 100.0 * share)).collect();
    let Validation { acceptance_length, loss, .. } = results;
    format!(
        "acceptance length {acceptance_length:.2}, accuracy by step {}, loss {loss:.3}",
        accuracy.join(" ")
    )
}
