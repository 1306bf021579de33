//! Transposes a tile at a time, so that both sides are read and written in whole cache lines.

use crate::copy::engine::prefetch;
use crate::copy::run::Run;

/// What a tile reads of each source row, and how many rows it has.
const WIDE_BYTES: usize = 128;
const TALL: usize = 256;
const WORD: usize = 16;

/// A matrix whose source has `rows` of `columns` items, and whose destination has them as columns.
#[derive(Clone, Copy)]
pub struct Transposed {
    pub src: *mut u8,
    pub dst: *mut u8,
    pub rows: usize,
    pub columns: usize,
    /// From one row to the next, on each side.
    pub pitches: [usize; 2],
    /// The bytes of an item on each side.
    pub items: [usize; 2],
}

/// A square of one word a side. Each round of interleaving moves one bit from row to column.
#[inline(always)]
unsafe fn square<const N: usize>(src: *const u8, pitch: usize, dst: *mut u8) {
    let side = WORD / N;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller gives `side` rows of a word on each side, and every x86-64 has SSE2.
    unsafe {
        use std::arch::x86_64::*;
        let mut words = [_mm_setzero_si128(); WORD];
        (0..side).for_each(|i| words[i] = _mm_loadu_si128(src.add(i * pitch).cast()));
        for _ in 0..side.ilog2() {
            let before = words;
            for i in 0..side / 2 {
                let (a, b) = (before[i], before[i + side / 2]);
                [words[2 * i], words[2 * i + 1]] = match N {
                    1 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
                    2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
                    4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
                    _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
                };
            }
        }
        (0..side).for_each(|i| _mm_storeu_si128(dst.add(i * TALL * N).cast(), words[i]));
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: as above.
    unsafe {
        items::<N>(src, pitch, dst, [side, side])
    }
}

#[inline(always)]
unsafe fn items<const N: usize>(src: *const u8, pitch: usize, dst: *mut u8, shape: [usize; 2]) {
    for (row, column) in (0..shape[0]).flat_map(|row| (0..shape[1]).map(move |at| (row, at))) {
        // SAFETY: the caller gives that shape on each side.
        unsafe {
            let item = src.add(row * pitch + column * N).cast::<[u8; N]>().read();
            dst.add((column * TALL + row) * N).cast::<[u8; N]>().write(item);
        }
    }
}

unsafe fn tiles<const N: usize>(matrix: Transposed, write: impl Fn(Lines)) {
    let (Transposed { src, dst, pitches: [pitch, leap], .. }, side) = (matrix, WORD / N);
    let mut tile = std::mem::MaybeUninit::<[u128; WIDE_BYTES * TALL / WORD]>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();
    for top in (0..matrix.rows).step_by(TALL) {
        let tall = TALL.min(matrix.rows - top);
        for left in (0..matrix.columns).step_by(WIDE_BYTES / N) {
            let wide = (WIDE_BYTES / N).min(matrix.columns - left);
            // SAFETY: the tile lies in the matrix, and only what was put in it is read.
            unsafe {
                for row in (0..tall).step_by(side) {
                    let from = src.add((top + row) * pitch + left * N);
                    for below in 0..side {
                        prefetch(from.wrapping_add(below * pitch + WIDE_BYTES), WIDE_BYTES);
                    }
                    for column in (0..wide).step_by(side) {
                        let (from, to) =
                            (from.add(column * N), tile.add((column * TALL + row) * N));
                        match [side.min(tall - row), side.min(wide - column)] {
                            shape if shape == [side; 2] => square::<N>(from, pitch, to),
                            shape => items::<N>(from, pitch, to, shape),
                        }
                    }
                }
                let dst = dst.add(left * leap + top * matrix.items[1]);
                write((Run { src: tile, dst, len: tall }, wide, [TALL * N, leap]));
            }
        }
    }
}

/// The first of some runs, whose length counts items; how many there are; and their pitches.
pub type Lines = (Run, usize, [usize; 2]);

/// Calls `write` with the lines of each tile, whose sources it has made contiguous.
///
/// # Safety
/// The source must lie in live memory, and have items of 1, 2, 4 or 8 bytes.
pub unsafe fn transpose(matrix: Transposed, write: impl Fn(Lines)) {
    // SAFETY: the caller's promise.
    unsafe {
        match matrix.items[0] {
            1 => tiles::<1>(matrix, write),
            2 => tiles::<2>(matrix, write),
            4 => tiles::<4>(matrix, write),
            _ => tiles::<8>(matrix, write),
        }
    }
}
