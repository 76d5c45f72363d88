//! Which family a template is of. Its text gives a guess, and a sample call, rendered and read back, checks it.

use serde_json::{Map, Value, json};

use crate::{
    Circumstances, Family, Message, Parser, Role, Start, Tool, ToolCall, family::Marker, model::variables,
    rebuild::calls_text, template::Template,
};

// Texts that no template has of its own.
const QUESTION: &str = "qzx-question";
const REASONING: &str = "qzx-reasoning";
const ANSWER: &str = "qzx-answer";
const RESULT: &str = "qzx-result";
const TOOL: &str = "qzx_tool";

/// A number, and a string whose outer whitespace is data.
const ARGUMENTS: &str = r#"{"count": 3, "text": "\n two\nlines \n"}"#;

/// How a model's family was settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recognition {
    /// It was given, or the template writes no call to check it by.
    Unchecked,
    /// It reads the template's sample call.
    Confirmed,
    /// It reads the sample call, and the family that the template's text suggests does not.
    Corrected {
        /// That family.
        guess: Family,
    },
    /// No family reads the sample call, so the model is `plain`.
    Unreadable {
        /// The family that the template's text suggests.
        guess: Family,
    },
}

/// How well a family reads the sample, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    NoCallShown,
    Misread,
    ReadWithRepairs,
    Read,
    /// It would also write the call in the same way.
    Exact,
}

pub(crate) fn recognise(template: &Template, guess: Family) -> (Family, Recognition) {
    let fit_of_guess = fit(template, guess);
    if fit_of_guess >= Fit::Read {
        return (guess, Recognition::Confirmed);
    }
    let mut best = guess;
    let mut best_fit = fit_of_guess;
    for family in Family::variants() {
        let fit = fit(template, family);
        if fit > best_fit {
            best = family;
            best_fit = fit;
        }
    }
    match best_fit {
        Fit::NoCallShown => (guess, Recognition::Unchecked),
        Fit::Misread => (Family::PLAIN, Recognition::Unreadable { guess }),
        _ if best == guess => (best, Recognition::Confirmed),
        _ => (best, Recognition::Corrected { guess }),
    }
}

fn fit(template: &Template, family: Family) -> Fit {
    let properties = json!({"count": {"type": "integer"}, "text": {"type": "string"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["text"]});
    let function = json!({"name": TOOL, "description": "Takes a note.", "parameters": parameters});
    let declaration = json!({"type": "function", "function": function});
    // Mistral's older templates take only ids of nine letters and digits.
    let id = family.call_id(TOOL, 0).unwrap_or("a1b2c3d4e".into());
    let turn = Message {
        reasoning: Some(REASONING.into()),
        tool_calls: vec![ToolCall { id, name: TOOL.into(), arguments: ARGUMENTS.into() }],
        ..Message::new(Role::Assistant, ANSWER)
    };

    let Some(written) = render_turn(template, family, &turn, &declaration) else { return Fit::NoCallShown };
    let Some((output, start)) = output_within(&written, family) else { return Fit::Misread };
    let mut parser = Parser::new(family, start, Tool::new(declaration).as_slice());
    parser.push(output);
    let reading = parser.finish(false);

    let arguments: Vec<Option<Value>> =
        reading.sound_calls().map(|call| call.arguments.parse().ok()).collect();
    let has_call = arguments == [ARGUMENTS.parse().ok()] && reading.calls[0].call.name == TOOL;
    let text = [reading.reasoning, reading.content].concat();
    let leaks_markup = !text.replace(REASONING, "").replace(ANSWER, "").trim().is_empty();
    if !has_call || leaks_markup {
        Fit::Misread
    } else if !reading.repairs.is_empty() {
        Fit::ReadWithRepairs
    } else if output.contains(&calls_text(
        family,
        &turn,
        Circumstances { start, stopped: true, earlier_calls: 0 },
    )) {
        Fit::Exact
    } else {
        Fit::Read
    }
}

/// All that the template writes between the question and the result, if it shows the call there.
fn render_turn(template: &Template, family: Family, turn: &Message, tool: &Value) -> Option<String> {
    let question = Message::new(Role::User, QUESTION);
    let result =
        Message { tool_call_id: Some(turn.tool_calls[0].id.clone()), ..Message::new(Role::Tool, RESULT) };
    let mut messages = [&question, turn, &result].map(|message| message.to_json().into()).to_vec();
    family.0.mend_history(&mut messages);
    let options: Map<_, _> = family.thinking_variables(true);
    let mut variables = variables(messages, vec![tool.clone()], options);
    family.0.prepare(&mut variables);

    let prompt = template.render(&variables).ok()?;
    let (_, after_question) = prompt.split_once(QUESTION)?;
    let written = after_question.split(RESULT).next()?;
    written.contains(TOOL).then(|| written.into())
}

/// The part of `written` that the model would sample, as far as the family can tell, and where it begins.
fn output_within(written: &str, family: Family) -> Option<(&str, Start)> {
    let call_at = written.find(TOOL)?;
    let before_call = &written[..call_at];
    let opens_call = |marker| matches!(marker, Marker::SectionOpen | Marker::CallOpen | Marker::MessageOpen);
    let reasoning_at = before_call.find(REASONING);
    let begin = reasoning_at.or(before_call.find(ANSWER)).or(find_marker(before_call, family, opens_call))?;

    let from_call = &written[call_at..];
    let is_past_turn = |marker| family.ends_turn(marker) || marker == Marker::TurnOpen;
    let length = find_marker(from_call, family, is_past_turn).or_else(|| {
        // A model may have a family's calls between roles of its own.
        let layout = family.layout();
        let closer =
            if layout.section_close.trim().is_empty() { layout.call_close } else { layout.section_close };
        from_call.find(closer).map(|at| at + closer.len())
    })?;
    let start = if reasoning_at.is_some() { Start::Reasoning } else { Start::Content };
    Some((&written[begin..call_at + length], start))
}

fn find_marker(text: &str, family: Family, is_sought: impl Fn(Marker) -> bool) -> Option<usize> {
    let sought = family.0.markers().iter().filter(|(_, meaning)| is_sought(*meaning));
    sought.filter_map(|(spelling, _)| text.find(spelling)).min()
}
