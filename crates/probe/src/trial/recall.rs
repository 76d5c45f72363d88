//! Hides facts at the start, in the middle and at the end of a prompt, and asks for them.

use super::Trial;
use crate::{
    checks::{Expect, RequestBuilder, filler},
    judge::{Outcome, Symptom, judge, summary},
    session::{Question, Reply, Session},
    stats::Mode,
    text::listed,
};

const QUESTION: &str = "Tell me the codes of the front door, the side door and the back door.";
/// The filler of the short prompt, which shows whether the model can do the task at all.
const SHORT_TOKENS: usize = 40;
/// A count below this is not one of a prompt that was cut, but one that means nothing.
const MIN_CUT_TOKENS: usize = 256;

struct Fact {
    door: &'static str,
    place: &'static str,
    code: String,
}

/// `long_tokens` is the length of a long prompt. Without it, the prompt is short.
pub(super) async fn run(
    long_tokens: Option<usize>,
    mode: Mode,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<Trial> {
    let facts = [Fact::new("front", "start"), Fact::new("side", "middle"), Fact::new("back", "end")];
    let prompt = prompt(&facts, long_tokens.unwrap_or(SHORT_TOKENS));
    let is_long = long_tokens.is_some();
    let body = builder.body_for_length(builder.question(&prompt, &[]), is_long);
    let reply = session.put(Question { is_long, ..Question::chat(body.into()) }, mode).await?;

    let missed: Vec<_> = facts.iter().filter(|fact| !reply.content.contains(&fact.code)).collect();
    let outcome = match judge(&reply, &Expect::Answer(""), builder.profile) {
        outcome if missed.is_empty() => outcome,
        _ if let Some(evidence) = truncation(&prompt, &reply) => {
            Symptom::PromptTruncated.with_evidence(evidence).into()
        }
        Outcome::Passed if is_long => {
            Outcome::suspect(Symptom::FactsMissed, "it missed a fact", miss(&missed, &reply))
        }
        Outcome::Passed => Outcome::otherwise("it missed a fact", &reply),
        outcome => outcome,
    };
    Some(Trial::of(outcome, reply))
}

impl Fact {
    fn new(door: &'static str, place: &'static str) -> Self {
        Self { door, place, code: rand::random_range(100..1000).to_string() }
    }

    fn sentence(&self) -> String {
        format!("The code of the {} door is {}.", self.door, self.code)
    }
}

fn prompt([first, second, third]: &[Fact; 3], tokens: usize) -> String {
    let mut sentences = filler::sentences(tokens);
    sentences.insert(sentences.len() / 2, second.sentence());
    sentences.insert(1, first.sentence());
    sentences.push(third.sentence());
    format!("{}\n\n{QUESTION}", sentences.join(" "))
}

/// The evidence, if the server counted far fewer tokens than the prompt has words.
fn truncation(prompt: &str, reply: &Reply) -> Option<String> {
    let words = prompt.split(' ').count();
    let counted = reply.prompt_tokens();
    let is_cut = (MIN_CUT_TOKENS..words * 9 / 10).contains(&counted);
    is_cut.then(|| format!("a prompt of {words} words was counted as {counted} tokens; {}", summary(reply)))
}

fn miss(missed: &[&Fact], reply: &Reply) -> String {
    let facts: Vec<_> = missed.iter().map(|fact| format!("{} at the {}", fact.code, fact.place)).collect();
    format!("in {} tokens, it missed {}; {}", reply.prompt_tokens(), listed(&facts), summary(reply))
}
