//! Streams of bits, lowest first, with Rice and exponential Golomb codes.
//!
//! Both codes begin with a number in *unary*: so many zeros, and then a one. With a parameter `k`:
//!
//! - The Rice code of `v` is `v >> k` in unary, and then the lowest `k` bits of `v`.
//! - For the Golomb code, let `n` be the place of the highest bit of `v + 2^k`. The code is `n - k`
//!   in unary, and then the `n` bits below that one. It stays short for a rare, large value.

use crate::error::{Result, ensure};

#[derive(Default)]
pub struct Writer {
    bytes: Vec<u8>,
    /// The bits that are not yet in `bytes`. Between calls there are fewer than 64.
    pending: u128,
    pending_bits: u32,
}

impl Writer {
    /// Writes the lowest `count` bits of `value`, which may be all 64.
    #[inline(always)]
    pub fn put(&mut self, value: u64, count: u32) {
        self.pending |= (u128::from(value) & ((1 << count) - 1)) << self.pending_bits;
        self.pending_bits += count;
        if self.pending_bits >= 64 {
            self.bytes.extend((self.pending as u64).to_le_bytes());
            self.pending >>= 64;
            self.pending_bits -= 64;
        }
    }

    /// Writes `zeros` in unary, and then the lowest `count` bits of `value`.
    #[inline(always)]
    fn put_after_unary(&mut self, zeros: u64, value: u64, count: u32) {
        if zeros + u64::from(count) < 64 {
            return self.put((value << 1 | 1) << zeros, zeros as u32 + 1 + count);
        }
        (0..zeros / 64).for_each(|_| self.put(0, 64));
        self.put(1 << (zeros % 64), zeros as u32 % 64 + 1);
        self.put(value, count);
    }

    #[inline(always)]
    pub fn rice(&mut self, value: u64, k: u32) {
        self.put_after_unary(value >> k, value, k);
    }

    /// `value` must be below 2^63.
    #[inline(always)]
    pub fn golomb(&mut self, value: u64, k: u32) {
        let shifted = value + (1 << k);
        self.put_after_unary((shifted.ilog2() - k).into(), shifted, shifted.ilog2());
    }

    /// The stream, padded with zeros to a whole byte.
    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.extend(&self.pending.to_le_bytes()[..self.pending_bits.div_ceil(8) as usize]);
        self.bytes
    }
}

/// The bits that one load of eight bytes always gives, wherever in a byte it begins.
const PEEK_BITS: u32 = 56;

pub struct Reader<'a> {
    bytes: &'a [u8],
    /// In bits.
    position: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    /// The next `PEEK_BITS` bits and perhaps more, with zeros past the end.
    #[inline(always)]
    fn peek(&self) -> u64 {
        let rest = self.bytes.get(self.position / 8..).unwrap_or_default();
        let padded = || std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0));
        u64::from_le_bytes(rest.first_chunk().copied().unwrap_or_else(padded))
            >> (self.position % 8)
    }

    #[inline(always)]
    fn skip(&mut self, count: u32) -> Result<()> {
        self.position += count as usize;
        ensure!(self.position <= 8 * self.bytes.len(), "a patch is cut short");
        Ok(())
    }

    /// Reads a number of `count` bits, which must be fewer than 64.
    #[inline(always)]
    pub fn take(&mut self, count: u32) -> Result<u64> {
        let mut take_part = |count: u32| {
            let value = self.peek() & ((1 << count) - 1);
            self.skip(count).map(|()| value)
        };
        if count <= PEEK_BITS {
            take_part(count)
        } else {
            Ok(take_part(PEEK_BITS)? | take_part(count - PEEK_BITS)? << PEEK_BITS)
        }
    }

    #[inline(always)]
    fn unary(&mut self) -> Result<u64> {
        let mut zeros = 0;
        while self.peek() == 0 {
            self.skip(PEEK_BITS)?;
            zeros += u64::from(PEEK_BITS);
        }
        let last = self.peek().trailing_zeros();
        self.skip(last + 1).map(|()| zeros + u64::from(last))
    }

    /// A value too large for 64 bits comes out as about the largest.
    #[inline(always)]
    pub fn rice(&mut self, k: u32) -> Result<u64> {
        Ok(self.unary()?.saturating_mul(1 << k) | self.take(k)?)
    }

    #[inline(always)]
    pub fn golomb(&mut self, k: u32) -> Result<u64> {
        let length = self.unary()? + u64::from(k);
        ensure!(length < 64, "a patch has a number of over 64 bits");
        Ok((1 << length | self.take(length as u32)?) - (1 << k))
    }

    /// Checks that nothing but padding is left.
    pub fn finish(self) -> Result<()> {
        ensure!(self.position.div_ceil(8) == self.bytes.len(), "a patch has bytes after its end");
        Ok(())
    }
}
