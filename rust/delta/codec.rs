//! The form of a patch. docs/delta.md defines it, and tests/delta.py is a slow twin.
//!
//! The smaller a weight, the likelier a step is to change it. So words are sorted into classes by
//! their old exponents, which both ends know, and each class has its own gaps and its own codes.

use crate::copy::engine::prefetch;
use crate::copy::run::AHEAD;
use crate::delta::bits::{Reader, Writer};
use crate::delta::tile::{CLASSES, TILE, Tile};
use crate::error::{Result, ensure};
use crate::masks::{BLOCK, Masks, Work, with_vectors};

const MOST_WORDS: usize = 1 << 24;
/// So many words decide whether a patch is worth trying.
const SAMPLE: usize = 1024;

/// A word's bytes, and its exponent's lowest bit and length. An integer's has no length.
pub type Form = (usize, u32, u32);

trait Word: Copy + Eq + Into<u64> {
    const BITS: u32 = 8 * size_of::<Self>() as u32;
    fn wrapping(value: u64) -> Self;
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

/// The shorter way round from one word to another.
#[inline(always)]
fn step<W: Word>(old: W, new: W) -> i64 {
    (new.into().wrapping_sub(old.into()) << (64 - W::BITS)) as i64 >> (64 - W::BITS)
}

#[inline(always)]
fn exponent<W: Word>(word: W, (_, shift, length): Form) -> u8 {
    word.byte_at(shift) & ((1u32 << length) - 1) as u8
}

#[inline(always)]
fn class_of(exponent: u8, top: u8) -> u8 {
    top.saturating_sub(exponent).min(CLASSES as u8 - 1)
}

/// Those of the set bits. Most blocks have few, and a loop over just those would be mispredicted.
#[inline(always)]
fn positions(masks: &[u64]) -> Vec<u32> {
    let count = masks.iter().map(|mask| mask.count_ones() as usize).sum();
    let (mut found, mut at) = (vec![0; count + 4], 0);
    for (first, mut mask) in (0..).step_by(BLOCK).zip(masks.iter().copied()) {
        loop {
            let taken = mask.count_ones().min(4) as usize;
            for place in &mut found[at..at + 4] {
                (*place, mask) = (first + mask.trailing_zeros(), mask & mask.wrapping_sub(1));
            }
            at += taken;
            if mask == 0 {
                break;
            }
        }
    }
    found.truncate(count);
    found
}

#[inline(always)]
fn put_class(writer: &mut Writer, changes: &[(u64, i64)]) {
    let count = changes.len() as u64;
    writer.golomb(count, 0);
    let Some(mean) = changes.iter().map(|change| change.0).sum::<u64>().checked_div(count) else {
        return;
    };
    let rice_bits = |low: &u32| changes.iter().map(|c| (c.0 >> low) + u64::from(*low)).sum::<u64>();
    let most = mean.max(1).ilog2();
    let gap_bits = (most.saturating_sub(1)..=most).min_by_key(rice_bits).unwrap_or(0);
    let mut lengths = [0u64; 64];
    changes
        .iter()
        .for_each(|c| lengths[64 - (c.1.unsigned_abs() - 1).leading_zeros() as usize] += 1);
    let golomb_bits = |low: &u32| {
        let bits = |length: u32| u64::from(low + (2 * length.saturating_sub(*low)).max(1));
        (0..).zip(lengths).map(|(length, count)| count * bits(length)).sum::<u64>()
    };
    let longest = lengths.iter().rposition(|&count| count > 0).unwrap_or(0) as u32;
    let step_bits = (0..=longest).min_by_key(golomb_bits).unwrap_or(0);
    writer.put(gap_bits.into(), 5);
    writer.put(step_bits.into(), 6);
    for &(gap, step) in changes {
        writer.rice(gap, gap_bits);
        writer.put(u64::from(step < 0), 1);
        writer.golomb(step.unsigned_abs() - 1, step_bits);
    }
}

/// A class's changes, each as an ordinal and a step. There may be at most `room`.
#[inline(always)]
fn take_class<W: Word>(reader: &mut Reader, room: usize) -> Result<Vec<(u32, W)>> {
    let count = reader.golomb(0)?;
    if count == 0 {
        return Ok(vec![]);
    }
    ensure!(count <= room as u64, "a patch goes past the end of its page");
    let (gap_bits, step_bits) = (reader.take(5)? as u32, reader.take(6)? as u32);
    let (mut changes, mut next) = (Vec::with_capacity(count as usize), 0u32);
    for _ in 0..count {
        let ordinal = next.saturating_add(reader.rice(gap_bits)?.try_into().unwrap_or(u32::MAX));
        let down = reader.take(1)?.wrapping_neg();
        let size = reader.golomb(step_bits)?.wrapping_add(1);
        changes.push((ordinal, W::wrapping((size ^ down).wrapping_sub(down))));
        next = ordinal.saturating_add(1);
    }
    Ok(changes)
}

/// A patch, or none where it would not pay; how many have changed; and, if they were
/// listed, where.
pub type Encoded = (Option<Vec<u8>>, usize, Vec<u32>);

struct Encode<'a, W>(&'a mut [W], &'a mut [W], Form);

impl<W: Word> Work for Encode<'_, W> {
    type Output = Encoded;

