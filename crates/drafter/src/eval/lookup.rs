//! The baseline that learns nothing: draft whatever followed the last tokens when they last occurred.

use std::{collections::HashMap, ops::Range};

use truetoken_turn::DraftCounts;

/// The most tokens that are matched. Shorter matches are tried next, down to one token.
const LONGEST_MATCH: usize = 4;

/// Counts the passes that prompt lookup would take to write `answer`, with chains of this many `drafts`.
///
/// A draft is accepted if it is the token that the model writes, so the answer settles it without the model.
/// A pass with nothing to draft counts too.
pub(super) fn replay(prompt: &[u32], answer: &[u32], drafts: usize, tally: &mut DraftCounts) {
    let tokens = [prompt, answer].concat();
    let mut last_seen: HashMap<&[u32], usize> = HashMap::new();
    let mut indexed = 0;
    let mut known = prompt.len() + 1;
    while known < tokens.len() {
        for end in indexed..known {
            last_seen.extend(endings(end).map(|ending| (&tokens[ending], end)));
        }
        indexed = known;
        let found = endings(known).find_map(|ending| last_seen.get(&tokens[ending]));
        // The copy may run on into the drafts themselves, which equal the answer for as long as they are right.
        let accepted = found.map_or(0, |&from| {
            let pairs = tokens[from..].iter().zip(&tokens[known..]).take(drafts);
            pairs.take_while(|(draft, token)| draft == token).count()
        });
        tally.count(1, accepted);
        known += accepted + 1;
    }
}

/// The runs of tokens that stop at `end`, longest first.
fn endings(end: usize) -> impl Iterator<Item = Range<usize>> {
    (1..=LONGEST_MATCH.min(end)).rev().map(move |length| end - length..end)
}
