//! Makes and applies patches, in the format that docs/delta.md defines.
//!
//! A patch begins with `top`, the largest old exponent among the words that change. Each class then
//! has its number of changes, the parameters of its two codes, and a gap and a step for each
//! change.
//!
//! All of this is hot, and is inlined into `Work::run` to be compiled for each instruction set.

use crate::copy::engine::prefetch;
use crate::copy::run::PREFETCH_BYTES;
use crate::delta::bits::{Reader, Writer};
use crate::delta::tile::{CLASSES, TILE, Tile};
use crate::error::{Result, ensure};
use crate::masks::{BLOCK, Masks, Work, with_vectors};

const MAX_WORDS: usize = 1 << 24;
/// So many words decide whether a patch is worth trying.
const SAMPLE_WORDS: usize = 1024;

/// A word's bytes, the lowest bit of its exponent, and the exponent's bits, which an integer has 0
/// of.
pub type WordFormat = (usize, u32, u32);

/// An unsigned integer of an element's size.
trait Word: Copy + Eq + Into<u64> {
    const BITS: u32 = 8 * size_of::<Self>() as u32;
    /// The low bits of `value`.
    fn wrapping(value: u64) -> Self;
    /// The eight bits from bit `shift` up.
    fn byte_at(self, shift: u32) -> u8;
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {
            #[inline(always)]
            fn wrapping(value: u64) -> Self {
                value as _
            }

            #[inline(always)]
            fn byte_at(self, shift: u32) -> u8 {
                self.wrapping_shr(shift) as u8
            }
        }
    )*};
}
words!(u8, u16, u32, u64);

/// The step from one word to another, by the shorter way round.
#[inline(always)]
fn step<W: Word>(old: W, new: W) -> i64 {
    (new.into().wrapping_sub(old.into()) << (64 - W::BITS)) as i64 >> (64 - W::BITS)
}

#[inline(always)]
fn exponent<W: Word>(word: W, (_, shift, length): WordFormat) -> u8 {
    word.byte_at(shift) & ((1u32 << length) - 1) as u8
}

#[inline(always)]
fn class_of(exponent: u8, top: u8) -> u8 {
    top.saturating_sub(exponent).min(CLASSES as u8 - 1)
}

/// The positions of the set bits, in order.
///
/// Most blocks have few, and a loop over just those would be mispredicted. So four positions are
/// always written, and those that were not real are overwritten by the next four.
#[inline(always)]
fn positions_of(masks: &[u64]) -> Vec<u32> {
    let count = masks.iter().map(|mask| mask.count_ones() as usize).sum();
    let mut positions = vec![0; count + 4];
    let mut filled = 0;
    for (block_start, mut mask) in (0..).step_by(BLOCK).zip(masks.iter().copied()) {
        loop {
            let taken = mask.count_ones().min(4) as usize;
            for position in &mut positions[filled..filled + 4] {
                *position = block_start + mask.trailing_zeros();
                mask &= mask.wrapping_sub(1);
            }
            filled += taken;
            if mask == 0 {
                break;
            }
        }
    }
    positions.truncate(count);
    positions
}

/// How many words of its class a change skips, and its step.
type Change = (u64, i64);

/// The parameter of the Rice code that is shortest for these gaps. It lies near log2 of their mean.
#[inline(always)]
fn best_gap_bits(changes: &[Change]) -> u32 {
    let mean_gap = changes.iter().map(|(gap, _)| gap).sum::<u64>() / changes.len() as u64;
    let cost = |k: &u32| changes.iter().map(|(gap, _)| (gap >> k) + u64::from(*k)).sum::<u64>();
    let largest = mean_gap.max(1).ilog2();
    (largest.saturating_sub(1)..=largest).min_by_key(cost).unwrap_or(0)
}

