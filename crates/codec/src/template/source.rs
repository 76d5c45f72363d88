//! Finding a chat template's text among a model's files.

use std::path::Path;

use regex_automata::meta::Regex;
use serde_json::Value;

use crate::{Error, folder};

/// A model's templates. A few models have a second one for conversations with tools.
#[derive(Default)]
pub(crate) struct Sources {
    pub(crate) default: String,
    pub(crate) tool_use: Option<String>,
}

impl Sources {
    /// Looks where transformers does, in its order. `config` is the folder's `tokenizer_config.json`.
    pub(crate) fn read(folder: &Path, config: &Value) -> Result<Option<Self>, Error> {
        let found = match folder::read_text(&folder.join("chat_template.jinja"))? {
            Some(default) => {
                let tool_use = folder::read_text(&folder.join("additional_chat_templates/tool_use.jinja"))?;
                Some(Self { default, tool_use })
            }
            None => Self::in_json(&folder::read_json(&folder.join("chat_template.json"))?)
                .or_else(|| Self::in_json(config)),
        };
        let found = found.filter(|sources| !sources.default.trim().is_empty());
        // Jinja reads every kind of line end as a line feed.
        Ok(found.map(|sources| sources.map(|text| text.replace("\r\n", "\n").replace('\r', "\n"))))
    }

    /// `chat_template` is the text, or a list of `{name, template}`.
    fn in_json(file: &Value) -> Option<Self> {
        let template = &file["chat_template"];
        let default = template.as_str().or_else(|| named_template(template, "default"))?;
        Some(Self {
            default: default.into(),
            tool_use: named_template(template, "tool_use").map(String::from),
        })
    }

    pub(crate) fn fingerprint(&self) -> String {
        folder::fingerprint(&[&self.default, self.tool_use.as_deref().unwrap_or("")].concat())
    }

    pub(crate) fn map(&self, change: impl Fn(&str) -> String) -> Self {
        Self { default: change(&self.default), tool_use: self.tool_use.as_deref().map(change) }
    }
}

/// Turns `{% generation %}`, with which transformers marks text for training, into a block that does nothing.
pub(super) fn without_generation_tags(text: &str) -> String {
    replace_matches(text, r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", |tag| {
        tag.replace("endgeneration", "endwith").replace("generation", "with")
    })
}

/// Changes the string literals that a template compares text with or looks for, as opposed to writes.
pub(super) fn map_sought_literals(text: &str, change: impl Fn(&str) -> String) -> String {
    let literal = r#"('[^'\n]*'|"[^"\n]*")"#;
    let methods = "count|endswith|find|replace|rfind|split|startswith";
    let sought = format!(r"(([.|]\s*({methods})\(|[=!]=)\s*{literal})|({literal}\s+(not\s+)?in\s)");
    replace_matches(text, &sought, |found| replace_matches(found, literal, &change))
}

fn replace_matches(text: &str, pattern: &str, change: impl Fn(&str) -> String) -> String {
    let mut changed = String::new();
    let mut done = 0;
    for found in Regex::new(pattern).expect("the patterns above are valid").find_iter(text) {
        changed.extend([&text[done..found.start()], &change(&text[found.range()])]);
        done = found.end();
    }
    changed + &text[done..]
}

fn named_template<'a>(list: &'a Value, name: &str) -> Option<&'a str> {
    list.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
}
