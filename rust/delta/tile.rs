//! Counts the words of each class in a tile, a part of a page whose tables stay in the first cache.

use crate::masks::{BLOCK, Masks};

pub const CLASSES: usize = 16;
const BLOCKS: usize = 256;
pub const TILE: usize = BLOCKS * BLOCK;

/// A word's *ordinal* is how many words of its class come before it in the page.
pub struct Tile {
    /// By each value of a class's two low bits, and then of its two high ones, the words with it.
    halves: [[u64; BLOCKS]; 8],
    /// By class, how many of the tile's words come before each block.
    before: [[u16; BLOCKS]; CLASSES],
    ordinals: [std::ops::Range<u32>; CLASSES],
}

impl Tile {
    pub fn new() -> Self {
        let ordinals = Default::default();
        Self { halves: [[0; BLOCKS]; 8], before: [[0; BLOCKS]; CLASSES], ordinals }
    }

    #[inline(always)]
    fn mask(&self, class: usize, block: usize) -> u64 {
        self.halves[class % 4][block] & self.halves[4 + class / 4][block]
    }

    #[inline(always)]
    fn set(&mut self, masks: impl Masks, block: usize, classes: [u8; BLOCK], words: u64) {
        let with = |bit: u8| masks.equal(&classes.map(|class| class & bit), bit);
        for (half, (low, high)) in [(with(1), with(2)), (with(4), with(8))].into_iter().enumerate()
        {
            let values = [!low & !high, low & !high, !low & high, low & high];
            for (value, mask) in values.into_iter().enumerate() {
                self.halves[4 * half + value][block] = mask & words;
            }
        }
    }

    /// Moves on to the page's next words, of which there are at most `TILE`.
    #[inline(always)]
    pub fn advance<W: Copy>(&mut self, masks: impl Masks, words: &[W], class: impl Fn(W) -> u8) {
        let (blocks, rest) = words.as_chunks::<BLOCK>();
        for (at, block) in (0..BLOCKS).zip(blocks) {
            self.set(masks, at, std::array::from_fn(|i| class(block[i])), u64::MAX);
        }
        if blocks.len() < BLOCKS {
            self.halves.iter_mut().for_each(|half| half[blocks.len()..].fill(0));
            let classes = std::array::from_fn(|i| rest.get(i).copied().map_or(0, &class));
            self.set(masks, blocks.len(), classes, (1 << rest.len()) - 1);
        }
        for class in 0..CLASSES {
            let (first, mut count) = (self.ordinals[class].end, 0);
            for block in 0..BLOCKS {
                self.before[class][block] = count as u16;
                count += self.mask(class, block).count_ones();
            }
            self.ordinals[class] = first..first + count;
        }
    }

    #[inline(always)]
    pub fn ordinal(&self, class: usize, position: usize) -> u32 {
        let (block, below) = (position / BLOCK, (1 << (position % BLOCK)) - 1);
        let within = (self.mask(class, block) & below).count_ones();
        self.ordinals[class].start + u32::from(self.before[class][block]) + within
    }

    /// In the tile, if the word of that ordinal is there.
    #[inline(always)]
    pub fn position(&self, masks: impl Masks, class: usize, ordinal: u32) -> Option<usize> {
        let (ordinals, before) = (&self.ordinals[class], &self.before[class]);
        let ordinal = ordinals.contains(&ordinal).then(|| (ordinal - ordinals.start) as u16)?;
        let block = before.partition_point(|&count| count <= ordinal) - 1;
        let bit = masks.select(self.mask(class, block), (ordinal - before[block]).into());
        Some(block * BLOCK + bit as usize)
    }
}
