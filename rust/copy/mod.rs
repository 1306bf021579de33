//! The CPU's copy engine: moves and converts bytes between checked buffers. It knows no layout.
//!
//! # Terms
//!
//! - A *run* is bytes that are contiguous on both sides. A *pitch* is the distance between runs.
//! - A *unit* is what a copy counts in: a byte for a plain copy, and an element for a conversion.
//! - A *share* is the range of units that a thread takes at a time.
//! - To *stream* is to write past the cache, which saves reading the destination first.
//!
//! # How it works
//!
//! There are three kinds of job. A `table::Table` has strided views, `intervals::Intervals` has
//! ranges of a flat buffer, and `fp8::Sheets` has matrices to quantise. Each is built once, with
//! buffer numbers and offsets, and is then run on any buffers. A run first checks every bound, so
//! that nothing is written by a job that is refused. It then counts all its units as one line,
//! which `engine::in_shares` divides among threads.
//!
//! The inner loops are unsafe, and trust those checks: `engine` and `lines` copy runs, `transpose`
//! turns tiles, `convert` casts and blends, and `e4m3` and `codes` make FP8 codes. Each has a twin
//! in `csrc/` that must give the same bits.
//!
//! `low_rank` is a copy of its own kind, which merges a LoRA. On a GPU, torch does that.
//!
//! The inner loops are hot, and vectorise only as they are written: generic over the instruction
//! set, inlined into a `#[target_feature]` function, and with no branch on a value. Run
//! `make bench` after any change to one.

#[cfg(target_arch = "x86_64")]
mod codes;
pub mod convert;
mod e4m3;
pub mod engine;
pub mod fp8;
pub mod intervals;
#[cfg(target_arch = "x86_64")]
mod lines;
pub mod low_rank;
pub mod run;
pub mod table;
mod transpose;
