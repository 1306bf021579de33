//! pydist's native module. The algorithms know nothing of Python; `binding` does nothing else.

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
