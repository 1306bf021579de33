//! `E4m3::narrow` of packed bfloat16 values times a factor, on x86-64, a vector of codes at a time.
//!
//! Each function returns how many of the `len` values it did. They write past the cache, and beat
//! the compiler's loop by a fifth or more.

use std::arch::x86_64::*;

use crate::copy::e4m3::{BIAS, SMALLEST};

/// # Safety
/// Both sides must have `len` elements.
#[inline]
#[target_feature(enable = "avx2")]
pub unsafe fn avx2([src, dst]: [*mut u8; 2], len: usize, factor: f32) -> usize {
    let all = |bits: u32| _mm256_set1_epi32(bits as i32);
    let float = _mm256_castsi256_ps;
    let low_byte = |size| {
        let size = _mm256_mul_ps(float(size), _mm256_set1_ps(factor));
        let size = _mm256_min_ps(size, _mm256_set1_ps(448.0));
        let power = _mm256_and_si256(_mm256_castps_si256(size), all(0x7f80_0000));
        let power = _mm256_add_epi32(_mm256_max_epu32(power, all(SMALLEST)), all(20 << 23));
        let sum = _mm256_castps_si256(_mm256_add_ps(size, float(power)));
        _mm256_add_epi32(sum, _mm256_srli_epi32::<20>(sum))
    };
    let sixteen = |pairs| {
        let even = low_byte(_mm256_slli_epi32::<16>(_mm256_and_si256(pairs, all(0x7fff))));
        let odd = low_byte(_mm256_and_si256(pairs, all(0x7fff_0000)));
        let both = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
        _mm256_sub_epi16(both, _mm256_set1_epi16(BIAS as i16))
    };
    for at in (0..len / 32).map(|i| 32 * i) {
        // SAFETY: the run has 32 more elements on each side.
        unsafe {
            let [a, b] = [0, 32].map(|skip| _mm256_loadu_si256(src.add(2 * at + skip).cast()));
            let signs = _mm256_and_si256(_mm256_packs_epi16(a, b), all(0x8080_8080));
            let codes = _mm256_or_si256(_mm256_packus_epi16(sixteen(a), sixteen(b)), signs);
            let (to, codes) =
                (dst.add(at).cast::<__m256i>(), _mm256_permute4x64_epi64::<0xd8>(codes));
            if to.is_aligned() {
                _mm256_stream_si256(to, codes)
            } else {
                _mm256_storeu_si256(to, codes)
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
    let all = |bits: u32| _mm512_set1_epi32(bits as i32);
    let float = _mm512_castsi512_ps;
    let low_byte = |size| {
        let size = _mm512_mul_ps(float(size), _mm512_set1_ps(factor));
        let size = _mm512_min_ps(size, _mm512_set1_ps(448.0));
        let power = _mm512_and_si512(_mm512_castps_si512(size), all(0x7f80_0000));
        let power = _mm512_add_epi32(_mm512_max_epu32(power, all(SMALLEST)), all(20 << 23));
        let sum = _mm512_castps_si512(_mm512_add_ps(size, float(power)));
        _mm512_add_epi32(sum, _mm512_srli_epi32::<20>(sum))
    };
    let half = |pairs| {
        let sizes = _mm512_and_si512(pairs, all(0x7fff_7fff));
        let even = low_byte(_mm512_slli_epi32::<16>(sizes));
        let odd = low_byte(_mm512_and_si512(pairs, all(0x7fff_0000)));
        let both = _mm512_mask_blend_epi16(0xaaaa_aaaa, even, _mm512_slli_epi32::<16>(odd));
        _mm512_sub_epi16(both, _mm512_set1_epi16(BIAS as i16))
    };
    for at in (0..len / 64).map(|i| 64 * i) {
        // SAFETY: the run has 64 more elements on each side.
        unsafe {
            let [a, b] = [0, 64].map(|skip| _mm512_loadu_si512(src.add(2 * at + skip).cast()));
            let signs = _mm512_and_si512(_mm512_packs_epi16(a, b), all(0x8080_8080));
            let codes = _mm512_or_si512(_mm512_packus_epi16(half(a), half(b)), signs);
            let codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), codes);
            match dst.add(at).cast::<__m512i>() {
                to if to.is_aligned() => _mm512_stream_si512(to, codes),
                to => _mm512_storeu_si512(to, codes),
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
