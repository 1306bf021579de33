//! Cuts a range of a box's elements, counted in row-major order, into smaller boxes.

use crate::error::{MAX_DIMS, Result, ensure, volume};
use crate::matrix::Matrix;

/// For input rows of (begin, end, shape), gives rows of (input row, start, shape), in order.
/// A range of a box of `n` dims takes at most `2n - 1` boxes.
pub fn cut(ranges: Matrix) -> Result<(Vec<i64>, usize)> {
    let dims = ranges.dims(2, 1)?;
    let mut out = vec![];
    for (index, row) in (0..).zip(ranges.rows()) {
        let (mut at, end, whole) = (row[0], row[1], &row[2..]);
        let numel = volume(whole)? as i64;
        ensure!(
            0 <= at && at <= end && end <= numel,
            "[{at}, {end}) is not a range of the {numel} elements of shape {whole:?}"
        );
        while at < end {
            // Take the largest box that starts here: whole inner dims, then part of one more.
            let (mut start, mut shape) = ([0; MAX_DIMS], [1; MAX_DIMS]);
            let (mut stride, mut taken) = (1, 1);
            for d in (0..dims).rev() {
                start[d] = at / stride % whole[d];
                if taken == stride {
                    shape[d] = (whole[d] - start[d]).min((end - at) / stride);
                    taken *= shape[d];
                }
                stride *= whole[d];
            }
            out.push(index);
            out.extend(start[..dims].iter().chain(&shape[..dims]));
            at += taken;
        }
    }
    Ok((out, 1 + 2 * dims))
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
