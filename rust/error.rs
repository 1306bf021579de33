//! The one error type, and the limits that keep all later arithmetic inside 64 bits.

/// Bad input, described for the user.
#[derive(Debug, PartialEq)]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

/// The largest offset or size. Sums of a few such values cannot overflow.
pub const MAX_SIZE: u64 = 1 << 60;
/// The most rows that one input may expand to.
pub const MAX_ROWS: u64 = 1 << 25;
/// The most dims of a box.
pub const MAX_DIMS: usize = 16;

/// Returns an `Error` with the formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::Error(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;

/// Refuses a size computed with saturating arithmetic that is out of range.
pub fn bounded(size: u64) -> Result<u64> {
    ensure!(size <= MAX_SIZE, "a size or offset is negative or over the limit of 2^60");
    Ok(size)
}

/// Converts an input number to a size. A negative one wraps round to a huge one, and is refused.
pub fn size(value: i64) -> Result<u64> {
    bounded(value as u64)
}

/// The number of elements in a box.
pub fn volume(shape: &[i64]) -> Result<u64> {
    let mut numel = 1u64;
    for &extent in shape {
        numel = numel.saturating_mul(size(extent)?);
    }
    bounded(numel)
}
