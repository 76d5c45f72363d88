//! Images, PDFs and other parts that are not text: which the model gets, and what it gets in place of the others.

use serde_json::{Value, json};
use truetoken_codec::{FaultKind, Faults, Message, Part, Role};

use super::roles::append;
use crate::Error;

/// What an attachment is, as far as servers tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// An image at a `data:` or HTTP URL.
    Image,
    /// An image given in any other way. SGLang's token route would open a file name, so only a chat API gets it.
    OtherImage,
    /// Audio or video.
    Recording,
    /// A PDF, an uploaded file, or a part of unknown type.
    File,
}

impl Kind {
    fn of(part: &Value) -> Self {
        match part["type"].as_str().unwrap_or_default() {
            _ if image_url(part).is_some() => Self::Image,
            "image_url" | "image" | "image_embeds" => Self::OtherImage,
            "input_audio" | "audio_url" | "video_url" | "input_video" | "video" => Self::Recording,
            _ => Self::File,
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Image | Self::OtherImage => "an image",
            Self::Recording => "a recording",
            Self::File => "a file",
        }
    }
}

/// The kinds of attachment that may reach a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Takes {
    pub(crate) images: bool,
    pub(crate) recordings: bool,
    pub(crate) files: bool,
}

impl Takes {
    pub(crate) const NOTHING: Self = Self { images: false, recordings: false, files: false };

    pub(crate) fn allows(self, kind: Kind) -> bool {
        match kind {
            Kind::Image | Kind::OtherImage => self.images,
            Kind::Recording => self.recordings,
            Kind::File => self.files,
        }
    }
}

/// The kind of each attachment, in order.
pub(crate) fn kinds(messages: &[Message]) -> impl Iterator<Item = Kind> {
    messages.iter().flat_map(|message| &message.content).filter_map(|part| match part {
        Part::Media(media) => Some(Kind::of(media)),
        Part::Text(..) => None,
    })
}

pub(crate) fn has_any(messages: &[Message]) -> bool {
    kinds(messages).next().is_some()
}

pub(crate) fn has_taken(messages: &[Message], takes: Takes) -> bool {
    kinds(messages).any(|kind| takes.allows(kind))
}

/// Refuses an attachment that the model cannot take, unless a note can stand in for it.
///
/// A note can, in a tool's result and in older history. What the user is asking about right now cannot be left out.
pub(crate) fn check(messages: &[Message], takes: Takes, allows_notes: bool) -> Result<(), Error> {
    let needed = if allows_notes { current_question(messages) } else { messages };
    let Some(kind) = kinds(needed).find(|&kind| !takes.allows(kind)) else { return Ok(()) };
    let advice =
        if kind == Kind::File { "send its text, or its pages as images" } else { "describe it in words" };
    let message = format!("`messages` has {}, which cannot be given to this model; {advice}", kind.noun());
    Err(Error::refused("messages", message))
}

/// The user's last message, unless it only follows a tool's result, as Claude Code's copy of a PDF does.
fn current_question(messages: &[Message]) -> &[Message] {
    let after_last_turn =
        messages.rsplit(|message| message.role == Role::Assistant).next().unwrap_or_default();
    if after_last_turn.iter().any(|message| message.role == Role::Tool) {
        return &[];
    }
    match after_last_turn.iter().rfind(|message| message.role == Role::User) {
        Some(question) => std::slice::from_ref(question),
        None => &[],
    }
}

/// Puts a short note in place of each attachment that the model cannot take.
pub(crate) fn replace_with_notes(messages: &mut [Message], takes: Takes, repairs: &mut Faults) {
    for message in messages.iter_mut().filter(|message| message.has_media()) {
        for part in std::mem::take(&mut message.content) {
            match &part {
                Part::Media(media) if !takes.allows(Kind::of(media)) => {
                    append(message, Part::text(note(media)));
                    repairs.note(
                        FaultKind::RequestRejected,
                        "an attachment that the model cannot take became a note",
                    );
                }
                Part::Text(..) if message.content.last().is_some_and(is_note) => append(message, part),
                _ => message.content.push(part),
            }
        }
    }
}

const NOTE_END: &str = " was attached here, which this model cannot read.]";

fn note(media: &Value) -> String {
    let noun = Kind::of(media).noun();
    let mut note = format!("[Note: {noun}");
    if let Some(name) = media["file"]["filename"].as_str() {
        note += &format!(" ({name:.100})");
    }
    note + NOTE_END
}

fn is_note(part: &Part) -> bool {
    matches!(part, Part::Text(text, _) if text.ends_with(NOTE_END))
}

/// Has a user show the attachments of results, after the last result of their round.
pub(super) fn move_out_of_results(messages: &mut Vec<Message>) {
    if !messages.iter().any(|message| message.role == Role::Tool && message.has_media()) {
        return;
    }
    let mut moved = Vec::new();
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        if message.role == Role::Tool && message.has_media() {
            for part in std::mem::take(&mut message.content) {
                if let Part::Media(_) = part {
                    append(&mut message, Part::text("The attachment follows."));
                    moved.push(part);
                } else {
                    append(&mut message, part);
                }
            }
        }
        messages.push(message);
        if !moved.is_empty() && rest.peek().is_none_or(|next| next.role != Role::Tool) {
            messages.push(Message {
                role: Role::User,
                content: std::mem::take(&mut moved),
                ..Message::default()
            });
        }
    }
}

/// Takes the URL out of each image, and leaves the bare part for which templates write a placeholder.
pub(crate) fn take_image_urls(messages: &mut [Message]) -> Vec<String> {
    let mut urls = Vec::new();
    for part in messages.iter_mut().flat_map(|message| &mut message.content) {
        if let Part::Media(media) = part
            && let Some(url) = image_url(media)
        {
            urls.push(url.into());
            *part = image_placeholder();
        }
    }
    urls
}

/// An image as vLLM and SGLang show it to a template.
pub(crate) fn image_placeholder() -> Part {
    Part::Media(json!({"type": "image"}))
}

fn image_url(part: &Value) -> Option<&str> {
    let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str())?;
    ["data:", "http://", "https://"].iter().any(|scheme| url.starts_with(scheme)).then_some(url)
}
