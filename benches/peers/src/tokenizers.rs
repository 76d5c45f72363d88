//! One pass over a corpus with Kimi's vocabulary, on one thread, by tokenizers that have not seen it before.

use std::{collections::HashSet, fs, time::Duration};

use anyhow::{Context, Result, ensure};
use fastokens::tiktoken::{KIMI_PATTERN, TiktokenConfig};
use truetoken_codec::Tokenizer;

use crate::{Setup, print_head, python, timed};

const KINDS: [&str; 3] = ["English", "Code", "Chinese"];
const KIND_BYTES: usize = 4_000_000;
const DOCUMENT_BYTES: usize = 16_000;

/// The text of one kind, with no line twice, since caches would make those free.
pub(crate) fn read_corpus(setup: &Setup, kind: &str) -> Result<String> {
    let path = setup.corpus.join(kind.to_lowercase()).with_extension("txt");
    let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = String::from_utf8_lossy(&bytes);
    let mut seen = HashSet::new();
    let mut text: String = text.split_inclusive('\n').filter(|line| seen.insert(*line)).collect();
    text.truncate(text.floor_char_boundary(KIND_BYTES));
    Ok(text)
}

/// Takes about `bytes` from the front of `text`.
pub(crate) fn take<'a>(text: &mut &'a str, bytes: usize) -> &'a str {
    let (taken, rest) = text.split_at(text.ceil_char_boundary(bytes));
    *text = rest;
    taken
}

pub(crate) fn compare(setup: &Setup) -> Result<()> {
    let path = setup.model.join("tiktoken.model");
    let (ours, our_loading) = timed(|| Tokenizer::open(&setup.model));
    let config = TiktokenConfig::new(KIMI_PATTERN, Vec::new());
    let (theirs, their_loading) = timed(|| fastokens::Tokenizer::from_tiktoken_file(&path, config));
    let ours = ours?;
    let theirs = theirs?;

    let columns = ["Text", "MB", "truetoken", "tiktoken", "fastokens", "÷ tiktoken", "÷ fastokens"];
    print_head("Tokenizing, in MB/s", &columns);
    let mut mixed = Pass::default();
    for kind in KINDS {
        let text = read_corpus(setup, kind)?;
        let mut rest = text.as_str();
        let mut documents = Vec::new();
        while !rest.is_empty() {
            documents.push(take(&mut rest, DOCUMENT_BYTES));
        }
        let (expected, times): (Vec<_>, Vec<_>) =
            python::run(setup, "encode", documents.clone().into())?.into_iter().unzip();
        let (our_ids, our_time) =
            timed(|| documents.iter().map(|text| ours.encode_text(text)).collect::<Result<Vec<_>, _>>());
        let (their_ids, their_time) = timed(|| {
            documents.iter().map(|text| theirs.encode_ordinary(text)).collect::<Result<Vec<_>, _>>()
        });
        ensure!(our_ids? == expected, "truetoken's ids differ from tiktoken's on {kind}");
        ensure!(their_ids? == expected, "fastokens' ids differ from tiktoken's on {kind}");
        let pass =
            Pass { bytes: text.len(), ours: our_time, tiktoken: times.iter().sum(), fastokens: their_time };
        print_row(kind, &pass);
        mixed.add(&pass);
    }
    print_row("Mixed", &mixed);
    println!("\nLoading took truetoken {our_loading:.0?}, and fastokens {their_loading:.0?}.");
    Ok(())
}

/// How long each tokenizer took over the same text.
#[derive(Default)]
struct Pass {
    bytes: usize,
    ours: Duration,
    tiktoken: Duration,
    fastokens: Duration,
}

impl Pass {
    fn add(&mut self, other: &Self) {
        self.bytes += other.bytes;
        self.ours += other.ours;
        self.tiktoken += other.tiktoken;
        self.fastokens += other.fastokens;
    }
}

fn print_row(kind: &str, pass: &Pass) {
    let megabytes = pass.bytes as f64 / 1e6;
    let ours = megabytes / pass.ours.as_secs_f64();
    let tiktoken = megabytes / pass.tiktoken.as_secs_f64();
    let fastokens = megabytes / pass.fastokens.as_secs_f64();
    println!(
        "| {kind} | {megabytes:.1} | {ours:.0} | {tiktoken:.1} | {fastokens:.0} | {:.1} | {:.2} |",
        ours / tiktoken,
        ours / fastokens
    );
}
