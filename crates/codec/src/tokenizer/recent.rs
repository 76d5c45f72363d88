//! The ids of short pieces that were seen lately. Most of a text is a few thousand pieces, and finding one here
//! reads one cache line, where merging it would miss the cache at each step.

use super::vocabulary;

const SLOT_BITS: u32 = 15;
const MAX_BYTES: usize = 16;
const MAX_IDS: usize = 3;

/// Each piece has one slot, and takes it from whatever was there. A collision costs only a second merge.
pub(super) struct RecentPieces(Box<[Slot]>);

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Slot {
    key: [u64; 2],
    length: u8,
    count: u8,
    ids: [u32; MAX_IDS],
}

impl Default for RecentPieces {
    fn default() -> Self {
        Self(vec![Slot::default(); 1 << SLOT_BITS].into())
    }
}

impl RecentPieces {
    /// Appends the ids of `piece`, with `encode` unless they are known.
    #[inline]
    pub(super) fn append(&mut self, piece: &[u8], ids: &mut Vec<u32>, encode: impl FnOnce(&mut Vec<u32>)) {
        if piece.len() > MAX_BYTES {
            return encode(ids);
        }
        let key = [vocabulary::key(piece), piece.last_chunk().copied().map_or(0, u64::from_le_bytes)];
        let length = piece.len() as u8;
        let start = ids.len();
        let slot = &mut self.0[place(key, length)];
        if slot.key == key && slot.length == length {
            // A copy of fixed size has no branch to mispredict.
            ids.extend_from_slice(&slot.ids);
            return ids.truncate(start + usize::from(slot.count));
        }
        encode(ids);
        let found = &ids[start..];
        if found.len() <= MAX_IDS {
            *slot = Slot { key, length, count: found.len() as u8, ids: [0; MAX_IDS] };
            slot.ids.iter_mut().zip(found).for_each(|(kept, &id)| *kept = id);
        }
    }
}

/// Fibonacci hashing.
#[inline]
fn place([first, last]: [u64; 2], length: u8) -> usize {
    let mixed = first ^ last.rotate_left(29) ^ u64::from(length) << 27;
    (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOT_BITS)) as usize
}

#[cfg(test)]
mod tests {
    use super::RecentPieces;

    #[test]
    fn pieces_that_differ_in_one_byte_or_in_length_keep_their_own_ids() {
        let mut recent = RecentPieces::default();
        let spell = |piece: &[u8]| {
            let place = piece.iter().position(|&byte| byte != 0).unwrap_or(piece.len());
            [piece.len() as u32, place as u32].repeat(1 + place % 2)
        };
        let pieces = (1..20).flat_map(|length| {
            (0..=length).map(move |odd| (0..length).map(|at| u8::from(at == odd)).collect::<Vec<_>>())
        });
        let mut merges = [0; 2];
        for count in &mut merges {
            for piece in pieces.clone() {
                let mut ids = vec![7];
                recent.append(&piece, &mut ids, |ids| {
                    *count += 1;
                    ids.extend(spell(&piece));
                });
                assert_eq!(ids, [vec![7], spell(&piece)].concat(), "{piece:?}");
            }
        }
        assert!(merges[1] < merges[0], "{merges:?}");
    }
}
