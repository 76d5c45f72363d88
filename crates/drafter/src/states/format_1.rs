//! Files of format 1, which are read where they lie and never rewritten.
//!
//! They are `hs_{row}.safetensors`, by the place that a row had in its run, and one that starts like an earlier
//! file names that file's number. The numbers serve only to find each file's prefix, so rows may have moved since.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{
    file::{StatesFile, stem},
    index::PrefixHash,
};

/// The first `tokens` of an earlier `row`.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) struct Prefix {
    row: usize,
    pub(super) tokens: usize,
}

struct Numbered {
    file: StatesFile,
    prefix: Option<Prefix>,
    ids: Vec<u32>,
}

/// A folder's files of format 1, by row.
#[derive(Default)]
pub(super) struct Files(BTreeMap<usize, Numbered>);

impl Files {
    pub(super) fn add(&mut self, file: StatesFile, prefix: Option<Prefix>, ids: Vec<u32>) {
        if let Some(row) = stem(&file.path).and_then(|stem| stem.parse().ok()) {
            self.0.insert(row, Numbered { file, prefix, ids });
        }
    }

    /// Each file with the hash of its prefix, and its ids. One whose prefix was deleted is left out, since nothing
    /// says what its tokens followed.
    pub(super) fn resolve(self) -> impl Iterator<Item = (StatesFile, PrefixHash, Vec<u32>)> {
        let mut hashes = BTreeMap::new();
        for (&row, numbered) in &self.0 {
            if let Some(hash) = self.hash_of(numbered.prefix, &hashes) {
                hashes.insert(row, hash);
            }
        }
        self.0
            .into_iter()
            .filter_map(move |(row, Numbered { file, ids, .. })| Some((file, *hashes.get(&row)?, ids)))
    }

    /// `hashes` has those of the earlier rows' own prefixes.
    fn hash_of(&self, prefix: Option<Prefix>, hashes: &BTreeMap<usize, PrefixHash>) -> Option<PrefixHash> {
        let Some(Prefix { mut row, tokens }) = prefix else { return Some(PrefixHash::default()) };
        loop {
            let hash = hashes.get(&row)?;
            let Numbered { file, prefix, ids } = &self.0[&row];
            match tokens.checked_sub(file.positions.start) {
                Some(own) => return Some(hash.extended(ids.get(..own)?)),
                None => row = prefix.as_ref()?.row,
            }
        }
    }
}
