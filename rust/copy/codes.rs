//! Quantises packed bfloat16 values to FP8 codes on x86-64, a vector of codes at a time.
//!
//! Both functions compute `E4m3::narrow(value * factor)`, by that function's arithmetic. They write
//! past the cache, and beat the compiler's loop by a fifth or more. Each returns how many of the
//! `len` values it did, and leaves the rest to that loop.
//!
//! A 32-bit lane holds two bfloat16 values. The even and the odd one are widened and rounded apart,
//! and then joined again. Their signs take a way of their own, and are put back last.

use std::arch::x86_64::*;

use crate::copy::e4m3::{MIN_NORMAL, SUM_BIAS};

/// # Safety
/// Both sides must have `len` elements.
#[inline]
#[target_feature(enable = "avx2")]
pub unsafe fn avx2([src, dst]: [*mut u8; 2], len: usize, factor: f32) -> usize {
    let splat = |bits: u32| _mm256_set1_epi32(bits as i32);
    let as_floats = _mm256_castsi256_ps;
    let biased_codes = |magnitudes| {
        let magnitudes = _mm256_mul_ps(as_floats(magnitudes), _mm256_set1_ps(factor));
        let magnitudes = _mm256_min_ps(magnitudes, _mm256_set1_ps(448.0));
        let power = _mm256_and_si256(_mm256_castps_si256(magnitudes), splat(0x7f80_0000));
        let power = _mm256_add_epi32(_mm256_max_epu32(power, splat(MIN_NORMAL)), splat(20 << 23));
        let sum = _mm256_castps_si256(_mm256_add_ps(magnitudes, as_floats(power)));
        _mm256_add_epi32(sum, _mm256_srli_epi32::<20>(sum))
    };
    let unsigned_codes = |pairs| {
        let even = biased_codes(_mm256_slli_epi32::<16>(_mm256_and_si256(pairs, splat(0x7fff))));
        let odd = biased_codes(_mm256_and_si256(pairs, splat(0x7fff_0000)));
        let both = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
        _mm256_sub_epi16(both, _mm256_set1_epi16(SUM_BIAS as i16))
    };
    for index in (0..len / 32).map(|vector| 32 * vector) {
        // SAFETY: the run has 32 more elements on each side.
        unsafe {
            let [first, second] =
                [0, 32].map(|skip| _mm256_loadu_si256(src.add(2 * index + skip).cast()));
            let signs = _mm256_and_si256(_mm256_packs_epi16(first, second), splat(0x8080_8080));
            let codes = _mm256_or_si256(
                _mm256_packus_epi16(unsigned_codes(first), unsigned_codes(second)),
                signs,
            );
            let target = dst.add(index).cast::<__m256i>();
            // Packing interleaves its inputs' 128-bit lanes, which this puts in order again.
            let codes = _mm256_permute4x64_epi64::<0xd8>(codes);
            if target.is_aligned() {
                _mm256_stream_si256(target, codes)
            } else {
                _mm256_storeu_si256(target, codes)
            }
        }
    }
    len / 32 * 32
}

/// # Safety
/// As for `avx2`.
#[inline]
#[target_feature(enable = "avx512bw")]
pub unsafe fn avx512([src, dst]: [*mut u8; 2], len: usize, factor: f32) -> usize {
    let splat = |bits: u32| _mm512_set1_epi32(bits as i32);
    let as_floats = _mm512_castsi512_ps;
    let biased_codes = |magnitudes| {
        let magnitudes = _mm512_mul_ps(as_floats(magnitudes), _mm512_set1_ps(factor));
        let magnitudes = _mm512_min_ps(magnitudes, _mm512_set1_ps(448.0));
        let power = _mm512_and_si512(_mm512_castps_si512(magnitudes), splat(0x7f80_0000));
        let power = _mm512_add_epi32(_mm512_max_epu32(power, splat(MIN_NORMAL)), splat(20 << 23));
        let sum = _mm512_castps_si512(_mm512_add_ps(magnitudes, as_floats(power)));
        _mm512_add_epi32(sum, _mm512_srli_epi32::<20>(sum))
    };
    let unsigned_codes = |pairs| {
        let unsigned = _mm512_and_si512(pairs, splat(0x7fff_7fff));
        let even = biased_codes(_mm512_slli_epi32::<16>(unsigned));
        let odd = biased_codes(_mm512_and_si512(pairs, splat(0x7fff_0000)));
        let both = _mm512_mask_blend_epi16(0xaaaa_aaaa, even, _mm512_slli_epi32::<16>(odd));
        _mm512_sub_epi16(both, _mm512_set1_epi16(SUM_BIAS as i16))
    };
    for index in (0..len / 64).map(|vector| 64 * vector) {
        // SAFETY: the run has 64 more elements on each side.
        unsafe {
            let [first, second] =
                [0, 64].map(|skip| _mm512_loadu_si512(src.add(2 * index + skip).cast()));
            let signs = _mm512_and_si512(_mm512_packs_epi16(first, second), splat(0x8080_8080));
            let codes = _mm512_or_si512(
                _mm512_packus_epi16(unsigned_codes(first), unsigned_codes(second)),
                signs,
            );
            let codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), codes);
            match dst.add(index).cast::<__m512i>() {
                target if target.is_aligned() => _mm512_stream_si512(target, codes),
                target => _mm512_storeu_si512(target, codes),
            }
        }
    }
    len / 64 * 64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::convert::{Bf16, Float};
    use crate::copy::e4m3::E4m3;

    #[test]
    fn every_finite_value_gets_the_plain_loops_code() {
        type Quantize = unsafe fn([*mut u8; 2], usize, f32) -> usize;
        let ways: [(bool, Quantize); 2] = [
            (is_x86_feature_detected!("avx2"), avx2),
            (is_x86_feature_detected!("avx512bw"), avx512),
        ];
        let mut values: Vec<u16> = (0..=u16::MAX).filter(|x| x & 0x7f80 != 0x7f80).collect();
        for (_, quantize) in ways.into_iter().filter(|way| way.0) {
            for factor in [1.0, 0.37, 1e-30, 4.48e14] {
                let mut codes = vec![0u8; values.len()];
                let sides = [values.as_mut_ptr().cast(), codes.as_mut_ptr()];
                // SAFETY: the vectors are equally long, and the instructions were found.
                assert_eq!(unsafe { quantize(sides, codes.len(), factor) }, codes.len());
                let wanted = values.iter().map(|&x| E4m3::narrow(Bf16::widen(x) * factor));
                assert!(wanted.eq(codes));
            }
        }
    }
}
