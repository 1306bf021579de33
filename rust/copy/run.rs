//! A run of bytes to copy, and the sizes by which every copy loop steps through one.

/// How many bytes prefetching runs ahead of the copy.
pub const PREFETCH_BYTES: usize = 3072;
/// The bytes of a cache line.
pub const LINE: usize = 64;

/// Memory that is contiguous in both the source and the destination.
#[derive(Clone, Copy)]
pub struct Run {
    pub src: *mut u8,
    pub dst: *mut u8,
    /// In bytes for a plain copy, and in elements for a conversion.
    pub len: usize,
}
