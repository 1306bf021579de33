//! Counters in memory that several processes share, which order their use of shared staging.
//!
//! One process raises a counter with `publish`, and others wait for a value with `reaches`. A
//! waiter polls at first, and then sleeps on a futex. Where there are no futexes, it sleeps and
//! polls.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::copy::engine::Buffer;
use crate::error::{Result, ensure};

/// How long to poll before sleeping. A peer's round usually ends sooner.
const POLL_TIME: Duration = Duration::from_millis(1);

/// A futex is 32 bits, so it is the counter's low half, which must come first in memory.
#[cfg(all(target_os = "linux", target_endian = "little"))]
mod futex {
    use super::{AtomicU64, Duration};

    fn call(counter: &AtomicU64, operation: libc::c_int, value: u32, limit: Duration) {
        let limit =
            libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
        let address = counter.as_ptr();
        // SAFETY: the kernel only reads the counter and the limit, which both outlive the call.
        unsafe { libc::syscall(libc::SYS_futex, address, operation, value, &raw const limit) };
    }

    /// Sleeps for at most `limit`, while the counter's low half is that of `seen`.
    pub fn wait(counter: &AtomicU64, seen: u64, limit: Duration) {
        call(counter, libc::FUTEX_WAIT, seen as u32, limit);
    }

    pub fn wake_all(counter: &AtomicU64) {
        call(counter, libc::FUTEX_WAKE, i32::MAX as u32, Duration::ZERO);
    }
}

#[cfg(not(all(target_os = "linux", target_endian = "little")))]
mod futex {
    use super::{AtomicU64, Duration};

    pub fn wait(_counter: &AtomicU64, _seen: u64, _limit: Duration) {
        std::thread::sleep(Duration::from_micros(100));
    }

    pub fn wake_all(_counter: &AtomicU64) {}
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
    futex::wake_all(counter);
    Ok(())
}

/// Waits until the counter is at least `value`, and returns whether it was within `timeout`.
pub fn reaches(buffer: &Buffer, value: u64, timeout: Duration) -> Result<bool> {
    let counter = counter(buffer)?;
    let began = Instant::now();
    loop {
        let seen = counter.load(Ordering::Acquire);
        let waited = began.elapsed();
        if seen >= value {
            return Ok(true);
        }
        if waited >= timeout {
            return Ok(false);
        }
        if waited < POLL_TIME {
            std::thread::yield_now();
        } else {
            futex::wait(counter, seen, timeout - waited);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_ends_with_the_value_or_with_its_timeout() {
        let mut word = 0u64;
        // SAFETY: `word` outlives the buffer.
        let buffer = unsafe { Buffer::new((&raw mut word).cast(), 8, true) };
        assert_eq!(reaches(&buffer, 1, Duration::from_millis(5)), Ok(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(10 * POLL_TIME);
                publish(&buffer, 2)
            });
            assert_eq!(reaches(&buffer, 1, Duration::from_secs(60)), Ok(true));
        });
    }
}
