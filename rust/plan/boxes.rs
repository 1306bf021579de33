//! Cuts a range of a box's elements, counted in row-major order, into smaller boxes.
//!
//! In a matrix, a range is the rest of one row, some whole rows, and the start of another. In
//! general a range of a box of `n` dims takes at most `2n - 1` boxes.

use crate::error::{MAX_DIMS, Result, ensure, volume};
use crate::matrix::Matrix;

/// Cuts each row of (begin, end, shape) into rows of (input row, start, shape), in order.
///
/// Returns the new table's numbers and its width.
pub fn cut(ranges: Matrix) -> Result<(Vec<i64>, usize)> {
    let dims = ranges.dims(2, 1)?;
    let mut boxes = vec![];
    for (index, row) in (0..).zip(ranges.rows()) {
        let mut begin = row[0];
        let end = row[1];
        let whole = &row[2..];
        let numel = volume(whole)? as i64;
        ensure!(
            0 <= begin && begin <= end && end <= numel,
            "[{begin}, {end}) is not a range of the {numel} elements of shape {whole:?}"
        );
        while begin < end {
            // Take the largest box that starts here: whole inner dims, then part of one more.
            let mut start = [0; MAX_DIMS];
            let mut shape = [1; MAX_DIMS];
            let mut stride = 1;
            let mut taken = 1;
            for dim in (0..dims).rev() {
                start[dim] = begin / stride % whole[dim];
                let inner_dims_are_whole = taken == stride;
                if inner_dims_are_whole {
                    shape[dim] = (whole[dim] - start[dim]).min((end - begin) / stride);
                    taken *= shape[dim];
                }
                stride *= whole[dim];
            }
            boxes.push(index);
            boxes.extend(&start[..dims]);
            boxes.extend(&shape[..dims]);
            begin += taken;
        }
    }
    Ok((boxes, 1 + 2 * dims))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_of_a_small_box_comes_out_in_order() {
        for (begin, end) in (0..=60).flat_map(|end| (0..=end).map(move |begin| (begin, end))) {
            let (out, width) = cut(Matrix::new(&[begin, end, 3, 4, 5], 5).unwrap()).unwrap();
            assert!(out.len() / width <= 5);
            let mut seen = vec![];
            for b in out.chunks(width) {
                for i in b[1]..b[1] + b[4] {
                    for j in b[2]..b[2] + b[5] {
                        seen.extend((b[3]..b[3] + b[6]).map(|k| i * 20 + j * 5 + k));
                    }
                }
            }
            assert_eq!(seen, (begin..end).collect::<Vec<_>>());
        }
    }
}
