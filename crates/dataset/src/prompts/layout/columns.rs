//! What a field's name says that it holds.

/// Fields that hold a whole conversation. They outrank the rest, which then only repeat its first message.
pub(super) const DIALOGUE_FIELDS: [&str; 7] =
    ["messages", "conversations", "conversation", "turns", "chat", "dialog", "trajectory"];
/// Fields in which bare texts are the user's and the assistant's in turn.
pub(super) const ALTERNATING_FIELDS: [&str; 8] =
    ["messages", "conversations", "conversation", "chat", "dialog", "dialogue", "trajectory", "data"];
/// Fields that hold a whole request: in OpenAI's and Anthropic's batch files, in proxies' logs and in NeMo Gym.
pub(super) const REQUEST_FIELDS: [&str; 5] =
    ["body", "params", "request", "request_body", "responses_create_params"];
/// Fields that hold a prompt. Two of them in one record make it ambiguous.
pub(super) const PROMPT_FIELDS: [&str; 5] = ["prompt", "instruction", "question", "problem", "query"];
/// Fields that hold the prompt only if nothing else does.
pub(super) const VAGUE_FIELDS: [&str; 7] =
    ["input", "inputs", "text", "content", "message", "prompts", "questions"];
pub(super) const SYSTEM_FIELDS: [&str; 7] = [
    "system",
    "system_prompt",
    "systemprompt",
    "system_message",
    "system_instruction",
    "sys_prompt",
    "instructions",
];
pub(super) const TOOL_FIELDS: [&str; 5] =
    ["tools", "functions", "function", "available_tools", "tool_definitions"];
pub(super) const HISTORY_FIELDS: [&str; 3] = ["history", "chat_history", "conversation_history"];

/// Fields that add to what is asked.
const INPUTS: &str = "input inputs instances starter_code";
/// The last words of the fields that a question is about.
const PASSAGES: &str = "context contexts ctxs passage passages paragraph paragraphs premise excerpt";
/// Fields that are what a question is about in some datasets, and its answer in others.
const TEXTS: &str = "text content body story article document documents table abstract essay review transcript \
                     dialogue email schema scenario situation background sentence source_text input_text pre_text \
                     post_text";
/// The last words of the fields that list a question's choices.
const CHOICES: &str = "choices options endings alternatives";
const ATTACHMENTS: &str = "image images img imgs picture photo figure screenshot audio video videos pdf attachment \
                           attachments";
/// Words that may follow one of those.
const REFERENCES: &str = "url urls path paths file files filename name id base64 bytes data";
/// Words that make an image something else than an attachment.
const NOT_ATTACHMENTS: &str = "docker container base env sandbox has is num n";
/// Words of the fields that hold an answer, the way to it, or a check of it.
const ANSWERS: &str = "answer answers answerkey response responses output outputs completion completions solution \
                       solutions target targets chosen rejected reply assistant generation generations generated \
                       summary translation explanation rationale reasoning thinking thought cot reference \
                       references expected correct incorrect gold truth patch test tests hint hints critique \
                       feedback result distractor support exp";
/// Words of the fields that describe a record.
const LABELS: &str = "id uuid idx index name title source url link category categories subcategory topic subject \
                      domain type kind tag tags label labels license licence lang language date time timestamp \
                      author model split dataset meta metadata info note notes comment comments remark remarks act \
                      persona motivation role from speaker";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Column {
    /// The prompt, or a conversation or a request that holds it.
    Prompt,
    /// The system text or the tools.
    Setting,
    /// It follows the prompt, and without one may be the prompt.
    Input,
    /// It precedes the prompt.
    Passage,
    /// A passage, an answer or the prompt, depending on the other fields.
    Text {
        may_be_prompt: bool,
    },
    Choices,
    Attachment,
    Answer,
    Label,
    Unknown,
}

impl Column {
    /// Of a plain name.
    pub(super) fn of(name: &str) -> Self {
        let words: Vec<_> =
            name.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty()).collect();
        let has_word_of = |list| words.iter().any(|word| is_among(word, list));
        let last_word = words.last().copied().unwrap_or_default();
        if is_among(name, INPUTS) {
            Self::Input
        } else if is_among(name, TEXTS) {
            Self::Text { may_be_prompt: VAGUE_FIELDS.contains(&name) || REQUEST_FIELDS.contains(&name) }
        } else if [&DIALOGUE_FIELDS[..], &REQUEST_FIELDS, &PROMPT_FIELDS, &VAGUE_FIELDS, &["data"]]
            .iter()
            .any(|list| list.contains(&name))
        {
            Self::Prompt
        } else if SYSTEM_FIELDS.contains(&name) || TOOL_FIELDS.contains(&name) {
            Self::Setting
        } else if is_among(last_word, CHOICES) || name == "mc1_targets" {
            Self::Choices
        } else if has_word_of(ANSWERS) {
            Self::Answer
        } else if is_attachment(&words) && !has_word_of(NOT_ATTACHMENTS) {
            Self::Attachment
        } else if is_among(last_word, PASSAGES) {
            Self::Passage
        } else if words.is_empty()
            || is_among(last_word, LABELS)
            || is_among(words[0], "meta metadata motivation")
        {
            Self::Label
        } else {
            Self::Unknown
        }
    }

    pub(super) fn may_hold_prompt(self) -> bool {
        matches!(self, Self::Prompt | Self::Input | Self::Text { may_be_prompt: true })
    }
}

/// As in `image`, `image_2`, `decoded_image` and `audio_url`.
fn is_attachment(words: &[&str]) -> bool {
    match words {
        [.., last] if is_among(last, ATTACHMENTS) => true,
        // SWE-smith's `image_name` is a container's.
        ["image", "name"] => false,
        [.., kind, reference] => is_among(kind, ATTACHMENTS) && is_among(reference, REFERENCES),
        _ => false,
    }
}

fn is_among(word: &str, list: &str) -> bool {
    list.contains(word) && list.split(' ').any(|known| known == word)
}
