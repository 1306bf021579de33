//! A whole plan in bytes: what each rank sends and receives, and over which links.
//!
//! A *link* is a sender and a receiver. A large job has too many to hold at once, so the direct
//! ones are added up sender by sender. Relayed bytes are counted first, for all senders: they are
//! summed by stripe, and only then spread over the edges of the stripe's tree.

use std::collections::{BTreeMap, HashMap};

use crate::error::{MAX_SIZE, Result, ensure};
use crate::plan::relay::{RelayTrees, Stripe};
use crate::plan::shipments::{Job, Shipment, Shipments};

// Columns of `Traffic::loads`. The last two count only what crosses between nodes.
const KEPT: usize = 0;
const SENT: usize = 1;
const RECEIVED: usize = 2;
const SENT_REMOTELY: usize = 3;
const RECEIVED_REMOTELY: usize = 4;

/// The totals of a plan.
pub struct Traffic {
    /// The bytes of each rank, in the columns above.
    pub loads: Vec<[i64; 5]>,
    /// Rows of (from, to, bytes) in ascending order, up to the number that was asked for.
    pub links: Vec<[i64; 3]>,
    /// How many links there are, listed or not.
    pub link_count: usize,
    /// The first of the links that carry the most.
    pub busiest: Option<[i64; 3]>,
}

impl Traffic {
    pub fn new(job: &Job, most_links: usize) -> Result<Self> {
        let shipments = Shipments::new(job, None)?;
        let world_size = job.nodes.len();

        // A rank gets a reference to the list of each set that it is in, and not a copy.
        let mut held_by_set = vec![vec![]; shipments.rank_sets.len()];
        for shipment in &shipments.all {
            held_by_set[shipment.holders].push(shipment);
        }
        let mut held_by_rank = vec![vec![]; world_size];
        for (rank_set, held) in shipments.rank_sets.iter().zip(&held_by_set) {
            if !held.is_empty() {
                for &rank in &rank_set.ranks {
                    held_by_rank[rank].push(held);
                }
            }
        }

        let loads = vec![[0; 5]; world_size];
        let mut traffic = Self { loads, links: vec![], link_count: 0, busiest: None };
        // Both are reused from sender to sender. `peers` lists the entries that are not 0.
        let mut bytes_to = vec![0u64; world_size];
        let mut peers = vec![];
        for (sender, relayed) in relayed_links(&shipments).by_sender.into_iter().enumerate() {
            let mut send = |peer: usize, bytes| {
                if bytes_to[peer] == 0 && bytes > 0 {
                    peers.push(peer);
                }
                // The cap keeps a sum within an i64, and still over the limit.
                bytes_to[peer] = bytes_to[peer].saturating_add(bytes).min(2 * MAX_SIZE);
            };
            for (peer, bytes) in relayed {
                send(peer, bytes);
            }
            for shipment in held_by_rank[sender].iter().copied().flatten() {
                shipments.direct_shares(shipment, sender, &mut |share| {
                    let bytes = shipment.bytes_of(&share);
                    send(share.dst, bytes.end - bytes.start);
                });
            }

            peers.sort();
            for peer in peers.drain(..) {
                let bytes = std::mem::take(&mut bytes_to[peer]) as i64;
                traffic.add_link(job, sender, peer, bytes, most_links)?;
            }
        }
        Ok(traffic)
    }

    fn add_link(
        &mut self,
        job: &Job,
        from: usize,
        to: usize,
        bytes: i64,
        most_links: usize,
    ) -> Result<()> {
        if from == to {
            return add_load(&mut self.loads[from][KEPT], bytes);
        }
        add_load(&mut self.loads[from][SENT], bytes)?;
        add_load(&mut self.loads[to][RECEIVED], bytes)?;
        if job.nodes[from] != job.nodes[to] {
            self.loads[from][SENT_REMOTELY] += bytes;
            self.loads[to][RECEIVED_REMOTELY] += bytes;
        }

        let link = [from as i64, to as i64, bytes];
        if self.busiest.is_none_or(|[_, _, most_bytes]| bytes > most_bytes) {
            self.busiest = Some(link);
        }
        if self.link_count < most_links {
            self.links.push(link);
        }
        self.link_count += 1;
        Ok(())
    }
}

fn add_load(load: &mut i64, bytes: i64) -> Result<()> {
    *load += bytes;
    ensure!(*load as u64 <= MAX_SIZE, "a rank would move over 2^60 bytes");
    Ok(())
}

/// The bytes that relays put on each link.
struct RelayedLinks {
    /// For each sender, the bytes by receiver.
    by_sender: Vec<BTreeMap<usize, u64>>,
    /// For each rank, what it has taken in as a stripe's entry, and has yet to hand round its node.
    entered: Vec<u64>,
}

impl RelayedLinks {
    fn add(&mut self, from: usize, to: usize, bytes: u64) {
        let total = self.by_sender[from].entry(to).or_default();
        *total = total.saturating_add(bytes);
    }

    /// Has each of a node's receivers give what it has taken in to all the others.
    fn hand_round(&mut self, receivers: &[usize]) {
        for &entry in receivers {
            let bytes = std::mem::take(&mut self.entered[entry]);
            if bytes == 0 {
                continue;
            }
            for &rank in receivers {
                if rank != entry {
                    self.add(entry, rank, bytes);
                }
            }
        }
    }
}

