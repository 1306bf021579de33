//! The float8_e4m3fn format of block FP8's codes.

use crate::copy::convert::Float;

pub(super) struct E4m3;

/// The difference between the exponent biases, in an `f32`'s exponent field.
const REBIAS: u32 = 120 << 23;
/// The smallest normal code's value, and what its exponent adds to a code in `narrow`.
pub(super) const SMALLEST: u32 = REBIAS + (1 << 23);
pub(super) const BIAS: u32 = (SMALLEST + (20 << 23)) >> 20;

impl Float for E4m3 {
    type Bits = u8;
    const MAGNITUDE: u8 = 0x7f;

    #[inline(always)]
    fn widen(bits: u8) -> f32 {
        let (sign, size) = (u32::from(bits & 0x80) << 24, u32::from(bits & 0x7f));
        let normal = if size == 0x7f { f32::NAN.to_bits() } else { (size << 20) + REBIAS };
        let tiny = size as i32 as f32 / 512.0;
        f32::from_bits(sign | if size < 8 { tiny.to_bits() } else { normal })
    }

    /// Clamps. The value is a number.
    #[inline(always)]
    fn narrow(value: f32) -> u8 {
        let size = value.abs().to_bits().min(448f32.to_bits());
        // Adding 2^20 times the value's own power of two leaves three bits, rounded to even.
        let power = (size & 0x7f80_0000).max(SMALLEST) + (20 << 23);
        let sum = (f32::from_bits(size) + f32::from_bits(power)).to_bits();
        (sum + (sum >> 20) - BIAS) as u8 | ((value.to_bits() >> 24) as u8 & 0x80)
    }
}
