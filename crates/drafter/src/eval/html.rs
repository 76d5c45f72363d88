//! The report as one page.

use serde::Serialize;
use serde_json::json;
use truetoken_codec::{Codec, Role};

use super::{
    Report,
    answer::{Answer, Origin},
    charts::charts,
    page,
};
use crate::error::Result;

const SHOWN_PROMPT_CHARACTERS: usize = 600;

/// An answer, in the pieces that the page colours.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Sample {
    source: String,
    prompt: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug, Serialize)]
struct Piece {
    text: String,
    origin: &'static str,
    /// What the drafter had in its place.
    rejected: Option<String>,
}

impl Sample {
    pub(super) fn new(source: &str, answer: &Answer, codec: &Codec) -> Result<Self> {
        let tokenizer = codec.tokenizer()?;
        let mut pieces = Vec::new();
        let mut pending = Vec::new();
        for (place, (&id, origin)) in answer.ids.iter().zip(&answer.origins).enumerate() {
            // A character that is split over tokens is shown with the last of them.
            pending.extend(tokenizer.bytes(id).unwrap_or_default());
            let is_whole = !str::from_utf8(&pending).is_err_and(|error| error.error_len().is_none());
            let taken = if is_whole || place + 1 == answer.ids.len() {
                std::mem::take(&mut pending)
            } else {
                Vec::new()
            };
            let (origin, rejected) = match origin {
                Origin::Accepted => ("accepted", None),
                Origin::Corrected(draft) => {
                    let draft = legible(tokenizer.bytes(*draft).unwrap_or_default());
                    ("corrected", Some(draft.replace('\n', "↵")))
                }
                Origin::Undrafted => ("undrafted", None),
            };
            pieces.push(Piece { text: legible(&taken), origin, rejected });
        }

        let asked = answer.question.conversation.messages.iter().rfind(|message| message.role == Role::User);
        let mut prompt = asked.map(|message| message.text().to_string()).unwrap_or_default();
        if let Some((end, _)) = prompt.char_indices().nth(SHOWN_PROMPT_CHARACTERS) {
            prompt.replace_range(end.., "…");
        }
        Ok(Self { source: legible(source.as_bytes()), prompt: legible(prompt.as_bytes()), pieces })
    }
}

/// The text, with the characters spelled out that would not show or could reorder a line.
fn legible(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (character.is_control() && !matches!(character, '\n' | '\t')) {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

impl Report {
    /// The report as a page that stands alone, with the training curves and a few answers.
    pub fn to_html(&self) -> String {
        let values = json!({"report": self, "samples": self.samples, "charts": charts(&self.curve)});
        page::render(include_str!("page.html"), values)
    }
}
