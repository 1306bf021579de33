//! Tables of strided copies between numbered buffers: lowered once, replayed often.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::copy::convert::{Weights, converter};
use crate::copy::engine::{self, Buffer, Manner};
use crate::copy::run::Run;
use crate::error::{MAX_ROWS, Result, bounded, ensure};
use crate::matrix::Matrix;
use crate::view::{coalesce, iterations, views, walk};

/// Equal runs a pitch apart. Each pair is for the source, then the destination.
pub struct Row {
    pub buffers: [u64; 2],
    pub offsets: [u64; 2],
    pub pitches: [u64; 2],
    /// In units, like `end`. Offsets and pitches are in bytes.
    pub run: u64,
    /// What this row and all before it copy.
    pub end: u64,
}

#[derive(Default)]
pub struct Table {
    pub rows: Vec<Row>,
    /// The bytes of one step on each side: 1 for a plain copy, and an element for a conversion.
    units: [u64; 2],
    /// For each side, how many bytes each buffer must have.
    needs: [BTreeMap<u64, u64>; 2],
}

impl Table {
    /// Lowers copies from each view in `src` to the view of the same shape in `dst`.
    pub fn new(src: Matrix, dst: Matrix, units: [u64; 2]) -> Result<Self> {
        ensure!(units.iter().all(|unit| (1..=16).contains(unit)), "a unit has 1 to 16 bytes");
        ensure!(src.rows().len() == dst.rows().len(), "the two sides differ in length");
        let mut table = Self { units, ..Self::default() };
        for (src, dst) in views(src)?.zip(views(dst)?) {
            let (src, dst) = (src?, dst?);
            ensure!(src.shape == dst.shape, "cannot copy {:?} to {:?}", src.shape, dst.shape);
            if src.bytes == 0 {
                continue;
            }
            let apart = (dst.bytes - 1).saturating_mul(units[1]) < dst.end - dst.offset;
            ensure!(apart, "a copy's destination overlaps itself");
            for (side, view) in [&src, &dst].into_iter().enumerate() {
                let need = table.needs[side].entry(view.buffer).or_default();
                *need = (view.end + units[side] - 1).max(*need);
            }
            let dim = |d: usize| (src.shape[d] as u64, [src.strides[d], dst.strides[d]]);
            let loops = (0..src.shape.len()).map(dim).map(|(n, s)| (n, s.map(|s| s as u64)));
            let (run, mut loops) = coalesce(loops.collect(), units);
            // A row holds one loop. Taking the longest leaves the fewest rows.
            let longest = (0..loops.len()).max_by_key(|&i| loops[i].0);
            let (count, pitches) = longest.map_or((1, [0; 2]), |i| loops.remove(i));
            let mut end = table.total();
            bounded(end + src.bytes)?;
            ensure!(
                table.rows.len() as u64 + iterations(&loops) <= MAX_ROWS,
                "the copies break into more than {MAX_ROWS} strided runs; use contiguous tensors"
            );
            let buffers = [src.buffer, dst.buffer];
            walk(&loops, [src.offset, dst.offset], &mut |offsets| {
                end += run * count;
                table.rows.push(Row { buffers, offsets, pitches, run, end });
            });
        }
        Ok(table)
    }

    fn total(&self) -> u64 {
        self.rows.last().map_or(0, |row| row.end)
    }

    pub fn check(&self, src: &[usize], dst: &[usize]) -> Result<()> {
        self.check_side(0, |i| src.get(i).copied())?;
        self.check_side(1, |i| dst.get(i).copied())
    }

    fn check_side(&self, side: usize, len: impl Fn(usize) -> Option<usize>) -> Result<()> {
        for (&buffer, &need) in &self.needs[side] {
            let has = len(buffer as usize).unwrap_or(0) as u64;
            let name = ["readable source", "writable destination"][side];
            ensure!(need <= has, "buffer {buffer} has {has} {name} bytes, but a copy needs {need}");
        }
        Ok(())
    }

    /// Copies the bytes `range` of all the rows, as far as they go.
    pub fn copy(
        &self,
        sides: [&[Buffer]; 2],
        range: Range<u64>,
        (threads, stream): Manner,
    ) -> Result<()> {
        // SAFETY: `each_part` has checked both sides against the end of every view.
        self.each_part(sides, range, [1, 1], threads, |part| unsafe { part.copy(stream) })
    }

    /// Casts from one dtype to the other, or blends with `weights`.
    pub fn convert(
        &self,
        sides: [&[Buffer]; 2],
        range: Range<u64>,
        dtypes: [&str; 2],
        weights: Option<Weights>,
        threads: usize,
    ) -> Result<()> {
        let (convert, units) = converter(dtypes[0], dtypes[1])?;
        self.each_part(sides, range, units, threads, |part| {
            // SAFETY: as in `copy`.
            part.numbers().for_each(|i| unsafe { convert(part.run(i), weights) })
        })
    }

