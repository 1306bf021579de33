//! pydist's native module. The algorithms know nothing of Python; `binding` does nothing else.

pub mod balance;
#[cfg(feature = "python")]
mod binding;
pub mod boxes;
pub mod cells;
pub mod counter;
pub mod engine;
pub mod error;
pub mod intervals;
#[cfg(target_arch = "x86_64")]
mod lines;
pub mod matrix;
pub mod planner;
pub mod proof;
pub mod table;
pub mod view;
