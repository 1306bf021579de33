//! Transposes a tile at a time, so that both sides are read and written in whole cache lines.
//!
//! A *tile* is a small part of the source, which is turned into a buffer on the stack, one
//! *square* of 16 bytes a side at a time. Each of the source's columns is then contiguous there,
//! and the caller copies or converts it as an ordinary run. `N` is the bytes of an item.

use crate::copy::engine::prefetch;
use crate::copy::run::Run;

/// What a tile reads of each source row.
const TILE_ROW_BYTES: usize = 128;
const TILE_ROWS: usize = 256;
/// The bytes of a vector register, which holds one row of a square.
const WORD: usize = 16;

/// A matrix whose source has `rows` of `columns` items, and whose destination has them as columns.
#[derive(Clone, Copy)]
pub struct Transposed {
    pub src: *mut u8,
    pub dst: *mut u8,
    pub rows: usize,
    pub columns: usize,
    /// The bytes from one row to the next, on each side.
    pub pitches: [usize; 2],
    /// The bytes of an item on each side.
    pub item_bytes: [usize; 2],
}

/// Transposes a square of one word a side into a tile.
///
/// Each round of interleaving moves one bit of an item's index from its row to its column.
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
                let upper = before[i];
                let lower = before[i + side / 2];
                [words[2 * i], words[2 * i + 1]] = match N {
                    1 => [_mm_unpacklo_epi8(upper, lower), _mm_unpackhi_epi8(upper, lower)],
                    2 => [_mm_unpacklo_epi16(upper, lower), _mm_unpackhi_epi16(upper, lower)],
                    4 => [_mm_unpacklo_epi32(upper, lower), _mm_unpackhi_epi32(upper, lower)],
                    _ => [_mm_unpacklo_epi64(upper, lower), _mm_unpackhi_epi64(upper, lower)],
                };
            }
        }
        (0..side).for_each(|i| _mm_storeu_si128(dst.add(i * TILE_ROWS * N).cast(), words[i]));
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: as above.
    unsafe {
        items::<N>(src, pitch, dst, [side, side])
    }
}

/// Transposes any [rows, columns] into a tile, an item at a time. This is for ragged edges.
#[inline(always)]
unsafe fn items<const N: usize>(src: *const u8, pitch: usize, dst: *mut u8, shape: [usize; 2]) {
    for (row, column) in
        (0..shape[0]).flat_map(|row| (0..shape[1]).map(move |column| (row, column)))
    {
        // SAFETY: the caller gives that shape on each side.
        unsafe {
            let item = src.add(row * pitch + column * N).cast::<[u8; N]>().read();
            dst.add((column * TILE_ROWS + row) * N).cast::<[u8; N]>().write(item);
        }
    }
}

unsafe fn tiles<const N: usize>(matrix: Transposed, write: impl Fn(TileRuns)) {
    let Transposed { src, dst, pitches: [pitch, dst_pitch], .. } = matrix;
    let side = WORD / N;
    let mut tile = std::mem::MaybeUninit::<[u128; TILE_ROW_BYTES * TILE_ROWS / WORD]>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();
    for top in (0..matrix.rows).step_by(TILE_ROWS) {
        let height = TILE_ROWS.min(matrix.rows - top);
        for left in (0..matrix.columns).step_by(TILE_ROW_BYTES / N) {
            let width = (TILE_ROW_BYTES / N).min(matrix.columns - left);
            // SAFETY: the tile lies in the matrix, and only what was put in it is read.
            unsafe {
                for row in (0..height).step_by(side) {
                    let row_start = src.add((top + row) * pitch + left * N);
                    // These rows' part of the next tile.
                    for below in 0..side {
                        prefetch(
                            row_start.wrapping_add(below * pitch + TILE_ROW_BYTES),
                            TILE_ROW_BYTES,
                        );
                    }
                    for column in (0..width).step_by(side) {
                        let from = row_start.add(column * N);
                        let to = tile.add((column * TILE_ROWS + row) * N);
                        match [side.min(height - row), side.min(width - column)] {
                            shape if shape == [side; 2] => square::<N>(from, pitch, to),
                            shape => items::<N>(from, pitch, to, shape),
                        }
                    }
                }
                let dst = dst.add(left * dst_pitch + top * matrix.item_bytes[1]);
                write((Run { src: tile, dst, len: height }, width, [TILE_ROWS * N, dst_pitch]));
            }
        }
    }
}

/// A tile's runs: the first, whose length counts items; how many there are; and their pitches.
pub type TileRuns = (Run, usize, [usize; 2]);

/// Calls `write` with the runs of each tile, whose sources it has made contiguous.
///
/// # Safety
/// The source must lie in live memory, and have items of 1, 2, 4 or 8 bytes.
pub unsafe fn transpose(matrix: Transposed, write: impl Fn(TileRuns)) {
    // SAFETY: the caller's promise.
    unsafe {
        match matrix.item_bytes[0] {
            1 => tiles::<1>(matrix, write),
            2 => tiles::<2>(matrix, write),
            4 => tiles::<4>(matrix, write),
            _ => tiles::<8>(matrix, write),
        }
    }
}
