//! Reads a grammar in GBNF, panicking if it is malformed, and writes a text that it allows.

use std::collections::HashMap;
use std::iter::Peekable;
use std::ops::RangeInclusive;
use std::str::Chars;

use libfuzzer_sys::arbitrary::{Result, Unstructured};

/// What a class of characters is sampled from.
const ALPHABET: &str = "a1 \n\t\"\\/,{é<>_-+en0";
/// Past this depth of rules, the last choice is taken and nothing is repeated, which ends the text.
const DEEPEST: usize = 6;

enum Node {
    Text(String),
    Rule(String),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Repeat(Box<Node>, RangeInclusive<usize>),
}

pub struct Grammar(HashMap<String, Node>);

impl Grammar {
    pub fn parse(source: &str) -> Self {
        let rule = |line: &str| {
            let (name, body) = line.split_once(" ::= ").expect(source);
            let rest = &mut body.chars().peekable();
            let node = choice(rest);
            assert_eq!(rest.next(), None, "{source}");
            (name.to_owned(), node)
        };
        Self(source.lines().map(rule).collect())
    }

    pub fn write(&self, input: &mut Unstructured) -> Result<String> {
        self.sample(&self.0["root"], input, 0)
    }

    fn sample(&self, node: &Node, input: &mut Unstructured, depth: usize) -> Result<String> {
        match node {
            Node::Text(text) => Ok(text.clone()),
            Node::Rule(name) => self.sample(&self.0[name], input, depth + 1),
            Node::Sequence(nodes) => nodes.iter().map(|node| self.sample(node, input, depth)).collect(),
            Node::Choice(nodes) if depth > DEEPEST => self.sample(&nodes[nodes.len() - 1], input, depth),
            Node::Choice(nodes) => self.sample(input.choose(nodes)?, input, depth),
            Node::Repeat(node, counts) => {
                let most = if depth > DEEPEST { *counts.start() } else { *counts.end().min(&4) };
                (0..input.int_in_range(*counts.start()..=most)?)
                    .map(|_| self.sample(node, input, depth))
                    .collect()
            }
        }
    }
}

type Rest<'a> = Peekable<Chars<'a>>;

fn choice(rest: &mut Rest) -> Node {
    let mut branches = vec![sequence(rest)];
    while rest.next_if_eq(&'|').is_some() {
        branches.push(sequence(rest));
    }
    Node::Choice(branches)
}

fn sequence(rest: &mut Rest) -> Node {
    let mut nodes = Vec::<Node>::new();
    while let Some(first) = rest.next_if(|next| !"|)".contains(*next)) {
        let mut repeated = |counts| Node::Repeat(nodes.pop().expect("something to repeat").into(), counts);
        let node = match first {
            ' ' => continue,
            '"' => Node::Text(characters(rest, '"')),
            '[' => class(rest),
            '(' => {
                let inner = choice(rest);
                assert_eq!(rest.next(), Some(')'));
                inner
            }
            '?' => repeated(0..=1),
            '*' => repeated(0..=usize::MAX),
            '{' => {
                let counts =
                    Vec::from_iter(characters(rest, '}').split(',').map(|count| count.parse().unwrap()));
                repeated(counts[0]..=counts[counts.len() - 1])
            }
            'a'..='z' => {
                let more = std::iter::from_fn(|| rest.next_if(char::is_ascii_lowercase));
                Node::Rule([first].into_iter().chain(more).collect())
            }
            other => panic!("a stray {other:?}"),
        };
        nodes.push(node);
    }
    Node::Sequence(nodes)
}

fn class(rest: &mut Rest) -> Node {
    let is_negated = rest.next_if_eq(&'^').is_some();
    let listed = Vec::from_iter(characters(rest, ']').chars());
    let has = |it: &char| {
        let is_range = |three: &[char]| three[1] == '-' && (three[0]..=three[2]).contains(it);
        listed.windows(3).any(is_range) || if *it == '-' { listed[0] == '-' } else { listed.contains(it) }
    };
    Node::Choice(
        ALPHABET.chars().filter(|it| has(it) != is_negated).map(|it| Node::Text(it.into())).collect(),
    )
}

/// The characters up to `end`, with their escapes undone.
fn characters(rest: &mut Rest, end: char) -> String {
    let code = |rest: &mut Rest, digits| {
        char::from_u32(u32::from_str_radix(&String::from_iter(rest.take(digits)), 16).unwrap()).unwrap()
    };
    let next = || match rest.next().expect("an end") {
        '\\' => Some(match rest.next().expect("an escape") {
            'n' => '\n',
            't' => '\t',
            'x' => code(rest, 2),
            'u' => code(rest, 4),
            plain @ ('"' | '\\') => plain,
            other => panic!("an unknown escape {other:?}"),
        }),
        character => (character != end).then_some(character),
    };
    std::iter::from_fn(next).collect()
}
