//! A strided set of bytes in a numbered buffer, or the same set in each of a series of buffers.

use crate::error::{Result, bounded, ensure, size, volume};
use crate::matrix::Matrix;

/// In place of a stride: each step leads to the same place in the next buffer.
pub const ACROSS: i64 = -1;

/// One row of a table of views: buffer, offset, shape, strides.
pub struct View<'a> {
    pub buffer: u64,
    /// How many it spans.
    pub buffers: u64,
    pub offset: u64,
    pub shape: &'a [i64],
    pub strides: &'a [i64],
    pub bytes: u64,
    /// One past the last byte.
    pub end: u64,
}

pub fn views<'a>(table: Matrix<'a>) -> Result<impl Iterator<Item = Result<View<'a>>>> {
    let dims = table.dims(2, 2)?;
    Ok(table.rows().map(move |row| {
        let (shape, strides) = row[2..].split_at(dims);
        let (buffer, offset, bytes) = (size(row[0])?, size(row[1])?, volume(shape)?);
        let (mut end, mut buffers) = (offset + 1, None);
        for (&count, &stride) in shape.iter().zip(strides) {
            if stride == ACROSS {
                ensure!(buffers.replace(size(count)?).is_none(), "two dims go across buffers");
                continue;
            }
            let reach = size(count)?.saturating_sub(1).saturating_mul(size(stride)?);
            end = bounded(end.saturating_add(reach))?;
        }
        Ok(View { buffer, buffers: buffers.unwrap_or(1), offset, shape, strides, bytes, end })
    }))
}

impl View<'_> {
    /// One step along a dim, in buffers and in bytes.
    pub fn step(&self, dim: usize) -> [u64; 2] {
        if self.strides[dim] == ACROSS { [1, 0] } else { [0, self.strides[dim] as u64] }
    }
}

/// A loop over `N` views at once: a count, and a stride in each.
pub type Loop<const N: usize> = (u64, [u64; N]);

/// Rewrites loops as a contiguous run of `units` inside the fewest outer loops, innermost first.
pub fn coalesce<const N: usize>(mut loops: Vec<Loop<N>>, units: [u64; N]) -> (u64, Vec<Loop<N>>) {
    loops.retain(|&(count, _)| count != 1);
    loops.sort_unstable_by_key(|&(_, strides)| strides);
    loops.insert(0, (1, units));
    loops.dedup_by(|outer, inner| {
        let continues = outer.1 == inner.1.map(|stride| stride.saturating_mul(inner.0));
        if continues {
            inner.0 *= outer.0;
        }
        continues
    });
    (loops.remove(0).0, loops)
}

/// Calls `visit` with the offsets of every iteration of `loops`.
pub fn walk<const N: usize>(loops: &[Loop<N>], at: [u64; N], visit: &mut impl FnMut([u64; N])) {
    let Some((&(count, strides), inner)) = loops.split_last() else {
        return visit(at);
    };
    for i in 0..count {
        walk(inner, std::array::from_fn(|side| at[side] + i * strides[side]), visit);
    }
}

pub fn iterations<const N: usize>(loops: &[Loop<N>]) -> u64 {
    loops.iter().map(|&(count, _)| count).product()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_rows_become_one_run_and_columns_one_loop() {
        assert_eq!(coalesce(vec![(3, [20]), (5, [4]), (4, [1])], [1]), (60, vec![]));
        let columns = vec![(3, [8, 20]), (2, [4, 4]), (4, [1, 1])];
        assert_eq!(coalesce(columns, [1, 1]), (8, vec![(3, [8, 20])]));
    }

    #[test]
    fn sizes_that_would_overflow_are_refused() {
        for row in [[0, 0, 1 << 40, 1 << 40], [0, -1, 1, 1], [0, 0, 2, -2]] {
            let table = Matrix::new(&row, 4).unwrap();
            assert!(views(table).unwrap().next().unwrap().is_err());
        }
    }
}
