//! What a model's chat template does with a history, found by rendering small ones.

use serde_json::{Map, Value, json};
use truetoken_codec::{Codec, Conversation, ImagePlaceholder, Message, Part, Quoting, Role, ToolCall};

use crate::history::{LoadedToolPlace, attachments::image_placeholder};

/// A name that no template has of its own.
const PROBE_TOOL: &str = "qzx_probe";

/// All false where there is no template.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TemplateTraits {
    /// Whether it refuses a conversation in which no user speaks.
    pub(crate) needs_user_message: bool,
    /// Whether it writes a placeholder for an image in a user's message.
    pub(crate) shows_images: bool,
    pub(crate) shows_images_in_results: bool,
    pub(crate) shows_tools_in_messages: bool,
    pub(crate) loaded_tool_place: Option<LoadedToolPlace>,
    pub(crate) reads_format: bool,
    pub(crate) reads_tool_choice: bool,
}

impl TemplateTraits {
    pub(super) fn of(codec: &Codec) -> Self {
        let system = Message::new(Role::System, "Be brief.");
        let user = Message::new(Role::User, "Look.");
        let call = ToolCall { id: "a1b2c3d4e".into(), name: "look".into(), arguments: "{}".into() };
        let result = Message { tool_call_id: Some(call.id.clone()), ..Message::new(Role::Tool, "Here.") };
        let turn = Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") };
        let mut declaration = Message::new(Role::System, "");
        declaration
            .extra
            .insert("tools".into(), json!([{"type": "function", "function": {"name": PROBE_TOOL}}]));

        let placeholder = image_markup(codec, &[], &user);
        let in_result = image_markup(codec, &[&user, &turn], &result);
        let shows_tools_in_messages =
            render(codec, &[&user, &declaration]).is_some_and(|text| text.contains(PROBE_TOOL));
        let loaded_tool_place = if shows_tools_in_messages {
            Some(LoadedToolPlace::SystemMessage)
        } else {
            codec.reads_variable("defer_loading").then_some(LoadedToolPlace::SearchResult)
        };
        Self {
            needs_user_message: render(codec, &[&system, &turn, &result]).is_none(),
            shows_images: placeholder.is_some(),
            shows_images_in_results: placeholder.is_some() && in_result == placeholder,
            shows_tools_in_messages,
            loaded_tool_place,
            reads_format: codec.reads_variable("response_format"),
            reads_tool_choice: codec.reads_variable("tool_choice"),
        }
    }
}

/// The markers that an image adds to `last`, if it adds any. A template for text alone adds none, or prints the part.
fn image_markup(codec: &Codec, earlier: &[&Message], last: &Message) -> Option<Vec<u32>> {
    let mut with_image = last.clone();
    with_image.content = vec![image_placeholder(), Part::text(last.text())];
    let mut added = markers(codec, &[earlier, &[&with_image]].concat())?;
    for marker in markers(codec, &[earlier, &[last]].concat())? {
        added.remove(added.iter().position(|&id| id == marker)?);
    }
    added.sort_unstable();
    (!added.is_empty()).then_some(added)
}

fn markers(codec: &Codec, messages: &[&Message]) -> Option<Vec<u32>> {
    let tokenizer = codec.tokenizer().ok()?;
    let messages = messages.iter().copied().cloned().collect();
    let conversation = Conversation { messages, ..Conversation::default() };
    // Of Kimi K3's two placeholders, only this one is a marker.
    let mut ids =
        codec.render_with_images(&conversation, Quoting::Reference, ImagePlaceholder::PadToken).ok()?.ids;
    ids.retain(|&id| tokenizer.is_marker(id));
    Some(ids)
}

fn render(codec: &Codec, messages: &[&Message]) -> Option<String> {
    let messages: Vec<Value> = messages.iter().map(|message| message.to_json().into()).collect();
    codec.render_json(&messages, &[], &Map::new()).ok()
}
