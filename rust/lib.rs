//! pydist's native module, `pydist._native`: the work that is too slow in Python.
//!
//! | module | what it does |
//! |---|---|
//! | `plan` | Intersects two layouts, chooses senders, and proves the result |
//! | `copy` | Copies, casts, blends and quantises strided data on the CPU |
//! | `delta` | Encodes and applies patches |
//! | `digest`, `blocks` | Checksums of live tensors, and of a saved file's blocks |
//! | `counter` | Counters in shared memory, on which processes wait |
//! | `error`, `matrix`, `view`, `masks` | What the others share |
//!
//! The algorithms know nothing of Python, so `cargo test` needs none. `binding` converts arguments
//! and does nothing else, and `pydist/_native.pyi` documents what it exports.
//!
//! Descriptions cross from Python as tables of int64, and memory as byte arrays. Neither is
//! trusted: sizes are checked against the limits in `error`, and a copy's bounds are checked
//! before it writes. Wherever there is a pair with one value for each *side* of a copy, the
//! source's comes first.

#[cfg(feature = "python")]
mod binding;
pub mod blocks;
pub mod copy;
pub mod counter;
pub mod delta;
pub mod digest;
pub mod error;
mod masks;
pub mod matrix;
pub mod plan;
pub mod view;
