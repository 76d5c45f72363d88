//! The characters that merging may start from in place of their bytes, which saves most of the work on Chinese.
//!
//! Say that a character's bytes join by merges of rank r at most. Until they have, one of those is always pending,
//! so nothing of a higher rank happens anywhere. If every token that overlaps the character and reaches outside it
//! ranks above r, the character therefore forms first, and starting from it changes no id.

use super::vocabulary::Vocabulary;

const NEVER: u32 = u32::MAX;

/// For a vocabulary whose ids are its ranks.
pub(super) struct WholeCharacters {
    /// By code point, for characters of two and three bytes.
    formed: Vec<Formed>,
    /// By the two bytes at a boundary between characters: the lowest rank of a token that spans such a boundary,
    /// and has only a part of one of the two.
    lowest_across: Vec<[u32; 256]>,
}

#[derive(Clone, Copy)]
struct Formed {
    id: u32,
    /// The highest rank among the merges that form it.
    by_rank: u32,
}

impl WholeCharacters {
    pub(super) fn new(vocabulary: &Vocabulary) -> Self {
        let formed = (0..=0xffff).map(|code| {
            let formed = char::from_u32(code).and_then(|character| Formed::alone(character, vocabulary));
            formed.unwrap_or(Formed { id: 0, by_rank: NEVER })
        });
        let mut whole = Self { formed: formed.collect(), lowest_across: vec![[NEVER; 256]; 256] };
        for rank in 0..vocabulary.len() as u32 {
            if let Some(token) = vocabulary.bytes(rank).filter(|token| !token.is_ascii()) {
                whole.note_overlaps(token, rank);
            }
        }
        whole
    }

    fn note_overlaps(&mut self, token: &[u8], rank: u32) {
        let parts: Vec<_> = token.chunk_by(|_, next| next & 0xc0 == 0x80).collect();
        for &[left, right] in parts.array_windows() {
            let characters = [left, right].map(|part| str::from_utf8(part).ok()?.chars().next());
            if characters.contains(&None) {
                let lowest =
                    &mut self.lowest_across[usize::from(left[left.len() - 1])][usize::from(right[0])];
                *lowest = rank.min(*lowest);
            }
            for character in characters.into_iter().flatten() {
                if let Some(formed) = self.formed.get_mut(character as usize).filter(|it| rank <= it.by_rank)
                {
                    formed.by_rank = NEVER;
                }
            }
        }
    }

    /// The token of `character`, which begins at `start` in `piece`, if it is sure to form there.
    pub(super) fn id(&self, character: char, start: usize, piece: &[u8]) -> Option<u32> {
        let formed = self.formed.get(character as usize)?;
        let end = start + character.len_utf8();
        let lowest_rival = self.lowest_rank_across(piece, start).min(self.lowest_rank_across(piece, end));
        (formed.by_rank < lowest_rival).then_some(formed.id)
    }

    fn lowest_rank_across(&self, piece: &[u8], boundary: usize) -> u32 {
        match piece.get(boundary.wrapping_sub(1)..boundary + 1) {
            Some(&[left, right]) => self.lowest_across[usize::from(left)][usize::from(right)],
            _ => NEVER,
        }
    }
}

impl Formed {
    fn alone(character: char, vocabulary: &Vocabulary) -> Option<Self> {
        let mut buffer = [0; 4];
        let bytes = character.encode_utf8(&mut buffer).as_bytes();
        let id = vocabulary.id(bytes)?;
        let first_merge = bytes.windows(2).filter_map(|pair| vocabulary.id(pair)).min()?;
        Some(Self { id, by_rank: id.max(first_merge) })
    }
}
