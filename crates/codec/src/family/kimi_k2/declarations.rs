//! The tool declarations that Moonshot's tokenizer computes outside the template.

use serde_json::{Map, Value};

pub(super) fn prepare(_variables: &mut Map<String, Value>) {}
