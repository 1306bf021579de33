//! Tables of strided copies between numbered buffers: lowered once, and replayed often.
//!
//! A copy from one view to another is a nest of loops round a contiguous run. A `Row` holds the run
//! and two of those loops: the inner one makes a *plane* of runs a *pitch* apart, and the outer one
//! repeats the plane a *leap* apart. Any further loops are unrolled into more rows. So a column
//! split of one weight of every layer is a single row.
//!
//! Each row records how many units the table has copied by its end. A thread can therefore find
//! any range of units by a binary search, and may begin in the middle of a run.
//!
//! `csrc/access.cuh` reads the same rows on a GPU.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::copy::convert::{Weights, converter};
use crate::copy::engine::{self, Buffer, CopyOptions};
use crate::copy::run::Run;
use crate::copy::transpose::{TileRuns, Transposed, transpose};
use crate::error::{MAX_ROWS, Result, bounded, ensure};
use crate::matrix::Matrix;
use crate::view::{Loop, coalesce, iterations, views, walk};

/// A longer side of a transposed matrix is cut, so that a thread's share still has whole tiles.
const STRIP: u64 = 2048;
/// A matrix with a shorter side than this gains nothing from tiles.
const MIN_TRANSPOSED_SIDE: u64 = 8;

const SRC: usize = 0;
const DST: usize = 1;

/// A position or a step: [source buffer, destination buffer, source bytes, destination bytes].
type Position = [u64; 4];
/// Where a `Position`'s bytes begin. Add a side to it.
const BYTES: usize = 2;

/// Planes a leap apart, each of equal runs a pitch apart.
#[derive(Clone, Copy)]
pub struct Row {
    /// Where the first run begins.
    first: Position,
    /// The bytes from one run to the next, on each side.
    pitches: [u64; 2],
    /// The units of one run.
    run: u64,
    /// The units that this row and all before it copy.
    end: u64,
    /// The units of one plane.
    plane: u64,
    /// The step from one plane to the next.
    leaps: Position,
    /// Whether a run is one item, and planes are the source's columns and the destination's rows.
    transposes: bool,
}

#[derive(Default)]
pub struct Table {
    pub rows: Vec<Row>,
    /// The bytes of a unit on each side: 1 for a plain copy, and an element's for a conversion.
    units: [u64; 2],
    /// For each side, the bytes that buffers must have, by (first buffer, number of buffers).
    needed_bytes: [BTreeMap<(u64, u64), u64>; 2],
}

fn stays_in_buffers(candidate: &Loop<4>) -> bool {
    candidate.strides[..BYTES] == [0, 0]
}

/// Removes and returns the inner and the outer loop of a transposition, if the copy is one.
///
/// It is if its runs are single items, one loop is packed in the destination, and another in the
/// source.
fn take_transposition(loops: &mut Vec<Loop<4>>, run: u64, units: [u64; 2]) -> Option<[Loop<4>; 2]> {
    let is_item = if units == [1, 1] { matches!(run, 1 | 2 | 4 | 8) } else { run == 1 };
    if !is_item {
        return None;
    }
    let packed_in = |side: usize| {
        loops.iter().position(|candidate| {
            stays_in_buffers(candidate)
                && candidate.strides[BYTES + side] == run * units[side]
                && candidate.count >= MIN_TRANSPOSED_SIDE
        })
    };
    let inner = packed_in(DST)?;
    let outer = packed_in(SRC)?;
    if inner == outer {
        return None;
    }
    let taken = [loops[inner], loops[outer]];
    loops.remove(inner.max(outer));
    loops.remove(inner.min(outer));
    Some(taken)
}

