//! Text that takes up room. Its words are so common that each is one token in most vocabularies.

use rand::seq::IndexedRandom;

/// Nine words and a full stop.
const TOKENS_PER_SENTENCE: usize = 10;

const TRAITS: &[&str] = &["old", "young", "quiet", "small", "tall", "kind", "busy", "happy"];
const PEOPLE: &[&str] = &["farmer", "teacher", "doctor", "driver", "writer", "cook", "judge", "student"];
const DEEDS: &[&str] = &["found", "left", "sold", "moved", "painted", "carried", "dropped", "watched"];
const THINGS: &[&str] = &["box", "chair", "boat", "clock", "book", "lamp", "table", "coat"];
const PLACES: &[&str] = &["river", "market", "station", "bridge", "garden", "school", "hill", "road"];

/// Sentences that come to about `tokens`. They are drawn afresh each time, so no cache has them.
pub(crate) fn sentences(tokens: usize) -> Vec<String> {
    (0..tokens / TOKENS_PER_SENTENCE).map(|_| sentence()).collect()
}

fn sentence() -> String {
    let [quality, person, deed, thing, place] = [TRAITS, PEOPLE, DEEDS, THINGS, PLACES].map(any_of);
    format!("The {quality} {person} {deed} the {thing} near the {place}.")
}

fn any_of(words: &[&'static str]) -> &'static str {
    words.choose(&mut rand::rng()).copied().unwrap_or_default()
}
