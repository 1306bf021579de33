//! One rank's part of a plan. A leg is a stretch of a shipment, and a hop takes it to another rank.

use std::collections::HashMap;

use crate::error::{MAX_ROWS, Result, ensure};
use crate::plan::balance::Crowd;
use crate::plan::cells::{Cells, Piece};
use crate::plan::relay::Fan;
use crate::plan::shipments::{Job, Shipment, Shipments};

/// The step of a hop that may take the whole run, since nothing waits for it.
const ANY_TIME: i64 = -1;
/// A step is under way until the next one has been sent.
const STEPS_A_HOP: u64 = 2;
const MOST_ROWS: usize = MAX_ROWS as usize / 4;
const FIXED: usize = 6;

#[derive(Default)]
pub struct Legs {
    /// Rows of (leg, want, source piece, destination piece, first tensor, tensors, start, shape).
    pub boxes: Vec<i64>,
    pub width: usize,
    /// Rows of (leg, from, to, step, whether it is passed on from a destination, bytes).
    pub hops: Vec<[i64; 6]>,
    count: i64,
    /// The last leg's, while the shipment is the same.
    bounds: Option<(u64, u64)>,
}

impl Legs {
    fn add(&mut self, shipment: &Shipment, (begin, end): (u64, u64)) {
        for overlap in shipment.from(begin).iter().take_while(|overlap| overlap.span.0 < end) {
            let (dim, rows, grain) = overlap.grain();
            let row = |at: u64| (at.clamp(overlap.span.0, overlap.span.1) - overlap.span.0) / grain;
            let (mut at, stop) = (row(begin), row(end));
            while at < stop {
                let (skipped, taken) = (at % rows, (rows - at % rows).min(stop - at));
                let tensors = if taken == rows { (stop - at) / rows } else { 1 };
                self.boxes.extend([self.count, overlap.want, overlap.pieces[0], overlap.pieces[1]]);
                self.boxes.extend([(at / rows) as i64, tensors as i64]);
                let area = self.boxes.len();
                self.boxes.extend(&overlap.area);
                self.boxes[area + dim] += skipped as i64;
                self.boxes[area + overlap.area.len() / 2 + dim] = taken as i64;
                at += tensors * taken;
            }
        }
        (self.count, self.bounds) = (self.count + 1, Some((begin, end)));
    }

    fn is_full(&self) -> bool {
        self.hops.len().max(self.boxes.len() / self.width) > MOST_ROWS
    }

    fn hop(
        &mut self,
        shipment: &Shipment,
        bounds: (u64, u64),
        [from, to, step, relayed]: [i64; 4],
    ) {
        if bounds.0 < bounds.1 && !self.is_full() {
            if self.bounds != Some(bounds) {
                self.add(shipment, bounds);
            }
            self.hops.push([self.count - 1, from, to, step, relayed, (bounds.1 - bounds.0) as i64]);
        }
    }

    fn relay(
        &mut self,
        shipment: &Shipment,
        holders: &[usize],
        fan: &Fan,
        waves: u64,
        rank: usize,
    ) {
        let holder = holders.binary_search(&rank).ok();
        let node = fan.nodes().iter().position(|ranks| ranks.binary_search(&rank).is_ok());
        if holder.or(node).is_none() {
            return;
        }
        for segment in fan.segments(holders, holder, shipment.total) {
            let mut hops = vec![(segment.holder, fan.root(segment.stripe), 0)];
            for node in node.iter().flat_map(|&n| fan.children(segment.stripe, n).chain([n])) {
                fan.hops_into(segment.stripe, node, &mut |a, b, before| hops.push((a, b, before)));
            }
            hops.retain(|&(from, to, _)| rank == from || rank == to);
            for [begin, end, wave] in fan.parts(&segment, waves) {
                let bounds = (shipment.snap(begin), shipment.snap(end));
                for &(from, to, before) in &hops {
                    let step = (wave + STEPS_A_HOP * before) as i64;
                    self.hop(
                        shipment,
                        bounds,
                        [from as i64, to as i64, step, i64::from(before > 0)],
                    );
                }
            }
        }
    }

    pub fn new(job: &Job, rank: usize) -> Result<Self> {
        let shipments = Shipments::new(job, Some(rank))?;
        let waves = job.dst.0.iter().zip(&shipments.group_bytes).map(|(ranks, &bytes)| {
            let crowd = Crowd::new(ranks.clone(), job.nodes);
            let nodes = crowd.nodes.iter().map(|node| &node.1[..]);
            Fan::new(nodes.collect(), job.wave_bytes).waves_for(bytes)
        });
        let waves = waves.max().unwrap_or(1);
        let mut legs = Self { width: FIXED + 2 * shipments.dims, ..Self::default() };
        for shipment in &shipments.all {
            legs.bounds = None;
            shipments.shares(shipment, rank, &mut |share| {
                let hop = [share.src as i64, share.dst as i64, ANY_TIME, 0];
                legs.hop(shipment, shipment.locate(&share), hop)
            });
            if let Some(fan) = shipments.fan(shipment) {
                legs.relay(shipment, &shipments.crowds[shipment.holders].ranks, &fan, waves, rank);
            }
            ensure!(!legs.is_full(), "rank {rank} has over 2^23 distinct transfers");
        }
        ensure!(
            legs.is_sound(&shipments.needs, rank as i64)?,
            "the plan would not fill rank {rank} exactly once; this is a fault in pydist"
        );
        Ok(legs)
    }

