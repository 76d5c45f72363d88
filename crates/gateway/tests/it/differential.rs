//! What a correct server would deliver, the gateway delivers unchanged.
//!
//! Each turn is drawn first as fields, which are what a correct server gives. In chat mode the upstream sends just
//! those, and in token mode the model writes them in its family's markup.

use futures_util::{StreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};
use truetoken_testkit::{
    Reply, Request, SPECIMENS, Server, Specimen, Turn, Upstream,
    traffic::{Api, Heard},
};
use truetoken_turn::{ModeChoice, Policy};

use crate::rig::{Rig, connector};

/// In each mode. The other families share as many again.
const KIMI_TURNS: u64 = 1500;

const KIMI_CALL: &str = "<|tool_calls_section_begin|><|tool_call_begin|>functions.glob:0<|tool_call_argument_begin|>\
                         {\"pattern\": \"rm\"}<|tool_call_end|><|tool_calls_section_end|>";
const WORDS: [&str; 14] = [
    "the",
    "glob",
    "é",
    "北京",
    "🦀",
    "\"so\"",
    "a\\b",
    "x\ny",
    "1 < 2",
    "<b>",
    "{}",
    "[a]",
    "it's",
    "\n\n- item",
];

/// Draws the turn with one number, for one family.
struct Writer {
    random: StdRng,
    /// Absent for Kimi K2.
    specimen: Option<&'static Specimen>,
}

impl Writer {
    fn turn(number: u64, specimen: Option<&'static Specimen>) -> Turn {
        let mut writer = Self { random: StdRng::seed_from_u64(number), specimen };
        let mut turn = Turn { reasoning: Some(writer.prose()), ..Turn::default() };
        // A specimen shows how one call is written, with no words beside it.
        let call_count = writer.random.random_range(0..if specimen.is_some() { 2 } else { 4 });
        for _ in 0..call_count {
            turn.calls.push(("glob".into(), json!({"pattern": writer.file()}).to_string()));
        }
        if call_count == 0 || (specimen.is_none() && writer.random.random_bool(0.3)) {
            turn.content = writer.prose();
        }
        if call_count == 0 && writer.random.random_bool(0.02) {
            turn.content += &format!("\n```\n{}\n```", writer.repetitive_file());
        }
        turn
    }

    fn prose(&mut self) -> String {
        self.prose_quoting(usize::MAX)
    }

    fn prose_quoting(&mut self, most_quotations: usize) -> String {
        let mut text = String::from("So");
        let mut quotations = 0;
        for _ in 0..self.random.random_range(1..10) {
            let kind = self.random.random_range(0..12);
            quotations += usize::from(kind < 2);
            text += &match kind {
                0 | 1 if quotations > most_quotations => continue,
                0 => format!(":\n```\n{}\n```\nand", self.call_markup()),
                1 => format!(" `{}`", self.marker()),
                _ => format!(" {}", WORDS.choose(&mut self.random).unwrap()),
            };
        }
        text + " done."
    }

    fn file(&mut self) -> String {
        // A value that is not escaped, and quotes closing tags again and again, has no one right reading.
        let is_escaped = self.specimen.is_none_or(|specimen| specimen.call.contains("\"*\""));
        let most_quotations = if is_escaped { usize::MAX } else { 1 };
        match self.random.random_range(0..50) {
            0 => self.repetitive_file(),
            1..10 => format!("\n  {}\n\n", self.prose_quoting(most_quotations)),
            _ => self.prose_quoting(most_quotations),
        }
    }

    fn repetitive_file(&mut self) -> String {
        match self.random.random_range(0..3) {
            0 => format!("UklGR{}==", "A".repeat(30_000)),
            1 => format!("x,y\n{}", "0,0\n".repeat(5000)),
            _ => format!("[{}]", "[0, 0, 0], ".repeat(2000)),
        }
    }

    /// A whole call, to be quoted.
    fn call_markup(&self) -> String {
        let Some(specimen) = self.specimen else { return KIMI_CALL.into() };
        let shared =
            specimen.call.bytes().zip(specimen.empty.bytes()).take_while(|(call, empty)| call == empty);
        specimen.call[specimen.call.floor_char_boundary(shared.count())..].trim().into()
    }

    fn marker(&mut self) -> String {
        let markup = format!("<think></think>{}", self.call_markup());
        let mut tags: Vec<_> =
            markup.split_inclusive('>').filter_map(|part| Some(&part[part.rfind('<')?..])).collect();
        // Gemma has no way to write the quotation mark of its strings inside one.
        tags.retain(|tag| !markup.contains(&format!("{tag}*{tag}")));
        tags.choose(&mut self.random).unwrap().to_string()
    }
}

