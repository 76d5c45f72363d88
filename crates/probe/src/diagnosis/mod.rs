//! Turns the flaws of many trials into one finding for each kind, with its cause and fix.

mod advice;
mod analysis;
mod commands;
mod parsers;
mod token_mode;

use std::collections::BTreeSet;

use truetoken_codec::{Family, FaultKind};

pub(crate) use self::{analysis::Analysis, token_mode::TOKEN_TRIALS};
use self::{analysis::Occurrence, token_mode::TokenModeResult};
use crate::{
    Target,
    checks::RequestBuilder,
    judge::{Symptom, markup},
    report::{Exhibit, Finding},
    session::{Reply, Session, is_forced},
    stats::Support,
    trial::{Trial, WireRecord},
};

/// How many exchanges a finding keeps from each check, and in all.
const MAX_EXHIBITS: (usize, usize) = (2, 40);

/// All that the advice on one kind of fault depends on.
struct Case<'a> {
    kind: FaultKind,
    symptoms: BTreeSet<Symptom>,
    /// Those of them that were seen where the request forced a call, and those seen elsewhere.
    when_forced: BTreeSet<Symptom>,
    when_free: BTreeSet<Symptom>,
    is_streaming_only: bool,
    target: &'a Target,
    family: Family,
    /// Whether any reply showed that the server's parser for calls is at work, and that for reasoning.
    parses_calls: bool,
    parses_reasoning: bool,
    speculates: bool,
    token_mode: Option<TokenModeResult>,
}

impl Case<'_> {
    fn shows(&self, symptom: Symptom) -> bool {
        self.symptoms.contains(&symptom)
    }
}

/// The findings, those that spoil most trials first.
pub(crate) async fn findings(
    analysis: &Analysis<'_>,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
    speculates: bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (kind, mut occurrences) in analysis.by_kind() {
        let runs = analysis.showing(kind);
        let rates = analysis.faults(&runs, Some(kind));
        // The first one is the evidence: the plainest symptom, in the check that shows the fault most.
        let count = |run: usize| analysis.faults(&[run], Some(kind)).total().count;
        occurrences
            .sort_by_cached_key(|seen| (seen.flaw.symptom, std::cmp::Reverse(count(seen.run)), seen.run));
        let trial_of = |seen: &Occurrence| &analysis.runs[seen.run].trials[seen.trial];
        let first = occurrences[0];

        let token_mode = match (kind, reply_of(trial_of(first))) {
            (FaultKind::EmptyTurn, Some(reply)) => {
                let in_chat = analysis.faults(&[first.run], Some(kind));
                let in_chat =
                    if rates.differ() >= Support::Supported { in_chat[reply.mode] } else { in_chat.total() };
                token_mode::replay(&reply.body, in_chat, session, builder).await
            }
            _ => None,
        };
        let shown_family =
            || occurrences.iter().find_map(|seen| markup::family_of_calls(reply_of(trial_of(seen))?));
        let known_family = Some(builder.profile.family).filter(|&family| family != Family::PLAIN);
        let symptoms_where = |forced: bool| {
            let is_meant = |seen: &&&Occurrence| {
                reply_of(trial_of(seen)).is_some_and(|reply| is_forced(&reply.body)) == forced
            };
            occurrences.iter().filter(is_meant).map(|seen| seen.flaw.symptom).collect()
        };
        let stats = session.stats();
        let case = Case {
            kind,
            symptoms: occurrences.iter().map(|seen| seen.flaw.symptom).collect(),
            when_forced: symptoms_where(true),
            when_free: symptoms_where(false),
            is_streaming_only: rates.is_streaming_only(),
            target: builder.target,
            family: known_family.or_else(shown_family).unwrap_or(Family::PLAIN),
            parses_calls: stats.has_parsed_call,
            parses_reasoning: stats.reasoning_field.is_some(),
            speculates,
            token_mode,
        };
        let advice = advice::advise(&case);
        let exchanges = exhibits(&occurrences, analysis, builder.target);
        findings.push(Finding {
            target: 0,
            kind: kind.name().into(),
            streaming_only: case.is_streaming_only,
            symptom: case.symptoms.iter().map(|symptom| symptom.description()).collect::<Vec<_>>().join(" "),
            faults: rates,
            checks: runs.iter().map(|&run| analysis.runs[run].check.name.clone()).collect(),
            evidence: builder.target.server.endpoint.without_key(&first.flaw.evidence),
            cause: advice.cause,
            fix: advice.fix,
            serve: commands::remedy(&case, advice.cover),
            curl: exchanges
                .first()
                .map(|exhibit| commands::curl(exhibit, builder.target))
                .unwrap_or_default(),
            exchanges,
        });
    }
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.faults.total().count));
    findings
}

fn reply_of(trial: &Trial) -> Option<&Reply> {
    match trial.wire.as_ref()? {
        WireRecord::Chat(reply) => Some(reply),
        WireRecord::Lookup { .. } => None,
    }
}

fn exhibits(occurrences: &[&Occurrence], analysis: &Analysis<'_>, target: &Target) -> Vec<Exhibit> {
    let mut chosen: Vec<&Occurrence> = Vec::new();
    for &seen in occurrences {
        let others = || chosen.iter().filter(|other| other.run == seen.run);
        let is_new = others().all(|other| other.trial != seen.trial);
        if is_new && others().count() < MAX_EXHIBITS.0 && chosen.len() < MAX_EXHIBITS.1 {
            chosen.push(seen);
        }
    }
    let endpoint = &target.server.endpoint;
    let exhibit = |seen: &Occurrence| {
        let run = &analysis.runs[seen.run];
        let (route, request, status, response) = match run.trials[seen.trial].wire.as_ref()? {
            WireRecord::Chat(reply) => {
                ("/v1/chat/completions", reply.sent(), reply.exchange.status, &reply.exchange.transcript)
            }
            WireRecord::Lookup { route, body, answer } => (*route, body.clone(), Some(200), answer),
        };
        Some(Exhibit {
            check: run.check.name.clone(),
            streamed: request["stream"] == true,
            evidence: endpoint.without_key(&seen.flaw.evidence),
            url: endpoint.url(route),
            request: endpoint.without_key(&request.to_string()),
            status,
            response: endpoint.without_key(response),
        })
    };
    chosen.into_iter().filter_map(exhibit).collect()
}
