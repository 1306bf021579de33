//! Casts and blends inside a copy. Values are worked on as `f32`, and rounded once, to even.
//!
//! `csrc/floats.cuh` gives the same bits. Every NaN becomes the one that a GPU makes.
//! Nothing here branches on a value, so the compiler vectorises each loop.

use crate::copy::run::Run;
use crate::error::{Error, Result};

/// A floating-point format, whose values are handled as their bits.
pub trait Float: 'static {
    type Bits: Copy + Default + Ord + std::ops::BitAnd<Output = Self::Bits>;
    /// A mask of all bits but the sign. Magnitudes order as their bits do, with a NaN on top.
    const MAGNITUDE: Self::Bits;
    /// The value as an `f32`, which is exact.
    fn widen(bits: Self::Bits) -> f32;
    /// The nearest value of this format, with ties to even.
    fn narrow(value: f32) -> Self::Bits;
}

pub struct F32;

impl Float for F32 {
    type Bits = u32;
    const MAGNITUDE: u32 = 0x7fff_ffff;

    #[inline(always)]
    fn widen(bits: u32) -> f32 {
        f32::from_bits(bits)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u32 {
        if value.is_nan() { 0x7fff_ffff } else { value.to_bits() }
    }
}

/// Drops the last `count` bits, rounding to even.
#[inline(always)]
fn rounded(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + ((bits >> count) & 1)) >> count
}

pub struct Bf16;

impl Float for Bf16 {
    type Bits = u16;
    const MAGNITUDE: u16 = 0x7fff;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        (if value.is_nan() { 0x7fff } else { rounded(value.to_bits(), 16) }) as u16
    }
}

/// IEEE half precision. The magnitude 0x7c00 is infinity, and those below 0x400 are subnormal.
pub struct F16;

/// The difference between the exponent biases, in an `f32`'s exponent field.
const REBIAS: u32 = 112 << 23;

impl Float for F16 {
    type Bits = u16;
    const MAGNITUDE: u16 = 0x7fff;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        let sign = u32::from(bits & 0x8000) << 16;
        let magnitude = u32::from(bits & 0x7fff);
        // Rebiasing twice turns an exponent of all ones into an `f32`'s, for infinities and NaNs.
        let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
        let subnormal = magnitude as i32 as f32 / (1 << 24) as f32;
        f32::from_bits(sign | if magnitude < 0x400 { subnormal.to_bits() } else { normal })
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        let sign = (value.to_bits() >> 16) & 0x8000;
        let magnitude = value.abs().to_bits();
        // The last bit of 0.5 is worth the smallest float16, so adding rounds a subnormal.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let normal = rounded(magnitude.wrapping_sub(REBIAS), 13).min(0x7c00);
        let bits = sign | if magnitude < REBIAS + (1 << 23) { subnormal } else { normal };
        (if value.is_nan() { 0x7fff } else { bits }) as u16
    }
}

/// The share of the new value in a blend, and that of the old.
pub type Weights = (f32, f32);

/// Steps from the nearer end, as `torch.lerp` does, which keeps equal ends exact.
/// That makes a NaN of an infinity, so the plain sum serves there.
#[inline(always)]
fn blend(old: f32, new: f32, (weight, old_weight): Weights) -> f32 {
    let (step, base) = if weight < 0.5 { (weight, old) } else { (weight - 1.0, new) };
    let lerped = step.mul_add(new - old, base);
    if lerped.is_nan() { weight.mul_add(new, old * old_weight) } else { lerped }
}

/// Casts a run from format `S` to format `D`, or with `weights`, blends it into what is there.
#[inline(always)]
unsafe fn convert<S: Float, D: Float>(run: Run, weights: Option<Weights>) {
    let src = run.src.cast::<S::Bits>();
    let dst = run.dst.cast::<D::Bits>();
    // SAFETY: the caller gives `run.len` elements on each side.
    unsafe {
        let new = |i| S::widen(src.add(i).read_unaligned());
        if let Some(weights) = weights {
            for i in 0..run.len {
                let old = D::widen(dst.add(i).read_unaligned());
                dst.add(i).write_unaligned(D::narrow(blend(old, new(i), weights)));
            }
        } else {
            for i in 0..run.len {
                dst.add(i).write_unaligned(D::narrow(new(i)));
            }
        }
    }
}

/// Converts a run whose length counts elements.
///
/// # Safety
/// As for `engine::copy`.
pub type Converter = unsafe fn(Run, Option<Weights>);

/// `convert`, compiled for the best instructions that this processor has, and the elements' sizes.
fn fastest<S: Float, D: Float>() -> (Converter, [u64; 2]) {
    let units = [size_of::<S::Bits>() as u64, size_of::<D::Bits>() as u64];
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        unsafe fn with_avx2<S: Float, D: Float>(run: Run, weights: Option<Weights>) {
            // SAFETY: the caller's promise.
            unsafe { convert::<S, D>(run, weights) }
        }
        return (with_avx2::<S, D>, units);
    }
    (convert::<S, D>, units)
}

/// The converter between two dtypes, and the size of each one's elements.
pub fn converter(src_dtype: &str, dst_dtype: &str) -> Result<(Converter, [u64; 2])> {
    fn from_format<S: Float>(dst_dtype: &str) -> Option<(Converter, [u64; 2])> {
        match dst_dtype {
            "float16" => Some(fastest::<S, F16>()),
            "bfloat16" => Some(fastest::<S, Bf16>()),
            "float32" => Some(fastest::<S, F32>()),
            _ => None,
        }
    }
    let found = match src_dtype {
        "float16" => from_format::<F16>(dst_dtype),
        "bfloat16" => from_format::<Bf16>(dst_dtype),
        "float32" => from_format::<F32>(dst_dtype),
        _ => None,
    };
    found.ok_or_else(|| Error(format!("a copy cannot convert {src_dtype} to {dst_dtype}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounds_to_even<F: Float<Bits = u16>>(infinity: u16) {
        for bits in 0..infinity - 1 {
            let (low, high) = (F::widen(bits), F::widen(bits + 1));
            let middle = low + (high - low) / 2.0;
            let found = [low, middle.next_down(), middle, middle.next_up()].map(F::narrow);
            assert_eq!(found, [bits, bits, bits + bits % 2, bits + 1]);
            assert_eq!(F::narrow(-low), bits | 0x8000);
        }
        assert_eq!([f32::MAX, f32::NAN].map(F::narrow), [infinity, 0x7fff]);
    }

    #[test]
    fn every_value_and_every_tie_is_rounded_to_even() {
        rounds_to_even::<F16>(0x7c00);
        rounds_to_even::<Bf16>(0x7f80);
    }
}
