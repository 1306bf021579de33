//! The engine's inner loop on x86-64: a cache line at a time, with a prefetch for each line.
//!
//! A run is copied as a ragged head, whole lines that are aligned in the destination, and a ragged
//! tail. Prefetching stays a fixed distance ahead. Near the end of one run it moves on to the start
//! of a later one, which the hardware could not have guessed.

use std::arch::x86_64::*;

use crate::copy::run::{LINE, PREFETCH_BYTES, Run};

/// The moves that differ between instruction sets.
trait Moves {
    /// How far prefetching runs ahead within a long run.
    const LEAD_BYTES: usize;
    /// Copies a line to a destination that is aligned to one.
    unsafe fn line<const STREAM: bool>(src: *const u8, dst: *mut u8);
    /// Copies less than a line.
    unsafe fn partial_line(src: *const u8, dst: *mut u8, len: usize);
}

struct Avx2;

impl Moves for Avx2 {
    // Measured on AMD's Zen 3, where a longer lead only slows the copy.
    const LEAD_BYTES: usize = 1024;

    #[inline(always)]
    unsafe fn line<const STREAM: bool>(src: *const u8, dst: *mut u8) {
        for offset in [0, 32] {
            // SAFETY: the caller gives a whole line on each side.
            unsafe {
                let half = _mm256_loadu_si256(src.add(offset).cast());
                let target = dst.add(offset).cast();
                if STREAM {
                    _mm256_stream_si256(target, half)
                } else {
                    _mm256_store_si256(target, half)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn partial_line(src: *const u8, dst: *mut u8, len: usize) {
        // SAFETY: the caller gives `len` bytes on each side.
        unsafe { std::ptr::copy(src, dst, len) }
    }
}

struct Avx512;

impl Moves for Avx512 {
    const LEAD_BYTES: usize = PREFETCH_BYTES;

    #[inline(always)]
    unsafe fn line<const STREAM: bool>(src: *const u8, dst: *mut u8) {
        // SAFETY: the caller gives a whole line on each side.
        unsafe {
            let line = _mm512_loadu_si512(src.cast());
            let target = dst.cast();
            if STREAM {
                _mm512_stream_si512(target, line)
            } else {
                _mm512_store_si512(target, line)
            }
        }
    }

    #[inline(always)]
    unsafe fn partial_line(src: *const u8, dst: *mut u8, len: usize) {
        let mask = (1 << len) - 1;
        // SAFETY: the mask keeps both accesses within the caller's `len` bytes.
        unsafe {
            _mm512_mask_storeu_epi8(dst.cast(), mask, _mm512_maskz_loadu_epi8(mask, src.cast()))
        }
    }
}

#[inline(always)]
fn prefetch(base: *mut u8, offset: usize) {
    // SAFETY: a prefetch is a hint, and never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(base.wrapping_add(offset).cast()) }
}

/// Copies `run`, while prefetching its own rest and then the start of `later`.
#[inline(always)]
unsafe fn copy_run<M: Moves, const STREAM: bool>(run: Run, later: Run) {
    let fetch = |ahead: Run, offset: usize| {
        prefetch(ahead.src, offset);
        if !STREAM {
            prefetch(ahead.dst, offset);
        }
    };
    // Ragged ends go through the cache even when streaming.
    let last = later.len.saturating_sub(1);
    if !STREAM || !(later.dst.addr() | later.len).is_multiple_of(LINE) {
        prefetch(later.dst, 0);
        prefetch(later.dst, last);
    }
    prefetch(later.src, last);

    // How much of `later` to prefetch, and how much has been.
    let wanted = last.min(M::LEAD_BYTES);
    let mut fetched = 0;
    let mut offset = run.len.min(run.dst.addr().wrapping_neg() % LINE);
    // SAFETY: every access lies within the run, and `offset` aligns the destination.
    unsafe {
        M::partial_line(run.src, run.dst, offset);
        while offset + M::LEAD_BYTES < run.len {
            fetch(run, offset + M::LEAD_BYTES);
            M::line::<STREAM>(run.src.add(offset), run.dst.add(offset));
            offset += LINE;
        }
        while offset + LINE <= run.len {
            fetch(later, fetched.min(wanted));
            M::line::<STREAM>(run.src.add(offset), run.dst.add(offset));
            offset += LINE;
            fetched += LINE;
        }
        M::partial_line(run.src.add(offset), run.dst.add(offset), run.len - offset);
    }
    // A short run has had too few lines to prefetch all that is wanted.
    while fetched < wanted {
        fetch(later, fetched);
        fetched += LINE;
    }
}

/// Copies the first run of each pair. The second is a later one, to prefetch.
#[inline(always)]
unsafe fn copy<M: Moves>(pairs: impl Iterator<Item = (Run, Run)>, stream: bool) {
    // SAFETY: the caller's promise. The fence orders the streamed stores before all that follows.
    unsafe {
        if stream {
            for (run, later) in pairs {
                copy_run::<M, true>(run, later);
            }
            _mm_sfence();
        } else {
            for (run, later) in pairs {
                copy_run::<M, false>(run, later);
            }
        }
    }
}

#[target_feature(enable = "avx2")]
pub unsafe fn copy_avx2(pairs: impl Iterator<Item = (Run, Run)>, stream: bool) {
    // SAFETY: as for `engine::copy`.
    unsafe { copy::<Avx2>(pairs, stream) }
}

#[target_feature(enable = "avx512bw")]
pub unsafe fn copy_avx512(pairs: impl Iterator<Item = (Run, Run)>, stream: bool) {
    // SAFETY: as for `engine::copy`.
    unsafe { copy::<Avx512>(pairs, stream) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instruction_set_copies_just_the_run_at_every_alignment() {
        let mut src: Vec<u8> = (0..4000).map(|i| (i % 250 + 1) as u8).collect();
        let sets = [is_x86_feature_detected!("avx2"), is_x86_feature_detected!("avx512bw")];
        for (set, stream) in (0..2).filter(|&set| sets[set]).flat_map(|s| [(s, false), (s, true)]) {
            for (skew, len) in (0..64).flat_map(|s| [0, 1, 63, 64, 130, 3900].map(|len| (s, len))) {
                let (mut dst, mut expected) = (vec![0; 4000], vec![0; 4000]);
                expected[skew..][..len].copy_from_slice(&src[3..][..len]);
                let run = Run { src: src[3..].as_mut_ptr(), dst: dst[skew..].as_mut_ptr(), len };
                // SAFETY: the run lies inside both vectors, and the feature was detected.
                unsafe { [copy_avx2, copy_avx512][set](std::iter::once((run, run)), stream) };
                assert!(dst == expected);
            }
        }
    }
}
