//! A copy that adds a product of two thin matrices on the way, as merging a LoRA does.
//!
//! Each value is summed as an `f32` and rounded once, so no wide copy of a weight is ever made.
//! A *tile* is the few rows and columns whose sums fit in registers.

use std::ops::Range;

use crate::copy::convert::{Bf16, F16, F32, Float};
use crate::copy::engine::{Buffer, in_shares, prefetch};
use crate::error::{Error, Result, ensure};

const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 16;

/// One row of a tile.
type Strip = [f32; TILE_COLUMNS];

/// `new = old + left @ right`, for each of a stack of matrices. All four are contiguous.
pub struct Update<'a> {
    pub old: Buffer,
    pub new: Buffer,
    pub left: &'a [f32],
    pub right: &'a [f32],
    /// The number of matrices, their rows, their columns, and the columns of `left`.
    pub sizes: [usize; 4],
}

impl Update<'_> {
    fn check(&self, unit_bytes: usize) -> Result<()> {
        let [stack, rows, columns, rank] = self.sizes;
        let product = |factors: &[usize]| factors.iter().try_fold(1usize, |n, &f| n.checked_mul(f));
        let bytes = product(&[stack, rows, columns, unit_bytes]);
        ensure!(!self.sizes.contains(&0), "a low-rank update must not be empty");
        ensure!(
            bytes == Some(self.old.len())
                && bytes == Some(self.new.writable_len())
                && product(&[stack, rows, rank]) == Some(self.left.len())
                && product(&[stack, rank, columns]) == Some(self.right.len()),
            "a low-rank update's buffers do not have its sizes"
        );
        ensure!(!self.old.overlaps(&self.new), "a low-rank update must not write what it reads");
        Ok(())
    }
}

/// Carries out the updates, whose `old` and `new` all have one dtype.
pub fn add_products(updates: &[Update], dtype: &str, threads: usize) -> Result<()> {
    match dtype {
        "float16" => add_all::<F16>(updates, threads),
        "bfloat16" => add_all::<Bf16>(updates, threads),
        "float32" => add_all::<F32>(updates, threads),
        _ => Err(Error(format!("a low-rank update cannot be {dtype}"))),
    }
}

fn add_all<F: Float>(updates: &[Update], threads: usize) -> Result<()> {
    // The rows of all matrices count as one line, which the threads divide.
    let mut matrices = Vec::new();
    let mut line_rows = 0;
    let mut bytes = 0;
    for update in updates {
        update.check(size_of::<F::Bits>())?;
        let [stack, rows, ..] = update.sizes;
        for matrix in 0..stack {
            matrices.push((line_rows..line_rows + rows, update, matrix));
            line_rows += rows;
        }
        bytes += update.old.len() as u64;
    }

    in_shares(line_rows as u64, bytes, threads, |share| {
        let (begin, end) = (share.start as usize, share.end as usize);
        let first = matrices.partition_point(|(rows, ..)| rows.end <= begin);
        let in_share = matrices[first..].iter().take_while(|(rows, ..)| rows.start < end);
        for (rows, update, matrix) in in_share {
            let own_rows = begin.max(rows.start) - rows.start..end.min(rows.end) - rows.start;
            // SAFETY: the update has been checked, and no other share has these rows.
            unsafe { fastest::<F>(update, *matrix, own_rows) }
        }
    });
    Ok(())
}

/// `add_rows`, compiled for the best instructions that this processor has.
unsafe fn fastest<F: Float>(update: &Update, matrix: usize, rows: Range<usize>) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        unsafe fn with_avx2<F: Float>(update: &Update, matrix: usize, rows: Range<usize>) {
            // SAFETY: the caller's promise.
            unsafe { add_rows::<F>(update, matrix, rows) }
        }
        // SAFETY: the caller's promise, on a processor that has the instructions.
        return unsafe { with_avx2::<F>(update, matrix, rows) };
    }
    // SAFETY: the caller's promise.
    unsafe { add_rows::<F>(update, matrix, rows) }
}

/// A matrix of `right`, with the strips of each tile together. The last is padded with zeros.
fn strips_of(right: &[f32], columns: usize, rank: usize) -> Vec<Strip> {
    let mut strips = vec![Strip::default(); columns.div_ceil(TILE_COLUMNS) * rank];
    for (k, row) in right.chunks_exact(columns).enumerate() {
        for (tile, values) in row.chunks(TILE_COLUMNS).enumerate() {
            strips[tile * rank + k][..values.len()].copy_from_slice(values);
        }
    }
    strips
}

