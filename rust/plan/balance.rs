//! Chooses senders by arithmetic, so that both ends of a transfer reach the same answer alone.

use std::collections::BTreeMap;

/// Ranks that hold, or need, the same bytes.
pub struct Crowd {
    /// Ascending.
    pub ranks: Vec<usize>,
    /// The same ranks by node, with the nodes ascending.
    pub nodes: Vec<(i64, Vec<usize>)>,
}

fn by_place(ranks: &[usize], places: &[i64]) -> BTreeMap<i64, Vec<usize>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    ranks.iter().for_each(|&rank| found.entry(places[rank]).or_default().push(rank));
    found
}

impl Crowd {
    pub fn new(ranks: Vec<usize>, nodes: &[i64]) -> Self {
        Self { nodes: by_place(&ranks, nodes).into_iter().collect(), ranks }
    }

    pub fn has(&self, rank: usize) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    pub fn on(&self, node: i64) -> &[usize] {
        self.nodes.binary_search_by_key(&node, |each| each.0).map_or(&[], |at| &self.nodes[at].1)
    }
}

/// `dst` takes the fraction `begin / of .. end / of` of what it needs from `src`.
#[derive(Debug, PartialEq)]
pub struct Share {
    pub src: usize,
    pub dst: usize,
    pub begin: u64,
    pub end: u64,
    pub of: u64,
}

/// Divides a line of length `h * n` equally among `h` holders, and again among `n` takers.
/// Gives the holder, the taker and the bounds of each stretch of `part`.
pub fn stretches(h: u64, n: u64, part: (u64, u64)) -> impl Iterator<Item = [u64; 4]> {
    let (mut at, mut holder, mut taker) = (part.0, part.0 / n.max(1), part.0 / h.max(1));
    std::iter::from_fn(move || {
        let ends = ((holder + 1) * n, (taker + 1) * h);
        let stretch = [holder, taker, at, ends.0.min(ends.1)];
        (at < part.1).then(|| {
            at = stretch[3];
            holder += u64::from(at == ends.0);
            taker += u64::from(at == ends.1);
            stretch
        })
    })
}

/// The shares of `rank`, when every holder sends as much as every other. Both lists ascend.
pub fn spread(holders: &[usize], needers: &[usize], rank: usize, emit: &mut impl FnMut(Share)) {
    let (h, n) = (holders.len() as u64, needers.len() as u64);
    let (index, length) = match (holders.binary_search(&rank), needers.binary_search(&rank)) {
        (Ok(holder), _) => (holder as u64, n),
        (_, Ok(needer)) => (needer as u64, h),
        _ => return,
    };
    for [holder, needer, at, stop] in stretches(h, n, (index * length, (index + 1) * length)) {
        let (src, dst) = (holders[holder as usize], needers[needer as usize]);
        emit(Share { src, dst, begin: at - needer * h, end: stop - needer * h, of: h });
    }
}

/// The shares of `rank` within a node. A needer is served by itself, else from its own device.
pub fn nearby(
    holders: &[usize],
    needers: &[usize],
    devices: Option<&[i64]>,
    rank: usize,
    emit: &mut impl FnMut(Share),
) {
    let holds = |rank: &usize| holders.binary_search(rank).is_ok();
    if holds(&rank) && needers.binary_search(&rank).is_ok() {
        spread(&[rank], &[rank], rank, emit);
    }
    let mut rest: Vec<_> = needers.iter().copied().filter(|rank| !holds(rank)).collect();
    if let Some(devices) = devices {
        let stocked = by_place(holders, devices);
        let mut beside = rest.clone();
        beside.retain(|&needer| devices[needer] == devices[rank]);
        spread(stocked.get(&devices[rank]).map_or(&[], Vec::as_slice), &beside, rank, emit);
        rest.retain(|&needer| !stocked.contains_key(&devices[needer]));
    }
    spread(holders, &rest, rank, emit);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_needer_is_served_whole_and_every_holder_equally() {
        for (h, n) in (1..9).flat_map(|h| (1..9).map(move |n| (h, n))) {
            let ranks: Vec<_> = (0..h + n).collect();
            let mut shares = [vec![], vec![]];
            for &rank in &ranks {
                let mut load = 0;
                nearby(&ranks[..h], &ranks[h..], None, rank, &mut |share| {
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
            nearby(&[0, 2], &[0, 3, 4], Some(&[0, 0, 1, 1, 2]), rank, &mut |share| {
                pairs.extend((share.dst == rank).then_some((share.src, share.dst)))
            });
        }
        assert_eq!(pairs, [(0, 0), (2, 3), (0, 4), (2, 4)]);
    }
}
