//! Turns the flaws of many trials into one finding for each kind, with its cause and fix.

mod advice;
mod agents;
mod analysis;
mod commands;
mod launcher;
mod parsers;
mod template;
mod token_mode;

use std::{cmp::Reverse, collections::BTreeSet};

use serde_json::Value;
use truetoken_codec::{Family, FaultKind};
use truetoken_turn::Settings;

pub(crate) use self::{analysis::Analysis, token_mode::TOKEN_TRIALS};
use self::{analysis::Occurrence, launcher::Launcher, token_mode::TokenModeResult};
use crate::{
    Target,
    api::Api,
    checks::RequestBuilder,
    judge::{Symptom, markup},
    report::{Exhibit, Finding},
    session::{Reply, Session, is_forced},
    stats::{Mode, Support},
    trial::WireRecord,
};

/// How many exchanges a finding keeps from each check, and in all.
const MAX_EXHIBITS_PER_CHECK: usize = 2;
const MAX_EXHIBITS: usize = 40;

/// All that the advice on one kind of fault depends on.
struct Case<'a> {
    kind: FaultKind,
    symptoms: BTreeSet<Symptom>,
    /// Those of them that were seen where the request forced a call, and those seen elsewhere.
    when_forced: BTreeSet<Symptom>,
    when_free: BTreeSet<Symptom>,
    is_streaming_only: bool,
    target: &'a Target,
    settings: &'a Settings,
    family: Family,
    /// Whether any reply showed that the server's parser for calls is at work, and that for reasoning.
    parses_calls: bool,
    parses_reasoning: bool,
    speculates: bool,
    token_mode: Option<TokenModeResult>,
}

impl Case<'_> {
    fn add_symptom(&mut self, symptom: Symptom, was_forced: bool) {
        self.symptoms.insert(symptom);
        if was_forced {
            self.when_forced.insert(symptom);
        } else {
            self.when_free.insert(symptom);
        }
    }

    fn shows(&self, symptom: Symptom) -> bool {
        self.symptoms.contains(&symptom)
    }

    /// Null if the server does not show this setting.
    fn setting(&self, name: &str) -> &Value {
        self.settings.values.get(name).unwrap_or(&Value::Null)
    }

    fn launcher(&self) -> Option<Launcher> {
        Launcher::of(self.target.server.dialect)
    }

    /// The advice to start the server again, `how` being the rest of the sentence.
    fn restart(&self, how: &str) -> String {
        format!("Restart {} {how}.", self.target.server_name())
    }
}

/// The findings, those that spoil most trials first.
pub(crate) async fn findings(
    analysis: &Analysis<'_>,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
    settings: &Settings,
    speculates: bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (kind, mut occurrences) in analysis.by_kind() {
        // The first one is the evidence: the plainest symptom, in the check that shows the fault most.
        occurrences.sort_by_cached_key(|seen| {
            let faults_in_run = analysis.faults(&[seen.run], Some(kind)).total().count;
            (seen.flaw.symptom, Reverse(faults_in_run), seen.run)
        });
        let rates = analysis.faults(&analysis.showing(kind), Some(kind));
        let token_mode = if kind == FaultKind::EmptyTurn {
            let modes_differ = rates.differ() >= Support::Supported;
            replay_empty_turn(occurrences[0], modes_differ, analysis, session, builder).await
        } else {
            None
        };
        let stats = session.stats();
        let mut case = Case {
            kind,
            symptoms: BTreeSet::new(),
            when_forced: BTreeSet::new(),
            when_free: BTreeSet::new(),
            is_streaming_only: rates.is_streaming_only(),
            target: builder.target,
            settings,
            family: family_of(&occurrences, analysis, builder.profile.family),
            parses_calls: stats.has_parsed_call,
            parses_reasoning: stats.reasoning_field.is_some(),
            speculates,
            token_mode,
        };
        for seen in &occurrences {
            let was_forced = analysis.trial_of(seen).reply().is_some_and(|reply| is_forced(reply.body()));
            case.add_symptom(seen.flaw.symptom, was_forced);
        }
        findings.push(finding(&case, &occurrences, analysis));
    }
    findings.sort_by_key(|finding| Reverse(finding.faults.total().count));
    findings
}

