//! Which documents are held out, and the order in which the others are packed into batches.
//!
//! Both follow from hashes, so a resumed run needs no generator's state.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Error, corpus::Document, error::Result};

/// One row in this many is held out, up to [`MAX_HELD_OUT`] and the rest of the last conversation.
const HELD_OUT_ONE_IN: usize = 20;
const MAX_HELD_OUT: usize = 256;
/// A prompt's token costs far less than a generated one, but it takes memory.
const TOKENS_PER_GENERATED_TOKEN: usize = 8;

pub(super) type Group<'a> = Vec<&'a Document>;

pub(super) struct Split<'a> {
    pub(super) training: Group<'a>,
    pub(super) validation: Group<'a>,
}

/// The documents to train on and those to validate on. A conversation's rows repeat each other's text, so they
/// stay together, unless the run has no other.
pub(super) fn split(documents: &[Document]) -> Result<Split<'_>> {
    if documents.len() < 2 {
        return Err(Error::Refused(
            "training needs two rows or more, as some are held out; generate more".into(),
        ));
    }
    let is_single = documents.iter().all(|document| document.conversation == documents[0].conversation);
    let mut groups = BTreeMap::<u64, Group>::new();
    for document in documents {
        let key = if is_single { document.row as u64 } else { document.conversation };
        groups.entry(key).or_default().push(document);
    }
    let wanted = documents.len().div_ceil(HELD_OUT_ONE_IN).min(MAX_HELD_OUT);
    let mut training = Vec::new();
    let mut validation = Vec::new();
    // The longest conversation is always learnt from, as it may be most of the run.
    let greatest = groups.iter().max_by_key(|(_, group)| group.len()).map(|(&key, _)| key);
    for (key, group) in groups {
        let is_held_out = validation.len() < wanted && Some(key) != greatest;
        if is_held_out {
            validation.extend(group);
        } else {
            training.extend(group);
        }
    }
    Ok(Split { training, validation })
}

/// Packs whole documents, in order, into batches of as near `batch_tokens` generated tokens as they come.
pub(super) fn pack<'a>(documents: &[&'a Document], batch_tokens: usize) -> Vec<Group<'a>> {
    let mut batches = Vec::<Group>::new();
    let mut filled = 0;
    for &document in documents {
        let size = document.draft_positions().count().max(document.ids.len() / TOKENS_PER_GENERATED_TOKEN);
        match batches.last_mut() {
            Some(batch) if filled + size / 2 < batch_tokens => batch.push(document),
            _ => {
                batches.push(vec![document]);
                filled = 0;
            }
        }
        filled += size;
    }
    batches
}

/// One epoch's batches.
pub(super) fn epoch<'a>(
    documents: &[&'a Document],
    batch_tokens: usize,
    seed: u64,
    epoch: usize,
) -> Vec<Group<'a>> {
    let mut shuffled = documents.to_vec();
    shuffled.sort_by_cached_key(|document| {
        xxh3_64_with_seed(
            [epoch, document.row].map(|number| (number as u64).to_le_bytes()).as_flattened(),
            seed,
        )
    });
    pack(&shuffled, batch_tokens)
}
