//! The checks that send long prompts: what they take, and where they may run unasked.

use crate::{
    Options, Target,
    checks::Check,
    profile::Profile,
    run::MAX_DOUBLINGS,
    stats::Mode,
    text::{grouped, inert, listed},
};

/// A rough measure for the user's own system message.
const BYTES_PER_TOKEN: usize = 4;

/// Where the costly checks run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Costly {
    /// On a server that cannot charge for them, and wherever they are asked for by name.
    #[default]
    WhereFree,
    /// On every server.
    Everywhere,
    /// On none.
    Nowhere,
}

/// What the costly checks would take on one target.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// The target's server.
    pub url: String,
    /// The target's model.
    pub model: String,
    /// The checks' names.
    pub checks: Vec<String>,
    /// About how many prompt tokens they send if all goes well.
    pub prompt_tokens: usize,
    /// The same, if every result is unclear.
    pub most_prompt_tokens: usize,
    /// Whether they will be sent.
    pub runs: bool,
}

impl Options {
    /// Why the costly checks are left out on this target, if they are.
    pub(crate) fn bars_costly(&self, target: &Target) -> Option<&'static str> {
        match self.costly {
            Costly::Nowhere => Some("it is costly, and --no-costly leaves it out"),
            Costly::WhereFree if self.checks.is_empty() && target.may_charge() => {
                Some("it is costly, and this server may charge; --costly runs it")
            }
            Costly::WhereFree | Costly::Everywhere => None,
        }
    }
}

impl Cost {
    /// `None` if no costly check is wanted, or none fits the target's context.
    pub(crate) fn of(target: &Target, options: &Options) -> Option<Self> {
        let mut cost = Self {
            url: target.server.endpoint.to_string(),
            model: target.model.clone(),
            checks: Vec::new(),
            prompt_tokens: 0,
            most_prompt_tokens: 0,
            runs: options.bars_costly(target).is_none(),
        };
        let unbarred = Options { costly: Costly::Everywhere, requests: None, ..options.clone() };
        for check in Check::all(target, &Profile::assumed(target, options), &unbarred) {
            cost.add(check, options);
        }
        let is_wanted = options.requests.is_none() && options.costly != Costly::Nowhere;
        (is_wanted && !cost.checks.is_empty()).then_some(cost)
    }

    fn add(&mut self, check: Check, options: &Options) {
        let Some(size) = check.long_prompt_tokens() else { return };
        let system = options.system.as_ref().map_or(0, |text| text.len() / BYTES_PER_TOKEN);
        let in_both_modes = Mode::BOTH.len() * (size + system);
        let trials = options.trials.get();
        self.prompt_tokens += in_both_modes * check.trials(trials) * check.requests().usual;
        self.most_prompt_tokens +=
            in_both_modes * check.trials(trials << MAX_DOUBLINGS) * check.requests().max;
        self.checks.push(check.name);
    }

    /// The cost in a sentence, which starts in lower case and is safe to show in a terminal.
    pub fn statement(&self) -> String {
        let checks = listed(&self.checks);
        let target = inert(&format!("{} at {}", self.model, self.url));
        let tokens = format!(
            "about {} prompt tokens, and up to {} if results are unclear",
            grouped(self.prompt_tokens.next_multiple_of(1000)),
            grouped(self.most_prompt_tokens.next_multiple_of(1000))
        );
        if self.runs {
            format!("{target} gets {tokens}, for {checks}; --no-costly leaves that out")
        } else {
            format!("{target} may charge, so it is spared {checks}; --costly sends {tokens}")
        }
    }
}
