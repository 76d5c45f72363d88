//! SGLang's `NGRAM` method with its default settings, which drafts a tree from one trie of all requests.
//!
//! It follows `srt/speculative/ngram_worker.py` and `kernels/jit/csrc/ngram_corpus/trie.cpp` of SGLang 1.0.1.

use std::collections::{HashMap, VecDeque};

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::request::Request;

/// `NGRAM_EXTEND_PROMPT_WINDOW`: the rest of a prompt never enters the trie.
pub(super) const PROMPT_WINDOW: usize = 1024;
/// The defaults of `--speculative-ngram-max-trie-depth`, `-max-bfs-breadth` and `-capacity`.
const DEPTH: usize = 18;
const MAX_BREADTH: usize = 10;
const CAPACITY: usize = 10_000_000;
/// The breadth of the search falls by this much for each token of a path, from [`MAX_BREADTH`] to one.
const NARROWING: f64 = (MAX_BREADTH - 1) as f64 / (DEPTH - 1) as f64;

/// The hash of the tokens that lead to a node.
type Path = u64;

/// Only nodes with children are stored.
#[derive(Default)]
pub(super) struct Trie {
    nodes: HashMap<Path, Node>,
    insertions: u64,
}

#[derive(Default)]
struct Node {
    /// The latest first, and no more than a search can take.
    children: SmallVec<[u32; 2]>,
    last_insertion: u64,
}

/// A tree of drafts. Each is known by its place in the list.
#[derive(Default)]
struct Tree(Vec<Draft>);

#[derive(PartialEq)]
struct Draft {
    parent: Option<usize>,
    token: u32,
}

/// A node of the trie whose children are to be drafted.
struct Visit {
    path: Path,
    parent: Option<usize>,
    breadth: f64,
}

impl Trie {
    /// The request's prompt must have been cut to [`PROMPT_WINDOW`].
    pub(super) fn start(&mut self, request: &Request) {
        self.insert(&request.ids[..request.prompt_length]);
    }

    /// How many drafts of a tree of `count` are accepted after the first `known` of `ids`.
    pub(super) fn pass(&mut self, ids: &[u32], known: usize, count: usize) -> usize {
        let context = &ids[known.saturating_sub(DEPTH)..known];
        let accepted = self.draft(context, count).accepted(&ids[known..]);
        // The trie lags by a pass: what this one yields goes in after the next.
        self.insert(context);
        accepted
    }

    /// Searches breadth first from each end of the context, the longest first.
    fn draft(&self, context: &[u32], count: usize) -> Tree {
        let mut tree = Tree::default();
        for length in (1..=context.len().min(DEPTH - 1)).rev() {
            let path = context[context.len() - length..].iter().copied().fold(0, extend);
            let breadth = (DEPTH - 1 - length) as f64 * NARROWING + 1.0;
            let mut queue = VecDeque::from([Visit { path, parent: None, breadth }]);
            while let Some(Visit { path, parent, breadth }) = queue.pop_front() {
                let Some(node) = self.nodes.get(&path) else { continue };
                for &token in node.children.iter().take((breadth as usize).max(1)) {
                    let parent = Some(tree.add(Draft { parent, token }));
                    if tree.0.len() == count {
                        return tree;
                    }
                    queue.push_back(Visit {
                        path: extend(path, token),
                        parent,
                        breadth: breadth - NARROWING,
                    });
                }
            }
        }
        tree
    }

    fn insert(&mut self, tokens: &[u32]) {
        for start in 0..tokens.len() {
            self.insertions += 1;
            let mut path = 0;
            for pair in tokens[start..tokens.len().min(start + DEPTH)].windows(2) {
                path = extend(path, pair[0]);
                let node = self.nodes.entry(path).or_default();
                node.last_insertion = self.insertions;
                node.children.retain(|child| *child != pair[1]);
                node.children.truncate(MAX_BREADTH - 1);
                node.children.insert(0, pair[1]);
            }
        }
        if self.nodes.len() > CAPACITY {
            self.forget_oldest_tenth();
        }
    }

    /// SGLang forgets the least recently used nodes one by one.
    fn forget_oldest_tenth(&mut self) {
        let mut times: Vec<u64> = self.nodes.values().map(|node| node.last_insertion).collect();
        let (_, &mut cutoff, _) = times.select_nth_unstable(self.nodes.len() / 10);
        self.nodes.retain(|_, node| node.last_insertion > cutoff);
    }
}

impl Tree {
    fn find(&self, draft: &Draft) -> Option<usize> {
        self.0.iter().position(|other| other == draft)
    }

    fn add(&mut self, draft: Draft) -> usize {
        self.find(&draft).unwrap_or_else(|| {
            self.0.push(draft);
            self.0.len() - 1
        })
    }

    /// The length of the branch that `future` starts with.
    fn accepted(&self, future: &[u32]) -> usize {
        let mut parent = None;
        for (accepted, &token) in future.iter().enumerate() {
            parent = self.find(&Draft { parent, token });
            if parent.is_none() {
                return accepted;
            }
        }
        future.len()
    }
}

fn extend(path: Path, token: u32) -> Path {
    xxh3_64_with_seed(&token.to_le_bytes(), path)
}
