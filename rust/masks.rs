//! Compiles a piece of work once for each instruction set, and runs the best that the processor
//! has.
//!
//! The work is handed a `Masks`, with the two operations that the compiler does not vectorise by
//! itself. Its ordinary loops are vectorised for the same instructions, since it is inlined.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

/// The bytes that one mask describes.
pub const BLOCK: usize = 64;

/// Operations on bit masks. Having a value of such a type shows that its instructions are there.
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

/// The portable operations.
#[derive(Clone, Copy)]
pub struct Plain;

impl Masks for Plain {}

/// The operations with AVX2, for 256 bits, or with AVX-512.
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
            let halves = block.as_ptr().cast::<__m256i>();
            let wanted = _mm256_set1_epi8(wanted as i8);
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

/// Runs `work` with the widest vectors that the processor has. Tests lower `max_bits` to try each.
pub fn with_vectors<W: Work>(work: W, max_bits: usize) -> W::Output {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("popcnt") {
        #[target_feature(enable = "avx512bw,bmi2,popcnt")]
        fn with_avx512<W: Work>(work: W) -> W::Output {
            work.run(Vectors::<512>)
        }
        #[target_feature(enable = "avx2,bmi2,popcnt")]
        fn with_avx2<W: Work>(work: W) -> W::Output {
            work.run(Vectors::<256>)
        }
        // SAFETY: each is called only where its instructions were found.
        unsafe {
            if max_bits >= 512 && is_x86_feature_detected!("avx512bw") {
                return with_avx512(work);
            } else if max_bits >= 256 && is_x86_feature_detected!("avx2") {
                return with_avx2(work);
            }
        }
    }
    let _ = max_bits;
    work.run(Plain)
}
