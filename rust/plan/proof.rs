//! The exactly-once proof: do these views write every byte of their buffers, and none twice?
//!
//! It runs on the very views that will be written, and shares no reasoning with the planner. Each
//! view is expanded into contiguous runs of bytes. Sorted, a buffer's runs must follow one another
//! with no overlap and no gap. Views that lie side by side are joined first, so that most buffers
//! come to a single run.

use crate::error::{MAX_ROWS, Result, bounded, ensure, size};
use crate::matrix::Matrix;
use crate::view::{Loop, coalesce, iterations, views, walk};

/// A buffer, a byte in it, and whether that byte is written twice rather than never.
pub type Fault = (u64, u64, bool);

/// The bytes that a view writes: a contiguous run, repeated by some loops.
struct Footprint {
    buffer: u64,
    offset: u64,
    run_bytes: u64,
    loops: Vec<Loop<1>>,
}

/// Finds the first byte that is written twice or, given the buffers' `sizes`, never.
pub fn first_fault(writes: Matrix, sizes: Option<&[i64]>) -> Result<Option<Fault>> {
    let footprints = join_neighbours(footprints_of(writes, sizes)?);
    let gaps_count = sizes.is_some();
    let sizes = sizes.unwrap_or_default();

    let mut covered_bytes = vec![0; sizes.len()];
    for in_buffer in footprints.chunk_by(|left, right| left.buffer == right.buffer) {
        let buffer = in_buffer[0].buffer;
        let mut next = 0;
        for (start, end) in sorted_runs(in_buffer)? {
            if start < next || (start > next && gaps_count) {
                return Ok(Some((buffer, start.min(next), start < next)));
            }
            next = end;
        }
        if let Some(covered) = covered_bytes.get_mut(buffer as usize) {
            *covered = next;
        }
    }

    // What is left is a gap at a buffer's end, or a buffer that nothing writes.
    for (buffer, (covered, &size)) in covered_bytes.into_iter().zip(sizes).enumerate() {
        if covered != size as u64 {
            return Ok(Some((buffer as u64, covered, false)));
        }
    }
    Ok(None)
}

/// The footprints of the views that are not empty. With `sizes`, each must lie within its buffer.
fn footprints_of(writes: Matrix, sizes: Option<&[i64]>) -> Result<Vec<Footprint>> {
    let mut footprints = vec![];
    let mut total_bytes = 0;
    for view in views(writes)? {
        let view = view?;
        if view.volume == 0 {
            continue;
        }
        ensure!(view.buffer_count == 1, "a write spans several buffers");
        // With the total bounded, joining footprints cannot overflow.
        total_bytes = bounded(total_bytes + view.volume)?;
        if let Some(sizes) = sizes {
            let buffer_bytes = size(sizes.get(view.buffer as usize).copied().unwrap_or(0))?;
            ensure!(view.end <= buffer_bytes, "a write passes the end of buffer {}", view.buffer);
        }

        let dims = view.shape.iter().zip(view.strides);
        let loops =
            dims.map(|(&count, &stride)| Loop { count: count as u64, strides: [stride as u64] });
        let (run_bytes, loops) = coalesce(loops.collect(), [1]);
        footprints.push(Footprint { buffer: view.buffer, offset: view.offset, run_bytes, loops });
    }
    Ok(footprints)
}

/// Joins blocks that lie side by side, so that a column split costs its blocks and not its rows.
///
/// The result is sorted by buffer.
fn join_neighbours(mut footprints: Vec<Footprint>) -> Vec<Footprint> {
    footprints.sort_unstable_by_key(|footprint| (footprint.buffer, footprint.offset));
    footprints.dedup_by(|right, left| {
        let is_beside = left.buffer == right.buffer
            && left.offset + left.run_bytes == right.offset
            && left.loops == right.loops;
        if is_beside {
            // The longer run may fill a whole row, and so absorb a loop.
            let joined_run = Loop { count: left.run_bytes + right.run_bytes, strides: [1] };
            let loops = [&[joined_run], &left.loops[..]].concat();
            (left.run_bytes, left.loops) = coalesce(loops, [1]);
        }
        is_beside
    });
    footprints
}

/// The (start, end) of every run of these footprints, in ascending order.
fn sorted_runs(footprints: &[Footprint]) -> Result<Vec<(u64, u64)>> {
    let count: u64 = footprints.iter().map(|footprint| iterations(&footprint.loops)).sum();
    ensure!(count <= MAX_ROWS, "a tensor is written in more than {MAX_ROWS} interleaved runs");
    let mut runs = vec![];
    for footprint in footprints {
        walk(&footprint.loops, [footprint.offset], &mut |[start]| {
            runs.push((start, start + footprint.run_bytes))
        });
    }
    runs.sort_unstable();
    Ok(runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_counting_every_byte() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut outcomes = [0; 3];
        for _ in 0..20_000 {
            // A 4 x 6 buffer in four blocks, with one number nudged half of the time.
            let (r, c) = (rng.i64(0..=4), rng.i64(0..=6));
            let mut blocks = [
                [0, 0, r, c, 6, 1],
                [0, c, r, 6 - c, 6, 1],
                [0, 6 * r, c, 4 - r, 1, 6],
                [0, 6 * r + c, 4 - r, 6 - c, 6, 1],
            ];
            if rng.bool() {
                let number = &mut blocks[rng.usize(..4)][rng.usize(1..6)];
                *number = (*number + rng.i64(-1..=1)).max(0);
            }
            let mut counts = [0; 99];
            for [_, offset, n, m, s, t] in blocks {
                (0..n * m).for_each(|i| counts[(offset + i / m * s + i % m * t) as usize] += 1);
            }
            let found = first_fault(Matrix::new(blocks.as_flattened(), 6).unwrap(), Some(&[24]));
            if counts[24..].iter().any(|&n| n > 0) {
                assert!(found.is_err());
                continue;
            }
            let bad = counts[..24].iter().position(|&n| n != 1);
            assert_eq!(found, Ok(bad.map(|at| (0, at as u64, counts[at] > 1))), "{blocks:?}");
            outcomes[bad.map_or(1, |at| counts[at].min(2))] += 1;
        }
        assert!(outcomes.iter().all(|&n| n > 100), "{outcomes:?}");
    }
}
