//! Strided views of numbered buffers, and the nested loops that step through them.
//!
//! A *view* is an offset, a shape and strides within a buffer. Buffers are known by number, so a
//! table of views holds no address, and stays valid when tensors move. One dim of a view may go
//! across consecutive buffers, so that the same weight of every layer is a single row.
//!
//! Offsets and strides count bytes. For a plain copy an element's bytes are the last dim.

use crate::error::{Result, bounded, ensure, size, volume};
use crate::matrix::Matrix;

/// In place of a stride: each step leads to the same offset in the next buffer.
pub const ACROSS: i64 = -1;

/// One row of a table of views, whose columns are buffer, offset, shape and strides.
pub struct View<'a> {
    /// The number of the first buffer.
    pub buffer: u64,
    /// How many consecutive buffers the view spans.
    pub buffer_count: u64,
    pub offset: u64,
    pub shape: &'a [i64],
    pub strides: &'a [i64],
    /// The product of the shape.
    pub volume: u64,
    /// One past the largest offset that the strides lead to.
    pub end: u64,
}

impl<'a> View<'a> {
    fn from_row(row: &'a [i64], dims: usize) -> Result<Self> {
        let buffer = size(row[0])?;
        let offset = size(row[1])?;
        let (shape, strides) = row[2..].split_at(dims);
        let volume = volume(shape)?;

        let mut end = offset + 1;
        let mut buffer_count = None;
        for (&extent, &stride) in shape.iter().zip(strides) {
            let extent = size(extent)?;
            if stride == ACROSS {
                ensure!(buffer_count.is_none(), "two dims go across buffers");
                buffer_count = Some(extent);
            } else {
                let reach = extent.saturating_sub(1).saturating_mul(size(stride)?);
                end = bounded(end.saturating_add(reach))?;
            }
        }
        let buffer_count = buffer_count.unwrap_or(1);
        Ok(Self { buffer, buffer_count, offset, shape, strides, volume, end })
    }

    /// One step along a dim, as [buffers, bytes].
    pub fn step(&self, dim: usize) -> [u64; 2] {
        if self.strides[dim] == ACROSS { [1, 0] } else { [0, self.strides[dim] as u64] }
    }
}

/// Reads a table of views, and checks each row as it is reached.
pub fn views<'a>(table: Matrix<'a>) -> Result<impl Iterator<Item = Result<View<'a>>>> {
    let dims = table.dims(2, 2)?;
    Ok(table.rows().map(move |row| View::from_row(row, dims)))
}

/// A loop that advances `N` coordinates at once, such as the offsets on both sides of a copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loop<const N: usize> {
    pub count: u64,
    pub strides: [u64; N],
}

/// Joins each loop to the one inside it, where it only continues that one. Innermost come first.
pub fn join_continuations<const N: usize>(loops: &mut Vec<Loop<N>>) {
    loops.dedup_by(|outer, inner| {
        let inner_reach = inner.strides.map(|stride| stride.saturating_mul(inner.count));
        let continues = outer.strides == inner_reach;
        if continues {
            inner.count *= outer.count;
        }
        continues
    });
}

/// Reorders and joins loops into one contiguous run inside the fewest outer loops.
///
/// `units` are the strides that count as contiguous. Returns the run's length in such steps, and
/// the outer loops, innermost first.
pub fn coalesce<const N: usize>(mut loops: Vec<Loop<N>>, units: [u64; N]) -> (u64, Vec<Loop<N>>) {
    loops.retain(|each| each.count != 1);
    loops.sort_unstable_by_key(|each| each.strides);
    // This run of one unit absorbs every loop that is contiguous.
    loops.insert(0, Loop { count: 1, strides: units });
    join_continuations(&mut loops);
    let run = loops.remove(0);
    (run.count, loops)
}

/// Calls `visit` with the coordinates of every iteration of `loops`, which are innermost first.
pub fn walk<const N: usize>(loops: &[Loop<N>], start: [u64; N], visit: &mut impl FnMut([u64; N])) {
    let Some((&Loop { count, strides }, inner)) = loops.split_last() else {
        return visit(start);
    };
    for index in 0..count {
        let coordinates = std::array::from_fn(|i| start[i] + index * strides[i]);
        walk(inner, coordinates, visit);
    }
}

/// How many times `walk` calls its visitor.
pub fn iterations<const N: usize>(loops: &[Loop<N>]) -> u64 {
    loops.iter().map(|each| each.count).product()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loops<const N: usize>(pairs: &[(u64, [u64; N])]) -> Vec<Loop<N>> {
        pairs.iter().map(|&(count, strides)| Loop { count, strides }).collect()
    }

    #[test]
    fn whole_rows_become_one_run_and_columns_one_loop() {
        let rows = loops(&[(3, [20]), (5, [4]), (4, [1])]);
        assert_eq!(coalesce(rows, [1]), (60, vec![]));
        let columns = loops(&[(3, [8, 20]), (2, [4, 4]), (4, [1, 1])]);
        assert_eq!(coalesce(columns, [1, 1]), (8, loops(&[(3, [8, 20])])));
    }

    #[test]
    fn sizes_that_would_overflow_are_refused() {
        for row in [[0, 0, 1 << 40, 1 << 40], [0, -1, 1, 1], [0, 0, 2, -2]] {
            let table = Matrix::new(&row, 4).unwrap();
            assert!(views(table).unwrap().next().unwrap().is_err());
        }
    }
}