/// The parameter of the Golomb code that is shortest for these steps, judged by their lengths in
/// bits.
#[inline(always)]
fn best_step_bits(changes: &[Change]) -> u32 {
    let mut count_by_length = [0u64; 64];
    for (_, step) in changes {
        let length = 64 - (step.unsigned_abs() - 1).leading_zeros() as usize;
        count_by_length[length] += 1;
    }
    let cost = |k: &u32| {
        let code_bits = |length: u32| u64::from(k + (2 * length.saturating_sub(*k)).max(1));
        (0..).zip(count_by_length).map(|(length, count)| count * code_bits(length)).sum::<u64>()
    };
    let longest = count_by_length.iter().rposition(|&count| count > 0).unwrap_or(0) as u32;
    (0..=longest).min_by_key(cost).unwrap_or(0)
}

/// Writes a class's changes.
#[inline(always)]
fn put_class(writer: &mut Writer, changes: &[Change]) {
    writer.golomb(changes.len() as u64, 0);
    if changes.is_empty() {
        return;
    }
    let gap_bits = best_gap_bits(changes);
    let step_bits = best_step_bits(changes);
    writer.put(gap_bits.into(), 5);
    writer.put(step_bits.into(), 6);
    for &(gap, step) in changes {
        writer.rice(gap, gap_bits);
        writer.put(u64::from(step < 0), 1);
        writer.golomb(step.unsigned_abs() - 1, step_bits);
    }
}

/// Reads a class's changes, each as an ordinal and a step. There may be at most `room`.
#[inline(always)]
fn take_class<W: Word>(reader: &mut Reader, room: usize) -> Result<Vec<(u32, W)>> {
    let count = reader.golomb(0)?;
    if count == 0 {
        return Ok(vec![]);
    }
    ensure!(count <= room as u64, "a patch goes past the end of its page");
    let gap_bits = reader.take(5)? as u32;
    let step_bits = reader.take(6)? as u32;
    let mut changes = Vec::with_capacity(count as usize);
    let mut next_ordinal = 0u32;
    for _ in 0..count {
        // An ordinal that saturates is in no tile, and is refused at the end.
        let gap = reader.rice(gap_bits)?.try_into().unwrap_or(u32::MAX);
        let ordinal = next_ordinal.saturating_add(gap);
        // All ones for a negative step, which negates the size without a branch.
        let sign = reader.take(1)?.wrapping_neg();
        let size = reader.golomb(step_bits)?.wrapping_add(1);
        changes.push((ordinal, W::wrapping((size ^ sign).wrapping_sub(sign))));
        next_ordinal = ordinal.saturating_add(1);
    }
    Ok(changes)
}

/// A bit for each word that differs, in masks of one block.
#[inline(always)]
fn changed_masks<W: Word>(masks: impl Masks, old: &[W], new: &[W]) -> Vec<u64> {
    let mut changed = Vec::with_capacity(old.len() / BLOCK + 1);
    let (old_blocks, old_rest) = old.as_chunks::<BLOCK>();
    let (new_blocks, new_rest) = new.as_chunks::<BLOCK>();
    for (old, new) in old_blocks.iter().zip(new_blocks) {
        prefetch(old.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES), size_of_val(old));
        changed.push(masks.equal(&std::array::from_fn(|i| (old[i] != new[i]).into()), 1));
    }
    let rest = old_rest.iter().zip(new_rest).rev();
    changed.push(rest.fold(0, |mask, (old, new)| mask << 1 | u64::from(old != new)));
    changed
}

/// Whether a sample of the steps shows that a patch would take over 7/8 of the page's own bits.
#[inline(always)]
fn steps_are_long<W: Word>(old: &[W], new: &[W]) -> bool {
    let sample = (0..old.len()).step_by(old.len() / SAMPLE_WORDS + 1);
    let coded_bits =
        |i: usize| step(old[i], new[i]).unsigned_abs().checked_ilog2().map_or(0, |log| log + 4);
    let plain_bits = W::BITS * sample.len() as u32;
    8 * sample.map(coded_bits).sum::<u32>() > 7 * plain_bits
}