/// Where the modes differ, token mode is compared with the mode in which the empty turn was `seen`.
async fn replay_empty_turn(
    seen: &Occurrence,
    modes_differ: bool,
    analysis: &Analysis<'_>,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<TokenModeResult> {
    let reply = analysis.trial_of(seen).reply()?;
    let rates = analysis.faults(&[seen.run], Some(FaultKind::EmptyTurn));
    let in_chat = if modes_differ { rates[reply.mode] } else { rates.total() };
    token_mode::replay(reply.body(), in_chat, session, builder).await
}

/// The family that is `known`, or else the one whose markup the faulty replies show.
fn family_of(occurrences: &[&Occurrence], analysis: &Analysis<'_>, known: Family) -> Family {
    if known != Family::PLAIN {
        return known;
    }
    let mut replies = occurrences.iter().filter_map(|seen| analysis.trial_of(seen).reply());
    replies.find_map(markup::family_of_calls).unwrap_or(Family::PLAIN)
}

fn finding(case: &Case<'_>, occurrences: &[&Occurrence], analysis: &Analysis<'_>) -> Finding {
    let target = case.target;
    let runs = analysis.showing(case.kind);
    let advice = advice::advise(case);
    let symptoms: Vec<_> = case.symptoms.iter().map(|symptom| symptom.description()).collect();
    let exchanges = exhibits(occurrences, analysis, target);
    let api = analysis.trial_of(occurrences[0]).reply().map_or(Api::Chat, Reply::api);
    Finding {
        // `Report::new` numbers the targets.
        target: 0,
        kind: case.kind.name().into(),
        streaming_only: case.is_streaming_only,
        symptom: symptoms.join(" "),
        faults: analysis.faults(&runs, Some(case.kind)),
        checks: runs.iter().map(|&run| analysis.runs[run].check.name.clone()).collect(),
        evidence: target.server.endpoint.without_key(&occurrences[0].flaw.evidence),
        cause: advice.cause,
        fix: advice.fix,
        serve: commands::remedy(case, advice.cover),
        curl: exchanges.first().map(|exhibit| commands::curl(exhibit, api, target)).unwrap_or_default(),
        exchanges,
    }
}

fn exhibits(occurrences: &[&Occurrence], analysis: &Analysis<'_>, target: &Target) -> Vec<Exhibit> {
    let mut chosen: Vec<&Occurrence> = Vec::new();
    for &seen in occurrences {
        if chosen.len() == MAX_EXHIBITS {
            break;
        }
        let trials_shown: Vec<_> =
            chosen.iter().filter(|other| other.run == seen.run).map(|other| other.trial).collect();
        if trials_shown.len() < MAX_EXHIBITS_PER_CHECK && !trials_shown.contains(&seen.trial) {
            chosen.push(seen);
        }
    }
    chosen.into_iter().filter_map(|seen| exhibit(seen, analysis, target)).collect()
}

fn exhibit(seen: &Occurrence, analysis: &Analysis<'_>, target: &Target) -> Option<Exhibit> {
    let endpoint = &target.server.endpoint;
    let check = analysis.runs[seen.run].check.name.clone();
    let evidence = endpoint.without_key(&seen.flaw.evidence);
    Some(match analysis.trial_of(seen).wire.as_ref()? {
        WireRecord::Turn(reply) => Exhibit {
            check,
            streamed: reply.mode == Mode::Streamed,
            evidence,
            url: endpoint.url(reply.api().route()),
            request: endpoint.without_key(&reply.sent().to_string()),
            status: reply.exchange.status,
            response: endpoint.without_key(&reply.exchange.transcript),
        },
        WireRecord::Lookup { route, body, answer } => Exhibit {
            check,
            streamed: false,
            evidence,
            url: endpoint.url(route),
            request: endpoint.without_key(&body.to_string()),
            status: Some(200),
            response: endpoint.without_key(answer),
        },
    })
}
