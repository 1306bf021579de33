//! Runs work with the widest vectors there are, and gives it bit masks of blocks of 64 bytes.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

pub const BLOCK: usize = 64;

/// A value of such a type shows that the processor has its instructions.
pub trait Masks: Copy {
    /// A bit for each byte that is `wanted`.
    #[inline(always)]
    fn equal(self, block: &[u8; BLOCK], wanted: u8) -> u64 {
        block.iter().rev().fold(0, |mask, &byte| mask << 1 | u64::from(byte == wanted))
    }

    /// The position of the set bit that has `before` others below it.
    #[inline(always)]
    fn select(self, mask: u64, before: u32) -> u32 {
        (0..before).fold(mask, |mask, _| mask & (mask - 1)).trailing_zeros()
    }
}

/// Work that is compiled once for each set of instructions. `run` must be inlined.
pub trait Work {
    type Output;
    fn run(self, masks: impl Masks) -> Self::Output;
}

#[derive(Clone, Copy)]
pub struct Plain;

impl Masks for Plain {}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Vectors<const BITS: usize>;

#[cfg(target_arch = "x86_64")]
impl<const BITS: usize> Masks for Vectors<BITS> {
    #[inline(always)]
    fn equal(self, block: &[u8; BLOCK], wanted: u8) -> u64 {
        // SAFETY: only `with_vectors` makes this type, and the block has the bytes that are read.
        unsafe {
            if BITS == 512 {
                let bytes = _mm512_loadu_si512(block.as_ptr().cast());
                return _mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8(wanted as i8));
            }
            let (halves, wanted) =
                (block.as_ptr().cast::<__m256i>(), _mm256_set1_epi8(wanted as i8));
            let low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(halves.read_unaligned(), wanted));
            let high = _mm256_cmpeq_epi8(halves.add(1).read_unaligned(), wanted);
            u64::from(low as u32) | (_mm256_movemask_epi8(high) as u64) << 32
        }
    }

    #[inline(always)]
    fn select(self, mask: u64, before: u32) -> u32 {
        // SAFETY: as above.
        unsafe { _pdep_u64(1 << before, mask) }.trailing_zeros()
    }
}

/// With the widest vectors that the processor has, up to `most_bits`.
pub fn with_vectors<W: Work>(work: W, most_bits: usize) -> W::Output {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("popcnt") {
        #[target_feature(enable = "avx512bw,bmi2,popcnt")]
        fn wider<W: Work>(work: W) -> W::Output {
            work.run(Vectors::<512>)
        }
        #[target_feature(enable = "avx2,bmi2,popcnt")]
        fn wide<W: Work>(work: W) -> W::Output {
            work.run(Vectors::<256>)
        }
        // SAFETY: each is called only where its instructions were found.
        unsafe {
            if most_bits >= 512 && is_x86_feature_detected!("avx512bw") {
                return wider(work);
            } else if most_bits >= 256 && is_x86_feature_detected!("avx2") {
                return wide(work);
            }
        }
    }
    let _ = most_bits;
    work.run(Plain)
}
