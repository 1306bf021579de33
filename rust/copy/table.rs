//! Tables of strided copies between numbered buffers: lowered once, replayed often.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::copy::convert::{Weights, converter};
use crate::copy::engine::{self, Buffer, Manner};
use crate::copy::run::Run;
use crate::copy::transpose::{Lines, Transposed, transpose};
use crate::error::{MAX_ROWS, Result, bounded, ensure};
use crate::matrix::Matrix;
use crate::view::{Loop, coalesce, iterations, views, walk};

/// A longer side of a transposed matrix is cut, so that a thread's share still has whole tiles.
const STRIP: u64 = 2048;
/// A matrix with a shorter side than this gains nothing from tiles.
const LEAST_SIDE: u64 = 8;

/// A place or a step: the buffers of the source and the destination, then the bytes of each.
type Place = [u64; 4];

/// Planes a leap apart, each of equal runs a pitch apart.
#[derive(Clone, Copy)]
pub struct Row {
    pub first: Place,
    /// In bytes, for the source and the destination.
    pub pitches: [u64; 2],
    /// In units, like `end` and `plane`.
    pub run: u64,
    /// What this row and all before it copy.
    pub end: u64,
    pub plane: u64,
    pub leaps: Place,
    /// Whether a run is one item, and planes are the source's columns and the destination's rows.
    pub transposes: bool,
}

#[derive(Default)]
pub struct Table {
    pub rows: Vec<Row>,
    /// The bytes of one step on each side: 1 for a plain copy, and an element for a conversion.
    units: [u64; 2],
    /// For each side and range of buffers, how many bytes each must have.
    needs: [BTreeMap<(u64, u64), u64>; 2],
}

/// Takes out the two loops that a row holds: inner, outer, and whether they transpose.
fn own_loops(loops: &mut Vec<Loop<4>>, run: u64, units: [u64; 2]) -> ([Loop<4>; 2], bool) {
    let is_item = if units == [1, 1] { matches!(run, 1 | 2 | 4 | 8) } else { run == 1 };
    let is_within = |(_, steps): &Loop<4>| steps[..2] == [0, 0];
    let along = |side: usize| {
        let is_packed = |each: &Loop<4>| each.1[2 + side] == run * units[side];
        loops.iter().position(|each| is_within(each) && is_packed(each) && each.0 >= LEAST_SIDE)
    };
    if let (true, Some(inner), Some(outer)) = (is_item, along(1), along(0))
        && inner != outer
    {
        let found = [loops[inner], loops[outer]];
        loops.remove(inner.max(outer));
        loops.remove(inner.min(outer));
        return (found, true);
    }
    // Taking the longest leaves the fewest rows.
    let mut longest = |is_fit: &dyn Fn(&Loop<4>) -> bool| {
        let found = (0..loops.len()).filter(|&i| is_fit(&loops[i])).max_by_key(|&i| loops[i].0);
        found.map_or((1, [0; 4]), |i| loops.remove(i))
    };
    ([longest(&is_within), longest(&|_| true)], false)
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
            let last = (dst.bytes / dst.buffers - 1).saturating_mul(units[1]);
            ensure!(last < dst.end - dst.offset, "a copy's destination overlaps itself");
            for (side, view) in [&src, &dst].into_iter().enumerate() {
                let need = table.needs[side].entry((view.buffer, view.buffers)).or_default();
                *need = (view.end + units[side] - 1).max(*need);
            }
            let steps = |[a, b]: [[u64; 2]; 2]| [a[0], b[0], a[1], b[1]];
            let dim = |d: usize| (src.shape[d] as u64, steps([src.step(d), dst.step(d)]));
            let loops = (0..src.shape.len()).map(dim).collect();
            bounded(table.total() + src.bytes)?;
            table.add([src.buffer, dst.buffer, src.offset, dst.offset], loops)?;
        }
        Ok(table)
    }

    fn add(&mut self, first: Place, loops: Vec<Loop<4>>) -> Result<()> {
        let (run, mut loops) = coalesce(loops, [0, 0, self.units[0], self.units[1]]);
        let ([(count, steps), (planes, leaps)], transposes) =
            own_loops(&mut loops, run, self.units);
        let strip = if transposes { STRIP } else { count };
        let rows = iterations(&loops) * count.div_ceil(strip);
        ensure!(
            self.rows.len() as u64 + rows <= MAX_ROWS,
            "the copies break into more than {MAX_ROWS} strided runs; use contiguous tensors"
        );
        let (mut end, pitches) = (self.total(), [steps[2], steps[3]]);
        walk(&loops, first, &mut |first| {
            for at in (0..count).step_by(strip as usize) {
                let first = std::array::from_fn(|i| first[i] + at * steps[i]);
                let plane = run * strip.min(count - at);
                end += plane * planes;
                self.rows.push(Row { first, pitches, run, end, plane, leaps, transposes });
            }
        });
        Ok(())
    }

    fn total(&self) -> u64 {
        self.rows.last().map_or(0, |row| row.end)
    }

    pub fn check(&self, src: &[usize], dst: &[usize]) -> Result<()> {
        self.check_side(0, |i| src.get(i).copied())?;
        self.check_side(1, |i| dst.get(i).copied())
    }

    fn check_side(&self, side: usize, len: impl Fn(usize) -> Option<usize>) -> Result<()> {
        let name = ["readable source", "writable destination"][side];
        for (&(first, count), &need) in &self.needs[side] {
            for buffer in first..first + count {
                let has = len(buffer as usize).unwrap_or(0) as u64;
                ensure!(
                    need <= has,
                    "buffer {buffer} has {has} {name} bytes, but a copy needs {need}"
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
        (threads, stream): Manner,
    ) -> Result<()> {
        // SAFETY: `each_plane` has checked both sides against the end of every view.
        self.each_plane(sides, range, [1, 1], threads, |plane| unsafe { plane.copy(stream) })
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
        self.each_plane(sides, range, units, threads, |plane| {
            // SAFETY: as in `copy`.
            plane.numbers().for_each(|i| unsafe { convert(plane.run(i), weights) })
        })
    }

    fn each_plane(
        &self,
        sides: [&[Buffer]; 2],
        range: Range<u64>,
        units: [u64; 2],
        threads: usize,
        work: impl Fn(Plane) + Sync,
    ) -> Result<()> {
        ensure!(units == self.units, "the table has units of {:?} bytes", self.units);
        self.check_side(0, |i| sides[0].get(i).map(Buffer::len))?;
        self.check_side(1, |i| sides[1].get(i).filter(|b| b.writable()).map(Buffer::len))?;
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
                // SAFETY: both sides were checked.
                unsafe { row.each_plane(sides, range, units, &work) };
                begin = row.end;
            }
        });
        Ok(())
    }
}

