//! One rank's part of a plan. A *leg* is a range of a shipment, and a *hop* takes it to another
//! rank.
//!
//! A leg has the same boxes on every hop of a relay, so it is listed once however often the rank
//! passes it on. Each relayed hop has a *step*, which orders it in time: its wave, plus two for
//! every hop before it. Before the legs are returned, they are checked to fill the rank exactly.

use std::collections::HashMap;
use std::ops::Range;

use crate::error::{MAX_ROWS, Result, ensure};
use crate::plan::balance::RankSet;
use crate::plan::cells::{Cells, OwnPiece, Piece};
use crate::plan::relay::{RelayHop, RelayTrees};
use crate::plan::shipments::{Job, Need, Overlap, Rows, Shipment, Shipments};

/// The step of a hop that may take the whole run, since nothing waits for it.
const ANY_TIME: i64 = -1;
/// A step is under way until the next one has been sent, so its bytes can leave again two later.
const STEPS_PER_HOP: u64 = 2;
/// The most rows of either table.
const MAX_TABLE_ROWS: usize = MAX_ROWS as usize / 4;

// Columns of `Legs::boxes`.
const LEG: usize = 0;
const WANT: usize = 1;
const DST_PIECE: usize = 3;
const FIRST_TENSOR: usize = 4;
const TENSORS: usize = 5;
const AREA: usize = 6;

/// A leg's way from one rank to another, or to the same rank for a local copy.
#[derive(Clone, Copy)]
pub struct Hop {
    leg: usize,
    from: usize,
    to: usize,
    step: i64,
    /// Whether the sender passes the leg on from its destination, and does not hold it.
    is_forwarded: bool,
    bytes: u64,
}

impl Hop {
    /// The hop as Python reads it: the fields in order.
    pub fn row(self) -> [i64; 6] {
        let Self { leg, from, to, step, is_forwarded, bytes } = self;
        [leg as i64, from as i64, to as i64, step, is_forwarded.into(), bytes as i64]
    }
}

/// All that one rank sends, receives or keeps.
#[derive(Default)]
pub struct Legs {
    /// Rows of (leg, want, source piece, destination piece, first tensor, tensors, start, shape).
    /// A row stands for the same box in consecutive tensors of a batch.
    pub boxes: Vec<i64>,
    /// The number of columns of `boxes`.
    pub width: usize,
    pub hops: Vec<Hop>,
    leg_count: usize,
    /// The bytes of the last leg, while the shipment is the same. Further hops of it add no boxes.
    last_leg: Option<Range<u64>>,
}

impl Legs {
    pub fn new(job: &Job, rank: usize) -> Result<Self> {
        let shipments = Shipments::new(job, Some(rank))?;
        let waves = wave_count(&shipments);
        let mut legs = Self { width: AREA + 2 * shipments.dims, ..Self::default() };
        for shipment in &shipments.all {
            legs.last_leg = None;
            shipments.direct_shares(shipment, rank, &mut |share| {
                let hop = RelayHop { from: share.src, to: share.dst, depth: 0 };
                legs.add_hop(shipment, shipment.bytes_of(&share), hop, ANY_TIME);
            });
            if let Some(trees) = shipments.relay_trees(shipment) {
                let holders = &shipments.holders(shipment).ranks;
                legs.add_relayed_hops(shipment, holders, &trees, waves, rank);
            }
            ensure!(!legs.is_full(), "rank {rank} has over 2^23 distinct transfers");
        }
        ensure!(
            legs.is_sound(&shipments.needs, rank)?,
            "the plan would not fill rank {rank} exactly once; this is a fault in pydist"
        );
        Ok(legs)
    }

    fn is_full(&self) -> bool {
        self.hops.len().max(self.boxes.len() / self.width) > MAX_TABLE_ROWS
    }

