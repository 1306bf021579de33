//! Patches: what has changed in a page of words, for a reader that has the old ones.
//!
//! # Terms
//!
//! - A *word* is an element's bits, as an unsigned integer. A *page* is the words of one patch.
//! - A *step* is what must be added to an old word, wrapping round, to give the new one.
//! - A word's *class* is how far its old exponent lies below the largest one that changes.
//! - A word's *position* is its index in the page, and its *ordinal* is its index within its class.
//!
//! # How it works
//!
//! The smaller a weight, the likelier an optimizer is to change it, and by more steps. So each
//! class lists its own changes, as gaps between ordinals and as steps, with codes that suit it.
//! Both ends have the old words, so the classes themselves need not be sent.
//!
//! `codec` makes and applies patches. It uses `bits` for the codes, and `tile` to turn positions
//! into ordinals and back. `scatter` then writes a page's changed words into the live tensors.
//! `records` frames the patches of many pages, as published versions store them.
//!
//! docs/delta.md defines the format, and tests/delta.py is a slow twin of the codec.

mod bits;
pub mod codec;
pub mod records;
pub mod scatter;
mod tile;
