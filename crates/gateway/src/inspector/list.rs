//! The list of turns, and the values by which it can be filtered.

use std::{collections::HashMap, sync::Arc};

use serde_json::{Map, Value, json};

use super::{store::Store, turn::Summary};

const DEFAULT_TURNS: usize = 200;
const MAX_TURNS: usize = 2000;
/// The most values that are offered for one facet. They are the latest.
const MAX_CHOICES: usize = 200;
/// A value of the `fault` facet, which every turn with a fault has.
const ANY_FAULT: &str = "any";

/// A way to narrow the list.
struct Facet {
    name: &'static str,
    /// Tells of each value that a turn has.
    values: for<'a> fn(&'a Summary, &mut dyn FnMut(&'a str)),
}

const FACETS: [Facet; 5] = [
    Facet { name: "caller", values: |turn, tell| turn.caller.iter().for_each(|name| tell(name)) },
    Facet { name: "model", values: |turn, tell| turn.model.iter().for_each(|name| tell(name)) },
    Facet { name: "session", values: |turn, tell| turn.session.iter().for_each(|id| tell(id)) },
    Facet { name: "outcome", values: |turn, tell| tell(turn.outcome) },
    Facet { name: "fault", values: faults_of },
];

fn faults_of<'a>(turn: &'a Summary, tell: &mut dyn FnMut(&'a str)) {
    if !turn.faults.is_empty() {
        tell(ANY_FAULT);
    }
    turn.faults.iter().for_each(|kind| tell(kind));
}

impl Facet {
    fn has(&self, turn: &Summary, wanted: &str) -> bool {
        let mut is_found = false;
        (self.values)(turn, &mut |value| is_found |= value == wanted);
        is_found
    }

    /// Its latest values, each with its number of turns.
    fn choices(&self, turns: &[Arc<Summary>]) -> Value {
        let mut order = Vec::new();
        let mut counts = HashMap::new();
        for turn in turns {
            (self.values)(turn, &mut |value| {
                if let Some(count) = counts.get_mut(value) {
                    *count += 1;
                } else if order.len() < MAX_CHOICES {
                    order.push(value);
                    counts.insert(value, 1);
                }
            });
        }
        order.into_iter().map(|value| json!({"value": value, "turns": counts[value]})).collect()
    }
}

/// The turns that fit `query`, which has a value for any facet, an `id` to search for, and a `limit`.
pub(super) fn list(store: &Store, query: &HashMap<String, String>) -> Value {
    let all = store.summaries();
    let mut found: Vec<&Summary> = all.iter().map(Arc::as_ref).collect();
    let mut choices = Map::new();
    for facet in &FACETS {
        choices.insert(facet.name.into(), facet.choices(&all));
        if let Some(wanted) = query.get(facet.name) {
            found.retain(|turn| facet.has(turn, wanted));
        }
    }
    if let Some(id) = query.get("id") {
        found = with_id(found, id.trim());
    }
    let limit = query.get("limit").and_then(|limit| limit.parse().ok()).unwrap_or(DEFAULT_TURNS);
    json!({
        "turns": found[..found.len().min(limit).min(MAX_TURNS)],
        "found": found.len(),
        "kept": all.len(),
        "oldest_time": all.last().map(|turn| turn.time),
        "bytes": store.bytes(),
        "capacity": store.capacity,
        "choices": choices,
    })
}

/// The turns with this very request id if there are any, since a client's own ids may be as short as `1` and `10`.
fn with_id<'a>(mut turns: Vec<&'a Summary>, id: &str) -> Vec<&'a Summary> {
    if turns.iter().any(|turn| *turn.request_id == *id) {
        turns.retain(|turn| *turn.request_id == *id);
    } else {
        turns.retain(|turn| resembles(turn, id));
    }
    turns
}

fn resembles(turn: &Summary, id: &str) -> bool {
    // The upstream's log has the id with a suffix.
    let is_upstreams = id.strip_prefix(&*turn.request_id).is_some_and(|suffix| suffix.starts_with('-'));
    is_upstreams || turn.request_id.contains(id) || turn.session_name.as_deref() == Some(id)
}
