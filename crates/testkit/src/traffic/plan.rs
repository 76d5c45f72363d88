//! All that happens in one turn, drawn from its number, so that client and server agree without a word.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::{Api, Heard};
use crate::{Damage, Reply, Request, Turn};

const WORDS: [&str; 10] = ["the", "think", "hello", "é", "北京", "🦀", "\"so\"", "a\\b", "x\ny", "<|"];
/// Each has a byte that JSON allows nowhere. Nobody could tell other garbage within a string from the model's text.
const GARBAGE: [&[u8]; 5] =
    [b"\0", b"\xff\xfe\x01", b"\x1b[31mWARN\n", b"\n\n<html>\0</html>\n\n", b"\0\"}]}\r\n\r\n"];
const CALL_END: &str = "<|tool_call_end|>";

/// One turn.
#[derive(Clone, Debug)]
pub struct Plan {
    /// What it was drawn from.
    pub number: u64,
    /// How the client asks.
    pub api: Api,
    /// Whether it asks for a stream.
    pub streams: bool,
    /// What the client must get.
    pub turn: Turn,
    /// What goes wrong on the way, unless the question rules that out.
    pub(super) mishap: Mishap,
    chunk: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Mishap {
    /// What the model gets wrong in its first attempt.
    pub(super) slip: Option<Slip>,
    pub(super) damage: Option<(Damage, f64)>,
    /// Whether the damage waits for the attempt after the slip.
    damages_retry: bool,
    /// Whether the upstream restarts as the turn begins.
    pub(super) restart: bool,
    /// After how many pieces of its reply the client leaves.
    pub(super) cancel: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Slip {
    EndsAfterReasoning,
    BreaksLastCall,
}

impl Plan {
    /// The plan with this number. No two have the same text or calls.
    pub fn numbered(number: u64) -> Self {
        let random = &mut StdRng::seed_from_u64(number);
        let calls: Vec<_> = (0..random.random_range(0..4)).map(|index| glob_call(number, index)).collect();
        // Seldom before calls: the gateway keeps such reasoning, and the growth of that cache would hide a leak.
        let reasons = calls.is_empty() || random.random_ratio(1, 8);
        let reasoning = if reasons { sentence(number, random) } else { String::new() };
        let content =
            if calls.is_empty() || random.random() { sentence(number, random) } else { String::new() };
        let slip = match random.random_range(0..6) {
            0 if reasons => Some(Slip::EndsAfterReasoning),
            1 | 2 if !calls.is_empty() => Some(Slip::BreaksLastCall),
            _ => None,
        };
        let damage = match random.random_range(0..500) {
            0..60 => Some(Damage::Reset),
            60..100 => Some(Damage::HangUp),
            100..120 => Some(Damage::Silence),
            120..170 => Some(Damage::Truncation),
            170..250 => GARBAGE.choose(random).copied().map(Damage::Garbage),
            250..252 => Some(Damage::Flood),
            _ => None,
        };
        let mishap = Mishap {
            slip,
            damage: damage.map(|damage| (damage, random.random())),
            damages_retry: slip.is_some() && random.random(),
            restart: random.random_ratio(1, 200),
            cancel: random.random_ratio(1, 16).then(|| random.random_range(0..3)),
        };
        Self {
            number,
            api: Api::ALL[random.random_range(0..3)],
            streams: random.random_ratio(2, 3),
            turn: Turn { reasoning: Some(reasoning), content, calls },
            mishap,
            chunk: random.random_range(1..24),
        }
    }

    /// The same turn with nothing going wrong.
    pub fn untroubled(self) -> Self {
        Self { mishap: Mishap::default(), ..self }
    }

    /// The question from which [`Plan::behind`] knows the plan.
    pub fn question(&self) -> String {
        format!("Turn #{}#{}", self.number, if self.mishap == Mishap::default() { " in peace" } else { "" })
    }

    /// The plan that a request to the upstream belongs to.
    pub fn behind(request: &Request) -> Self {
        let prompt = request.messages().first().and_then(|message| message["content"].as_str());
        let prompt = prompt.unwrap_or(&request.prompt);
        let number = prompt.split('#').skip_while(|part| !part.ends_with("Turn ")).nth(1);
        let plan = Self::numbered(number.and_then(|number| number.parse().ok()).expect("a plan's question"));
        if prompt.contains("# in peace") { plan.untroubled() } else { plan }
    }

    /// The server's reply to one of the plan's attempts.
    pub fn reply(&self, request: &Request) -> Reply {
        // Only a retry has a seed.
        let is_retry = request.seed().is_some();
        let mut turn = self.turn.clone();
        match self.mishap.slip.filter(|_| !is_retry) {
            Some(Slip::EndsAfterReasoning) => turn = Turn { reasoning: turn.reasoning, ..Turn::default() },
            Some(Slip::BreaksLastCall) => {
                if let Some((_, arguments)) = turn.calls.last_mut() {
                    arguments.pop();
                }
            }
            None => {}
        }
        let text = turn.text();
        let written = request.prompt.rsplit_once("<think>").map_or("", |(_, written)| written);
        // After a break, the prompt may end inside a character. Each of its bytes is an id.
        let is_inside_character = written.ends_with(char::REPLACEMENT_CHARACTER);
        let written = written.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let last_ids = request.prompt_ids.iter().rev();
        let lead_byte = last_ids.take(4).position(|&id| id >= 0xC0).filter(|_| is_inside_character);
        let rest = text.strip_prefix(written).expect("a prompt that ends in the start of the turn");
        let rest =
            if request.schema().is_some() { rest.split(CALL_END).next().unwrap_or_default() } else { rest };
        let reply = Reply::writes(rest)
            .in_chunks_of(self.chunk)
            .only_ids(lead_byte.map_or(0, |back| back + 1)..usize::MAX);
        let is_resumed = !is_retry && (!written.is_empty() || is_inside_character);
        match self.mishap.damage.filter(|_| is_retry == self.mishap.damages_retry && !is_resumed) {
            Some((damage, place)) => reply.damaged(damage, place),
            None => reply,
        }
    }

    /// Panics unless the client got the turn to the byte, or else the start of its text, no call, and an error.
    pub fn check(&self, heard: &Heard) {
        let reasoning = heard.turn.reasoning.as_deref().unwrap_or_default();
        let expected_reasoning = self.turn.reasoning.as_deref().unwrap_or_default();
        let is_right = match &heard.error {
            None => {
                reasoning == expected_reasoning
                    && heard.turn.content == self.turn.content
                    && heard.turn.calls == self.turn.calls
            }
            Some(error) => {
                let is_start = expected_reasoning.starts_with(reasoning)
                    && self.turn.content.starts_with(&heard.turn.content);
                let names_cause = error.contains("upstream") || error.contains("server");
                is_start && heard.turn.calls.is_empty() && names_cause
            }
        };
        assert!(is_right, "{self:?}\ngave {heard:?}");
    }
}

fn sentence(number: u64, random: &mut StdRng) -> String {
    let count = random.random_range(1..8);
    let words: Vec<_> = (0..count).filter_map(|_| WORDS.choose(random).copied()).collect();
    format!("{number} {}.", words.join(" "))
}

fn glob_call(number: u64, index: i32) -> (String, String) {
    ("glob".into(), json!({"pattern": format!("{index} {number}")}).to_string())
}
