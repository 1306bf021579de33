//! Borrowed row-major int64 tables: the form in which every description crosses from Python.

use crate::error::{MAX_DIMS, Result, ensure};

/// A table with whole rows of `width` columns.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    data: &'a [i64],
    width: usize,
}

impl<'a> Matrix<'a> {
    pub fn new(data: &'a [i64], width: usize) -> Result<Self> {
        ensure!(width > 0 && data.len().is_multiple_of(width), "a table must have whole rows");
        Ok(Self { data, width })
    }

    pub fn rows(&self) -> std::slice::ChunksExact<'a, i64> {
        self.data.chunks_exact(self.width)
    }

    /// The number of dims of a table with `fixed` leading columns and `per_dim` columns for each
    /// dim.
    pub fn dims(&self, fixed: usize, per_dim: usize) -> Result<usize> {
        let rest = self.width.saturating_sub(fixed);
        let dims = rest / per_dim;
        ensure!(
            rest.is_multiple_of(per_dim) && (1..=MAX_DIMS).contains(&dims),
            "a table of {} columns is not {fixed} and {per_dim} for each of 1 to {MAX_DIMS} dims",
            self.width
        );
        Ok(dims)
    }

    /// The rows of a table that has two columns.
    pub fn pairs(&self) -> Result<&'a [[i64; 2]]> {
        ensure!(self.width == 2, "intervals must have shape (N, 2), not (N, {})", self.width);
        Ok(self.data.as_chunks().0)
    }
}
