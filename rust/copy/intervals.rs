//! Lists of half-open intervals: merging, checking, and copying to and from their packed form.
//!
//! The intervals lie in a *flat* buffer. Their contents, laid end to end in the list's order, are
//! the *packed* data. A gather copies from flat to packed, and a scatter copies back.

use std::ops::Range;
use std::sync::OnceLock;

use crate::copy::engine::{self, Buffer, CopyOptions};
use crate::copy::run::Run;
use crate::error::{Error, MAX_SIZE, Result, bounded, ensure};

/// The error for the first interval that is negative or reversed. The caller has seen one.
fn first_invalid(pairs: &[[i64; 2]]) -> Error {
    for (index, &[start, end]) in pairs.iter().enumerate() {
        let fault = if start < 0 || end < 0 {
            "is negative"
        } else if end < start {
            "is reversed: it ends before it starts"
        } else {
            continue;
        };
        return Error(format!("interval {index}, [{start}, {end}), {fault}"));
    }
    // The GIL is released, so another thread can write to the array.
    Error("the intervals changed while they were read".into())
}

/// Joins each interval to the one before it where they touch, and drops empty ones.
/// Returns how many rows of `out` it filled.
pub fn merge(pairs: &[[i64; 2]], out: &mut [[i64; 2]]) -> Result<usize> {
    ensure!(out.len() >= pairs.len(), "the output is shorter than the input");
    let mut count = 0usize;
    let mut current = [-1, -1];
    // Negative once any start, end or length has been.
    let mut signs = 0;
    // This is hot. Whether neighbours touch is unpredictable, so that is decided without a branch.
    for &[start, end] in pairs {
        signs |= start | end | end.wrapping_sub(start);
        if start == end {
            continue;
        }
        let is_apart = start != current[1];
        current = [std::hint::select_unpredictable(is_apart, start, current[0]), end];
        count += usize::from(is_apart);
        // Only a first interval that starts at -1 opens no row, and `signs` has seen it.
        let Some(row) = out.get_mut(count.wrapping_sub(1)) else { break };
        *row = current;
    }
    if signs < 0 { Err(first_invalid(pairs)) } else { Ok(count) }
}

/// A checked list of intervals, in elements.
pub struct Intervals {
    /// Each non-empty interval's start, and its end in the packed data.
    pub rows: Vec<[u64; 2]>,
    /// The largest end, which is the fewest elements that the flat buffer may have.
    reach: u64,
    /// An element that two intervals share. Finding one takes a sort, which only a scatter needs.
    overlap: OnceLock<Option<u64>>,
}

impl Intervals {
    pub fn new(pairs: &[[i64; 2]]) -> Result<Self> {
        let mut rows = Vec::with_capacity(pairs.len());
        let mut packed_end = 0u64;
        let mut reach = 0;
        let mut is_ascending = true;
        for &[start, end] in pairs {
            if start < 0 || end < start {
                return Err(first_invalid(pairs));
            }
            let (start, end) = (start as u64, end as u64);
            is_ascending &= start >= reach;
            reach = reach.max(end);
            if start < end {
                packed_end = packed_end.saturating_add(end - start);
                rows.push([start, packed_end]);
            }
        }
        ensure!(reach <= MAX_SIZE, "an interval ends at {reach}, out of range of any tensor");
        bounded(packed_end)?;
        let overlap = if is_ascending { OnceLock::from(None) } else { OnceLock::new() };
        Ok(Self { rows, reach, overlap })
    }

    /// The number of packed elements.
    pub fn numel(&self) -> u64 {
        self.rows.last().map_or(0, |&[_, packed_end]| packed_end)
    }

    fn packed_start(&self, row: usize) -> u64 {
        row.checked_sub(1).map_or(0, |before| self.rows[before][1])
    }

    fn find_overlap(&self) -> Option<u64> {
        let flat_range = |(row, &[start, packed_end]): (usize, &[u64; 2])| {
            start..start + packed_end - self.packed_start(row)
        };
        let mut ranges: Vec<_> = self.rows.iter().enumerate().map(flat_range).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        let pair = ranges.windows(2).find(|pair| pair[1].start < pair[0].end)?;
        Some(pair[1].start)
    }

    /// Checks a copy between tensors of these element counts. `scatter` writes the flat one.
    pub fn check(&self, flat: u64, packed: u64, scatter: bool) -> Result<()> {
        let reach = self.reach;
        ensure!(reach <= flat, "an interval ends at {reach}, out of range of {flat} elements");
        let numel = self.numel();
        ensure!(
            numel == packed,
            "wrong size: the intervals cover {numel} elements, but the packed tensor has {packed}"
        );
        if scatter && let Some(element) = self.overlap.get_or_init(|| self.find_overlap()) {
            return Err(Error(format!("intervals overlap: element {element} is written twice")));
        }
        Ok(())
    }

