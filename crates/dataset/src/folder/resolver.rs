//! Makes whole the lines that are stored as an [`Extension`].

use std::{collections::HashMap, path::PathBuf};

use lru::LruCache;
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    extension::{Content, Extensible, Extension},
    lines::{self, Lines, Place},
};
use crate::Error;

/// How many tokens of the latest lines are kept. A line whose conversation is not among them is read from its start.
const CACHED_TOKENS: usize = 4 << 20;
/// What a line costs beside its ids, in the same unit.
const ENTRY_TOKENS: usize = 256;

/// Serves one list of files. It costs nothing until one of them has an extension.
#[derive(Debug)]
pub(super) struct Resolver {
    indexes: HashMap<usize, Index>,
    cache: LruCache<Place, Content>,
    cached_tokens: usize,
}

/// Where the lines of one file are, by the hash of their id. Lines name one another by id and not by offset, so that
/// a file survives the deletion of other lines.
#[derive(Debug)]
struct Index {
    places: HashMap<u64, Place>,
    last: Place,
}

#[derive(Deserialize)]
struct Named {
    id: String,
}

impl Default for Resolver {
    fn default() -> Self {
        Self { indexes: HashMap::new(), cache: LruCache::unbounded(), cached_tokens: 0 }
    }
}

impl Resolver {
    /// Fills in `item`, which was parsed from the line at `place`.
    pub(super) fn make_whole<T: Extensible>(
        &mut self,
        files: &[PathBuf],
        place: Place,
        item: &mut T,
    ) -> Result<(), Error> {
        let Some(extension) = item.take_extension() else { return Ok(()) };
        let content = self.content_of::<T>(files, place, extension);
        let mut content = content.map_err(|reason| place.damaged(files, reason))?;
        self.keep(place, content.clone());
        item.swap_content(&mut content);
        Ok(())
    }

    /// Goes back to a line that is whole or in the cache, and applies each extension from there on.
    fn content_of<T: Extensible>(
        &mut self,
        files: &[PathBuf],
        mut place: Place,
        mut extension: Box<Extension>,
    ) -> Result<Content, String> {
        let mut chain = Vec::new();
        let mut content = loop {
            let id = &extension.id;
            place = self
                .find_before(files, place, id)
                .ok_or_else(|| format!("it goes on from `{id}`, which is not earlier in this file"))?;
            let content = self.take(place);
            chain.push(extension);
            if let Some(content) = content {
                break content;
            }
            let mut earlier: T = lines::read_at(files, place)
                .map_err(|_| format!("it goes on from line {}, which cannot be read", place.line))?;
            match earlier.take_extension() {
                Some(further) => extension = further,
                None => break earlier.take_content(),
            }
        };
        for extension in chain.into_iter().rev() {
            extension.apply(&mut content)?;
        }
        Ok(content)
    }

    fn find_before(&mut self, files: &[PathBuf], place: Place, id: &str) -> Option<Place> {
        let start = Place::start_of(place.file);
        let index = self.indexes.entry(place.file).or_insert(Index { places: HashMap::new(), last: start });
        // A writer may have added to the file since it was indexed.
        if index.last.line < place.line {
            for (place, line) in Lines::<Named>::in_file_from(files, index.last).flatten() {
                index.places.entry(xxh3_64(line.id.as_bytes())).or_insert(place);
                index.last = place;
            }
        }
        index.places.get(&xxh3_64(id.as_bytes())).copied().filter(|found| found.line < place.line)
    }

    fn take(&mut self, place: Place) -> Option<Content> {
        let content = self.cache.pop(&place)?;
        self.cached_tokens -= weight(&content);
        Some(content)
    }

    fn keep(&mut self, place: Place, content: Content) {
        self.take(place);
        while self.cached_tokens > CACHED_TOKENS
            && let Some((_, oldest)) = self.cache.pop_lru()
        {
            self.cached_tokens -= weight(&oldest);
        }
        self.cached_tokens += weight(&content);
        self.cache.put(place, content);
    }
}

fn weight(content: &Content) -> usize {
    ENTRY_TOKENS + content.input_ids.len()
}