impl Row {
    /// The planes of a transposing row come out of tiles, with their sources made contiguous.
    unsafe fn each_plane(
        &self,
        sides: [&[Buffer]; 2],
        Range { start: mut at, end }: Range<u64>,
        units: [u64; 2],
        work: impl Fn(Plane),
    ) {
        let (Self { pitches, run, plane, .. }, mut number) = (*self, at / self.plane);
        while at < end {
            let place = |i: usize| (self.first[i] + number * self.leaps[i]) as usize;
            let starts = [0, 1].map(|side| sides[side][place(side)].at(place(2 + side)));
            let range = at - number * plane..plane.min(end - number * plane);
            if self.transposes && range == (0..plane) {
                let (rows, columns) = ((plane / run) as usize, ((end - at) / plane) as usize);
                let [src, dst] = starts;
                let pitches = [pitches[0] as usize, self.leaps[3] as usize];
                let items = units.map(|unit| (unit * run) as usize);
                let write = |(first, count, pitches): Lines| {
                    let (run, pitches) = (first.len as u64 * run, pitches.map(|n| n as u64));
                    let (starts, range) = ([first.src, first.dst], 0..count as u64 * run);
                    work(Plane { starts, pitches, run, range, units })
                };
                // SAFETY: the caller checked that the row lies inside both buffers.
                unsafe { transpose(Transposed { src, dst, rows, columns, pitches, items }, write) };
                number += columns as u64;
            } else {
                work(Plane { starts, pitches, run, range, units });
                number += 1;
            }
            at = number * plane;
        }
    }
}

/// Some of a plane's units, counted as if its runs were packed.
struct Plane {
    starts: [*mut u8; 2],
    pitches: [u64; 2],
    run: u64,
    range: Range<u64>,
    units: [u64; 2],
}

impl Plane {
    fn numbers(&self) -> Range<u64> {
        self.range.start / self.run..self.range.end.div_ceil(self.run)
    }

    fn run(&self, i: u64) -> Run {
        let skip = self.range.start.saturating_sub(i * self.run);
        let len = ((self.range.end - i * self.run).min(self.run) - skip) as usize;
        let at = |side: usize| (i * self.pitches[side] + skip * self.units[side]) as usize;
        let [src, dst] = [0, 1].map(|side| self.starts[side].wrapping_add(at(side)));
        Run { src, dst, len }
    }

    unsafe fn copy(&self, stream: bool) {
        let (Range { start: first, end: last }, run) = (self.numbers(), |i| self.run(i));
        let whole = (last - first) * self.run == self.range.end - self.range.start;
        let (count, pitches) = ((last - first) as usize, self.pitches.map(|p| p as usize));
        // SAFETY: the caller checked that the plane lies inside both buffers.
        unsafe {
            match self.run {
                1 if whole => engine::copy_items::<1>(run(first), count, pitches),
                2 if whole => engine::copy_items::<2>(run(first), count, pitches),
                4 if whole => engine::copy_items::<4>(run(first), count, pitches),
                8 if whole => engine::copy_items::<8>(run(first), count, pitches),
                _ => engine::copy((first..last).map(run), self.run as usize, stream),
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
