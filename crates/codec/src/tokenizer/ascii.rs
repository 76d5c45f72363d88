//! A split pattern as a small table, which finds a piece of ASCII text several times faster than a regex search.

use regex_automata::{
    Anchored,
    hybrid::dfa::DFA,
    util::{look::Look, start},
};

/// No longer match is possible.
const DEAD: u8 = 0;
/// The table does not know, as the text is not ASCII.
const BEYOND: u8 = 1;
const START: u8 = 2;
const STATES: usize = 1 << u8::BITS;

pub(super) struct AsciiTable {
    next: Box<[[u8; 256]; STATES]>,
    /// For each state, how many of the bytes last read are not part of its match, or 0 if it has none.
    overshoot: [u8; STATES],
}

impl AsciiTable {
    /// Copies the states that ASCII reaches in the patterns' own automaton. A match of the pattern `looks_ahead`
    /// gives back its last character. Returns `None` for patterns that look behind or need too many states.
    pub(super) fn new(patterns: &[String], looks_ahead: usize) -> Option<Self> {
        // Clearing the cache would renumber its states, so that must be an error.
        let config = DFA::config().cache_capacity(8 << 20).minimum_cache_clear_count(Some(0));
        let automaton = DFA::builder().configure(config).build_many(patterns).ok()?;
        if !automaton.get_nfa().look_set_any().remove(Look::End).is_empty() {
            return None;
        }
        let mut cache = automaton.create_cache();
        let start = automaton.start_state(&mut cache, &start::Config::new().anchored(Anchored::Yes)).ok()?;
        let mut table = Self { next: vec![[DEAD; 256]; STATES].try_into().ok()?, overshoot: [0; STATES] };
        let mut states = vec![start];
        for number in usize::from(START)..STATES {
            let Some(&state) = states.get(number - usize::from(START)) else { break };
            // The automaton reports a match one byte after its end.
            if state.is_match() {
                let pattern = automaton.match_pattern(&cache, state, 0).as_usize();
                table.overshoot[number] = 1 + u8::from(pattern == looks_ahead);
            }
            for byte in 0..=u8::MAX {
                let next = automaton.next_state(&mut cache, state, byte).ok()?;
                table.next[number][usize::from(byte)] = if next.is_dead() {
                    DEAD
                } else if byte.is_ascii() {
                    let place = states.iter().position(|&known| known == next).unwrap_or(states.len());
                    states.extend((place == states.len()).then_some(next));
                    u8::try_from(place + usize::from(START)).ok()?
                } else {
                    BEYOND
                };
            }
        }
        Some(table)
    }

    /// The length of the match that `text` begins with, or `None` if the regex must be asked.
    #[inline]
    pub(super) fn match_length(&self, text: &[u8]) -> Option<usize> {
        let mut state = START;
        let mut length = 0;
        for (at, &byte) in text.iter().enumerate() {
            state = self.next[usize::from(state)][usize::from(byte)];
            if state < START {
                return (state == DEAD && length > 0).then_some(length);
            }
            let overshoot = usize::from(self.overshoot[usize::from(state)]);
            length = std::hint::select_unpredictable(overshoot > 0, (at + 1).wrapping_sub(overshoot), length);
        }
        None
    }
}
