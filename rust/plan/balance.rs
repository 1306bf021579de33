//! Chooses senders by arithmetic, so that both ends of a transfer reach the same answer alone.
//!
//! Lay the copies that the receivers need end to end, and divide that line equally among the
//! holders. Each holder then sends as much as every other, and to few receivers. With two holders
//! and three receivers the line has 2 * 3 units, and falls into four *stretches*:
//!
//! ```text
//! holder     0 0 0 1 1 1
//! receiver   0 0 1 1 2 2
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranks that hold, or need, the same bytes.
pub struct RankSet {
    /// In ascending order.
    pub ranks: Vec<usize>,
    /// The same ranks by node, with the nodes ascending.
    pub by_node: Vec<(i64, Vec<usize>)>,
}

impl RankSet {
    /// `nodes` has the node of every rank.
    pub fn new(ranks: Vec<usize>, nodes: &[i64]) -> Self {
        let by_node = group_by_location(&ranks, nodes).into_iter().collect();
        Self { ranks, by_node }
    }

    /// The set's ranks on one node, which may be none.
    pub fn on_node(&self, node: i64) -> &[usize] {
        match self.by_node.binary_search_by_key(&node, |(node, _)| *node) {
            Ok(index) => &self.by_node[index].1,
            Err(_) => &[],
        }
    }
}

/// Groups ranks by their node or their device, which `locations` gives for every rank.
fn group_by_location(ranks: &[usize], locations: &[i64]) -> BTreeMap<i64, Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &rank in ranks {
        groups.entry(locations[rank]).or_default().push(rank);
    }
    groups
}

/// Rank `dst` takes the fraction `begin / denominator .. end / denominator` of a shipment from
/// `src`.
#[derive(Debug, PartialEq)]
pub struct Share {
    pub src: usize,
    pub dst: usize,
    pub begin: u64,
    pub end: u64,
    pub denominator: u64,
}

/// Units `begin..end` of the line, which belong to one holder and one receiver.
pub struct Stretch {
    pub holder: u64,
    pub receiver: u64,
    pub begin: u64,
    pub end: u64,
}

/// The stretches within `part` of a line that has `holders * receivers` units.
pub fn stretches(holders: u64, receivers: u64, part: Range<u64>) -> impl Iterator<Item = Stretch> {
    let mut begin = part.start;
    let mut holder = begin / receivers.max(1);
    let mut receiver = begin / holders.max(1);
    std::iter::from_fn(move || {
        if begin >= part.end {
            return None;
        }
        let holder_end = (holder + 1) * receivers;
        let receiver_end = (receiver + 1) * holders;
        let end = holder_end.min(receiver_end);
        let stretch = Stretch { holder, receiver, begin, end };
        begin = end;
        holder += u64::from(end == holder_end);
        receiver += u64::from(end == receiver_end);
        Some(stretch)
    })
}

/// Emits the shares that `rank` sends or receives, when all holders send equally. Both lists
/// ascend.
pub fn share_evenly(
    holders: &[usize],
    receivers: &[usize],
    rank: usize,
    emit: &mut impl FnMut(Share),
) {
    let holder_count = holders.len() as u64;
    let receiver_count = receivers.len() as u64;
    let (index, units) = match (holders.binary_search(&rank), receivers.binary_search(&rank)) {
        (Ok(holder), _) => (holder as u64, receiver_count),
        (_, Ok(receiver)) => (receiver as u64, holder_count),
        _ => return,
    };
    let own_part = index * units..(index + 1) * units;
    for stretch in stretches(holder_count, receiver_count, own_part) {
        let copy_begin = stretch.receiver * holder_count;
        emit(Share {
            src: holders[stretch.holder as usize],
            dst: receivers[stretch.receiver as usize],
            begin: stretch.begin - copy_begin,
            end: stretch.end - copy_begin,
            denominator: holder_count,
        });
    }
}

/// Emits the shares that `rank` sends or receives among the holders and receivers of its node.
///
/// A receiver is served by itself if it can be, else from its own device, else by all holders.
pub fn share_within_node(
    holders: &[usize],
    receivers: &[usize],
    devices: Option<&[i64]>,
    rank: usize,
    emit: &mut impl FnMut(Share),
) {
    let is_holder = |rank: &usize| holders.binary_search(rank).is_ok();
    if is_holder(&rank) && receivers.binary_search(&rank).is_ok() {
        share_evenly(&[rank], &[rank], rank, emit);
    }

    let mut unserved: Vec<_> = receivers.iter().copied().filter(|rank| !is_holder(rank)).collect();
    if let Some(devices) = devices {
        let holders_by_device = group_by_location(holders, devices);
        if let Some(device_holders) = holders_by_device.get(&devices[rank]) {
            let mut device_receivers = unserved.clone();
            device_receivers.retain(|&receiver| devices[receiver] == devices[rank]);
            share_evenly(device_holders, &device_receivers, rank, emit);
        }
        unserved.retain(|&receiver| !holders_by_device.contains_key(&devices[receiver]));
    }
    share_evenly(holders, &unserved, rank, emit);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_receiver_is_served_whole_and_every_holder_equally() {
        for (h, n) in (1..9).flat_map(|h| (1..9).map(move |n| (h, n))) {
            let ranks: Vec<_> = (0..h + n).collect();
            let mut shares = [vec![], vec![]];
            for &rank in &ranks {
                let mut load = 0;
                share_within_node(&ranks[..h], &ranks[h..], None, rank, &mut |share| {
                    assert!(rank < h || share.begin == load);
                    load += share.end - share.begin;
                    shares[usize::from(rank < h)].push(share);
                });
                assert_eq!(load as usize, if rank < h { n } else { h });
            }
            assert_eq!(shares[0], shares[1]);
        }
    }

    #[test]
    fn the_rank_itself_comes_first_and_then_its_device() {
        let mut pairs = vec![];
        for rank in [0, 3, 4] {
            share_within_node(&[0, 2], &[0, 3, 4], Some(&[0, 0, 1, 1, 2]), rank, &mut |share| {
                pairs.extend((share.dst == rank).then_some((share.src, share.dst)))
            });
        }
        assert_eq!(pairs, [(0, 0), (2, 3), (0, 4), (2, 4)]);
    }
}