/// The bytes that have gone down one stripe.
struct StripeLoad {
    total: u128,
    /// For each node, how much of the total has been counted on the edge into it.
    counted: Vec<u128>,
}

/// What has gone down the trees of one set of receivers, and is not yet counted by link.
///
/// Where the two layouts share nodes, each holder's trees lack another node. Counting all edges
/// for each holder would be quadratic, so an edge is only counted when one of its ends changes.
struct TreeLoads<'a> {
    trees: RelayTrees<'a>,
    stripes: HashMap<Stripe, StripeLoad>,
}

impl<'a> TreeLoads<'a> {
    fn carry(&mut self, stripe: Stripe, bytes: u64) {
        let node_count = self.trees.nodes().len();
        let unused = || StripeLoad { total: 0, counted: vec![0; node_count] };
        self.stripes.entry(stripe).or_insert_with(unused).total += u128::from(bytes);
    }

    /// Counts the edges into and out of a node.
    fn count_edges_at(&mut self, node: usize, links: &mut RelayedLinks) {
        for (&stripe, load) in &mut self.stripes {
            for target in self.trees.children(stripe, node).chain([node]) {
                let uncounted = load.total - load.counted[target];
                load.counted[target] = load.total;
                let bytes = u64::try_from(uncounted).unwrap_or(u64::MAX);

                let (sender, entry) = self.trees.edge_into(stripe, target);
                if let Some(sender) = sender
                    && bytes > 0
                {
                    links.add(sender, entry, bytes);
                }
                links.entered[entry] = links.entered[entry].saturating_add(bytes);
            }
        }
    }

    /// Goes on with other trees, after counting the edges of every node that they replace.
    fn switch_to(&mut self, trees: RelayTrees<'a>, links: &mut RelayedLinks) {
        let has_same_shape = trees.nodes().len() == self.trees.nodes().len();
        for node in 0..self.trees.nodes().len() {
            let stays =
                has_same_shape && std::ptr::eq(trees.nodes()[node], self.trees.nodes()[node]);
            if !stays {
                self.count_edges_at(node, links);
            }
        }
        if !has_same_shape {
            self.stripes.clear();
        }
        self.trees = trees;
    }
}

/// Shipments by their receivers, and then by the receiving nodes that have a holder. Those that
/// agree in both have the same trees.
type ShipmentsByTrees<'a> = BTreeMap<usize, BTreeMap<Vec<i64>, Vec<&'a Shipment>>>;

fn group_by_trees<'a>(shipments: &'a Shipments) -> ShipmentsByTrees<'a> {
    let mut groups = ShipmentsByTrees::new();
    for shipment in &shipments.all {
        let receivers = shipments.receivers(shipment);
        let holder_nodes = shipments.holders(shipment).by_node.iter().map(|(node, _)| *node);
        let served_nodes = holder_nodes.filter(|&node| !receivers.on_node(node).is_empty());
        let by_served_nodes = groups.entry(shipment.receivers).or_default();
        by_served_nodes.entry(served_nodes.collect()).or_default().push(shipment);
    }
    groups
}

/// Counts the bytes of every link that carries stripes.
fn relayed_links(shipments: &Shipments) -> RelayedLinks {
    let world_size = shipments.job.nodes.len();
    let mut links =
        RelayedLinks { by_sender: vec![BTreeMap::new(); world_size], entered: vec![0; world_size] };
    let no_trees = || RelayTrees::new(vec![], 0);

    for (receivers, by_served_nodes) in group_by_trees(shipments) {
        let mut loads = TreeLoads { trees: no_trees(), stripes: HashMap::new() };
        for alike in by_served_nodes.values() {
            let Some(trees) = shipments.relay_trees(alike[0]) else { continue };
            loads.switch_to(trees, &mut links);
            for shipment in alike {
                let holders = &shipments.holders(shipment).ranks;
                let segments = loads.trees.segments(holders, None, shipment.total_bytes);
                for segment in Vec::from_iter(segments) {
                    let bytes =
                        shipment.snap_to_row(segment.end) - shipment.snap_to_row(segment.begin);
                    links.add(segment.holder, loads.trees.root(segment.stripe), bytes);
                    loads.carry(segment.stripe, bytes);
                }
            }
        }
        // This counts every edge that is left.
        loads.switch_to(no_trees(), &mut links);
        for (_, ranks) in &shipments.rank_sets[receivers].by_node {
            links.hand_round(ranks);
        }
    }
    links
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::shipments::tests::job;

    #[test]
    fn two_far_replicas_swap_their_halves() {
        let job = job((&[0], &[0, 0, 0, 0, 6, 4]), (&[1, 2], &[0, 0, 0, 0, 6, 4]));
        assert_eq!(Traffic::new(&job, 9).unwrap().links, [[0, 1, 144], [0, 2, 144]]);
        let far = Traffic::new(&Job { nodes: &[0, 1, 2], ..job }, 9).unwrap();
        assert_eq!(far.links, [[0, 1, 72], [0, 2, 72], [1, 2, 72], [2, 1, 72]]);
        assert_eq!(far.loads[1], [0, 72, 144, 72, 144]);
    }
}
