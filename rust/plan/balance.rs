//! Chooses senders by arithmetic, so that both ends of a transfer reach the same answer alone.

use std::collections::BTreeMap;

/// `dst` takes the fraction `begin / of .. end / of` of what it needs from `src`.
#[derive(Debug, PartialEq)]
pub struct Share {
    pub src: usize,
    pub dst: usize,
    pub begin: u64,
    pub end: u64,
    pub of: u64,
}

/// Lays the needers end to end and gives each holder an equal length of that line.
fn spread(holders: &[usize], needers: &[usize], emit: &mut impl FnMut(Share)) {
    let (h, n) = (holders.len() as u64, needers.len() as u64);
    let mut at = 0;
    while at < h * n {
        let (holder, needer) = (at / n, at / h);
        let stop = ((holder + 1) * n).min((needer + 1) * h);
        let (src, dst) = (holders[holder as usize], needers[needer as usize]);
        emit(Share { src, dst, begin: at - needer * h, end: stop - needer * h, of: h });
        at = stop;
    }
}

/// Serves each needer from itself, else from the holders in its nearest place, else from all.
/// `holders` is sorted. Each of `tiers` gives every rank's place, such as its GPU or its node.
pub fn assign(holders: &[usize], needers: &[usize], tiers: &[&[i64]], mut emit: impl FnMut(Share)) {
    let (own, mut far): (Vec<_>, Vec<_>) =
        needers.iter().partition(|rank| holders.binary_search(rank).is_ok());
    own.into_iter().for_each(|rank| spread(&[rank], &[rank], &mut emit));
    for places in tiers {
        let mut near = BTreeMap::<i64, (Vec<usize>, Vec<usize>)>::new();
        for &rank in holders {
            near.entry(places[rank]).or_default().0.push(rank);
        }
        far.retain(|&rank| near.get_mut(&places[rank]).map(|place| place.1.push(rank)).is_none());
        near.values().for_each(|(holders, needers)| spread(holders, needers, &mut emit));
    }
    spread(holders, &far, &mut emit);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_needer_is_served_whole_and_every_holder_equally() {
        for (h, n) in (1..9).flat_map(|h| (1..9).map(move |n| (h, n))) {
            let ranks: Vec<_> = (0..h + n).collect();
            let mut load = vec![0; h + n];
            assign(&ranks[..h], &ranks[h..], &[&[0; 16]], |share| {
                assert_eq!((share.begin, share.of), (load[share.dst], h as u64));
                load[share.src] += share.end - share.begin;
                load[share.dst] = share.end;
            });
            assert_eq!(load, [vec![n as u64; h], vec![h as u64; n]].concat());
        }
    }

    #[test]
    fn the_rank_itself_comes_first_and_then_its_node() {
        let mut pairs = vec![];
        assign(&[0, 2], &[0, 3, 4], &[&[0, 0, 1, 1, 2]], |share| {
            pairs.push((share.src, share.dst))
        });
        assert_eq!(pairs, [(0, 0), (2, 3), (0, 4), (2, 4)]);
    }
}
