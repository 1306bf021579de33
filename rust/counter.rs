//! Counters in memory that several processes share, which order their use of shared staging.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::copy::engine::Buffer;
use crate::error::{Result, ensure};

/// How long to poll before sleeping between looks. A peer's round usually ends sooner.
const EAGER: Duration = Duration::from_millis(2);

fn counter(buffer: &Buffer) -> Result<&AtomicU64> {
    let address = buffer.at(0).cast::<u64>();
    ensure!(
        buffer.len() == 8 && address.is_aligned() && buffer.writable(),
        "a counter is 8 aligned, writable bytes"
    );
    // SAFETY: size and alignment were checked, and the buffer outlives the reference.
    Ok(unsafe { AtomicU64::from_ptr(address) })
}

/// Sets the counter. Whoever sees the value also sees all that this thread wrote before.
pub fn publish(buffer: &Buffer, value: u64) -> Result<()> {
    counter(buffer).map(|counter| counter.store(value, Ordering::Release))
}

/// Whether the counter reached `value` within `patience`.
pub fn reaches(buffer: &Buffer, value: u64, patience: Duration) -> Result<bool> {
    let (counter, began) = (counter(buffer)?, Instant::now());
    while counter.load(Ordering::Acquire) < value {
        match began.elapsed() {
            waited if waited >= patience => return Ok(false),
            waited if waited < EAGER => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(100)),
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_ends_with_the_value_or_with_its_patience() {
        let mut word = 0u64;
        // SAFETY: `word` outlives the buffer.
        let buffer = unsafe { Buffer::new((&raw mut word).cast(), 8, true) };
        assert_eq!(reaches(&buffer, 1, Duration::from_millis(5)), Ok(false));
        std::thread::scope(|scope| {
            scope.spawn(|| publish(&buffer, 2));
            assert_eq!(reaches(&buffer, 1, Duration::from_secs(60)), Ok(true));
        });
    }
}