    /// Gathers the intervals of `flat` into `packed`, or with `scatter`, copies the other way.
    pub fn copy(
        &self,
        flat: &Buffer,
        packed: &Buffer,
        itemsize: usize,
        scatter: bool,
        (threads, stream): CopyOptions,
    ) -> Result<()> {
        ensure!(
            itemsize > 0 && packed.len().is_multiple_of(itemsize),
            "the packed data is not whole elements of {itemsize} bytes"
        );
        self.check((flat.len() / itemsize) as u64, (packed.len() / itemsize) as u64, scatter)?;
        ensure!(!flat.overlaps(packed), "source and destination overlap in memory");
        let destination = if scatter { flat } else { packed };
        ensure!(destination.writable(), "the destination is read-only");

        // The runs of a share of the packed elements, which may begin and end within an interval.
        let runs_of = |share: Range<u64>| {
            let first_row = self.rows.partition_point(|&[_, packed_end]| packed_end <= share.start);
            let mut position = share.start;
            let mut skip = position - self.packed_start(first_row);
            self.rows[first_row..].iter().map_while(move |&[start, packed_end]| {
                let len = (packed_end.min(share.end) - position) as usize * itemsize;
                let in_flat = flat.at((start + skip) as usize * itemsize);
                let in_packed = packed.at(position as usize * itemsize);
                position = packed_end.min(share.end);
                skip = 0;
                let (src, dst) = if scatter { (in_packed, in_flat) } else { (in_flat, in_packed) };
                (len > 0).then_some(Run { src, dst, len })
            })
        };
        let mean_len = packed.len() / self.rows.len().max(1);
        engine::in_shares(self.numel(), packed.len() as u64, threads, |share| {
            // SAFETY: `check` put every run inside both buffers, and the writes are disjoint.
            unsafe { engine::copy(runs_of(share), mean_len, stream) }
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_keeps_order_and_drops_empties() {
        let pairs = [[8, 9], [0, 2], [5, 5], [2, 4], [3, 6]];
        let mut out = [[0; 2]; 5];
        let count = merge(&pairs, &mut out).unwrap();
        assert_eq!(out[..count], [[8, 9], [0, 4], [3, 6]]);
        assert!(merge(&[[3, 1]], &mut out).unwrap_err().0.contains("reversed"));
        assert!(merge(&[[-1, 1]], &mut out).unwrap_err().0.contains("negative"));
    }

    #[test]
    fn threads_gather_and_scatter_what_a_plain_loop_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        for longest in [40, 700, 3 << 20] {
            let (mut pairs, mut at) = (vec![], 0);
            while at < 4 << 20 {
                let start = at + rng.i64(0..9);
                at = start + rng.i64(0..longest);
                pairs.push([start, at]);
            }
            rng.shuffle(&mut pairs);
            let mut flat: Vec<u8> = (0..2 * at).map(|_| rng.u8(..)).collect();
            let bytes = |&[start, end]: &[i64; 2]| 2 * start as usize..2 * end as usize;
            let expected: Vec<u8> = pairs.iter().flat_map(|p| flat[bytes(p)].to_vec()).collect();
            let mut restored = vec![0; flat.len()];
            pairs.iter().for_each(|p| restored[bytes(p)].copy_from_slice(&flat[bytes(p)]));

            let intervals = Intervals::new(&pairs).unwrap();
            let mut packed = vec![0; expected.len()];
            intervals
                .copy(&Buffer::of(&mut flat), &Buffer::of(&mut packed), 2, false, (3, true))
                .unwrap();
            assert!(packed == expected);
            flat.fill(0);
            intervals
                .copy(&Buffer::of(&mut flat), &Buffer::of(&mut packed), 2, true, (3, false))
                .unwrap();
            assert!(flat == restored);
        }
    }

    #[test]
    fn intervals_may_be_read_twice_but_not_written_twice() {
        let intervals = Intervals::new(&[[4, 8], [0, 5]]).unwrap();
        assert_eq!(intervals.check(8, 9, false), Ok(()));
        assert!(intervals.check(8, 9, true).unwrap_err().0.contains("element 4"));
        assert!(intervals.check(7, 9, false).unwrap_err().0.contains("out of range"));
    }
}
