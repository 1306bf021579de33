//! Where some of a page's words lie. A page is views laid end to end, each in row-major order.

use crate::copy::engine::{Buffer, prefetch};
use crate::error::{Result, ensure};
use crate::matrix::Matrix;
use crate::view::{View, views};

/// How many writes are asked for before the first is made.
const AHEAD: usize = 24;

/// A view's dims from the last, each with its size and step. Those that continue another join it.
fn dims_of(view: &View) -> Vec<(u64, [u64; 2])> {
    let all = (0..view.shape.len()).rev().map(|dim| (view.shape[dim] as u64, view.step(dim)));
    let mut dims = Vec::from_iter(all.filter(|&(size, _)| size > 1));
    dims.dedup_by(|outer, inner| {
        let continues = outer.1 == inner.1.map(|step| step.saturating_mul(inner.0));
        if continues {
            inner.0 *= outer.0;
        }
        continues
    });
    dims
}

/// The buffer and the offset of each position. They ascend, and all lie in buffers of those sizes.
pub fn locate(
    table: Matrix,
    mut positions: &[u32],
    word: usize,
    len: impl Fn(usize) -> usize,
) -> Result<Vec<[usize; 2]>> {
    let (mut found, mut begin) = (Vec::with_capacity(positions.len()), 0);
    for view in views(table)? {
        let view = view?;
        let (dims, end) = (dims_of(&view), begin + view.bytes);
        let (length, [hop, stride]) = dims.first().copied().unwrap_or((1, [0, 0]));
        // Only a row's first position costs divisions.
        while let Some(first) = positions.first().map(|&i| u64::from(i)).filter(|&i| i < end) {
            ensure!(first >= begin, "a patch's positions must ascend");
            let (mut left, mut at) = ((first - begin) / length, [view.buffer, view.offset]);
            let row = begin + left * length..begin + (left + 1) * length;
            for &(size, step) in dims.iter().skip(1) {
                at = [at[0] + left % size * step[0], at[1] + left % size * step[1]];
                left /= size;
            }
            let done = found.len();
            for i in positions.iter().map(|&i| u64::from(i)).take_while(|i| row.contains(i)) {
                let along = i - row.start;
                let [buffer, offset] = [at[0] + along * hop, at[1] + along * stride];
                let [buffer, offset] = [buffer as usize, offset as usize];
                ensure!(
                    offset + word <= len(buffer),
                    "a patch would write outside buffer {buffer}"
                );
                found.push([buffer, offset]);
            }
            positions = &positions[found.len() - done..];
        }
        begin = end;
    }
    ensure!(positions.is_empty(), "a patch goes past the end of its page");
    Ok(found)
}

/// Writes a word of `values` at each position.
pub fn scatter(table: Matrix, positions: &[u32], values: &[u8], buffers: &[Buffer]) -> Result<()> {
    let Some(word) = values.len().checked_div(positions.len()) else { return Ok(()) };
    ensure!(word > 0 && word * positions.len() == values.len(), "each position needs one word");
    let len = |i: usize| buffers.get(i).filter(|buffer| buffer.writable()).map_or(0, Buffer::len);
    let places = locate(table, positions, word, len)?;
    let address = |&[buffer, offset]: &[usize; 2]| buffers[buffer].at(offset);
    for (i, (place, value)) in places.iter().zip(values.chunks(word)).enumerate() {
        places.get(i + AHEAD).into_iter().for_each(|later| prefetch(address(later), 1));
        // SAFETY: `locate` has checked the place.
        unsafe {
            match *value {
                [a, b] => address(place).cast::<[u8; 2]>().write([a, b]),
                _ => std::ptr::copy_nonoverlapping(value.as_ptr(), address(place), word),
            }
        }
    }
    Ok(())
}
