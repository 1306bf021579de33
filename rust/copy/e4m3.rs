//! The float8_e4m3fn format of block FP8's codes.
//!
//! A code has a sign, four bits of exponent with a bias of 7, and three of mantissa. There is no
//! infinity: the magnitude 0x7f is a NaN, and 0x7e is the largest value, 448. Magnitudes below 8
//! are subnormal, in steps of 1/512.

use crate::copy::convert::Float;

pub(super) struct E4m3;

/// The difference between the exponent biases, in an `f32`'s exponent field.
const REBIAS: u32 = 120 << 23;
/// The bits of the smallest normal value, 2^-6, as an `f32`.
pub(super) const MIN_NORMAL: u32 = REBIAS + (1 << 23);
/// What the exponent of `narrow`'s sum adds to a code, and must be taken off again.
pub(super) const SUM_BIAS: u32 = (MIN_NORMAL + (20 << 23)) >> 20;

impl Float for E4m3 {
    type Bits = u8;
    const MAGNITUDE: u8 = 0x7f;

    #[inline(always)]
    fn widen(bits: u8) -> f32 {
        let sign = u32::from(bits & 0x80) << 24;
        let magnitude = u32::from(bits & 0x7f);
        let normal =
            if magnitude == 0x7f { f32::NAN.to_bits() } else { (magnitude << 20) + REBIAS };
        let subnormal = magnitude as i32 as f32 / 512.0;
        f32::from_bits(sign | if magnitude < 8 { subnormal.to_bits() } else { normal })
    }

    /// Clamps to 448. The value must not be a NaN.
    #[inline(always)]
    fn narrow(value: f32) -> u8 {
        let magnitude = value.abs().to_bits().min(448f32.to_bits());
        // Adding 2^20 times the value's own power of two leaves three bits, rounded to even.
        let power = (magnitude & 0x7f80_0000).max(MIN_NORMAL) + (20 << 23);
        let sum = (f32::from_bits(magnitude) + f32::from_bits(power)).to_bits();
        // The sum's low bits count eighths of that power, and its exponent gives the code's.
        (sum + (sum >> 20) - SUM_BIAS) as u8 | ((value.to_bits() >> 24) as u8 & 0x80)
    }
}
