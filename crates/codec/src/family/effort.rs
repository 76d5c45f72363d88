//! The scale of reasoning efforts. Clients use all of it, and each model takes a few of its levels.

use serde_json::{Map, Value};

/// Every level that clients send, least first.
pub(crate) const SCALE: &[&str] = &["minimal", "low", "medium", "high", "xhigh", "max"];

/// The chat API's first three levels, which every server takes.
pub(crate) const USUAL: &[&str] = &["low", "medium", "high"];

/// The one of `levels` that is nearest to `asked`, the higher of two that are as near.
/// Returns `None` if `asked` is not on the scale.
pub(crate) fn nearest(asked: &str, levels: &[&'static str]) -> Option<&'static str> {
    let asked = rank(asked)?;
    let highest_first = levels.iter().rev().copied();
    highest_first.min_by_key(|level| rank(level).map(|rank| rank.abs_diff(asked)))
}

pub(crate) fn rank(level: &str) -> Option<usize> {
    SCALE.iter().position(|known| known.eq_ignore_ascii_case(level))
}

/// For a model that cannot be kept from thinking, thinking off means low effort.
pub(super) fn stand_in_for_switch(variables: &mut Map<String, Value>) {
    if variables.get("thinking").is_some_and(|thinks| thinks == false) {
        variables.entry("reasoning_effort").or_insert("low".into());
    }
}
