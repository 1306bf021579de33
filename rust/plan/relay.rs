//! How a shipment reaches the nodes that do not hold it: once each, handed on by the receivers.
//!
//! The shipment is divided into *stripes*, and each stripe flows down one of up to four trees of
//! those nodes. Within a node, one rank, the stripe's *entry*, takes it in and gives it to the
//! others. A large stripe travels in several *waves*, so that all levels of a tree work at once.
//!
//! Every tree has all the nodes, and is filled like a heap from its root on, round the ring of
//! nodes. The edges of all trees are dealt out in order, as many to each node as there are trees.
//! So a node passes on what it takes in, and is a leaf in most trees. With four nodes, and if there
//! were only two trees:
//!
//! ```text
//! tree 0:  holder -> 0 -> 1, 2    1 -> 3
//! tree 1:  holder -> 2 -> 3, 0    3 -> 1
//! ```
//!
//! A `node` here is an index among the receiving nodes. Its `position` in a tree counts from the
//! root, which is at 0.

use crate::plan::balance::stretches;

const MAX_TREES: usize = 4;
const MAX_WAVES: u64 = 32;

/// A number below `count`. Consecutive keys spread evenly, and independently for each `irrational`.
///
/// This is multiplicative hashing, in 32-bit fixed point so that all ranks agree.
fn spread_key(key: usize, irrational: f64, count: usize) -> usize {
    let multiplier = (irrational.fract() * 2f64.powi(32)) as u32;
    let fraction = (key as u32).wrapping_mul(multiplier);
    ((u64::from(fraction) * count as u64) >> 32) as usize
}

/// `total * numerator / denominator`, rounded down and without overflow.
pub fn fraction_of(total: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(total) * u128::from(numerator) / u128::from(denominator)) as u64
}

/// A way by which bytes reach every receiver.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stripe {
    tree: usize,
    /// Which rank of each node takes the stripe in, modulo the node's ranks.
    entry: usize,
}

/// Bytes `begin..end` of a shipment, which go from `holder` down a stripe's tree.
pub struct Segment {
    pub holder: usize,
    pub stripe: Stripe,
    pub begin: u64,
    pub end: u64,
}

/// Bytes `begin..end` of a shipment, which leave their holder in one wave.
pub struct WavePart {
    pub begin: u64,
    pub end: u64,
    pub wave: u64,
}

/// A hop of a stripe from one rank to another.
#[derive(Clone, Copy)]
pub struct RelayHop {
    pub from: usize,
    pub to: usize,
    /// How many hops the stripe has made before this one.
    pub depth: u64,
}

/// The trees over the receivers that are on nodes with no holder.
pub struct RelayTrees<'a> {
    /// The receivers of each node.
    nodes: Vec<&'a [usize]>,
    trees: usize,
    /// The most receivers on one node.
    widest: usize,
    /// The fewest bytes that are worth a stripe or a wave of their own.
    wave_bytes: u64,
}

impl<'a> RelayTrees<'a> {
    pub fn new(nodes: Vec<&'a [usize]>, wave_bytes: u64) -> Self {
        let trees = nodes.len().clamp(1, MAX_TREES);
        let widest = nodes.iter().map(|ranks| ranks.len()).max().unwrap_or(1);
        Self { nodes, trees, widest, wave_bytes: wave_bytes.max(1) }
    }

    pub fn nodes(&self) -> &[&'a [usize]] {
        &self.nodes
    }

    /// In how many waves these ranks could each take `bytes`, with no link's wave being small.
    pub fn waves_for(&self, bytes: u64) -> u64 {
        let stripes = (self.trees * self.widest) as u64;
        (bytes / stripes / self.wave_bytes).clamp(1, MAX_WAVES)
    }

    /// Divides a shipment of `total` bytes evenly among its holders, and again among stripes.
    ///
    /// With `only_holder`, an index into `holders`, gives just that holder's segments.
    pub fn segments(
        &self,
        holders: &'a [usize],
        only_holder: Option<usize>,
        total: u64,
    ) -> impl Iterator<Item = Segment> {
        let entries = (total / self.trees as u64 / self.wave_bytes).clamp(1, self.widest as u64);
        let stripe_count = self.trees as u64 * entries;
        let holder_count = holders.len() as u64;
        let units = holder_count * stripe_count;
        let part = match only_holder {
            Some(index) => index as u64 * stripe_count..(index as u64 + 1) * stripe_count,
            None => 0..units,
        };
        // Other holders' shipments begin at other trees and entries, so that small ones spread out.
        let first_tree = spread_key(holders[0], 2f64.sqrt(), self.trees);
        let first_entry = spread_key(holders[0], 3f64.sqrt(), self.widest);

        stretches(holder_count, stripe_count, part).map(move |stretch| {
            let number = stretch.receiver as usize;
            let tree = (first_tree + number % self.trees) % self.trees;
            let entry = (first_entry + number / self.trees) % self.widest;
            Segment {
                holder: holders[stretch.holder as usize],
                stripe: Stripe { tree, entry },
                begin: fraction_of(total, stretch.begin, units),
                end: fraction_of(total, stretch.end, units),
            }
        })
    }

