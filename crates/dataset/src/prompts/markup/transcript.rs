//! Reads a conversation that was rendered into one string, so that neither its labels nor its answers pass for
//! the user's words.

use truetoken_codec::Role::{self, Assistant, System, User};

use crate::prompts::dialogue::Entry;

/// How one template labels its messages.
struct Style {
    labels: &'static [(&'static str, Role)],
    /// Whether the labels are ordinary words, which count only at the start of a line.
    is_prose: bool,
}

const STYLES: [Style; 8] = [
    // Guanaco and Alpaca
    Style::markers(&[
        ("### System:", System),
        ("### Human:", User),
        ("### User:", User),
        ("### Instruction:", User),
        ("### Input:", User),
        ("### Assistant:", Assistant),
        ("### Response:", Assistant),
    ]),
    // OIG
    Style::markers(&[("<human>:", User), ("<bot>:", Assistant)]),
    // ChatML
    Style::markers(&[
        ("<|im_start|>system", System),
        ("<|im_start|>user", User),
        ("<|im_start|>assistant", Assistant),
    ]),
    // Llama 2 and Mistral
    Style::markers(&[("<<SYS>>", System), ("<</SYS>>", User), ("[INST]", User), ("[/INST]", Assistant)]),
    // Llama 3
    Style::markers(&[
        ("<|start_header_id|>system<|end_header_id|>", System),
        ("<|start_header_id|>user<|end_header_id|>", User),
        ("<|start_header_id|>assistant<|end_header_id|>", Assistant),
    ]),
    // Gemma
    Style::markers(&[("<start_of_turn>user", User), ("<start_of_turn>model", Assistant)]),
    // Zephyr and Phi
    Style::markers(&[("<|system|>", System), ("<|user|>", User), ("<|assistant|>", Assistant)]),
    // HH-RLHF and Vicuna
    Style {
        labels: &[
            ("System:", System),
            ("SYSTEM:", System),
            ("Human:", User),
            ("User:", User),
            ("USER:", User),
            ("Assistant:", Assistant),
            ("ASSISTANT:", Assistant),
        ],
        is_prose: true,
    },
];
/// The tokens that open a text or close a message.
const BOUNDARIES: [&str; 10] = [
    "<s>",
    "</s>",
    "<bos>",
    "<eos>",
    "<|begin_of_text|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
];
/// How the words before Alpaca's first label begin.
const ALPACA_PREAMBLE: &str = "Below is an instruction that describes a task";

/// The messages in `text`, if it opens with a label and has the assistant's too.
///
/// A text that `is_named_as_prompt` may quote a chat and then ask about it. Ordinary words label its messages only
/// if it ends where the assistant is to speak.
pub(in crate::prompts) fn read(text: &str, is_named_as_prompt: bool) -> Option<Vec<Entry>> {
    let text = trim(text);
    let style = STYLES.iter().find(|style| style.opens(text) || text.starts_with(ALPACA_PREAMBLE))?;
    let entries = style.split(text);
    let is_open = entries.last().is_some_and(|last| last.is_assistant() && last.text.is_empty());
    let may_be_quoted = style.is_prose && is_named_as_prompt && !is_open;
    (entries.iter().any(Entry::is_assistant) && !may_be_quoted).then_some(entries)
}

/// Where a message's label lies in a text.
struct Label {
    start: usize,
    end: usize,
    role: Role,
}

impl Style {
    const fn markers(labels: &'static [(&'static str, Role)]) -> Self {
        Self { labels, is_prose: false }
    }

    fn opens(&self, text: &str) -> bool {
        self.labels.iter().any(|(label, _)| text.starts_with(label))
    }

    fn split(&self, text: &str) -> Vec<Entry> {
        let labels = self.find_labels(text);
        let ends = labels.iter().map(|label| label.start).chain([text.len()]);
        let preamble = Label { start: 0, end: 0, role: System };
        let mut entries: Vec<Entry> = Vec::new();
        for (label, end) in [&preamble].into_iter().chain(&labels).zip(ends) {
            let said = trim(text.get(label.end..end).unwrap_or_default());
            match entries.last_mut() {
                _ if said.is_empty() && label.role != Assistant => {}
                Some(last) if last.role == label.role => last.text.extend(["\n\n", said]),
                _ => entries.push(Entry::new(label.role, said)),
            }
        }
        entries
    }

    fn find_labels(&self, text: &str) -> Vec<Label> {
        let mut found = Vec::new();
        for &(label, role) in self.labels {
            for (start, _) in text.match_indices(label) {
                if !self.is_prose || start == 0 || text[..start].ends_with('\n') {
                    found.push(Label { start, end: start + label.len(), role });
                }
            }
        }
        found.sort_by_key(|label| label.start);
        found
    }
}

/// Without the white space and boundary tokens at its ends.
fn trim(mut text: &str) -> &str {
    loop {
        text = text.trim();
        match BOUNDARIES.iter().find_map(|token| text.strip_prefix(token).or(text.strip_suffix(token))) {
            Some(rest) => text = rest,
            None => return text,
        }
    }
}
