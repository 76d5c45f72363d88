//! The tool declarations that Moonshot's tokenizer computes outside the template.

mod typescript;

use serde_json::{Map, Value};

/// K2.5 and K2.6 print this variable if it is set, and otherwise the tools as JSON. Earlier templates ignore it.
const TYPESCRIPT: &str = "tools_ts_str";

/// Sorts the tools' keys, declares the tools in TypeScript where that is possible, and thinks by default.
pub(super) fn prepare(variables: &mut Map<String, Value>) {
    variables.shift_remove(TYPESCRIPT);
    variables.entry("thinking").or_insert(true.into());
    let Some(tools) = variables.get_mut("tools") else { return };
    tools.sort_all_objects();
    if let Some(text) = tools.as_array().and_then(|tools| typescript::declare(tools)) {
        variables.insert(TYPESCRIPT.into(), text.into());
    }
}
