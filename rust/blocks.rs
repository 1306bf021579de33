//! The digests of a saved file's blocks. A reader of a part of the file checks only that part.

use twox_hash::XxHash3_64;

use crate::copy::engine::{Buffer, map_in_threads};
use crate::error::{Result, ensure};

/// The XXH3-64 of each of the blocks with these numbers. The file's last block may be short.
pub fn block_digests(
    file: &Buffer,
    block_bytes: usize,
    numbers: &[usize],
    seed: u64,
    threads: usize,
) -> Result<Vec<u64>> {
    ensure!(block_bytes > 0, "a block must have bytes");
    let count = file.len().div_ceil(block_bytes);
    ensure!(numbers.iter().all(|&number| number < count), "a block lies beyond its file");

    let total_bytes = numbers.len().saturating_mul(block_bytes);
    Ok(map_in_threads(numbers.len(), total_bytes, threads, |index| {
        let begin = numbers[index] * block_bytes;
        let len = block_bytes.min(file.len() - begin);
        // SAFETY: the block lies within the buffer, as was checked above.
        let block = unsafe { std::slice::from_raw_parts(file.at(begin), len) };
        XxHash3_64::oneshot_with_seed(seed, block)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_changes_the_digest_of_its_block_alone() {
        let mut bytes: Vec<u8> = (0..2500).map(|at| at as u8).collect();
        let of = |bytes: &mut [u8]| block_digests(&Buffer::of(bytes), 1000, &[0, 1, 2], 7, 1);
        let whole = of(&mut bytes).unwrap();
        for at in 0..bytes.len() {
            bytes[at] ^= 1;
            let flipped = of(&mut bytes).unwrap();
            bytes[at] ^= 1;
            let changed: Vec<_> = (0..3).filter(|&block| flipped[block] != whole[block]).collect();
            assert_eq!(changed, [at / 1000]);
        }
    }

    #[test]
    fn threads_give_the_same_digests_and_no_block_lies_outside() {
        let mut bytes: Vec<u8> = (0..5 << 20).map(|at| (at % 251) as u8).collect();
        let file = Buffer::of(&mut bytes);
        let numbers: Vec<_> = (0..80).rev().collect();
        let with = |threads| block_digests(&file, 1 << 16, &numbers, 0, threads).unwrap();
        assert_eq!(with(1), with(2));
        assert!(block_digests(&file, 1 << 16, &[80], 0, 1).is_err());
    }
}
