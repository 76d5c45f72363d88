//! The report as one page, with no script and nothing to fetch. The template escapes every value.

use minijinja::{Environment, value::Serde};
use serde_json::{Value, json};

use super::{CheckReport, Column, Exhibit, Finding, Report, Row};
use crate::{
    stats::Mode,
    text::{excerpt, inert},
};

const MAX_REQUEST_BYTES: usize = 64 << 10;

impl Report {
    /// The report as a page that stands alone.
    pub fn to_html(&self) -> String {
        let verdict = self.verdict();
        let page = json!({
            "word": verdict.word,
            "why": verdict.why,
            "passed": self.passed,
            "targets": self.columns().iter().map(target).collect::<Value>(),
            "origin": self.origin.describe(),
            "changes_heading": self.changes_heading(),
            "changes": self.changes(),
            "findings": self.findings.iter().map(|finding| self.finding(finding)).collect::<Value>(),
            "rows": self.rows().into_iter().map(row).collect::<Value>(),
        });
        // minijinja escapes values in a template whose name ends in `.html`.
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

fn target(column: &Column<'_>) -> Value {
    json!({"letter": column.label, "title": column.target.title(), "facts": column.target.facts()})
}

fn row(row: Row<'_>) -> Value {
    let cells: Value = row.cells.into_iter().map(cell).collect();
    json!({"name": row.name, "about": row.about, "cells": cells})
}

fn exchange(exhibit: &Exhibit) -> Value {
    let request = serde_json::from_str::<Value>(&exhibit.request).map(|request| format!("{request:#}"));
    json!({
        "check": exhibit.check,
        "streamed": exhibit.streamed,
        "evidence": inert(&exhibit.evidence),
        "url": exhibit.url,
        "status": exhibit.status,
        "request": inert_lines(&excerpt(request.as_deref().unwrap_or(&exhibit.request), MAX_REQUEST_BYTES)),
        "response": inert_lines(&exhibit.response),
    })
}

fn inert_lines(text: &str) -> String {
    text.lines().map(inert).collect::<Vec<_>>().join("\n")
}

fn cell(check: Option<&CheckReport>) -> Value {
    let Some(check) = check else { return json!({"remark": "not run", "bars": []}) };
    let bars: Value = Mode::BOTH.into_iter().filter_map(|mode| bar(check, mode)).collect();
    json!({"remark": check.remark(), "result": check.result, "bars": bars})
}

/// A rate of passes with its interval, if the check had any trial in this mode.
fn bar(check: &CheckReport, mode: Mode) -> Option<Value> {
    let counts = check.counts[mode];
    let interval = counts.passed.interval();
    Some(json!({
        "mode": if mode == Mode::Streamed { "streamed" } else { "not streamed" },
        "result": counts.result(),
        "rate": counts.passed.to_string(),
        "range": counts.passed.range(),
        "share": percent(counts.passed.share()?),
        "low": percent(interval.low),
        "width": percent(interval.high) - percent(interval.low),
    }))
}

fn percent(share: f64) -> f64 {
    (100.0 * share).round()
}
