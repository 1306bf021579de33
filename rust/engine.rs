//! The copy engine: moves runs of bytes on several threads. Callers check the bounds.

use std::ops::Range;

/// A thread pays for its start only with this much to copy.
const BYTES_PER_THREAD: u64 = 1 << 20;
/// How far prefetching runs ahead of the copy.
const AHEAD: usize = 2048;
const LINE: usize = 64;

/// Memory that someone else owns and keeps alive.
pub struct Buffer {
    start: *mut u8,
    len: usize,
    writable: bool,
}

// SAFETY: a Buffer is only an address range; `copy` states the rules for touching it.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    /// The `len` bytes at `start` must stay valid for as long as the buffer is used.
    pub unsafe fn new(start: *mut u8, len: usize, writable: bool) -> Self {
        Self { start, len, writable }
    }

    #[cfg(test)]
    pub fn of(bytes: &mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), writable: true }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub fn writable(&self) -> bool {
        self.writable
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start.max(other.start) < self.at(self.len).min(other.at(other.len))
    }
}

#[derive(Clone, Copy)]
pub struct Run {
    pub src: *mut u8,
    pub dst: *mut u8,
    pub len: usize,
}

/// Divides `0..units`, which stand for `bytes` of copying, evenly among at most `threads`.
pub fn in_shares(units: u64, bytes: u64, threads: usize, work: impl Fn(Range<u64>) + Sync) {
    let threads = (bytes / BYTES_PER_THREAD).min(threads as u64).max(1);
    let bound = |i: u64| (u128::from(units) * u128::from(i) / u128::from(threads)) as u64;
    std::thread::scope(|scope| {
        for i in 1..threads {
            let share = || bound(i)..bound(i + 1);
            let (work, mine) = (&work, share());
            if std::thread::Builder::new().spawn_scoped(scope, move || work(mine)).is_err() {
                work(share());
            }
        }
        work(0..bound(1));
    });
}

#[inline(always)]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint and never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Copies each run, prefetching the ones to come: the hardware cannot guess where they start.
///
/// # Safety
/// Every run must lie in live memory, with its destination writable.
pub unsafe fn copy(runs: impl Iterator<Item = Run> + Clone, _total: u64) {
    let mut scout = runs.clone();
    let mut lead = 0;
    for run in runs {
        while lead < AHEAD + run.len.min(AHEAD) {
            let Some(next) = scout.next() else { break };
            let head = next.len.min(AHEAD);
            for at in (0..head + LINE - 1).step_by(LINE) {
                prefetch(next.src.wrapping_add(at));
                prefetch(next.dst.wrapping_add(at));
            }
            lead += head;
        }
        lead = lead.saturating_sub(run.len.min(AHEAD));
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(run.src, run.dst, run.len) };
    }
}

/// Copies `count` items of `N` bytes that lie a pitch apart, as in a transpose.
///
/// # Safety
/// As for `copy`.
pub unsafe fn copy_items<const N: usize>(first: Run, count: usize, pitches: [usize; 2]) {
    for i in 0..count {
        // SAFETY: the caller's promise.
        unsafe {
            let item = first.src.add(i * pitches[0]).cast::<[u8; N]>().read();
            first.dst.add(i * pitches[1]).cast::<[u8; N]>().write(item);
        }
    }
}
