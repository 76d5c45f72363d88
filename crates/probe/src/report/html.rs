//! The report as one page, with no script and nothing to fetch. The template escapes every value.

use minijinja::{Environment, value::Serde};
use serde_json::{Value, json};

use super::{CheckReport, Exhibit, Finding, Report};
use crate::{
    stats::Mode,
    text::{excerpt, inert},
};

const LONGEST_REQUEST: usize = 64 << 10;

impl Report {
    /// The report as a page that stands alone.
    pub fn to_html(&self) -> String {
        let (word, why) = self.verdict();
        let columns = self.columns();
        let targets = columns.iter().map(
            |(letter, target)| json!({"letter": letter, "title": target.title(), "facts": target.facts()}),
        );
        let rows = self.rows().into_iter().map(|(first, checks)| {
            json!({"name": first.name, "about": first.about, "cells": checks.into_iter().map(cell).collect::<Value>()})
        });
        let page = json!({
            "word": word,
            "why": why,
            "passed": self.passed,
            "targets": targets.collect::<Value>(),
            "changes": self.changes(),
            "findings": self.findings.iter().map(|finding| self.finding(finding)).collect::<Value>(),
            "rows": rows.collect::<Value>(),
        });
        // The name's ending turns escaping on.
        let rendered =
            Environment::new().render_named_str("page.html", include_str!("page.html"), Serde(page));
        rendered.expect("the page's template fits its values")
    }

    fn finding(&self, finding: &Finding) -> Value {
        json!({
            "title": self.title_of(finding),
            "parts": finding.parts().map(|(label, text)| (label, inert(&text))),
            "command": finding.serve.command,
            "curl": finding.curl,
            "exchanges": finding.exchanges.iter().map(exchange).collect::<Value>(),
        })
    }
}

fn exchange(exhibit: &Exhibit) -> Value {
    let request = serde_json::from_str::<Value>(&exhibit.request).map(|request| format!("{request:#}"));
    let lines = |text: &str| text.lines().map(inert).collect::<Vec<_>>().join("\n");
    json!({
        "check": exhibit.check,
        "streamed": exhibit.streamed,
        "evidence": inert(&exhibit.evidence),
        "url": exhibit.url,
        "status": exhibit.status,
        "request": lines(&excerpt(request.as_deref().unwrap_or(&exhibit.request), LONGEST_REQUEST)),
        "response": lines(&exhibit.response),
    })
}

fn cell(check: Option<&CheckReport>) -> Value {
    let Some(check) = check else { return json!({"remark": "not run", "bars": []}) };
    let bars = Mode::BOTH.into_iter().filter_map(|mode| {
        let tally = check.tallies[mode];
        let percent = |share: f64| (100.0 * share).round();
        let [low, high] = tally.passed.interval().map(percent);
        Some(json!({
            "mode": if mode == Mode::Streamed { "streamed" } else { "not streamed" },
            "result": tally.result(),
            "rate": tally.passed.to_string(),
            "range": tally.passed.range(),
            "share": percent(tally.passed.share()?),
            "low": low,
            "width": high - low,
        }))
    });
    json!({"remark": check.remark(), "result": check.result, "bars": bars.collect::<Value>()})
}