/// Removes and returns the longest loop that `is_allowed`, or else returns a loop of one iteration.
fn take_longest(loops: &mut Vec<Loop<4>>, is_allowed: impl Fn(&Loop<4>) -> bool) -> Loop<4> {
    let allowed = (0..loops.len()).filter(|&index| is_allowed(&loops[index]));
    match allowed.max_by_key(|&index| loops[index].count) {
        Some(index) => loops.remove(index),
        None => Loop { count: 1, strides: [0; 4] },
    }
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
            if src.volume == 0 {
                continue;
            }
            // Even packed, the destination's last unit would begin this far in.
            let last_unit = (dst.volume / dst.buffer_count - 1).saturating_mul(units[DST]);
            ensure!(last_unit < dst.end - dst.offset, "a copy's destination overlaps itself");
            for (side, view) in [(SRC, &src), (DST, &dst)] {
                let buffers = (view.buffer, view.buffer_count);
                let needed = table.needed_bytes[side].entry(buffers).or_default();
                *needed = (view.end + units[side] - 1).max(*needed);
            }

            let loop_of = |dim: usize| {
                let [src_buffers, src_bytes] = src.step(dim);
                let [dst_buffers, dst_bytes] = dst.step(dim);
                let strides = [src_buffers, dst_buffers, src_bytes, dst_bytes];
                Loop { count: src.shape[dim] as u64, strides }
            };
            let loops = (0..src.shape.len()).map(loop_of).collect();
            bounded(table.total_units() + src.volume)?;
            table.add_copy([src.buffer, dst.buffer, src.offset, dst.offset], loops)?;
        }
        Ok(table)
    }

    /// Appends the rows of one copy.
    fn add_copy(&mut self, first: Position, loops: Vec<Loop<4>>) -> Result<()> {
        let (run, mut loops) = coalesce(loops, [0, 0, self.units[SRC], self.units[DST]]);
        let transposition = take_transposition(&mut loops, run, self.units);
        let transposes = transposition.is_some();
        // Taking the longest loops leaves the fewest rows. A pitch cannot lead to another buffer.
        let [runs, planes] = transposition.unwrap_or_else(|| {
            [take_longest(&mut loops, stays_in_buffers), take_longest(&mut loops, |_| true)]
        });

        let runs_per_row = if transposes { STRIP } else { runs.count };
        let new_rows = iterations(&loops) * runs.count.div_ceil(runs_per_row);
        ensure!(
            self.rows.len() as u64 + new_rows <= MAX_ROWS,
            "the copies break into more than {MAX_ROWS} strided runs; use contiguous tensors"
        );

        let pitches = [runs.strides[BYTES + SRC], runs.strides[BYTES + DST]];
        let leaps = planes.strides;
        let mut end = self.total_units();
        walk(&loops, first, &mut |start| {
            for first_run in (0..runs.count).step_by(runs_per_row as usize) {
                let first = std::array::from_fn(|i| start[i] + first_run * runs.strides[i]);
                let plane = run * runs_per_row.min(runs.count - first_run);
                end += plane * planes.count;
                self.rows.push(Row { first, pitches, run, end, plane, leaps, transposes });
            }
        });
        Ok(())
    }

    fn total_units(&self) -> u64 {
        self.rows.last().map_or(0, |row| row.end)
    }

    /// Checks that the copies lie within buffers of these sizes, for a GPU to run them.
    pub fn check(&self, src_sizes: &[usize], dst_sizes: &[usize]) -> Result<()> {
        self.check_side(SRC, |buffer| src_sizes.get(buffer).copied())?;
        self.check_side(DST, |buffer| dst_sizes.get(buffer).copied())
    }

    fn check_side(&self, side: usize, size_of: impl Fn(usize) -> Option<usize>) -> Result<()> {
        let name = ["readable source", "writable destination"][side];
        for (&(first, count), &needed) in &self.needed_bytes[side] {
            for buffer in first..first + count {
                let size = size_of(buffer as usize).unwrap_or(0) as u64;
                ensure!(
                    needed <= size,
                    "buffer {buffer} has {size} {name} bytes, but a copy needs {needed}"
                );
            }
        }
        Ok(())
    }

    /// Copies the bytes `range` of all the rows, as far as they go.
    pub fn copy(
        &self,
        sides: [&[Buffer]; 2],
        range: Range<u64>,
        (threads, stream): CopyOptions,
    ) -> Result<()> {
        // SAFETY: `for_each_plane` has checked both sides against the end of every view.
        self.for_each_plane(sides, range, [1, 1], threads, |plane| unsafe { plane.copy(stream) })
    }

    /// Casts the elements `range` from one dtype to the other, or blends them with `weights`.
    pub fn convert(
        &self,
        sides: [&[Buffer]; 2],
        range: Range<u64>,
        dtypes: [&str; 2],
        weights: Option<Weights>,
        threads: usize,
    ) -> Result<()> {
        let (convert, units) = converter(dtypes[SRC], dtypes[DST])?;
        self.for_each_plane(sides, range, units, threads, |plane| {
            // SAFETY: as in `copy`.
            plane.run_indices().for_each(|index| unsafe { convert(plane.run(index), weights) })
        })
    }

    /// Checks both sides, and has threads call `work` with the planes that the units `range` lie
    /// in.
    fn for_each_plane(
        &self,
        sides: [&[Buffer]; 2],
        range: Range<u64>,
        units: [u64; 2],
        threads: usize,
        work: impl Fn(Plane) + Sync,
    ) -> Result<()> {
        ensure!(units == self.units, "the table has units of {:?} bytes", self.units);
        self.check_side(SRC, |index| sides[SRC].get(index).map(Buffer::len))?;
        self.check_side(DST, |index| sides[DST].get(index).map(Buffer::writable_len))?;

        let count = range.end.min(self.total_units()).saturating_sub(range.start);
        engine::in_shares(count, count * units[DST], threads, |share| {
            let share = range.start + share.start..range.start + share.end;
            let first_row = self.rows.partition_point(|row| row.end <= share.start);
            let mut row_begin = first_row.checked_sub(1).map_or(0, |before| self.rows[before].end);
            for row in &self.rows[first_row..] {
                if row_begin.max(share.start) >= share.end {
                    break;
                }
                let begin = share.start.max(row_begin) - row_begin;
                let end = share.end.min(row.end) - row_begin;
                // SAFETY: both sides were checked.
                unsafe { row.for_each_plane(sides, begin..end, units, &work) };
                row_begin = row.end;
            }
        });
        Ok(())
    }
}

