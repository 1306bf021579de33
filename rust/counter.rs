//! Counters in memory that several processes share, which order their use of shared staging.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::copy::engine::Buffer;
use crate::error::{Result, ensure};

/// How long to poll before sleeping. A peer's round usually ends sooner.
const EAGER: Duration = Duration::from_millis(1);

/// Sleeps while the counter's low half is `seen`, or with no `sleep`, wakes all who do.
#[cfg(all(target_os = "linux", target_endian = "little"))]
fn futex(counter: &AtomicU64, sleep: Option<(u64, Duration)>) {
    let (operation, value, limit) = match sleep {
        Some((seen, limit)) => (libc::FUTEX_WAIT, seen as u32, limit),
        None => (libc::FUTEX_WAKE, i32::MAX as u32, Duration::ZERO),
    };
    let limit = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
    // SAFETY: the kernel only reads the counter and the limit, which both outlive the call.
    unsafe { libc::syscall(libc::SYS_futex, counter.as_ptr(), operation, value, &raw const limit) };
}

#[cfg(not(all(target_os = "linux", target_endian = "little")))]
fn futex(_: &AtomicU64, sleep: Option<(u64, Duration)>) {
    if sleep.is_some() {
        std::thread::sleep(Duration::from_micros(100));
    }
}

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
    let counter = counter(buffer)?;
    counter.store(value, Ordering::Release);
    futex(counter, None);
    Ok(())
}

/// Whether the counter reached `value` within `patience`.
pub fn reaches(buffer: &Buffer, value: u64, patience: Duration) -> Result<bool> {
    let (counter, began) = (counter(buffer)?, Instant::now());
    loop {
        let seen = counter.load(Ordering::Acquire);
        match began.elapsed() {
            _ if seen >= value => return Ok(true),
            waited if waited >= patience => return Ok(false),
            waited if waited < EAGER => std::thread::yield_now(),
            waited => futex(counter, Some((seen, patience - waited))),
        }
    }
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
            scope.spawn(|| {
                std::thread::sleep(10 * EAGER);
                publish(&buffer, 2)
            });
            assert_eq!(reaches(&buffer, 1, Duration::from_secs(60)), Ok(true));
        });
    }
}
