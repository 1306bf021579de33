//! The records of published patches, made and applied for many tensors in one call.
//!
//! A *record* brings one page of a tensor up to date. Its header has the page's first byte within
//! the tensor (8 bytes), the page's size (4) and the length of the data that follows (4). That data
//! is the new page if it is as long, and otherwise a patch. docs/publishing.md defines the format.

use crate::copy::engine::{Buffer, map_in_threads};
use crate::delta::codec::{self, WordFormat};
use crate::error::{Error, Result, ensure};

const HEADER_BYTES: usize = 16;
const LARGEST_PAGE_BYTES: usize = 1 << 20;

/// A page's first byte among the held values, among the new ones and within its tensor; its size.
pub type PageRow = [usize; 4];
/// A tensor's first byte among the held values and its size; then the same of its records.
pub type TensorRow = [usize; 4];

/// Refuses ranges, as (first byte, size), that overlap or that leave the writable `buffer`.
fn ensure_apart(buffer: &Buffer, ranges: impl Iterator<Item = (usize, usize)>) -> Result<()> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_unstable();
    let mut end = 0;
    for (begin, len) in ranges {
        ensure!(begin >= end, "two ranges of a buffer overlap");
        end = begin.saturating_add(len);
    }
    ensure!(end <= buffer.writable_len(), "a range lies beyond its buffer");
    Ok(())
}

fn record_of(held: &mut [u8], new: &mut [u8], begin: usize, form: WordFormat) -> Result<Vec<u8>> {
    let (patch, _, _) = codec::encode(held, new, form, usize::MAX)?;
    let data = patch.as_deref().unwrap_or(held);
    if data.is_empty() {
        return Ok(Vec::new());
    }
    let sizes = [held.len(), data.len()].map(|size| (size as u32).to_le_bytes());
    Ok([&(begin as u64).to_le_bytes()[..], &sizes[0], &sizes[1], data].concat())
}

/// Brings pages of `held` to their values in `new`, which is used up. Returns each page's record,
/// which is empty if nothing has changed.
pub fn make(
    held: &Buffer,
    new: &Buffer,
    pages: &[PageRow],
    form: WordFormat,
    threads: usize,
) -> Result<Vec<Vec<u8>>> {
    ensure!(!held.overlaps(new), "the held values and the new ones overlap");
    ensure!(pages.iter().all(|page| page[3] <= LARGEST_PAGE_BYTES), "a page is too large");
    ensure_apart(held, pages.iter().map(|page| (page[0], page[3])))?;
    ensure_apart(new, pages.iter().map(|page| (page[1], page[3])))?;

    let bytes = pages.iter().map(|page| page[3]).sum();
    let records = map_in_threads(pages.len(), bytes, threads, |index| {
        let [held_at, new_at, begin, len] = pages[index];
        // SAFETY: each page lies within both buffers, and apart from all other pages.
        let [held, new] = [held.at(held_at), new.at(new_at)]
            .map(|start| unsafe { std::slice::from_raw_parts_mut(start, len) });
        record_of(held, new, begin, form)
    });
    records.into_iter().collect()
}

/// Applies one tensor's records, which are not trusted. After an error its bytes mean nothing.
fn patch_tensor(tensor: &mut [u8], mut records: &[u8], form: WordFormat) -> Result<()> {
    let too_long = || Error("a record goes past the end of its patch or of its tensor".into());
    while !records.is_empty() {
        let (header, rest) = records.split_at_checked(HEADER_BYTES).ok_or_else(too_long)?;
        let field = |bytes: &[u8]| bytes.iter().rfold(0, |sum, &byte| sum << 8 | byte as usize);
        let [begin, page_bytes, data_bytes] =
            [&header[..8], &header[8..12], &header[12..]].map(field);
        if data_bytes > page_bytes || page_bytes > LARGEST_PAGE_BYTES {
            return Err(too_long());
        }
        let page = tensor.get_mut(begin..begin.saturating_add(page_bytes)).ok_or_else(too_long)?;
        let (data, rest) = rest.split_at_checked(data_bytes).ok_or_else(too_long)?;
        if data_bytes == page_bytes {
            page.copy_from_slice(data);
        } else {
            codec::decode(page, data, form, usize::MAX)?;
        }
        records = rest;
    }
    Ok(())
}

/// Applies records to tensors in `held`, and returns for each tensor whether its records fitted.
pub fn apply(
    held: &Buffer,
    records: &[u8],
    tensors: &[TensorRow],
    form: WordFormat,
    threads: usize,
) -> Result<Vec<bool>> {
    ensure_apart(held, tensors.iter().map(|tensor| (tensor[0], tensor[1])))?;
    let bytes = tensors.iter().map(|tensor| tensor[1]).sum();
    Ok(map_in_threads(tensors.len(), bytes, threads, |index| {
        let [held_at, len, records_at, records_len] = tensors[index];
        // SAFETY: each tensor lies within the buffer, and apart from all other tensors.
        let tensor = unsafe { std::slice::from_raw_parts_mut(held.at(held_at), len) };
        let own = records.get(records_at..records_at.saturating_add(records_len));
        own.is_some_and(|own| patch_tensor(tensor, own, form).is_ok())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_bring_a_copy_up_to_date_and_cut_ones_do_not_fit() {
        let form = (1, 0, 0);
        let old: Vec<u8> = (0..3000).map(|at| at as u8).collect();
        let mut wanted = old.clone();
        wanted[5] += 1;
        wanted[2000..].iter_mut().for_each(|byte| *byte = fastrand::u8(..));
        let (mut held, mut new) = (old.clone(), wanted.clone());
        let pages = [0, 1000, 2000].map(|at| [at, at, at, 1000]);
        let made = make(&Buffer::of(&mut held), &Buffer::of(&mut new), &pages, form, 1).unwrap();
        assert!(held == wanted && made[0].len() < 40 && made[1].is_empty());

        let records = made.concat();
        for (len, fits) in [(records.len() - 1, false), (records.len(), true)] {
            let mut copy = old.clone();
            let found = apply(&Buffer::of(&mut copy), &records, &[[0, 3000, 0, len]], form, 1);
            assert_eq!((found.unwrap(), copy == wanted), (vec![fits], fits));
        }
    }
}
