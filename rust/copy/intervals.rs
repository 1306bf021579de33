//! Half-open interval lists: merging, checking, and copying to and from their packed form.

use std::ops::Range;
use std::sync::OnceLock;

use crate::copy::engine::{self, Buffer, Manner};
use crate::copy::run::Run;
use crate::error::{Error, MAX_SIZE, Result, bounded, ensure};

fn first_invalid(pairs: &[[i64; 2]]) -> Error {
    let describe = |(i, &[start, end]): (usize, &[i64; 2])| {
        let fault = match () {
            () if start < 0 || end < 0 => "is negative",
            () if end < start => "is reversed: it ends before it starts",
            () => return None,
        };
        Some(format!("interval {i}, [{start}, {end}), {fault}"))
    };
    let message = pairs.iter().enumerate().find_map(describe);
    Error(message.unwrap_or_else(|| "the intervals changed while they were read".into()))
}

/// Joins each interval to the one before it where they touch, and drops empty ones.
/// Returns how many rows of `out` it filled.
pub fn merge(pairs: &[[i64; 2]], out: &mut [[i64; 2]]) -> Result<usize> {
    ensure!(out.len() >= pairs.len(), "the output is shorter than the input");
    // Whether neighbours touch is unpredictable, so that choice is made without a branch.
    let (mut count, mut open, mut signs) = (0usize, [-1, -1], 0);
    for &[start, end] in pairs {
        signs |= start | end | end.wrapping_sub(start);
        if start == end {
            continue;
        }
        let fresh = start != open[1];
        open = [std::hint::select_unpredictable(fresh, start, open[0]), end];
        count += usize::from(fresh);
        // Only a first interval that starts at -1 opens no row, and `signs` has seen it.
        let Some(row) = out.get_mut(count.wrapping_sub(1)) else { break };
        *row = open;
    }
    if signs < 0 { Err(first_invalid(pairs)) } else { Ok(count) }
}

/// A checked list of intervals, in elements.
pub struct Intervals {
    /// Each non-empty interval's start, and its end in the packed data.
    pub rows: Vec<[u64; 2]>,
    /// The largest end.
    pub reach: u64,
    overlap: OnceLock<Option<u64>>,
}

impl Intervals {
    pub fn new(pairs: &[[i64; 2]]) -> Result<Self> {
        let mut rows = Vec::with_capacity(pairs.len());
        let (mut packed, mut reach, mut ascending) = (0u64, 0, true);
        for &[start, end] in pairs {
            if start < 0 || end < start {
                return Err(first_invalid(pairs));
            }
            let (start, end) = (start as u64, end as u64);
            ascending &= start >= reach;
            reach = reach.max(end);
            if start < end {
                packed = packed.saturating_add(end - start);
                rows.push([start, packed]);
            }
        }
        ensure!(reach <= MAX_SIZE, "an interval ends at {reach}, out of range of any tensor");
        bounded(packed)?;
        let overlap = if ascending { OnceLock::from(None) } else { OnceLock::new() };
        Ok(Self { rows, reach, overlap })
    }

    pub fn numel(&self) -> u64 {
        self.rows.last().map_or(0, |row| row[1])
    }

    fn packed_start(&self, row: usize) -> u64 {
        row.checked_sub(1).map_or(0, |before| self.rows[before][1])
    }

    /// An element that two intervals share.
    fn overlap(&self) -> Option<u64> {
        *self.overlap.get_or_init(|| {
            let span = |(i, &[start, packed]): (usize, &[u64; 2])| {
                (start, start + packed - self.packed_start(i))
            };
            let mut spans: Vec<_> = self.rows.iter().enumerate().map(span).collect();
            spans.sort_unstable_by_key(|span| span.0);
            spans.windows(2).find(|pair| pair[1].0 < pair[0].1).map(|pair| pair[1].0)
        })
    }

    /// Checks a copy between tensors of these element counts. `scatter` writes the flat one.
    pub fn check(&self, flat: u64, packed: u64, scatter: bool) -> Result<()> {
        let (reach, numel) = (self.reach, self.numel());
        ensure!(reach <= flat, "an interval ends at {reach}, out of range of {flat} elements");
        ensure!(
            numel == packed,
            "wrong size: the intervals cover {numel} elements, but the packed tensor has {packed}"
        );
        match scatter.then(|| self.overlap()).flatten() {
            Some(at) => Err(Error(format!("intervals overlap: element {at} is written twice"))),
            None => Ok(()),
        }
    }

    pub fn copy(
        &self,
        flat: &Buffer,
        packed: &Buffer,
        itemsize: usize,
        scatter: bool,
        (threads, stream): Manner,
    ) -> Result<()> {
        ensure!(
            itemsize > 0 && packed.len().is_multiple_of(itemsize),
            "the packed data is not whole elements of {itemsize} bytes"
        );
        self.check((flat.len() / itemsize) as u64, (packed.len() / itemsize) as u64, scatter)?;
        ensure!(!flat.overlaps(packed), "source and destination overlap in memory");
        ensure!(if scatter { flat } else { packed }.writable(), "the destination is read-only");
        let runs = |share: Range<u64>| {
            let first = self.rows.partition_point(|row| row[1] <= share.start);
            let mut at = share.start;
            let mut skip = at - self.packed_start(first);
            self.rows[first..].iter().map_while(move |&[start, end]| {
                let len = (end.min(share.end) - at) as usize * itemsize;
                let here = flat.at((start + skip) as usize * itemsize);
                let there = packed.at(at as usize * itemsize);
                (at, skip) = (end.min(share.end), 0);
                let (src, dst) = if scatter { (there, here) } else { (here, there) };
                (len > 0).then_some(Run { src, dst, len })
            })
        };
        let mean = packed.len() / self.rows.len().max(1);
        engine::in_shares(self.numel(), packed.len() as u64, threads, |share| {
            // SAFETY: `check` put every run inside both buffers, and the writes are disjoint.
            unsafe { engine::copy(runs(share), mean, stream) }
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
