//! Makes parts other than text in the chat API's form. The driver decides whether the model can take them.

use serde_json::{Map, Value, json};
use truetoken_codec::Part;

use crate::body::Fields;

pub(crate) fn image(url: String) -> Part {
    Part::Media(json!({"type": "image_url", "image_url": {"url": url}}))
}

/// A file whose `data` is a data URL or, as OpenRouter also takes it, an ordinary one.
pub(crate) fn file(filename: Option<String>, data: String) -> Part {
    // OpenAI refuses a file without a name, and Claude Code gives its PDFs none.
    let filename = filename.unwrap_or_else(|| "document.pdf".into());
    Part::Media(json!({"type": "file", "file": {"filename": filename, "file_data": data}}))
}

/// A file that was uploaded to the host.
pub(crate) fn uploaded_file(id: String) -> Part {
    Part::Media(json!({"type": "file", "file": {"file_id": id}}))
}

/// The chat API takes audio as bytes and a format. For any other URL there is only vLLM's and SGLang's `audio_url`.
pub(crate) fn audio(url: String) -> Part {
    let Some((subtype, data)) = url.strip_prefix("data:audio/").and_then(|rest| rest.split_once(";base64,"))
    else {
        return Part::Media(json!({"type": "audio_url", "audio_url": {"url": url}}));
    };
    let format = match subtype {
        "mpeg" => "mp3",
        "x-wav" | "wave" => "wav",
        other => other,
    };
    Part::Media(json!({"type": "input_audio", "input_audio": {"data": data, "format": format}}))
}

/// A part that has no other form, as the client wrote it.
pub(crate) fn verbatim(kind: &str, fields: Fields) -> Part {
    let mut part = Map::new();
    part.insert("type".into(), kind.into());
    part.extend(fields.into_unread());
    Part::Media(Value::Object(part))
}