    /// Whether what arrives tiles each piece, and is there before it is passed on.
    fn is_sound(&self, needs: &[(Piece, u64)], rank: i64) -> Result<bool> {
        let mut arrivals = vec![None; self.count as usize];
        for hop in self.hops.iter().filter(|hop| hop[2] == rank) {
            if arrivals[hop[0] as usize].replace(hop[3]).is_some() {
                return Ok(false);
            }
        }
        let mut passed = self.hops.iter().filter(|hop| hop[1] == rank && hop[4] == 1);
        let is_timely = |hop: &[i64; 6]| {
            arrivals[hop[0] as usize].is_some_and(|step| (0..hop[3] - 1).contains(&step))
        };
        // The tensors of a batch count as one more dim.
        let mut areas = HashMap::<_, Vec<_>>::new();
        for row in self.boxes.chunks(self.width).filter(|row| arrivals[row[0] as usize].is_some()) {
            let (start, shape) = row[FIXED..].split_at((self.width - FIXED) / 2);
            let area = [&row[4..5], start, &row[5..6], shape];
            areas.entry([row[1], row[3]]).or_default().extend(area.into_iter().flatten());
        }
        for (piece, count) in needs {
            let mut whole = [&[0], piece.start, &[*count as i64], piece.shape].concat();
            let found = piece.own.and_then(|own| areas.remove(&own)).unwrap_or_default();
            if !tiles(&found, &mut whole)? {
                return Ok(false);
            }
        }
        Ok(areas.is_empty() && passed.all(is_timely))
    }
}

/// Whether the boxes in `areas` cover `whole` once, and nothing else.
fn tiles(areas: &[i64], whole: &mut [i64]) -> Result<bool> {
    let dims = whole.len() / 2;
    let volume = |area: &[i64]| area[dims..].iter().product::<i64>();
    let boxes = areas.chunks(2 * dims);
    let mut is_tiled = boxes.clone().map(volume).sum::<i64>() == volume(whole);
    let pieces = boxes.map(|a| Piece { group: 0, own: None, start: &a[..dims], shape: &a[dims..] });
    let pieces: Vec<_> = pieces.collect();
    let cells = Cells::new(&Vec::from_iter(&pieces), 0, &mut 0, &mut |_| ())?;
    cells.search(whole, 0, &mut |_, cell| {
        is_tiled &= cell.is_some();
        Ok(())
    })?;
    Ok(is_tiled)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::shipments::tests::job;

    #[test]
    fn two_replicas_each_send_half_and_both_ends_agree() {
        let job = job((&[0, 1], &[0, 0, 0, 0, 6, 4]), (&[2], &[0, 0, 0, 1, 6, 3]));
        let (sender, receiver) = (Legs::new(&job, 1).unwrap(), Legs::new(&job, 2).unwrap());
        let half = |leg, src, dst| {
            [[leg, 0, src, dst, 1, 1, 3, 1, 3, 3], [leg, 0, src, dst, 2, 1, 0, 1, 6, 3]].concat()
        };
        assert_eq!((sender.boxes, sender.hops), (half(0, 0, -1), vec![[0, 1, 2, -1, 0, 54]]));
        assert_eq!(receiver.boxes[20..], half(1, -1, 0));
    }

    #[test]
    fn a_wrong_box_or_an_early_hop_is_found() {
        let job = job((&[0], &[0, 0, 0, 0, 6, 4]), (&[1, 2], &[0, 0, 0, 0, 6, 4]));
        let job = Job { nodes: &[0, 1, 2], ..job };
        let needs = Shipments::new(&job, Some(1)).unwrap().needs;
        let is_sound = |harm: fn(&mut Legs)| {
            let mut legs = Legs::new(&job, 1).unwrap();
            harm(&mut legs);
            legs.is_sound(&needs, 1).unwrap()
        };
        assert!(is_sound(|_| ()));
        assert!(!is_sound(|legs| legs.boxes[FIXED] += 1));
        assert!(!is_sound(|legs| legs.hops.extend_from_within(..)));
        assert!(!is_sound(|legs| legs.hops.iter_mut().for_each(|hop| hop[3] /= 2)));
    }
}
