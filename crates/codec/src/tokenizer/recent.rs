//! The ids of short pieces that were seen lately. Most of a text is a few thousand pieces, and finding one here
//! reads one cache line, where merging it would miss the cache at each step.

use std::ops::Range;

const SET_BITS: u32 = 14;
/// A key has one more byte, for the length.
const MAX_BYTES: usize = 15;
const MAX_IDS: usize = 3;

/// By a piece's length, the bits of a key that hold its bytes.
const BYTE_MASKS: [u128; MAX_BYTES + 1] = {
    let mut masks = [0; MAX_BYTES + 1];
    let mut length = 0;
    while length <= MAX_BYTES {
        masks[length] = (1 << (8 * length)) - 1;
        length += 1;
    }
    masks
};

/// Each piece has one set of two slots, where it takes the older one's place. A collision costs only a second merge.
pub(super) struct RecentPieces(Box<[Set]>);

/// The newer piece comes first.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Set([Slot; 2]);

#[derive(Clone, Copy, Default)]
struct Slot {
    key: u128,
    count: u32,
    ids: [u32; MAX_IDS],
}

impl Default for RecentPieces {
    fn default() -> Self {
        Self(vec![Set::default(); 1 << SET_BITS].into())
    }
}

impl RecentPieces {
    /// Appends the ids of a `piece` of `text`, if they are known.
    #[inline(always)]
    pub(super) fn append(&self, text: &[u8], piece: Range<usize>, ids: &mut Vec<u32>) -> bool {
        let Some(key) = key(text, piece) else { return false };
        let Set(slots) = &self.0[place(key)];
        let slot = &slots[usize::from(slots[1].key == key)];
        if slot.key != key {
            return false;
        }
        // A copy of fixed size has no branch to mispredict.
        let start = ids.len();
        ids.extend_from_slice(&slot.ids);
        ids.truncate(start + slot.count as usize);
        true
    }

    pub(super) fn keep(&mut self, text: &[u8], piece: Range<usize>, ids: &[u32]) {
        let Some(key) = key(text, piece).filter(|_| ids.len() <= MAX_IDS) else { return };
        let mut slot = Slot { key, count: ids.len() as u32, ids: [0; MAX_IDS] };
        slot.ids.iter_mut().zip(ids).for_each(|(kept, &id)| *kept = id);
        let Set(slots) = &mut self.0[place(key)];
        *slots = [slot, slots[0]];
    }
}

/// The piece's bytes and length. It reads past the piece and masks, so as not to branch on the length.
#[inline(always)]
fn key(text: &[u8], piece: Range<usize>) -> Option<u128> {
    let length = piece.end - piece.start;
    let mask = BYTE_MASKS.get(length)?;
    let bytes = text[piece.start..].first_chunk().copied().unwrap_or_else(|| padded(&text[piece]));
    Some(u128::from_le_bytes(bytes) & mask | (length as u128) << (8 * MAX_BYTES))
}

#[cold]
fn padded(piece: &[u8]) -> [u8; MAX_BYTES + 1] {
    let mut bytes = [0; MAX_BYTES + 1];
    bytes[..piece.len()].copy_from_slice(piece);
    bytes
}

/// Fibonacci hashing.
#[inline(always)]
fn place(key: u128) -> usize {
    let mixed = key as u64 ^ ((key >> u64::BITS) as u64).rotate_left(29);
    (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SET_BITS)) as usize
}

#[cfg(test)]
mod tests {
    use super::{MAX_BYTES, RecentPieces};

    #[test]
    fn pieces_that_differ_in_one_byte_or_in_length_keep_their_own_ids() {
        let mut recent = RecentPieces::default();
        for length in 1..20 {
            for odd in 0..=length {
                let piece: Vec<_> = (0..length).map(|at| u8::from(at == odd)).collect();
                let own_ids = [length as u32, odd as u32];
                let mut ids = vec![7];
                assert!(!recent.append(&piece, 0..length, &mut ids), "{piece:?}");
                recent.keep(&piece, 0..length, &own_ids);

                let in_text = [b"a", &piece[..], b" and what follows it"].concat();
                assert_eq!(recent.append(&in_text, 1..1 + length, &mut ids), length <= MAX_BYTES);
                assert_eq!(ids[1..], own_ids[..if length <= MAX_BYTES { 2 } else { 0 }]);
            }
        }
    }
}