    /// Divides a segment among `waves`. Small segments take turns, so that all waves are busy.
    pub fn wave_parts(
        &self,
        segment: &Segment,
        waves: u64,
    ) -> impl Iterator<Item = WavePart> + use<> {
        let begin = segment.begin;
        let bytes = segment.end - segment.begin;
        let count = (bytes / self.wave_bytes).clamp(1, waves);
        let link_key = segment.holder + self.root(segment.stripe);
        let golden_ratio = 5f64.sqrt() / 2.0 + 0.5;
        let first_wave = spread_key(link_key, golden_ratio, waves as usize) as u64;
        (0..count).map(move |index| WavePart {
            begin: begin + fraction_of(bytes, index, count),
            end: begin + fraction_of(bytes, index + 1, count),
            wave: (first_wave + index * waves / count) % waves,
        })
    }

    /// The node at the root of a stripe's tree.
    fn root_node(&self, stripe: Stripe) -> usize {
        stripe.tree * self.nodes.len() / self.trees
    }

    /// How many of its children the root's node has in earlier trees, and so lacks in this one.
    fn root_skew(&self, stripe: Stripe) -> usize {
        stripe.tree * self.nodes.len() % self.trees
    }

    fn position_of(&self, stripe: Stripe, node: usize) -> usize {
        (node + self.nodes.len() - self.root_node(stripe)) % self.nodes.len()
    }

    /// The position of a position's parent. The root has none.
    fn parent(&self, stripe: Stripe, position: usize) -> Option<usize> {
        let edge = position.checked_sub(1)?;
        Some((self.root_skew(stripe) + edge) / self.trees)
    }

    /// The rank that takes a stripe in at a position in its tree.
    fn entry(&self, stripe: Stripe, position: usize) -> usize {
        let ranks = self.nodes[(self.root_node(stripe) + position) % self.nodes.len()];
        ranks[stripe.entry % ranks.len()]
    }

    /// The rank to which the holder sends a stripe.
    pub fn root(&self, stripe: Stripe) -> usize {
        self.entry(stripe, 0)
    }

    /// The rank that hands a stripe to `node`, or `None` at the root; and the rank that takes it
    /// in.
    pub fn edge_into(&self, stripe: Stripe, node: usize) -> (Option<usize>, usize) {
        let position = self.position_of(stripe, node);
        let sender = self.parent(stripe, position).map(|parent| self.entry(stripe, parent));
        (sender, self.entry(stripe, position))
    }

    /// Appends a stripe's hops into and within `node`. The holder's own hop is not among them.
    pub fn hops_into(&self, stripe: Stripe, node: usize, hops: &mut Vec<RelayHop>) {
        let mut depth = 0;
        let mut position = self.position_of(stripe, node);
        while let Some(parent) = self.parent(stripe, position) {
            depth += 1;
            position = parent;
        }

        let (sender, entry) = self.edge_into(stripe, node);
        if let Some(from) = sender {
            hops.push(RelayHop { from, to: entry, depth });
        }
        for &rank in self.nodes[node] {
            if rank != entry {
                hops.push(RelayHop { from: entry, to: rank, depth: depth + 1 });
            }
        }
    }

    /// The nodes to which `node` hands a stripe.
    pub fn children(&self, stripe: Stripe, node: usize) -> impl Iterator<Item = usize> + use<> {
        let root = self.root_node(stripe);
        let node_count = self.nodes.len();
        // Edge `n` leads to position `n + 1`.
        let edges_end = (self.position_of(stripe, node) + 1) * self.trees - self.root_skew(stripe);
        let edges = edges_end.saturating_sub(self.trees)..edges_end.min(node_count - 1);
        edges.map(move |edge| (root + edge + 1) % node_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_gets_every_stripe_once_and_no_node_passes_on_more_than_all() {
        let ranks: Vec<_> = (1..200).collect();
        for count in 1..70 {
            let trees =
                RelayTrees::new((0..count).map(|n| &ranks[2 * n..2 * n + 1 + n % 2]).collect(), 10);
            let mut passed = vec![0; count];
            let total = 240;
            for segment in trees.segments(&[0], None, total) {
                let mut arrivals =
                    std::collections::HashMap::from([(trees.root(segment.stripe), 0)]);
                let mut hops = vec![];
                for node in 0..count {
                    trees.hops_into(segment.stripe, node, &mut hops);
                }
                hops.sort_unstable_by_key(|hop| hop.depth);
                for &RelayHop { from, to, depth } in &hops {
                    assert_eq!(arrivals[&from] + 1, depth);
                    assert!(depth <= 5 && arrivals.insert(to, depth).is_none());
                    let [from, to] = [from, to].map(|rank| (rank - 1) / 2);
                    if from != to {
                        assert!(trees.children(segment.stripe, from).any(|child| child == to));
                        passed[from] += segment.end - segment.begin;
                    }
                }
                assert_eq!(arrivals.len(), count + count / 2);
            }
            assert!(passed.iter().all(|&bytes| bytes <= total));
        }
    }
}
