//! Turns the flaws of many trials into one finding for each kind, with its cause and fix.

mod advice;
mod analysis;
mod commands;
mod parsers;
mod settle;

use std::collections::BTreeSet;

use truetoken_codec::{Family, FaultKind};

pub(crate) use self::{analysis::Analysis, settle::TOKEN_TRIALS};
use self::{analysis::Sighting, settle::Settlement};
use crate::{
    Target,
    checks::Author,
    judge::{Symptom, markup},
    report::{Exhibit, Finding},
    session::{Reply, Session, is_forced},
    stats::Support,
    trial::{Trial, Witness},
};

/// How many exchanges a finding keeps from each check, and in all.
const MOST_EXHIBITS: (usize, usize) = (2, 40);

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
    settlement: Option<Settlement>,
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
    author: Author<'_>,
    speculates: bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (kind, mut sightings) in analysis.by_kind() {
        let runs = analysis.showing(kind);
        let rates = analysis.faults(&runs, Some(kind));
        // The first one is the evidence: the plainest symptom, in the check that shows the fault most.
        let count = |run: usize| analysis.faults(&[run], Some(kind)).total().count;
        sightings
            .sort_by_cached_key(|seen| (seen.flaw.symptom, std::cmp::Reverse(count(seen.run)), seen.run));
        let trial_of = |seen: &Sighting| &analysis.runs[seen.run].trials[seen.trial];
        let first = sightings[0];

        let settlement = match (kind, reply_of(trial_of(first))) {
            (FaultKind::EmptyTurn, Some(reply)) => {
                let in_chat = analysis.faults(&[first.run], Some(kind));
                let in_chat =
                    if rates.differ() >= Support::Supported { in_chat[reply.mode] } else { in_chat.total() };
                settle::settle(&reply.body, in_chat, session, author).await
            }
            _ => None,
        };
        let shown_family =
            || sightings.iter().find_map(|seen| markup::family_of_calls(reply_of(trial_of(seen))?));
        let known_family = Some(author.profile.family).filter(|&family| family != Family::PLAIN);
        let symptoms_where = |forced: bool| {
            let is_meant = |seen: &&&Sighting| {
                reply_of(trial_of(seen)).is_some_and(|reply| is_forced(&reply.body)) == forced
            };
            sightings.iter().filter(is_meant).map(|seen| seen.flaw.symptom).collect()
        };
        let ledger = session.ledger();
        let case = Case {
            kind,
            symptoms: sightings.iter().map(|seen| seen.flaw.symptom).collect(),
            when_forced: symptoms_where(true),
            when_free: symptoms_where(false),
            is_streaming_only: rates.is_streaming_only(),
            target: author.target,
            family: known_family.or_else(shown_family).unwrap_or(Family::PLAIN),
            parses_calls: ledger.has_parsed_call,
            parses_reasoning: ledger.reasoning_field.is_some(),
            speculates,
            settlement,
        };
        let advice = advice::advise(&case);
        let exchanges = exhibits(&sightings, analysis, author.target);
        findings.push(Finding {
            target: 0,
            kind: kind.name().into(),
            streaming_only: case.is_streaming_only,
            symptom: case.symptoms.iter().map(|symptom| symptom.describe().1).collect::<Vec<_>>().join(" "),
            faults: rates,
            checks: runs.iter().map(|&run| analysis.runs[run].check.name.clone()).collect(),
            evidence: author.target.server.endpoint.without_key(&first.flaw.evidence),
            cause: advice.cause,
            fix: advice.fix,
            serve: commands::remedy(&case, advice.cover),
            curl: exchanges.first().map(|exhibit| commands::curl(exhibit, author.target)).unwrap_or_default(),
            exchanges,
        });
    }
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.faults.total().count));
    findings
}

fn reply_of(trial: &Trial) -> Option<&Reply> {
    match trial.witness.as_ref()? {
        Witness::Chat(reply) => Some(reply),
        Witness::Lookup { .. } => None,
    }
}

fn exhibits(sightings: &[&Sighting], analysis: &Analysis<'_>, target: &Target) -> Vec<Exhibit> {
    let mut chosen: Vec<&Sighting> = Vec::new();
    for &seen in sightings {
        let others = || chosen.iter().filter(|other| other.run == seen.run);
        let is_new = others().all(|other| other.trial != seen.trial);
        if is_new && others().count() < MOST_EXHIBITS.0 && chosen.len() < MOST_EXHIBITS.1 {
            chosen.push(seen);
        }
    }
    let endpoint = &target.server.endpoint;
    let exhibit = |seen: &Sighting| {
        let run = &analysis.runs[seen.run];
        let (route, request, status, response) = match run.trials[seen.trial].witness.as_ref()? {
            Witness::Chat(reply) => {
                ("/v1/chat/completions", reply.sent(), reply.exchange.status, &reply.exchange.transcript)
            }
            Witness::Lookup { route, body, answer } => (*route, body.clone(), Some(200), answer),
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