    fn each_part(
        &self,
        [src, dst]: [&[Buffer]; 2],
        range: Range<u64>,
        units: [u64; 2],
        threads: usize,
        work: impl Fn(Part) + Sync,
    ) -> Result<()> {
        ensure!(units == self.units, "the table has units of {:?} bytes", self.units);
        self.check_side(0, |i| src.get(i).map(Buffer::len))?;
        self.check_side(1, |i| dst.get(i).filter(|b| b.writable()).map(Buffer::len))?;
        let count = range.end.min(self.total()).saturating_sub(range.start);
        engine::in_shares(count, count * units[1], threads, |share| {
            let share = range.start + share.start..range.start + share.end;
            let first = self.rows.partition_point(|row| row.end <= share.start);
            let mut begin = first.checked_sub(1).map_or(0, |before| self.rows[before].end);
            for row in &self.rows[first..] {
                if begin.max(share.start) >= share.end {
                    break;
                }
                let range = share.start.max(begin) - begin..share.end.min(row.end) - begin;
                let buffers = [&src[row.buffers[0] as usize], &dst[row.buffers[1] as usize]];
                work(Part { row, range, buffers, units });
                begin = row.end;
            }
        });
        Ok(())
    }
}

/// Some of a row's units, counted as if its runs were packed.
struct Part<'a> {
    row: &'a Row,
    range: Range<u64>,
    buffers: [&'a Buffer; 2],
    units: [u64; 2],
}

impl Part<'_> {
    fn numbers(&self) -> Range<u64> {
        self.range.start / self.row.run..self.range.end.div_ceil(self.row.run)
    }

    fn run(&self, i: u64) -> Run {
        let Row { offsets, pitches, run, .. } = *self.row;
        let skip = self.range.start.saturating_sub(i * run);
        let len = ((self.range.end - i * run).min(run) - skip) as usize;
        let at = |side: usize| offsets[side] + i * pitches[side] + skip * self.units[side];
        let [src, dst] = [0, 1].map(|side| self.buffers[side].at(at(side) as usize));
        Run { src, dst, len }
    }

    unsafe fn copy(&self, stream: bool) {
        let (Range { start: first, end: last }, run) = (self.numbers(), |i| self.run(i));
        let whole = (last - first) * self.row.run == self.range.end - self.range.start;
        let (count, pitches) = ((last - first) as usize, self.row.pitches.map(|p| p as usize));
        // SAFETY: the caller checked that the row lies inside both buffers.
        unsafe {
            match self.row.run {
                1 if whole => engine::copy_items::<1>(run(first), count, pitches),
                2 if whole => engine::copy_items::<2>(run(first), count, pitches),
                4 if whole => engine::copy_items::<4>(run(first), count, pitches),
                8 if whole => engine::copy_items::<8>(run(first), count, pitches),
                _ => engine::copy((first..last).map(run), self.row.run as usize, stream),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(src: &[i64], dst: &[i64]) -> Table {
        Table::new(Matrix::new(src, 8).unwrap(), Matrix::new(dst, 8).unwrap(), [1, 1]).unwrap()
    }

    #[test]
    fn a_column_split_is_one_row() {
        let table = table(&[0, 6, 1000, 3, 2, 12, 2, 1], &[0, 0, 1000, 3, 2, 6, 2, 1]);
        assert_eq!((table.rows.len(), table.rows[0].run, table.total()), (1, 6, 6000));
    }

    #[test]
    fn threads_transpose_items_of_any_size() {
        for item in [1, 2, 3, 4, 8, 100] {
            let (rows, columns) = (1009, 5300 / item);
            let mut src: Vec<u8> = (0..rows * columns * item).map(|i| (i % 251) as u8).collect();
            let mut dst = vec![0; src.len()];
            let table = table(
                &[0, 0, rows, columns, item, columns * item, item, 1],
                &[0, 0, rows, columns, item, item, rows * item, 1],
            );
            table
                .copy([&[Buffer::of(&mut src)], &[Buffer::of(&mut dst)]], 0..u64::MAX, (3, true))
                .unwrap();
            for (i, &byte) in (0..).zip(&src) {
                let (row, column) = (i / item / columns, i / item % columns);
                assert_eq!(dst[((column * rows + row) * item + i % item) as usize], byte);
            }
        }
    }

    #[test]
    fn nothing_is_written_when_a_later_copy_is_out_of_bounds() {
        let views = [0, 0, 1, 1, 4, 0, 0, 1, 0, 6, 1, 1, 4, 0, 0, 1];
        let (mut src, mut dst) = ([1; 10], [0; 9]);
        let result = table(&views, &views).copy(
            [&[Buffer::of(&mut src)], &[Buffer::of(&mut dst)]],
            0..8,
            (1, false),
        );
        assert!(result.unwrap_err().0.contains("needs 10"));
        assert_eq!(dst, [0; 9]);
    }
}
