//! A run of bytes to copy, and the sizes by which every copy loop steps through one.

/// How far prefetching runs ahead of the copy.
pub const AHEAD: usize = 3072;
pub const LINE: usize = 64;

#[derive(Clone, Copy)]
pub struct Run {
    pub src: *mut u8,
    pub dst: *mut u8,
    pub len: usize,
}