    #[inline(always)]
    fn run(self, masks: impl Masks) -> Encoded {
        let Self(old, new, form) = self;
        let mut changed = Vec::with_capacity(old.len() / BLOCK + 1);
        let ((olds, old_rest), (news, new_rest)) =
            (old.as_chunks::<BLOCK>(), new.as_chunks::<BLOCK>());
        for (old, new) in olds.iter().zip(news) {
            prefetch(old.as_ptr().cast::<u8>().wrapping_add(AHEAD), size_of_val(old));
            changed.push(masks.equal(&std::array::from_fn(|i| (old[i] != new[i]).into()), 1));
        }
        let rest = old_rest.iter().zip(new_rest).rev();
        changed.push(rest.fold(0, |mask, (old, new)| mask << 1 | u64::from(old != new)));
        let count = changed.iter().map(|mask| mask.count_ones() as usize).sum();
        let sample = (0..old.len()).step_by(old.len() / SAMPLE + 1);
        let length =
            |i: usize| step(old[i], new[i]).unsigned_abs().checked_ilog2().map_or(0, |n| n + 4);
        // Coding a change takes about as long as sending two words over a slow link.
        let is_most = 2 * count > old.len();
        let is_long =
            || 8 * sample.clone().map(length).sum::<u32>() > 7 * W::BITS * sample.len() as u32;
        if count == 0 {
            return (Some(vec![]), 0, vec![]);
        } else if is_most || is_long() {
            old.copy_from_slice(new);
            return (None, count, vec![]);
        }

        let places = positions(&changed);
        let top = places.iter().map(|&i| exponent(old[i as usize], form)).max().unwrap_or(0);
        let class_of = |word| class_of(exponent(word, form), top);
        let mut by_class: [Vec<(u64, i64)>; CLASSES] = Default::default();
        let (mut tile, mut next, mut left) = (Tile::new(), [0; CLASSES], &places[..]);
        for (number, (old, new)) in old.chunks_mut(TILE).zip(new.chunks_mut(TILE)).enumerate() {
            tile.advance(masks, old, class_of);
            let here;
            (here, left) = left.split_at(left.partition_point(|&i| i as usize / TILE == number));
            for i in here.iter().map(|&i| i as usize % TILE) {
                let class = class_of(old[i]).into();
                let ordinal = tile.ordinal(class, i);
                by_class[class].push(((ordinal - next[class]).into(), step(old[i], new[i])));
                next[class] = ordinal + 1;
                std::mem::swap(&mut old[i], &mut new[i]);
            }
        }
        let mut writer = Writer::default();
        writer.put(top.into(), 8);
        for changes in by_class {
            put_class(&mut writer, &changes);
        }
        (Some(writer.finish()).filter(|patch| patch.len() < size_of_val(new)), count, places)
    }
}

