//! Streams of bits, lowest first, with Rice and exponential Golomb codes.

use crate::error::{Result, ensure};

#[derive(Default)]
pub struct Writer {
    bytes: Vec<u8>,
    pending: u128,
    count: u32,
}

impl Writer {
    /// The lowest `count` bits of `value`, which may be all 64.
    #[inline(always)]
    pub fn put(&mut self, value: u64, count: u32) {
        self.pending |= (u128::from(value) & ((1 << count) - 1)) << self.count;
        self.count += count;
        if self.count >= 64 {
            self.bytes.extend((self.pending as u64).to_le_bytes());
            (self.pending, self.count) = (self.pending >> 64, self.count - 64);
        }
    }

    /// So many zeros, a one, and then the lowest `count` bits of `value`.
    #[inline(always)]
    fn after_zeros(&mut self, zeros: u64, value: u64, count: u32) {
        if zeros + u64::from(count) < 64 {
            return self.put((value << 1 | 1) << zeros, zeros as u32 + 1 + count);
        }
        (0..zeros / 64).for_each(|_| self.put(0, 64));
        self.put(1 << (zeros % 64), zeros as u32 % 64 + 1);
        self.put(value, count);
    }

    #[inline(always)]
    pub fn rice(&mut self, value: u64, low: u32) {
        self.after_zeros(value >> low, value, low);
    }

    /// `value` is below 2^63.
    #[inline(always)]
    pub fn golomb(&mut self, value: u64, low: u32) {
        let shifted = value + (1 << low);
        self.after_zeros((shifted.ilog2() - low).into(), shifted, shifted.ilog2());
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.extend(&self.pending.to_le_bytes()[..self.count.div_ceil(8) as usize]);
        self.bytes
    }
}

const SURE: u32 = 56;

pub struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    /// The next `SURE` bits and perhaps more, with zeros past the end.
    #[inline(always)]
    fn peek(&self) -> u64 {
        let rest = self.bytes.get(self.at / 8..).unwrap_or_default();
        let padded = || std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0));
        u64::from_le_bytes(rest.first_chunk().copied().unwrap_or_else(padded)) >> (self.at % 8)
    }

    #[inline(always)]
    fn skip(&mut self, count: u32) -> Result<()> {
        self.at += count as usize;
        ensure!(self.at <= 8 * self.bytes.len(), "a patch is cut short");
        Ok(())
    }

    /// `count` is below 64.
    #[inline(always)]
    pub fn take(&mut self, count: u32) -> Result<u64> {
        let mut part = |count: u32| {
            let value = self.peek() & ((1 << count) - 1);
            self.skip(count).map(|()| value)
        };
        if count <= SURE { part(count) } else { Ok(part(SURE)? | part(count - SURE)? << SURE) }
    }

    #[inline(always)]
    fn unary(&mut self) -> Result<u64> {
        let mut zeros = 0;
        while self.peek() == 0 {
            self.skip(SURE)?;
            zeros += u64::from(SURE);
        }
        let last = self.peek().trailing_zeros();
        self.skip(last + 1).map(|()| zeros + u64::from(last))
    }

    /// A value too large for 64 bits comes out as about the largest.
    #[inline(always)]
    pub fn rice(&mut self, low: u32) -> Result<u64> {
        Ok(self.unary()?.saturating_mul(1 << low) | self.take(low)?)
    }

    #[inline(always)]
    pub fn golomb(&mut self, low: u32) -> Result<u64> {
        let length = self.unary()? + u64::from(low);
        ensure!(length < 64, "a patch has a number of over 64 bits");
        Ok((1 << length | self.take(length as u32)?) - (1 << low))
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.at.div_ceil(8) == self.bytes.len(), "a patch has bytes after its end");
        Ok(())
    }
}
