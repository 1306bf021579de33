//! A whole plan in bytes. It goes sender by sender, so the links need never be held at once.

use std::collections::{BTreeMap, HashMap};

use crate::error::{MAX_SIZE, Result, ensure};
use crate::plan::relay::{Fan, Stripe};
use crate::plan::shipments::{Job, Shipments};

pub struct Traffic {
    /// By rank: kept, sent and received; then sent to and received from other nodes.
    pub loads: Vec<[i64; 5]>,
    /// Rows of (from, to, bytes) in ascending order, up to the number that was asked for.
    pub links: Vec<[i64; 3]>,
    pub count: usize,
    pub busiest: Option<[i64; 3]>,
}

fn add(total: &mut i64, bytes: i64) -> Result<()> {
    *total += bytes;
    ensure!(*total as u64 <= MAX_SIZE, "a rank would move over 2^60 bytes");
    Ok(())
}

/// By sender, the bytes of each link.
struct Links(Vec<BTreeMap<usize, u64>>);

impl Links {
    fn add(&mut self, from: usize, to: usize, bytes: u64) {
        let total = self.0[from].entry(to).or_default();
        *total = total.saturating_add(bytes);
    }
}

/// What has gone down the trees of a fan. Where the two layouts share nodes, each holder's fan
/// lacks another node, so an edge is only counted when one of its ends changes.
struct Trees<'a> {
    fan: Fan<'a>,
    /// For each stripe, its bytes so far, and those that each node's edge has been counted with.
    stripes: HashMap<Stripe, (u128, Vec<u128>)>,
}

impl<'a> Trees<'a> {
    fn carry(&mut self, stripe: Stripe, bytes: u64) {
        let nodes = self.fan.nodes().len();
        self.stripes.entry(stripe).or_insert_with(|| (0, vec![0; nodes])).0 += u128::from(bytes);
    }

    /// Counts the edges into and out of a node. `taken` is by rank.
    fn settle(&mut self, node: usize, links: &mut Links, taken: &mut [u64]) {
        for (&stripe, (total, counted)) in &mut self.stripes {
            for node in self.fan.children(stripe, node).chain([node]) {
                let bytes = *total - std::mem::replace(&mut counted[node], *total);
                let bytes = u64::try_from(bytes).unwrap_or(u64::MAX);
                let (from, entry) = self.fan.edge(stripe, node);
                from.filter(|_| bytes > 0).into_iter().for_each(|x| links.add(x, entry, bytes));
                taken[entry] = taken[entry].saturating_add(bytes);
            }
        }
    }

    fn turn_into(&mut self, fan: Fan<'a>, links: &mut Links, taken: &mut [u64]) {
        let is_alike = fan.nodes().len() == self.fan.nodes().len();
        for node in 0..self.fan.nodes().len() {
            if !is_alike || !std::ptr::eq(fan.nodes()[node], self.fan.nodes()[node]) {
                self.settle(node, links, taken);
            }
        }
        self.stripes.retain(|_, _| is_alike);
        self.fan = fan;
    }
}

/// The links that carry stripes.
fn relayed(shipments: &Shipments) -> Links {
    let size = shipments.job.nodes.len();
    let (mut links, mut taken) = (Links(vec![BTreeMap::new(); size]), vec![0u64; size]);
    let mut by_fan = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for shipment in &shipments.all {
        let [holders, needers] = [shipment.holders, shipment.needers].map(|i| &shipments.crowds[i]);
        let served = holders.nodes.iter().map(|node| node.0).filter(|&n| !needers.on(n).is_empty());
        let alike = by_fan.entry(shipment.needers).or_default();
        alike.entry(served.collect::<Vec<_>>()).or_default().push(shipment);
    }
    for (needers, fans) in by_fan {
        let mut trees = Trees { fan: Fan::new(vec![], 0), stripes: HashMap::new() };
        for alike in fans.values() {
            let Some(fan) = shipments.fan(alike[0]) else { continue };
            trees.turn_into(fan, &mut links, &mut taken);
            for shipment in alike {
                let holders = &shipments.crowds[shipment.holders].ranks;
                for segment in Vec::from_iter(trees.fan.segments(holders, None, shipment.total)) {
                    let bytes = shipment.snap(segment.end) - shipment.snap(segment.begin);
                    links.add(segment.holder, trees.fan.root(segment.stripe), bytes);
                    trees.carry(segment.stripe, bytes);
                }
            }
        }
        trees.turn_into(Fan::new(vec![], 0), &mut links, &mut taken);
        for (_, ranks) in &shipments.crowds[needers].nodes {
            for &entry in ranks {
                let bytes = std::mem::take(&mut taken[entry]);
                let others = ranks.iter().take_while(|_| bytes > 0).filter(|&&rank| rank != entry);
                others.for_each(|&rank| links.add(entry, rank, bytes));
            }
        }
    }
    links
}

impl Traffic {
    pub fn new(job: &Job, most_links: usize) -> Result<Self> {
        let (shipments, size) = (Shipments::new(job, None)?, job.nodes.len());
        let mut held = vec![vec![]; shipments.crowds.len()];
        shipments.all.iter().for_each(|shipment| held[shipment.holders].push(shipment));
        let mut crowds = vec![vec![]; size];
        for (crowd, held) in shipments.crowds.iter().zip(&held).filter(|(_, held)| !held.is_empty())
        {
            crowd.ranks.iter().for_each(|&rank| crowds[rank].push(held));
        }
        let mut all = Self { loads: vec![[0; 5]; size], links: vec![], count: 0, busiest: None };
        let (mut sums, mut peers) = (vec![0u64; size], vec![]);
        for (rank, relayed) in relayed(&shipments).0.into_iter().enumerate() {
            let mut send = |to: usize, bytes| {
                peers.extend((sums[to] == 0 && bytes > 0).then_some(to));
                sums[to] = sums[to].saturating_add(bytes).min(2 * MAX_SIZE);
            };
            relayed.into_iter().for_each(|(to, bytes)| send(to, bytes));
            for shipment in crowds[rank].iter().copied().flatten() {
                shipments.shares(shipment, rank, &mut |share| {
                    let (begin, end) = shipment.locate(&share);
                    send(share.dst, end - begin);
                });
            }
            peers.sort();
            for to in peers.drain(..) {
                all.link(job, rank, to, std::mem::take(&mut sums[to]) as i64, most_links)?;
            }
        }
        Ok(all)
    }

    fn link(&mut self, job: &Job, from: usize, to: usize, bytes: i64, most: usize) -> Result<()> {
        if from == to {
            return add(&mut self.loads[from][0], bytes);
        }
        add(&mut self.loads[from][1], bytes)?;
        add(&mut self.loads[to][2], bytes)?;
        if job.nodes[from] != job.nodes[to] {
            self.loads[from][3] += bytes;
            self.loads[to][4] += bytes;
        }
        let link = [from as i64, to as i64, bytes];
        self.busiest = self.busiest.filter(|busiest| busiest[2] >= bytes).or(Some(link));
        self.links.extend((self.count < most).then_some(link));
        self.count += 1;
        Ok(())
    }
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
