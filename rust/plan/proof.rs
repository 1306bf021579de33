//! The exactly-once proof: do these views write every byte of their buffers, and none twice?

use crate::error::{MAX_ROWS, Result, ensure, size};
use crate::matrix::Matrix;
use crate::view::{Loop, coalesce, iterations, views, walk};

/// A buffer, a byte in it, and whether that byte is written twice rather than never.
pub type Fault = (u64, u64, bool);

struct Footprint {
    buffer: u64,
    offset: u64,
    run: u64,
    loops: Vec<Loop<1>>,
}

/// Joins blocks that lie side by side, so that a column split costs its blocks and not its rows.
fn join_neighbours(mut prints: Vec<Footprint>) -> Vec<Footprint> {
    prints.sort_unstable_by_key(|print| (print.buffer, print.offset));
    prints.dedup_by(|right, left| {
        let beside = (left.buffer, left.offset + left.run) == (right.buffer, right.offset)
            && left.loops == right.loops;
        if beside {
            let loops = [&[(left.run + right.run, [1])], &left.loops[..]].concat();
            (left.run, left.loops) = coalesce(loops, [1]);
        }
        beside
    });
    prints
}

/// The first byte written twice or, given the buffers' `sizes`, never.
pub fn first_fault(writes: Matrix, sizes: Option<&[i64]>) -> Result<Option<Fault>> {
    let (mut prints, mut total) = (vec![], 0);
    for view in views(writes)? {
        let view = view?;
        if view.bytes == 0 {
            continue;
        }
        ensure!(view.buffers == 1, "a write spans several buffers");
        total = crate::error::bounded(total + view.bytes)?;
        if let Some(sizes) = sizes {
            let has = sizes.get(view.buffer as usize).map_or(Ok(0), |&n| size(n))?;
            ensure!(view.end <= has, "a write passes the end of buffer {}", view.buffer);
        }
        let loops = view.shape.iter().zip(view.strides).map(|(&n, &s)| (n as u64, [s as u64]));
        let (run, loops) = coalesce(loops.collect(), [1]);
        prints.push(Footprint { buffer: view.buffer, offset: view.offset, run, loops });
    }
    let prints = join_neighbours(prints);
    let mut covered = vec![0; sizes.map_or(0, <[i64]>::len)];
    for prints in prints.chunk_by(|a, b| a.buffer == b.buffer) {
        let buffer = prints[0].buffer;
        ensure!(
            prints.iter().map(|print| iterations(&print.loops)).sum::<u64>() <= MAX_ROWS,
            "a tensor is written in more than {MAX_ROWS} interleaved runs"
        );
        let mut runs = vec![];
        for print in prints {
            walk(&print.loops, [print.offset], &mut |[at]| runs.push((at, at + print.run)));
        }
        runs.sort_unstable();
        let mut next = 0;
        for (start, end) in runs {
            if start < next || (start > next && sizes.is_some()) {
                return Ok(Some((buffer, start.min(next), start < next)));
            }
            next = end;
        }
        if let Some(covered) = covered.get_mut(buffer as usize) {
            *covered = next;
        }
    }
    let mut ends = (0..).zip(covered).zip(sizes.unwrap_or_default());
    Ok(ends.find(|((_, end), size)| *end != **size as u64).map(|((i, end), _)| (i, end, false)))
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
