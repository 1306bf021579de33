//! How bytes reach the nodes that do not hold them: once each, handed on by the receivers.
//!
//! The bytes are divided into stripes, and each stripe flows down a tree of the nodes. A node has
//! as many children in all trees together as there are trees, so it passes on what it takes in.
//! Within a node one rank takes a stripe in, and gives it to the others.

use crate::plan::balance::stretches;

const TREES: usize = 4;
const MOST_WAVES: u64 = 32;

/// A number below `count`. Consecutive keys spread evenly, and unrelated for each `irrational`.
fn scatter(key: usize, irrational: f64, count: usize) -> usize {
    let turn = (key as u32).wrapping_mul((irrational.fract() * 2f64.powi(32)) as u32);
    ((u64::from(turn) * count as u64) >> 32) as usize
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stripe {
    tree: usize,
    /// Which rank of each node takes it in.
    entry: usize,
}

/// Bytes `begin..end` of a shipment, which go from `holder` down a stripe's tree.
pub struct Segment {
    pub holder: usize,
    pub stripe: Stripe,
    pub begin: u64,
    pub end: u64,
}

/// The needers on each node that has no holder.
pub struct Fan<'a> {
    nodes: Vec<&'a [usize]>,
    trees: usize,
    widest: usize,
    wave_bytes: u64,
}

impl<'a> Fan<'a> {
    pub fn new(nodes: Vec<&'a [usize]>, wave_bytes: u64) -> Self {
        let widest = nodes.iter().map(|ranks| ranks.len()).max().unwrap_or(1);
        Self { trees: nodes.len().clamp(1, TREES), widest, nodes, wave_bytes: wave_bytes.max(1) }
    }

    /// In how many waves these ranks could each take `bytes`, with no link's wave being small.
    pub fn waves_for(&self, bytes: u64) -> u64 {
        (bytes / (self.trees * self.widest) as u64 / self.wave_bytes).clamp(1, MOST_WAVES)
    }

    /// Those of one holder or of all, for a shipment of `total` bytes.
    pub fn segments(
        &self,
        holders: &'a [usize],
        only: Option<usize>,
        total: u64,
    ) -> impl Iterator<Item = Segment> {
        let entries = (total / self.trees as u64 / self.wave_bytes).clamp(1, self.widest as u64);
        let (h, n) = (holders.len() as u64, self.trees as u64 * entries);
        let part = only.map_or((0, h * n), |index| (index as u64 * n, (index as u64 + 1) * n));
        let turn = scatter(holders[0], 2f64.sqrt(), self.trees);
        let first = scatter(holders[0], 3f64.sqrt(), self.widest);
        let at = move |place| (u128::from(total) * u128::from(place) / u128::from(h * n)) as u64;
        stretches(h, n, part).map(move |[holder, stripe, begin, end]| {
            let (entry, tree) = (stripe as usize / self.trees, stripe as usize % self.trees);
            let stripe =
                Stripe { tree: (tree + turn) % self.trees, entry: (entry + first) % self.widest };
            Segment { holder: holders[holder as usize], stripe, begin: at(begin), end: at(end) }
        })
    }

    /// A segment's parts, as (begin, end, wave). Small segments take turns, so all waves are busy.
    pub fn parts(&self, segment: &Segment, waves: u64) -> impl Iterator<Item = [u64; 3]> + use<> {
        let (begin, bytes) = (segment.begin, segment.end - segment.begin);
        let count = (bytes / self.wave_bytes).clamp(1, waves);
        let link = segment.holder + self.root(segment.stripe);
        let first = scatter(link, 5f64.sqrt() / 2.0 + 0.5, waves as usize) as u64;
        let at = move |i| begin + (u128::from(bytes) * u128::from(i) / u128::from(count)) as u64;
        (0..count).map(move |i| [at(i), at(i + 1), (first + i * waves / count) % waves])
    }

    /// The root's node, and how many of its children it leaves to the tree before.
    fn origin(&self, stripe: Stripe) -> (usize, usize) {
        let edges = stripe.tree * self.nodes.len();
        (edges / self.trees, edges % self.trees)
    }

    fn place(&self, stripe: Stripe, node: usize) -> usize {
        (node + self.nodes.len() - self.origin(stripe).0) % self.nodes.len()
    }

    fn parent(&self, stripe: Stripe, place: usize) -> Option<usize> {
        place.checked_sub(1).map(|edge| (self.origin(stripe).1 + edge) / self.trees)
    }

    /// The rank that takes a stripe in at a place in its tree. The root is at place 0.
    fn entry(&self, stripe: Stripe, place: usize) -> usize {
        let ranks = self.nodes[(self.origin(stripe).0 + place) % self.nodes.len()];
        ranks[stripe.entry % ranks.len()]
    }

    pub fn root(&self, stripe: Stripe) -> usize {
        self.entry(stripe, 0)
    }

    /// The rank that hands a stripe to a node, unless that is the root's; and the one that takes it.
    pub fn edge(&self, stripe: Stripe, node: usize) -> (Option<usize>, usize) {
        let place = self.place(stripe, node);
        (self.parent(stripe, place).map(|at| self.entry(stripe, at)), self.entry(stripe, place))
    }

    /// The hops into and within a node, as (from, to, number of earlier hops). The holder's own
    /// hop is not among them.
    pub fn hops_into(&self, stripe: Stripe, node: usize, emit: &mut impl FnMut(usize, usize, u64)) {
        let parent = |&place: &usize| self.parent(stripe, place);
        let depth = std::iter::successors(parent(&self.place(stripe, node)), parent).count() as u64;
        let (from, entry) = self.edge(stripe, node);
        from.into_iter().for_each(|from| emit(from, entry, depth));
        let others = self.nodes[node].iter().filter(|&&rank| rank != entry);
        others.for_each(|&rank| emit(entry, rank, depth + 1));
    }

    /// The nodes that `node` hands a stripe to.
    pub fn children(&self, stripe: Stripe, node: usize) -> impl Iterator<Item = usize> + use<> {
        let ((root, skew), count) = (self.origin(stripe), self.nodes.len());
        let last = (self.place(stripe, node) + 1) * self.trees - skew;
        (last.saturating_sub(self.trees)..last.min(count - 1)).map(move |e| (root + e + 1) % count)
    }

    pub fn nodes(&self) -> &[&'a [usize]] {
        &self.nodes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_gets_every_stripe_once_and_no_node_passes_on_more_than_all() {
        let ranks: Vec<_> = (1..200).collect();
        for count in 1..70 {
            let fan = Fan::new((0..count).map(|n| &ranks[2 * n..2 * n + 1 + n % 2]).collect(), 10);
            let mut passed = vec![0; count];
            let total = 240;
            for segment in fan.segments(&[0], None, total) {
                let mut arrivals = std::collections::HashMap::from([(fan.root(segment.stripe), 0)]);
                let mut hops = vec![];
                for node in 0..count {
                    fan.hops_into(segment.stripe, node, &mut |a, b, n| hops.push((n, a, b)));
                }
                hops.sort_unstable();
                for &(earlier, from, to) in &hops {
                    assert_eq!(arrivals[&from] + 1, earlier);
                    assert!(earlier <= 5 && arrivals.insert(to, earlier).is_none());
                    let [from, to] = [from, to].map(|rank| (rank - 1) / 2);
                    if from != to {
                        assert!(fan.children(segment.stripe, from).any(|child| child == to));
                        passed[from] += segment.end - segment.begin;
                    }
                }
                assert_eq!(arrivals.len(), count + count / 2);
            }
            assert!(passed.iter().all(|&bytes| bytes <= total));
        }
    }
}
