//! Where some of a page's words lie. A page is views laid end to end, each in row-major order.

use crate::copy::engine::{Buffer, prefetch};
use crate::error::{Result, ensure};
use crate::matrix::Matrix;
use crate::view::{View, views};

/// How many writes are asked for before the first is made.
const AHEAD: usize = 32;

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

/// Gives `visit` the buffer and the offset of each position, if all lie in buffers of those sizes.
fn visit_places(
    table: Matrix,
    mut positions: &[u32],
    word: usize,
    len: impl Fn(usize) -> usize,
    mut visit: impl FnMut(usize, usize),
) -> Result<()> {
    let views = views(table)?.collect::<Result<Vec<_>>>()?;
    let words = views.iter().fold(0, |sum: u64, view| sum.saturating_add(view.bytes));
    ensure!(positions.is_sorted(), "a patch's positions must ascend");
    let last = positions.last();
    ensure!(last.is_none_or(|&i| u64::from(i) < words), "a patch goes past the end of its page");
    for view in views.iter().filter(|view| view.bytes > 0) {
        for buffer in view.buffer..view.buffer + view.buffers {
            let fits = view.end - 1 + word as u64 <= len(buffer as usize) as u64;
            ensure!(fits, "a patch would write outside buffer {buffer}");
        }
    }
    let mut begin = 0;
    for view in &views {
        let (dims, end) = (dims_of(view), view.bytes.saturating_add(begin));
        let (length, [hop, stride]) = dims.first().copied().unwrap_or((1, [0, 0]));
        // Only a row's first position costs divisions.
        while let Some(first) = positions.first().map(|&i| u64::from(i)).filter(|&i| i < end) {
            let (mut left, mut at) = ((first - begin) / length, [view.buffer, view.offset]);
            let row = begin + left * length;
            for &(size, step) in dims.iter().skip(1) {
                at = [at[0] + left % size * step[0], at[1] + left % size * step[1]];
                left /= size;
            }
            while let [position, rest @ ..] = positions
                && let along = u64::from(*position) - row
                && along < length
            {
                visit((at[0] + along * hop) as usize, (at[1] + along * stride) as usize);
                positions = rest;
            }
        }
        begin = end;
    }
    Ok(())
}

/// The buffer and the offset of each position, one after the other.
pub fn locate(table: Matrix, positions: &[u32], word: usize, sizes: &[usize]) -> Result<Vec<i64>> {
    let mut found = Vec::with_capacity(2 * positions.len());
    let len = |buffer| sizes.get(buffer).copied().unwrap_or(0);
    visit_places(table, positions, word, len, |i, at| found.extend([i as i64, at as i64]))?;
    Ok(found)
}

/// Writes a word of `values` at each position, or none at all.
pub fn scatter(table: Matrix, positions: &[u32], values: &[u8], buffers: &[Buffer]) -> Result<()> {
    let Some(word) = values.len().checked_div(positions.len()) else { return Ok(()) };
    ensure!(word > 0 && word * positions.len() == values.len(), "each position needs one word");
    let len = |i: usize| buffers.get(i).filter(|buffer| buffer.writable()).map_or(0, Buffer::len);
    // SAFETY: `visit_places` has checked the address.
    let write = |i: usize, address: *mut u8| unsafe {
        match values[i * word..][..word] {
            [a, b] => address.cast::<[u8; 2]>().write([a, b]),
            ref value => std::ptr::copy_nonoverlapping(value.as_ptr(), address, word),
        }
    };
    let (mut waiting, mut count) = ([std::ptr::null_mut(); AHEAD], 0);
    visit_places(table, positions, word, len, |buffer, offset| {
        let address = buffers[buffer].at(offset);
        prefetch(address, 1);
        let earlier = std::mem::replace(&mut waiting[count % AHEAD], address);
        if count >= AHEAD {
            write(count - AHEAD, earlier);
        }
        count += 1;
    })?;
    (count.saturating_sub(AHEAD)..count).for_each(|i| write(i, waiting[i % AHEAD]));
    Ok(())
}
