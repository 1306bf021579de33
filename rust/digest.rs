//! The checksum of `verify`: each word times an odd key for its position, summed.
//!
//! A sum is the same however the words are divided among calls or a GPU's threads, and a change
//! to any one word changes it. `csrc/convert.cuh` has the same keys.

use crate::copy::engine::{Buffer, map_in_threads};
use crate::error::{Error, Result, ensure};
use crate::masks::{Masks, Work, with_vectors};

/// A hash of the position. It is odd, so that no change to a word can vanish in the product.
#[inline(always)]
fn key(position: u32) -> u64 {
    let spread = position.wrapping_add(1).wrapping_mul(0x9e37_79b1);
    u64::from((spread ^ (spread >> 15)).wrapping_mul(0x85eb_ca6b) | 1)
}

/// The work of `digest`, for words of `N` bytes.
struct Sum<'a, const N: usize> {
    bytes: &'a [u8],
    first_position: u32,
}

impl<const N: usize> Work for Sum<'_, N> {
    type Output = u64;

    #[inline(always)]
    fn run(self, _: impl Masks) -> u64 {
        let mut position = self.first_position;
        let mut sum = 0u64;
        for word in self.bytes.as_chunks::<N>().0 {
            let mut value = [0; 4];
            value[..N].copy_from_slice(word);
            sum = sum.wrapping_add(u64::from(u32::from_le_bytes(value)) * key(position));
            position = position.wrapping_add(1);
        }
        sum
    }
}

/// The digest of words of `unit` bytes, the first of which is at position `first`.
pub fn digest(bytes: &[u8], unit: usize, first: u64) -> Result<u64> {
    // Positions wrap round at 2^32.
    let first_position = first as u32;
    match unit {
        1 => Ok(with_vectors(Sum::<1> { bytes, first_position }, usize::MAX)),
        2 => Ok(with_vectors(Sum::<2> { bytes, first_position }, usize::MAX)),
        4 => Ok(with_vectors(Sum::<4> { bytes, first_position }, usize::MAX)),
        _ => Err(Error(format!("a word has 1, 2 or 4 bytes, not {unit}"))),
    }
}

/// The digest of each span, as (its buffer, its first byte, its size, its position in bytes).
///
/// Any bytes after a span's last whole word count as words of one byte.
pub fn digests(
    buffers: &[Buffer],
    spans: &[[usize; 4]],
    unit: usize,
    threads: usize,
) -> Result<Vec<u64>> {
    ensure!(unit > 0, "a word must have bytes");
    let within_buffer = |&[buffer, begin, len, _]: &[usize; 4]| {
        buffers.get(buffer).is_some_and(|buffer| begin.saturating_add(len) <= buffer.len())
    };
    ensure!(spans.iter().all(within_buffer), "a span lies beyond its buffer");
    let total_bytes = spans.iter().map(|span| span[2]).sum();
    let sums = map_in_threads(spans.len(), total_bytes, threads, |index| {
        let [buffer, begin, len, position] = spans[index];
        if len == 0 {
            return Ok(0);
        }
        // SAFETY: the span lies within its buffer.
        let span = unsafe { std::slice::from_raw_parts(buffers[buffer].at(begin), len) };
        let (words, tail) = span.split_at(len / unit * unit);
        let of_words = digest(words, unit, (position / unit) as u64)?;
        Ok(of_words.wrapping_add(digest(tail, 1, position.wrapping_add(words.len()) as u64)?))
    });
    sums.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_add_up_and_any_flip_or_swap_shows() {
        let bytes: Vec<u8> = (1..=200).collect();
        let of = |bytes: &[u8], first| digest(bytes, 2, first).unwrap();
        let whole = of(&bytes, 0);
        assert_eq!(of(&bytes[..50], 0).wrapping_add(of(&bytes[50..], 25)), whole);
        for at in 0..bytes.len() {
            let (mut flipped, mut swapped) = (bytes.clone(), bytes.clone());
            flipped[at] ^= 0x80;
            swapped.swap(at, (at + 2) % 200);
            assert!(of(&flipped, 0) != whole && of(&swapped, 0) != whole);
        }
    }
}