impl Row {
    /// The number of columns in which Python and the CUDA kernels read a row.
    pub const WIDTH: usize = 14;

    /// The row's fields in order, as `WIDTH` numbers.
    pub fn columns(&self) -> Vec<u64> {
        let sizes = [self.run, self.end, self.plane];
        [&self.first[..], &self.pitches, &sizes, &self.leaps, &[self.transposes.into()]].concat()
    }

    /// Calls `work` with each plane that has some of the row's units `begin..end`.
    ///
    /// The whole planes of a transposing row come out of tiles, with their sources made contiguous.
    unsafe fn for_each_plane(
        &self,
        sides: [&[Buffer]; 2],
        Range { start: mut begin, end }: Range<u64>,
        units: [u64; 2],
        work: impl Fn(Plane),
    ) {
        let Self { pitches, run, plane, .. } = *self;
        let mut index = begin / plane;
        while begin < end {
            let position = |i: usize| (self.first[i] + index * self.leaps[i]) as usize;
            let starts =
                [SRC, DST].map(|side| sides[side][position(side)].at(position(BYTES + side)));
            let range = begin - index * plane..plane.min(end - index * plane);
            if self.transposes && range == (0..plane) {
                let matrix = Transposed {
                    src: starts[SRC],
                    dst: starts[DST],
                    rows: (plane / run) as usize,
                    columns: ((end - begin) / plane) as usize,
                    pitches: [pitches[SRC] as usize, self.leaps[BYTES + DST] as usize],
                    item_bytes: units.map(|unit| (unit * run) as usize),
                };
                let write_tile = |(first, count, pitches): TileRuns| {
                    let run = first.len as u64 * run;
                    let pitches = pitches.map(|pitch| pitch as u64);
                    let range = 0..count as u64 * run;
                    work(Plane { starts: [first.src, first.dst], pitches, run, range, units })
                };
                // SAFETY: the caller checked that the row lies inside both buffers.
                unsafe { transpose(matrix, write_tile) };
                index += matrix.columns as u64;
            } else {
                work(Plane { starts, pitches, run, range, units });
                index += 1;
            }
            begin = index * plane;
        }
    }
}

/// A plane in memory, and which of its units to copy.
struct Plane {
    starts: [*mut u8; 2],
    pitches: [u64; 2],
    run: u64,
    /// Counted as if the runs were packed. It may begin and end within a run.
    range: Range<u64>,
    units: [u64; 2],
}

impl Plane {
    /// The runs that the range touches.
    fn run_indices(&self) -> Range<u64> {
        self.range.start / self.run..self.range.end.div_ceil(self.run)
    }

    /// The part of one run that lies in the range.
    fn run(&self, index: u64) -> Run {
        let skip = self.range.start.saturating_sub(index * self.run);
        let len = ((self.range.end - index * self.run).min(self.run) - skip) as usize;
        let offset = |side: usize| (index * self.pitches[side] + skip * self.units[side]) as usize;
        let [src, dst] = [SRC, DST].map(|side| self.starts[side].wrapping_add(offset(side)));
        Run { src, dst, len }
    }

    unsafe fn copy(&self, stream: bool) {
        let Range { start: first, end } = self.run_indices();
        let run = |index| self.run(index);
        let runs_are_whole = (end - first) * self.run == self.range.end - self.range.start;
        let count = (end - first) as usize;
        let pitches = self.pitches.map(|pitch| pitch as usize);
        // SAFETY: the caller checked that the plane lies inside both buffers.
        unsafe {
            match self.run {
                1 if runs_are_whole => engine::copy_items::<1>(run(first), count, pitches),
                2 if runs_are_whole => engine::copy_items::<2>(run(first), count, pitches),
                4 if runs_are_whole => engine::copy_items::<4>(run(first), count, pitches),
                8 if runs_are_whole => engine::copy_items::<8>(run(first), count, pitches),
                _ => engine::copy((first..end).map(run), self.run as usize, stream),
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
        assert_eq!((table.rows.len(), table.rows[0].run, table.total_units()), (1, 6, 6000));
    }

    #[test]
    fn a_series_of_buffers_is_one_row_and_each_is_checked() {
        let table = table(&[0, 1, 3, 2, 2, -1, 4, 1], &[0, 0, 3, 2, 2, 4, 2, 1]);
        let mut src: Vec<Vec<u8>> = (0..3).map(|n| (10 * n..10 * n + 7).collect()).collect();
        let (mut dst, src) = ([0; 12], Vec::from_iter(src.iter_mut().map(|x| Buffer::of(x))));
        table.copy([&src, &[Buffer::of(&mut dst)]], 1..11, (1, false)).unwrap();
        assert_eq!((table.rows.len(), dst), (1, [0, 2, 5, 6, 11, 12, 15, 16, 21, 22, 25, 0]));
        assert!(table.check(&[7, 7, 7], &[12]).is_ok() && table.check(&[7, 7, 6], &[12]).is_err());
    }

    #[test]
    fn threads_transpose_items_of_any_size() {
        for item in [1, 2, 3, 4, 8, 100] {
            let (rows, columns) = (2111, 5300 / item);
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
