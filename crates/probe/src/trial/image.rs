//! Finds whether an image reaches the model, by its answer and by the server's count of prompt tokens.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use truetoken_codec::{Conversation, Part};
use truetoken_turn::ErrorKind;

use super::Trial;
use crate::{
    checks::{Expect, RequestBuilder},
    judge::{Outcome, Symptom, judge, summary},
    session::{Reply, Session},
    stats::Mode,
    text::excerpt,
};

const QUESTION: &str = "This image has two colors, one above the other. Name both of them.";
/// No vision model takes fewer tokens than this for an image. A placeholder alone does.
const MIN_IMAGE_TOKENS: usize = 8;

/// A PNG of 256 pixels a side, in two halves.
struct Picture {
    colours: [&'static str; 2],
    png: &'static [u8],
}

macro_rules! pictures {
    ($($top:literal over $bottom:literal),*) => {
        &[$(Picture {
            colours: [$top, $bottom],
            png: include_bytes!(concat!("images/", $top, "-", $bottom, ".png")),
        }),*]
    };
}

/// A model that sees nothing guesses one in ten.
const PICTURES: &[Picture] = pictures![
    "red" over "green", "red" over "blue", "red" over "yellow", "red" over "black", "green" over "blue",
    "green" over "yellow", "green" over "black", "blue" over "yellow", "blue" over "black", "yellow" over "black"
];

pub(super) async fn run(mode: Mode, session: &Session<'_>, builder: RequestBuilder<'_>) -> Option<Trial> {
    let picture = &PICTURES[rand::random_range(0..PICTURES.len())];
    let question = builder.question(QUESTION, &[]);
    let reply = session.ask(&builder.body(picture.added_to(question.clone())).into(), mode).await?;
    if let Some(words) = declined(&reply, builder) {
        return Some(Trial::of(Outcome::Inapplicable(words), reply));
    }
    let outcome = judge(&reply, &Expect::Answer(""), builder.profile);
    if !matches!(outcome, Outcome::Passed) || picture.is_described_by(&reply.content) {
        return Some(Trial::of(outcome, reply));
    }

    let control = session.ask(&builder.body_to_count(question).into(), mode).await?;
    let with_image = reply.prompt_tokens();
    let without = control.prompt_tokens();
    // The question is longer than the greeting, so a count that follows the prompt is higher for it.
    let count_follows_prompt = without > builder.profile.greeting_tokens && with_image >= without;
    let [top, bottom] = picture.colours;
    let answer = format!("for {top} and {bottom}, {}", summary(&reply));
    let outcome = if count_follows_prompt && with_image - without < MIN_IMAGE_TOKENS {
        let evidence = format!("the image took the prompt from {without} to {with_image} tokens; {answer}");
        Symptom::ImageDropped.with_evidence(evidence).into()
    } else {
        Outcome::suspect(Symptom::ImageUnseen, "it named other colours", answer)
    };
    Some(Trial::of(outcome, reply))
}

/// A server's words for a model that cannot see, which come under any status. One that says it can has no such excuse.
fn declined(reply: &Reply, builder: RequestBuilder<'_>) -> Option<String> {
    let error = reply.exchange.error.as_ref()?;
    let is_answer = error.is_servers_report() && matches!(error.kind, ErrorKind::Refused | ErrorKind::Broken);
    (is_answer && builder.target.sees_images() != Some(true)).then(|| excerpt(&error.message, 300))
}

impl Picture {
    fn added_to(&self, mut conversation: Conversation) -> Conversation {
        let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(self.png));
        if let Some(question) = conversation.messages.last_mut() {
            question.content.insert(0, Part::Media(json!({"type": "image_url", "image_url": {"url": url}})));
        }
        conversation
    }

    fn is_described_by(&self, answer: &str) -> bool {
        let words: Vec<_> = answer.split(|character: char| !character.is_alphabetic()).collect();
        self.colours.iter().all(|colour| words.iter().any(|word| word.eq_ignore_ascii_case(colour)))
    }
}