/// A patch, or `None` where one would not pay; how many words have changed; and their positions,
/// if a patch was tried.
pub type Encoded = (Option<Vec<u8>>, usize, Vec<u32>);

/// The work of `encode`: the old page, the new page, and their format.
struct Encode<'a, W>(&'a mut [W], &'a mut [W], WordFormat);

impl<W: Word> Work for Encode<'_, W> {
    type Output = Encoded;

    #[inline(always)]
    fn run(self, masks: impl Masks) -> Encoded {
        let Self(old, new, format) = self;
        let changed = changed_masks(masks, old, new);
        let count = changed.iter().map(|mask| mask.count_ones() as usize).sum();
        if count == 0 {
            return (Some(vec![]), 0, vec![]);
        }
        // Coding a change takes about as long as sending two words over a slow link.
        if 2 * count > old.len() || steps_are_long(old, new) {
            old.copy_from_slice(new);
            return (None, count, vec![]);
        }

        let positions = positions_of(&changed);
        let top = positions.iter().map(|&i| exponent(old[i as usize], format)).max().unwrap_or(0);
        let class_of = |word| class_of(exponent(word, format), top);
        let mut has_changes = [false; CLASSES];
        for &i in &positions {
            has_changes[usize::from(class_of(old[i as usize]))] = true;
        }
        let mut by_class: [Vec<Change>; CLASSES] = Default::default();
        let mut tile = Tile::new();
        let mut next_ordinals = [0; CLASSES];
        let mut remaining = &positions[..];
        for (number, (old, new)) in old.chunks_mut(TILE).zip(new.chunks_mut(TILE)).enumerate() {
            tile.advance(masks, old, class_of, has_changes);
            let count_in_tile = remaining.partition_point(|&i| i as usize / TILE == number);
            let (in_tile, later) = remaining.split_at(count_in_tile);
            remaining = later;
            for i in in_tile.iter().map(|&i| i as usize % TILE) {
                let class = class_of(old[i]).into();
                let ordinal = tile.ordinal(class, i);
                let gap = ordinal - next_ordinals[class];
                by_class[class].push((gap.into(), step(old[i], new[i])));
                next_ordinals[class] = ordinal + 1;
                std::mem::swap(&mut old[i], &mut new[i]);
            }
        }

        let mut writer = Writer::default();
        writer.put(top.into(), 8);
        for changes in by_class {
            put_class(&mut writer, &changes);
        }
        let patch = writer.finish();
        let is_shorter = patch.len() < size_of_val(new);
        (is_shorter.then_some(patch), count, positions)
    }
}

/// The work of `decode`: the page, the patch, and the page's format.
struct Decode<'a, W>(&'a mut [W], &'a [u8], WordFormat);

impl<W: Word> Work for Decode<'_, W> {
    type Output = Result<Vec<u32>>;

    #[inline(always)]
    fn run(self, masks: impl Masks) -> Self::Output {
        let Self(words, patch, format) = self;
        if patch.is_empty() {
            return Ok(vec![]);
        }
        let mut reader = Reader::new(patch);
        let top = reader.take(8)? as u8;
        let mut room = words.len();
        let mut by_class: [Vec<(u32, W)>; CLASSES] = Default::default();
        for changes in &mut by_class {
            *changes = take_class(&mut reader, room)?;
            room -= changes.len();
        }
        reader.finish()?;

        let mut tile = Tile::new();
        let mut changed = vec![0u64; words.len().div_ceil(BLOCK)];
        let mut remaining = by_class.each_ref().map(Vec::as_slice);
        for (words, changed) in words.chunks_mut(TILE).zip(changed.chunks_mut(TILE / BLOCK)) {
            // Classes go by the old words, so they are all found before any word changes.
            let has_changes = remaining.map(|changes| !changes.is_empty());
            tile.advance(masks, words, |word| class_of(exponent(word, format), top), has_changes);
            for (class, changes) in remaining.iter_mut().enumerate() {
                while let [(ordinal, step), later @ ..] = *changes
                    && let Some(i) = tile.position(masks, class, *ordinal)
                {
                    words[i] = W::wrapping(words[i].into().wrapping_add((*step).into()));
                    changed[i / BLOCK] |= 1 << (i % BLOCK);
                    *changes = later;
                }
            }
        }
        let all_applied = remaining.iter().all(|changes| changes.is_empty());
        ensure!(all_applied, "a patch goes past the end of its page");
        Ok(positions_of(&changed))
    }
}

