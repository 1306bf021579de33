//! Turns a word's position into its ordinal within its class, and back.
//!
//! A *tile* is a part of a page that is small enough for these tables to stay in the first cache.
//! It is made of *blocks* of 64 words, so that one `u64` can mark which of a block's words are of a
//! class. An ordinal is then the class's count before the block, plus a count of bits.

use crate::copy::engine::prefetch;
use crate::copy::run::PREFETCH_BYTES;
use crate::masks::{BLOCK, Masks};

pub const CLASSES: usize = 16;
const BLOCKS: usize = 256;
pub const TILE: usize = BLOCKS * BLOCK;

/// The classes of the words in one tile. It moves through a page with `advance`.
pub struct Tile {
    /// Masks of the words by each value of a class's two low bits, and then of its two high ones.
    /// A class's own mask is the intersection of two, which halves the table.
    halves: [[u64; BLOCKS]; 8],
    /// By class, how many of the tile's words come before each block.
    before: [[u16; BLOCKS]; CLASSES],
    /// By class, the ordinals of the tile's words.
    ordinals: [std::ops::Range<u32>; CLASSES],
    /// How many blocks have words. The tables mean nothing beyond those.
    blocks: usize,
}

impl Tile {
    pub fn new() -> Self {
        let ordinals = Default::default();
        Self { halves: [[0; BLOCKS]; 8], before: [[0; BLOCKS]; CLASSES], ordinals, blocks: 0 }
    }

    /// A bit for each of a block's words that is of `class`.
    #[inline(always)]
    fn mask(&self, class: usize, block: usize) -> u64 {
        self.halves[class % 4][block] & self.halves[4 + class / 4][block]
    }

    /// Records the classes of a block's words. `present` has a bit for each word that exists.
    #[inline(always)]
    fn set_block(&mut self, masks: impl Masks, block: usize, classes: [u8; BLOCK], present: u64) {
        let having = |bit: u8| masks.equal(&classes.map(|class| class & bit), bit);
        let bit_pairs = [(having(1), having(2)), (having(4), having(8))];
        for (half, (low, high)) in bit_pairs.into_iter().enumerate() {
            let values = [!low & !high, low & !high, !low & high, low & high];
            for (value, mask) in values.into_iter().enumerate() {
                self.halves[4 * half + value][block] = mask & present;
            }
        }
    }

    /// Moves on to the page's next words, of which there are at most `TILE`.
    ///
    /// Only the classes that are `wanted` can be asked about. One that is not is never again.
    #[inline(always)]
    pub fn advance<W: Copy>(
        &mut self,
        masks: impl Masks,
        words: &[W],
        class: impl Fn(W) -> u8,
        wanted: [bool; CLASSES],
    ) {
        let (blocks, rest) = words.as_chunks::<BLOCK>();
        for (index, block) in (0..BLOCKS).zip(blocks) {
            prefetch(block.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES), size_of_val(block));
            self.set_block(masks, index, std::array::from_fn(|i| class(block[i])), u64::MAX);
        }
        // The page's last tile may be short.
        if !rest.is_empty() {
            let classes = std::array::from_fn(|i| rest.get(i).copied().map_or(0, &class));
            self.set_block(masks, blocks.len(), classes, (1 << rest.len()) - 1);
        }
        self.blocks = words.len().div_ceil(BLOCK).min(BLOCKS);
        for class in (0..CLASSES).filter(|&class| wanted[class]) {
            let first = self.ordinals[class].end;
            let mut count = 0;
            for block in 0..self.blocks {
                self.before[class][block] = count as u16;
                count += self.mask(class, block).count_ones();
            }
            self.ordinals[class] = first..first + count;
        }
    }

    /// The ordinal of the word at a position in the tile, which must be of `class`.
    #[inline(always)]
    pub fn ordinal(&self, class: usize, position: usize) -> u32 {
        let block = position / BLOCK;
        let below = (1 << (position % BLOCK)) - 1;
        let within = (self.mask(class, block) & below).count_ones();
        self.ordinals[class].start + u32::from(self.before[class][block]) + within
    }

    /// The position in the tile of a class's word with that ordinal, if it is in this tile.
    #[inline(always)]
    pub fn position(&self, masks: impl Masks, class: usize, ordinal: u32) -> Option<usize> {
        let ordinals = &self.ordinals[class];
        let before = &self.before[class][..self.blocks];
        let ordinal = ordinals.contains(&ordinal).then(|| (ordinal - ordinals.start) as u16)?;
        let block = before.partition_point(|&count| count <= ordinal) - 1;
        let bit = masks.select(self.mask(class, block), (ordinal - before[block]).into());
        Some(block * BLOCK + bit as usize)
    }
}
