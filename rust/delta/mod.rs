//! Patches: what has changed in a page of words, for a reader that has the old ones.

mod bits;
pub mod codec;
pub mod scatter;
mod tile;
