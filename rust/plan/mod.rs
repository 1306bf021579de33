//! Intersects layouts and proves the result. Nothing here touches a buffer.

pub mod balance;
pub mod boxes;
pub mod cells;
pub mod legs;
pub mod proof;
pub mod relay;
pub mod shipments;
pub mod traffic;
