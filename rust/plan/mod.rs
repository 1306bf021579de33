//! The planner: intersects two layouts, chooses senders, and proves the result. It touches no
//! buffer.
//!
//! # Terms
//!
//! - A *box* is a start and a shape within a logical tensor. A *piece* is a box that a layout
//!   gives to a *group*, which is the ranks that have the same shard.
//! - A *kind* is the tensors that one layout cuts alike. A *batch* is the tensors that are of one
//!   kind in both layouts and have one itemsize, and so move alike.
//! - A *want* is a row of the planner's input: a batch, and a kind as which the destination needs
//!   it. Most batches have one. A tied weight that is needed under two names has two.
//! - The *holders* of a box have it in the source, and its *receivers* need it in the destination.
//! - A *shipment* is all that one set of receivers needs from one set of holders, laid end to end.
//! - A *leg* is a range of a shipment's bytes, and a *hop* takes a leg from one rank to another.
//! - The *planning rank* is the one whose part of the plan is being computed.
//!
//! # How it works
//!
//! 1. `cells` cuts each batch's tensor into disjoint cells, once for each layout, so that a cell
//!    has one set of holders or of receivers.
//! 2. `shipments` intersects the two sets of cells, and gathers the overlaps into shipments.
//! 3. `balance` divides a shipment among its holders and receivers. Where several receivers are on
//!    nodes without a holder, `relay` has them hand it on to one another instead.
//! 4. `legs` turns the planning rank's byte ranges back into boxes. `traffic` only adds up the
//!    bytes, but for all ranks.
//! 5. Python lowers the boxes to views of local tensors, and `proof` checks that those write every
//!    byte exactly once.
//!
//! Each rank plans alone, with no messages. So every choice is arithmetic on the layouts, and both
//! ends of a hop must come to the same boxes in the same order. The work grows with the number of
//! different shards and kinds, and not with the number of replicas or layers.
//!
//! `boxes` stands apart: it cuts a flat range of a tensor into boxes, for flattened parameters.

pub mod balance;
pub mod boxes;
pub mod cells;
pub mod legs;
pub mod proof;
pub mod relay;
pub mod shipments;
pub mod traffic;
