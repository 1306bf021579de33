//! A whole plan in bytes. It goes sender by sender, so the links need never be held at once.

use std::collections::{BTreeMap, HashMap};

use crate::error::{MAX_SIZE, Result, ensure};
use crate::plan::relay::Fan;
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

/// By sender, the bytes of each link that carries stripes. Shipments that share a fan are summed.
fn relayed(shipments: &Shipments) -> Vec<BTreeMap<usize, u64>> {
    let mut links = vec![BTreeMap::<usize, u64>::new(); shipments.job.nodes.len()];
    let mut add = |from: usize, to, bytes| {
        let total = links[from].entry(to).or_default();
        *total = total.saturating_add(bytes);
    };
    let mut fans = BTreeMap::<_, (Fan, HashMap<_, u64>)>::new();
    for shipment in &shipments.all {
        let (holders, needers) =
            (&shipments.crowds[shipment.holders], &shipments.crowds[shipment.needers]);
        let Some(fan) = shipments.fan(shipment) else { continue };
        let served = holders.nodes.iter().map(|node| node.0).filter(|&n| !needers.on(n).is_empty());
        let key = (shipment.needers, served.collect::<Vec<_>>());
        let segments: Vec<_> = fan.segments(&holders.ranks, None, shipment.total).collect();
        let (fan, stripes) = fans.entry(key).or_insert((fan, HashMap::new()));
        for segment in segments {
            let bytes = shipment.snap(segment.end) - shipment.snap(segment.begin);
            add(segment.holder, fan.root(segment.stripe), bytes);
            *stripes.entry(segment.stripe).or_default() += bytes;
        }
    }
    let (fans, mut taken) = (Vec::from_iter(fans), vec![0u64; shipments.job.nodes.len()]);
    for alike in fans.chunk_by(|a, b| a.0.0 == b.0.0) {
        for (_, (fan, stripes)) in alike {
            for node in 0..fan.nodes().len() {
                for (&stripe, &bytes) in stripes {
                    let (from, entry) = fan.edge(stripe, node);
                    from.into_iter().for_each(|from| add(from, entry, bytes));
                    taken[entry] = taken[entry].saturating_add(bytes);
                }
            }
        }
        for (_, ranks) in &shipments.crowds[alike[0].0.0].nodes {
            for &entry in ranks {
                let bytes = std::mem::take(&mut taken[entry]);
                let others = ranks.iter().take_while(|_| bytes > 0).filter(|&&rank| rank != entry);
                others.for_each(|&rank| add(entry, rank, bytes));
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
        for (rank, relayed) in relayed(&shipments).into_iter().enumerate() {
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