struct Decode<'a, W>(&'a mut [W], &'a [u8], Form);

impl<W: Word> Work for Decode<'_, W> {
    type Output = Result<Vec<u32>>;

    #[inline(always)]
    fn run(self, masks: impl Masks) -> Self::Output {
        let Self(words, patch, form) = self;
        if patch.is_empty() {
            return Ok(vec![]);
        }
        let mut reader = Reader::new(patch);
        let (top, mut room) = (reader.take(8)? as u8, words.len());
        let mut by_class: [Vec<(u32, W)>; CLASSES] = Default::default();
        for changes in &mut by_class {
            *changes = take_class(&mut reader, room)?;
            room -= changes.len();
        }
        reader.finish()?;
        let (mut tile, mut changed) = (Tile::new(), vec![0u64; words.len().div_ceil(BLOCK)]);
        let mut left = by_class.each_ref().map(Vec::as_slice);
        for (words, changed) in words.chunks_mut(TILE).zip(changed.chunks_mut(TILE / BLOCK)) {
            tile.advance(masks, words, |word| class_of(exponent(word, form), top));
            for (class, left) in left.iter_mut().enumerate() {
                while let [(ordinal, step), rest @ ..] = *left
                    && let Some(i) = tile.position(masks, class, *ordinal)
                {
                    words[i] = W::wrapping(words[i].into().wrapping_add((*step).into()));
                    changed[i / BLOCK] |= 1 << (i % BLOCK);
                    *left = rest;
                }
            }
        }
        ensure!(left.iter().all(|left| left.is_empty()), "a patch goes past the end of its page");
        Ok(positions(&changed))
    }
}

macro_rules! by_size {
    ($form:expr, $bytes:expr, |$word:ident| $body:expr) => {{
        ensure!($form.1 < 64 && $form.2 <= 8, "an exponent has at most 8 bits, within its word");
        ensure!($bytes.len() <= MOST_WORDS * $form.0, "a page has over 2^24 words");
        macro_rules! with {
            ($type:ty) => {{
                type $word = $type;
                $body
            }};
        }
        match $form.0 {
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

/// Gives `old` the new words, and `new` the old ones at the positions that it lists.
pub fn encode(old: &mut [u8], new: &mut [u8], form: Form, vector_bits: usize) -> Result<Encoded> {
    ensure!(old.len() == new.len(), "the old and the new page differ in length");
    by_size!(form, old, |W| Ok(with_vectors(
        Encode::<W>(as_words(old)?, as_words(new)?, form),
        vector_bits
    )))
}

/// Returns the positions that it has changed, in order. After an error the words mean nothing.
pub fn decode(words: &mut [u8], patch: &[u8], form: Form, vector_bits: usize) -> Result<Vec<u32>> {
    by_size!(form, words, |W| with_vectors(Decode::<W>(as_words(words)?, patch, form), vector_bits))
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
        for form in [(1, 3, 4), (2, 7, 8), (2, 0, 0), (4, 23, 8), (8, 52, 8)].repeat(40) {
            let old: Vec<u64> = (0..500).map(|_| rng.u64(..)).collect();
            let (len, mut new) = (form.0 * rng.usize(..4000 / form.0), old.clone());
            (0..rng.usize(..60))
                .for_each(|_| new[rng.usize(..500)] ^= rng.u64(..) >> rng.u32(..64));
            let patches = [0, 256, 512].map(|bits| {
                let (mut base, mut theirs, mut spent) = (old.clone(), old.clone(), new.clone());
                let patch =
                    encode(bytes(&mut base, len), bytes(&mut spent, len), form, bits).unwrap();
                assert_eq!(bytes(&mut base, len), bytes(&mut new, len));
                if let (Some(patch), _, places) = &patch {
                    let changed = decode(bytes(&mut theirs, len), patch, form, bits).unwrap();
                    assert_eq!((&changed, theirs), (places, base));
                }
                patch
            });
            assert!(patches.iter().all(|patch| *patch == patches[0]));
        }
    }
}
