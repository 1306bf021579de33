//! Where some of a page's words lie. A page is views laid end to end, each in row-major order.

use crate::copy::engine::{Buffer, prefetch};
use crate::error::{Result, ensure};
use crate::matrix::Matrix;
use crate::view::views;

/// How many writes are asked for before the first is made.
const AHEAD: usize = 24;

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
        let (inside, rest) =
            positions.split_at(positions.partition_point(|&i| u64::from(i) < begin + view.bytes));
        let dims = Vec::from_iter((0..view.shape.len()).rev().filter(|&d| view.shape[d] > 1));
        for &position in inside {
            ensure!(u64::from(position) >= begin, "a patch's positions must ascend");
            let (mut left, mut at) = (u64::from(position) - begin, [view.buffer, view.offset]);
            for &dim in &dims {
                let (size, [hop, stride]) = (view.shape[dim] as u64, view.step(dim));
                let index;
                (left, index) = if left < size { (0, left) } else { (left / size, left % size) };
                at = [at[0] + index * hop, at[1] + index * stride];
            }
            let [buffer, offset] = at.map(|n| n as usize);
            ensure!(offset + word <= len(buffer), "a patch would write outside buffer {buffer}");
            found.push([buffer, offset]);
        }
        (positions, begin) = (rest, begin + view.bytes);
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