    /// Adds the hops of a relayed shipment that begin or end at `rank`.
    fn add_relayed_hops(
        &mut self,
        shipment: &Shipment,
        holders: &[usize],
        trees: &RelayTrees,
        waves: u64,
        rank: usize,
    ) {
        let holder_index = holders.binary_search(&rank).ok();
        let own_node = trees.nodes().iter().position(|ranks| ranks.binary_search(&rank).is_ok());
        if holder_index.is_none() && own_node.is_none() {
            return;
        }
        for segment in trees.segments(holders, holder_index, shipment.total_bytes) {
            let stripe = segment.stripe;
            let mut hops =
                vec![RelayHop { from: segment.holder, to: trees.root(stripe), depth: 0 }];
            if let Some(node) = own_node {
                for child in trees.children(stripe, node) {
                    trees.hops_into(stripe, child, &mut hops);
                }
                trees.hops_into(stripe, node, &mut hops);
            }
            hops.retain(|hop| hop.from == rank || hop.to == rank);

            for part in trees.wave_parts(&segment, waves) {
                let bytes = shipment.snap_to_row(part.begin)..shipment.snap_to_row(part.end);
                for &hop in &hops {
                    let step = part.wave + STEPS_PER_HOP * hop.depth;
                    self.add_hop(shipment, bytes.clone(), hop, step as i64);
                }
            }
        }
    }

    /// Adds a hop of some of a shipment's bytes, and their leg unless it is the last one again.
    fn add_hop(&mut self, shipment: &Shipment, bytes: Range<u64>, hop: RelayHop, step: i64) {
        // The caller reports full tables. Until then they must not grow.
        if bytes.is_empty() || self.is_full() {
            return;
        }
        if self.last_leg.as_ref() != Some(&bytes) {
            self.add_leg(shipment, &bytes);
        }
        self.hops.push(Hop {
            leg: self.leg_count - 1,
            from: hop.from,
            to: hop.to,
            step,
            is_forwarded: hop.depth > 0,
            bytes: bytes.end - bytes.start,
        });
    }

    fn add_leg(&mut self, shipment: &Shipment, bytes: &Range<u64>) {
        for overlap in shipment.overlaps_from(bytes.start) {
            if overlap.bytes.start >= bytes.end {
                break;
            }
            self.add_boxes(overlap, bytes);
        }
        self.leg_count += 1;
        self.last_leg = Some(bytes.clone());
    }

    /// Adds the part of an overlap that lies within `bytes` of its shipment.
    ///
    /// That is up to three rows: the rest of one tensor, some whole tensors, and the start of
    /// another.
    fn add_boxes(&mut self, overlap: &Overlap, bytes: &Range<u64>) {
        let Rows { dim, per_tensor, row_bytes } = overlap.rows();
        let Range { start: first_byte, end: end_byte } = overlap.bytes;
        // Rows are counted through all tensors of the batch.
        let row_at = |offset: u64| (offset.clamp(first_byte, end_byte) - first_byte) / row_bytes;
        let mut row = row_at(bytes.start);
        let end_row = row_at(bytes.end);
        while row < end_row {
            let first_tensor = row / per_tensor;
            let skipped = row % per_tensor;
            let taken = (per_tensor - skipped).min(end_row - row);
            let tensors = if taken == per_tensor { (end_row - row) / per_tensor } else { 1 };

            let leg = self.leg_count as i64;
            self.boxes.extend([leg, overlap.want, overlap.src_piece, overlap.dst_piece]);
            self.boxes.extend([first_tensor as i64, tensors as i64]);
            let start_index = self.boxes.len();
            let shape_index = start_index + overlap.area.len() / 2;
            self.boxes.extend(&overlap.area);
            self.boxes[start_index + dim] += skipped as i64;
            self.boxes[shape_index + dim] = taken as i64;
            row += tensors * taken;
        }
    }