/// The turn in a specimen's markup.
fn written(turn: &Turn, specimen: &Specimen) -> Reply {
    let (sample, placeholder, value) = match turn.calls.first() {
        None => (specimen.answer, "Hi.", turn.content.clone()),
        Some((_, arguments)) => {
            let pattern = serde_json::from_str::<Value>(arguments).unwrap()["pattern"].take();
            match specimen.call.contains("\"*\"") {
                true => (specimen.call, "\"*\"", pattern.to_string()),
                false => (specimen.call, "*", pattern.as_str().unwrap().into()),
            }
        }
    };
    let (before, after) = sample.split_once(placeholder).unwrap();
    let before = before.replace("Plan.", turn.reasoning.as_ref().unwrap());
    let end_token = if turn.calls.is_empty() { specimen.end_after_answer } else { specimen.end_after_call };
    Reply::writes(format!("{before}{value}{after}")).ended_by(end_token)
}

fn reply(request: &Request, specimen: Option<&'static Specimen>) -> Reply {
    let asked = format!("{}{}", request.prompt, request.body["messages"]);
    let number = asked.split('@').nth(1).unwrap().parse().unwrap();
    let turn = Writer::turn(number, specimen);
    let chunk = if turn.text().len() > 5000 { 997 } else { [1, 3, 16, 1000][number as usize / 6 % 4] };
    let reply = match specimen {
        _ if request.is_chat() => turn.delivered(),
        Some(specimen) => written(&turn, specimen),
        None => turn.written(),
    };
    reply.in_chunks_of(chunk)
}

fn comparable(turn: &Turn) -> Value {
    let calls: Vec<_> = turn
        .calls
        .iter()
        .map(|(name, arguments)| json!([name, serde_json::from_str::<Value>(arguments).unwrap()]))
        .collect();
    json!({"reasoning": turn.reasoning, "content": turn.content, "calls": calls})
}

/// Runs turns through all three APIs, streamed and whole, and describes those that came out changed.
async fn changed_turns(mode: ModeChoice, specimen: Option<&'static Specimen>, count: u64) -> Vec<String> {
    let mut setup = Upstream::of(Server::Vllm).without_record();
    if let Some(specimen) = specimen {
        setup = setup.model(specimen.toy()).names(&[specimen.model]);
    }
    let upstream = setup.start();
    upstream.script(move |request| reply(request, specimen));
    let mut policy = Policy::default();
    policy.defaults.thinks = Some(true);
    let rig = &Rig::with(connector(&upstream, mode), upstream, policy).await;

    let compare = async |number: u64| {
        let api = Api::ALL[number as usize % 3];
        let request = api.request(&rig.client, &rig.url, &format!("@{number}@"), number.is_multiple_of(2));
        let heard = Heard::read(api, request.send().await.unwrap()).await;
        let meant = comparable(&Writer::turn(number, specimen));
        let got = heard.error.map_or_else(|| comparable(&heard.turn), Value::from);
        let family = specimen.map_or("kimi-k2", |specimen| specimen.family);
        (got != meant).then(|| {
            format!("{family} {number}:\n meant {:.700}\n   got {:.700}", meant.to_string(), got.to_string())
        })
    };
    let outcomes: Vec<_> = stream::iter(0..count).map(compare).buffer_unordered(16).collect().await;
    let mut changed: Vec<_> = outcomes.into_iter().flatten().collect();
    if rig.upstream.answered() as u64 != count {
        changed.push(format!("{count} turns took {} requests", rig.upstream.answered()));
    }
    changed
}

async fn assert_unchanged(mode: ModeChoice) {
    let mut changed = changed_turns(mode, None, KIMI_TURNS).await;
    for specimen in SPECIMENS {
        changed
            .extend(changed_turns(mode, Some(specimen), KIMI_TURNS.div_ceil(SPECIMENS.len() as u64)).await);
    }
    assert!(
        changed.is_empty(),
        "{} turns were changed:\n{}",
        changed.len(),
        changed[..changed.len().min(20)].join("\n")
    );
}

#[tokio::test]
async fn token_mode_delivers_what_a_correct_server_would() {
    assert_unchanged(ModeChoice::Tokens).await;
}

#[tokio::test]
async fn chat_mode_leaves_a_correct_servers_turns_alone() {
    assert_unchanged(ModeChoice::Chat).await;
}
