//! Finds and writes a page's changed words in the tensors that the page came from.
//!
//! A page is some views laid end to end, each in row-major order. Their shapes count words, and
//! their offsets and strides bytes. A position in the page thus gives a buffer and an offset.

use crate::copy::engine::{Buffer, prefetch};
use crate::error::{Result, ensure};
use crate::matrix::Matrix;
use crate::view::{Loop, View, join_continuations, views};

/// How many words are prefetched before the first is written. Nearly every write misses the cache.
const PREFETCHED_WORDS: usize = 32;

/// A view's dims from the last, with strides of [buffers, bytes]. Their order is kept.
fn loops_of(view: &View) -> Vec<Loop<2>> {
    let mut loops = vec![];
    for (dim, &extent) in view.shape.iter().enumerate().rev() {
        if extent > 1 {
            loops.push(Loop { count: extent as u64, strides: view.step(dim) });
        }
    }
    join_continuations(&mut loops);
    loops
}

/// Checks that the positions ascend and lie in the page, and that the page lies in its buffers.
fn check(
    views: &[View],
    positions: &[u32],
    word_bytes: usize,
    size_of: impl Fn(usize) -> usize,
) -> Result<()> {
    ensure!(positions.is_sorted(), "a patch's positions must ascend");
    let words = views.iter().fold(0, |sum: u64, view| sum.saturating_add(view.volume));
    let is_in_page = positions.last().is_none_or(|&last| u64::from(last) < words);
    ensure!(is_in_page, "a patch goes past the end of its page");
    for view in views.iter().filter(|view| view.volume > 0) {
        let end = view.end - 1 + word_bytes as u64;
        for buffer in view.buffer..view.buffer + view.buffer_count {
            let fits = end <= size_of(buffer as usize) as u64;
            ensure!(fits, "a patch would write outside buffer {buffer}");
        }
    }
    Ok(())
}

/// Calls `visit` with the buffer and the offset of each position, once all have been checked.
fn for_each_location(
    table: Matrix,
    mut positions: &[u32],
    word_bytes: usize,
    size_of: impl Fn(usize) -> usize,
    mut visit: impl FnMut(usize, usize),
) -> Result<()> {
    let views = views(table)?.collect::<Result<Vec<_>>>()?;
    check(&views, positions, word_bytes, size_of)?;

    let mut view_begin = 0;
    for view in &views {
        let view_end = view.volume.saturating_add(view_begin);
        let loops = loops_of(view);
        let innermost = loops.first().copied().unwrap_or(Loop { count: 1, strides: [0, 0] });
        let Loop { count: row_words, strides: [buffer_stride, byte_stride] } = innermost;
        // This is hot, so only the first position of each row costs divisions.
        while let Some(&first) = positions.first()
            && u64::from(first) < view_end
        {
            let mut row = (u64::from(first) - view_begin) / row_words;
            let row_begin = view_begin + row * row_words;
            let mut buffer = view.buffer;
            let mut offset = view.offset;
            for &Loop { count, strides } in loops.iter().skip(1) {
                buffer += row % count * strides[0];
                offset += row % count * strides[1];
                row /= count;
            }
            while let [position, later @ ..] = positions
                && let column = u64::from(*position) - row_begin
                && column < row_words
            {
                let word_buffer = buffer + column * buffer_stride;
                let word_offset = offset + column * byte_stride;
                visit(word_buffer as usize, word_offset as usize);
                positions = later;
            }
        }
        view_begin = view_end;
    }
    Ok(())
}

/// Rows of (buffer, offset) for each position, in buffers of these sizes. A GPU scatters by them.
pub fn locate(
    table: Matrix,
    positions: &[u32],
    word_bytes: usize,
    sizes: &[usize],
) -> Result<Vec<i64>> {
    let mut locations = Vec::with_capacity(2 * positions.len());
    let size_of = |buffer| sizes.get(buffer).copied().unwrap_or(0);
    for_each_location(table, positions, word_bytes, size_of, |buffer, offset| {
        locations.extend([buffer as i64, offset as i64])
    })?;
    Ok(locations)
}

/// Writes a word of `values` at each position. After an error, none has been written.
pub fn scatter(table: Matrix, positions: &[u32], values: &[u8], buffers: &[Buffer]) -> Result<()> {
    if positions.is_empty() {
        return Ok(());
    }
    let word_bytes = values.len() / positions.len();
    ensure!(
        word_bytes > 0 && word_bytes * positions.len() == values.len(),
        "each position needs one word"
    );
    let size_of = |buffer: usize| buffers.get(buffer).map_or(0, Buffer::writable_len);
    // SAFETY: `for_each_location` has checked the address.
    let write = |index: usize, address: *mut u8| unsafe {
        match values[index * word_bytes..][..word_bytes] {
            // The usual size is spared a call to memcpy.
            [low, high] => address.cast::<[u8; 2]>().write([low, high]),
            ref value => std::ptr::copy_nonoverlapping(value.as_ptr(), address, word_bytes),
        }
    };

    // A ring of the addresses that have been prefetched, and not yet written.
    let mut pending = [std::ptr::null_mut(); PREFETCHED_WORDS];
    let mut count = 0;
    for_each_location(table, positions, word_bytes, size_of, |buffer, offset| {
        let address = buffers[buffer].at(offset);
        prefetch(address, 1);
        let oldest = std::mem::replace(&mut pending[count % PREFETCHED_WORDS], address);
        if count >= PREFETCHED_WORDS {
            write(count - PREFETCHED_WORDS, oldest);
        }
        count += 1;
    })?;
    for index in count.saturating_sub(PREFETCHED_WORDS)..count {
        write(index, pending[index % PREFETCHED_WORDS]);
    }
    Ok(())
}