/// Updates some rows of one matrix of a stack.
///
/// # Safety
/// The update has been checked for `F`, and nothing else writes these rows.
#[inline(always)]
unsafe fn add_rows<F: Float>(update: &Update, matrix: usize, rows: Range<usize>) {
    let [_, matrix_rows, columns, rank] = update.sizes;
    let right = &update.right[matrix * rank * columns..][..rank * columns];
    let strips = strips_of(right, columns, rank);
    let old = update.old.at(0).cast::<F::Bits>();
    let new = update.new.at(0).cast::<F::Bits>();

    // The columns of `left`, for the rows of one band of tiles.
    let mut band = vec![[0.0; TILE_ROWS]; rank];
    for row in rows.clone().step_by(TILE_ROWS) {
        let first_row = matrix * matrix_rows + row;
        let height = TILE_ROWS.min(rows.end - row);
        for (i, left_row) in update.left[first_row * rank..].chunks(rank).take(height).enumerate() {
            for (column, &value) in band.iter_mut().zip(left_row) {
                column[i] = value;
            }
        }

        for (tile, tile_strips) in strips.chunks_exact(rank).enumerate() {
            // The hardware cannot follow four rows at once, so fetch the next band from end to end.
            let ahead = (first_row + TILE_ROWS) * columns + tile * TILE_ROWS * TILE_COLUMNS;
            let tile_bytes = TILE_ROWS * TILE_COLUMNS * size_of::<F::Bits>();
            prefetch(old.wrapping_add(ahead).cast(), tile_bytes);
            prefetch(new.wrapping_add(ahead).cast(), tile_bytes);

            let sums = product_of(&band, tile_strips);
            let width = TILE_COLUMNS.min(columns - tile * TILE_COLUMNS);
            for (i, strip) in sums.iter().enumerate().take(height) {
                let offset = (first_row + i) * columns + tile * TILE_COLUMNS;
                // SAFETY: `width` values from `offset` on lie in one of the caller's rows.
                unsafe { add_strip::<F>(old.add(offset), new.add(offset), strip, width) }
            }
        }
    }
}

/// One tile of `left @ right`.
#[inline(always)]
fn product_of(band: &[[f32; TILE_ROWS]], strips: &[Strip]) -> [Strip; TILE_ROWS] {
    let mut sums = [Strip::default(); TILE_ROWS];
    for (column, strip) in band.iter().zip(strips) {
        for (sum, &factor) in sums.iter_mut().zip(column) {
            for (total, &value) in sum.iter_mut().zip(strip) {
                *total = factor.mul_add(value, *total);
            }
        }
    }
    sums
}

/// Writes `old + strip` to `new`, for the first `width` values, which both must have.
#[inline(always)]
unsafe fn add_strip<F: Float>(old: *const F::Bits, new: *mut F::Bits, strip: &Strip, width: usize) {
    let sum = |bits, j: usize| F::narrow(F::widen(bits) + strip[j]);
    // SAFETY: the caller's promise.
    unsafe {
        if width == TILE_COLUMNS {
            // As whole arrays, these become vector instructions.
            let mut values = old.cast::<[F::Bits; TILE_COLUMNS]>().read_unaligned();
            for (j, value) in values.iter_mut().enumerate() {
                *value = sum(*value, j);
            }
            new.cast::<[F::Bits; TILE_COLUMNS]>().write_unaligned(values);
        } else {
            for j in 0..width {
                new.add(j).write_unaligned(sum(old.add(j).read_unaligned(), j));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn small_integers(count: usize, random: &mut fastrand::Rng) -> Vec<f32> {
        (0..count).map(|_| random.i8(-9..9).into()).collect()
    }

    fn bytes_of(values: &[f32]) -> Vec<u8> {
        values.iter().flat_map(|value| value.to_ne_bytes()).collect()
    }

    #[test]
    fn any_sizes_give_the_plain_sum() {
        let mut random = fastrand::Rng::with_seed(0);
        // The last is large enough for threads, whose shares end within its matrices.
        for sizes in [[1, 1, 1, 1], [2, 5, 16, 3], [3, 4, 37, 8], [3, 1001, 403, 2]] {
            let [stack, rows, columns, rank] = sizes;
            let mut wanted = small_integers(stack * rows * columns, &mut random);
            let left = small_integers(stack * rows * rank, &mut random);
            let right = small_integers(stack * rank * columns, &mut random);
            let mut old = bytes_of(&wanted);
            let mut new = vec![0xff; old.len()];
            for (index, value) in wanted.iter_mut().enumerate() {
                let (row, column) = (index / columns, index % columns);
                let right = &right[row / rows * rank * columns + column..];
                *value += (0..rank).map(|k| left[row * rank + k] * right[k * columns]).sum::<f32>();
            }

            let (old, buffer) = (Buffer::of(&mut old), Buffer::of(&mut new));
            let updates = [Update { old, new: buffer, left: &left, right: &right, sizes }];
            assert!(add_products(&updates, "bfloat16", 2).is_err());
            add_products(&updates, "float32", 2).unwrap();
            assert_eq!(new, bytes_of(&wanted));
        }
    }
}