/// Checks a page against its format, and evaluates `$body` with `$word` as the type of its words.
macro_rules! with_word_type {
    ($format:expr, $page:expr, |$word:ident| $body:expr) => {{
        let (word_bytes, shift, length) = $format;
        ensure!(shift < 64 && length <= 8, "an exponent has at most 8 bits, within its word");
        ensure!($page.len() <= MAX_WORDS * word_bytes, "a page has over 2^24 words");
        macro_rules! with {
            ($type:ty) => {{
                type $word = $type;
                $body
            }};
        }
        match word_bytes {
            1 => with!(u8),
            2 => with!(u16),
            4 => with!(u32),
            8 => with!(u64),
            _ => return Err(crate::error::Error("a word has 1, 2, 4 or 8 bytes".into())),
        }
    }};
}

fn as_words<W: Word>(bytes: &mut [u8]) -> Result<&mut [W]> {
    // SAFETY: any bits are a word.
    let (before, words, after) = unsafe { bytes.align_to_mut() };
    ensure!(before.is_empty() && after.is_empty(), "a page must be whole, aligned words");
    Ok(words)
}

/// Makes the patch from `old` to `new`, with vectors of at most `vector_bits`.
///
/// Afterwards `old` has the new words, and `new` has the old ones at the positions that are listed.
pub fn encode(
    old: &mut [u8],
    new: &mut [u8],
    format: WordFormat,
    vector_bits: usize,
) -> Result<Encoded> {
    ensure!(old.len() == new.len(), "the old and the new page differ in length");
    with_word_type!(format, old, |W| Ok(with_vectors(
        Encode::<W>(as_words(old)?, as_words(new)?, format),
        vector_bits
    )))
}

/// Applies a patch to `words`, and returns the positions that it has changed, in order.
///
/// After an error the words mean nothing.
pub fn decode(
    words: &mut [u8],
    patch: &[u8],
    format: WordFormat,
    vector_bits: usize,
) -> Result<Vec<u32>> {
    with_word_type!(format, words, |W| with_vectors(
        Decode::<W>(as_words(words)?, patch, format),
        vector_bits
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(words: &mut [u64], len: usize) -> &mut [u8] {
        // SAFETY: any bits are bytes.
        unsafe { &mut words.align_to_mut().1[..len] }
    }

    #[test]
    fn every_set_of_instructions_writes_and_reads_the_same_patch() {
        let mut rng = fastrand::Rng::with_seed(5);
        for format in [(1, 3, 4), (2, 7, 8), (2, 0, 0), (4, 23, 8), (8, 52, 8)].repeat(40) {
            let old: Vec<u64> = (0..500).map(|_| rng.u64(..)).collect();
            let (len, mut new) = (format.0 * rng.usize(..4000 / format.0), old.clone());
            (0..rng.usize(..60))
                .for_each(|_| new[rng.usize(..500)] ^= rng.u64(..) >> rng.u32(..64));
            let patches = [0, 256, 512].map(|bits| {
                let (mut base, mut theirs, mut spent) = (old.clone(), old.clone(), new.clone());
                let patch =
                    encode(bytes(&mut base, len), bytes(&mut spent, len), format, bits).unwrap();
                assert_eq!(bytes(&mut base, len), bytes(&mut new, len));
                if let (Some(patch), _, places) = &patch {
                    let changed = decode(bytes(&mut theirs, len), patch, format, bits).unwrap();
                    assert_eq!((&changed, theirs), (places, base));
                }
                patch
            });
            assert!(patches.iter().all(|patch| *patch == patches[0]));
        }
    }
}
