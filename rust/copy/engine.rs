//! Buffers, threads, and the entry to the loops that copy runs. Callers check the bounds.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::copy::run::{LINE, PREFETCH_BYTES, Run};

/// What a thread takes at a time. A thread is only worth starting for two of these.
const SHARE_BYTES: u64 = 1 << 20;

/// The most threads to use, and whether to write past the cache.
pub type CopyOptions = (usize, bool);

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

    /// The bytes that may be written, which are none in a read-only buffer.
    pub(crate) fn writable_len(&self) -> usize {
        if self.writable { self.len } else { 0 }
    }

    /// The address at an offset, which is not checked.
    pub fn at(&self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }

    /// The part of the buffer from `offset` on, which may be empty.
    pub fn tail(&self, offset: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.at(offset), len: self.len - offset, writable: self.writable }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start.max(other.start) < self.at(self.len).min(other.at(other.len))
    }
}

/// Calls `work` with ranges that make up `0..units`, on at most `threads` threads.
///
/// `bytes` is how much copying all the units stand for. Threads take shares as they come free, so
/// one that starts late, or never, holds up nobody.
pub fn in_shares(units: u64, bytes: u64, threads: usize, work: impl Fn(Range<u64>) + Sync) {
    let shares = bytes / SHARE_BYTES;
    let threads = (shares / 2).min(threads as u64);
    if threads < 2 {
        return work(0..units);
    }
    let start_of = |share: u64| (u128::from(units) * u128::from(share) / u128::from(shares)) as u64;
    let next_share = AtomicU64::new(0);
    let take_shares = || loop {
        let share = next_share.fetch_add(1, Ordering::Relaxed);
        if share >= shares {
            break;
        }
        work(start_of(share)..start_of(share + 1));
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If the system refuses a thread, the others take its shares.
            let _ = std::thread::Builder::new().spawn_scoped(scope, take_shares);
        }
        take_shares();
    });
}

/// The result of `work` for each of `count` items, which together have so many `bytes`.
pub fn map_in_threads<T: Send + Sync>(
    count: usize,
    bytes: usize,
    threads: usize,
    work: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    let results: Vec<OnceLock<T>> = (0..count).map(|_| OnceLock::new()).collect();
    in_shares(count as u64, bytes as u64, threads, |share| {
        let indices = share.start as usize..share.end as usize;
        for (result, index) in results[indices.clone()].iter().zip(indices) {
            result.get_or_init(|| work(index));
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// Prefetches bytes that will soon be read. They need not lie in any buffer.
#[inline(always)]
pub fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len).step_by(LINE) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch is a hint, and never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(offset).cast()) }
    }
    // Other processors do not use the arguments.
    let _ = (start, len);
}

/// Copies each run. `mean_len` is their usual length, which sets how far ahead to prefetch.
/// With `stream`, long runs bypass the cache, which saves reading the destination first.
///
/// # Safety
/// Every run must lie in live memory, with its destination writable.
pub unsafe fn copy(runs: impl Iterator<Item = Run> + Clone, mean_len: usize, stream: bool) {
    // The hardware cannot guess where the coming runs start, so each is paired with a later one.
    let runs_ahead = (PREFETCH_BYTES / mean_len.max(1)).clamp(1, 24);
    let mut later_runs = runs.clone().skip(runs_ahead);
    let pairs = runs.map(|run| (run, later_runs.next().unwrap_or(Run { len: 0, ..run })));
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise, on a processor that has the instructions.
    unsafe {
        let stream = stream && mean_len >= 4 * LINE;
        if is_x86_feature_detected!("avx512bw") {
            return crate::copy::lines::copy_avx512(pairs, stream);
        } else if is_x86_feature_detected!("avx2") {
            return crate::copy::lines::copy_avx2(pairs, stream);
        }
    }
    let _ = stream;
    // SAFETY: the caller's promise.
    pairs.for_each(|(run, _)| unsafe { std::ptr::copy(run.src, run.dst, run.len) });
}

/// Copies `count` items of `N` bytes that lie a pitch apart.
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
