//! Moves bytes between checked buffers. Nothing here knows a layout.

#[cfg(target_arch = "x86_64")]
mod codes;
pub mod convert;
mod e4m3;
pub mod engine;
pub mod fp8;
pub mod intervals;
#[cfg(target_arch = "x86_64")]
mod lines;
pub mod run;
pub mod table;
mod transpose;