    /// Whether what arrives at `rank` tiles each of its pieces, and is there before it is passed
    /// on.
    fn is_sound(&self, needs: &[Need], rank: usize) -> Result<bool> {
        let mut arrival_steps = vec![None; self.leg_count];
        for hop in self.hops.iter().filter(|hop| hop.to == rank) {
            if arrival_steps[hop.leg].is_some() {
                return Ok(false);
            }
            arrival_steps[hop.leg] = Some(hop.step);
        }
        if !self.arrivals_tile(needs, &arrival_steps)? {
            return Ok(false);
        }

        // A leg must arrive at a definite step, at least two before it leaves.
        let has_arrived = |hop: &Hop| {
            arrival_steps[hop.leg].is_some_and(|step| (0..hop.step - 1).contains(&step))
        };
        Ok(self.hops.iter().filter(|hop| hop.from == rank && hop.is_forwarded).all(has_arrived))
    }

    /// Whether the boxes of the legs that arrive cover each needed piece once, and nothing else.
    fn arrivals_tile(&self, needs: &[Need], arrival_steps: &[Option<i64>]) -> Result<bool> {
        // The tensors of a batch count as one more dim, in front of the others.
        let dims = (self.width - AREA) / 2;
        let mut areas_by_piece = HashMap::<_, Vec<i64>>::new();
        for row in self.boxes.chunks(self.width) {
            if arrival_steps[row[LEG] as usize].is_none() {
                continue;
            }
            let (start, shape) = row[AREA..].split_at(dims);
            let piece = OwnPiece { want: row[WANT], index: row[DST_PIECE] };
            let areas = areas_by_piece.entry(piece).or_default();
            areas.push(row[FIRST_TENSOR]);
            areas.extend(start);
            areas.push(row[TENSORS]);
            areas.extend(shape);
        }

        for Need { piece, tensors } in needs {
            let mut whole = [&[0], piece.start, &[*tensors as i64], piece.shape].concat();
            let areas = piece.own.and_then(|own| areas_by_piece.remove(&own)).unwrap_or_default();
            if !tiles(&areas, &mut whole)? {
                return Ok(false);
            }
        }
        Ok(areas_by_piece.is_empty())
    }
}

/// The number of waves, on which all ranks agree: the most that any group of the destination can
/// use.
fn wave_count(shipments: &Shipments) -> u64 {
    let job = shipments.job;
    let mut waves = 1;
    for (ranks, &bytes) in job.dst.groups.iter().zip(&shipments.group_bytes) {
        let group = RankSet::new(ranks.clone(), job.nodes);
        let nodes = group.by_node.iter().map(|(_, ranks)| &ranks[..]).collect();
        waves = waves.max(RelayTrees::new(nodes, job.wave_bytes).waves_for(bytes));
    }
    waves
}

/// Whether the boxes in `areas` cover `whole` once, and nothing else.
///
/// They do if they leave no gap in it, and their volumes add up to its own.
fn tiles(areas: &[i64], whole: &mut [i64]) -> Result<bool> {
    let dims = whole.len() / 2;
    let volume = |area: &[i64]| area[dims..].iter().product::<i64>();
    let volumes_match = areas.chunks(2 * dims).map(volume).sum::<i64>() == volume(whole);

    let pieces: Vec<_> = areas
        .chunks(2 * dims)
        .map(|area| Piece { group: 0, own: None, start: &area[..dims], shape: &area[dims..] })
        .collect();
    let cells = Cells::new(&Vec::from_iter(&pieces), 0, &mut 0, &mut |_| ())?;
    let mut has_gap = false;
    cells.search(whole, 0, &mut |_, cell| {
        has_gap |= cell.is_none();
        Ok(())
    })?;
    Ok(volumes_match && !has_gap)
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
        let hops = Vec::from_iter(sender.hops.into_iter().map(Hop::row));
        assert_eq!((sender.boxes, hops), (half(0, 0, -1), vec![[0, 1, 2, -1, 0, 54]]));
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
        assert!(!is_sound(|legs| legs.boxes[AREA] += 1));
        assert!(!is_sound(|legs| legs.hops.extend_from_within(..)));
        assert!(!is_sound(|legs| legs.hops.iter_mut().for_each(|hop| hop.step /= 2)));
    }
}
