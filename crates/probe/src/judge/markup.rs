//! Finds a model's markup in text that a server should have parsed. The codec's parser does the reading.

use truetoken_codec::{Family, Parser, Reading, Start};
use truetoken_turn::Refusal;

use super::{Flaw, Symptom};
use crate::{
    checks::Expect,
    session::{Reply, tools_of},
    text::quoted,
};

/// Whether the server has said that it was started without a parser for calls.
pub(crate) fn needs_call_parser(reply: &Reply) -> bool {
    matches!(reply.refusal(), Some(Refusal::NoCallParser | Refusal::NoTemplateEngine))
}

/// The family whose calls the reply shows, as markup or in their ids.
pub(crate) fn family_of_calls(reply: &Reply) -> Option<Family> {
    Family::all().find(|&family| {
        let has_own_id =
            reply.calls().iter().any(|call| family.call_id(&call.name, 0).as_ref() == Some(&call.id));
        has_own_id || has_call(&reply.reasoning, family) || has_call(&reply.content, family)
    })
}

pub(crate) fn has_inline_reasoning(reply: &Reply) -> bool {
    Family::all().any(|family| read(&reply.content, family, Start::Unknown).saw_reasoning_marker)
}

/// A model of no known family may be any family's under another name.
pub(super) fn leaks(reply: &Reply, expect: &Expect, family: Family) -> Vec<Flaw> {
    let suspects = Family::all().filter(|&suspect| family == Family::PLAIN || suspect == family);
    suspects.map(|family| leaks_of(reply, expect, family)).max_by_key(Vec::len).unwrap_or_default()
}

fn leaks_of(reply: &Reply, expect: &Expect, family: Family) -> Vec<Flaw> {
    // Once reasoning has come apart, or where the model was asked to quote it, its closing marker is text.
    let closing_marker_is_text = !reply.reasoning.is_empty()
        || matches!(expect, Expect::Quotation { .. })
        || reply.body()["messages"].to_string().contains("</think>");
    let start = if closing_marker_is_text { Start::Content } else { Start::Unknown };
    let content = read(&reply.content, family, start);

    let mut flaws = Vec::new();
    if !content.calls.is_empty() || has_bare_header(reply, family) {
        flaws.push(in_content(reply, Symptom::CallsInContent));
    }
    if has_call(&reply.reasoning, family) {
        flaws
            .push(Symptom::CallsInReasoning.with_evidence(format!("reasoning {}", quoted(&reply.reasoning))));
    }
    if reply.reasoning.is_empty() && (content.saw_reasoning_marker || content.in_reasoning) {
        flaws.push(in_content(reply, Symptom::ReasoningInContent));
    }
    if flaws.is_empty() && content.content.trim() != reply.content.trim() {
        flaws.push(in_content(reply, Symptom::StrayMarker));
    }
    flaws
}

/// A server that skips special tokens leaves only a call's header and its arguments.
fn has_bare_header(reply: &Reply, family: Family) -> bool {
    if !reply.content.contains('{') {
        return false;
    }
    let tools = tools_of(reply.body());
    let mut headers =
        tools.iter().flat_map(|tool| (0..2).filter_map(|index| family.call_id(tool.name(), index)));
    headers.any(|header| precedes_an_object(&header, &reply.content))
}

fn precedes_an_object(header: &str, text: &str) -> bool {
    text.split(header).skip(1).any(|rest| rest.trim_start().starts_with('{'))
}

fn in_content(reply: &Reply, symptom: Symptom) -> Flaw {
    symptom.with_evidence(format!("content {}", quoted(&reply.content)))
}

fn has_call(text: &str, family: Family) -> bool {
    !read(text, family, Start::Content).calls.is_empty()
}

fn read(text: &str, family: Family, start: Start) -> Reading {
    let mut parser = Parser::for_unknown_tools(family, start);
    parser.push(text);
    parser.finish(false)
}
