//! Borrowed row-major int64 tables: the form in which everything crosses from Python.

use crate::error::{MAX_DIMS, Result, ensure};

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

    /// The number of dims of a table with `fixed` leading columns and `groups` columns per dim.
    pub fn dims(&self, fixed: usize, groups: usize) -> Result<usize> {
        let rest = self.width.saturating_sub(fixed);
        ensure!(
            rest.is_multiple_of(groups) && (1..=MAX_DIMS).contains(&(rest / groups)),
            "a table of {} columns is not {fixed} and {groups} for each of 1 to {MAX_DIMS} dims",
            self.width
        );
        Ok(rest / groups)
    }

    pub fn pairs(&self) -> Result<&'a [[i64; 2]]> {
        ensure!(self.width == 2, "intervals must have shape (N, 2), not (N, {})", self.width);
        Ok(self.data.as_chunks().0)
    }
}
