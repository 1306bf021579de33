//! Intersects two layouts. All that one set of ranks needs from another is a *shipment*.
//!
//! An *overlap* is a box with one set of holders and one set of receivers. A shipment lays its
//! overlaps end to end, so it is measured in bytes and can be divided by arithmetic. A byte offset
//! is then moved to the nearest row of its overlap, so that each part is whole boxes again.
//!
//! The tensors of a batch are intersected once, and replicas are one `RankSet`. So the work grows
//! with neither the layers nor the replicas.

use std::collections::HashMap;
use std::ops::Range;

use crate::error::{Error, MAX_SIZE, Result, bounded, ensure, size, volume};
use crate::matrix::Matrix;
use crate::plan::balance::{RankSet, Share, share_evenly, share_within_node};
use crate::plan::cells::{Cells, OwnPiece, Piece};
use crate::plan::relay::{RelayTrees, fraction_of};

const MAX_OVERLAPS: usize = 1 << 23;
/// In place of a piece's index, where the planning rank is not at that end.
const NO_PIECE: i64 = -1;

/// A layout, with each kind of tensor listed once.
pub struct BoxTable<'a> {
    /// The ranks of each group.
    pub groups: Vec<Vec<usize>>,
    /// Rows of (kind, group, start, shape).
    pub pieces: Matrix<'a>,
}

/// The planner's input.
pub struct Job<'a> {
    pub src: BoxTable<'a>,
    pub dst: BoxTable<'a>,
    /// Rows of (batch, source kind, destination kind, itemsize, tensors in the batch). The rows of
    /// one batch are consecutive.
    pub wants: Matrix<'a>,
    /// The name of one tensor of each want, for errors.
    pub names: &'a [String],
    /// The node of each rank.
    pub nodes: &'a [i64],
    /// The device of each rank, if devices are known.
    pub devices: Option<&'a [i64]>,
    /// The fewest bytes that are worth relaying apart. With 0, nothing is relayed.
    pub wave_bytes: u64,
}

/// A row of `Job::wants`, and its number.
struct Want {
    number: i64,
    batch: i64,
    src_kind: i64,
    dst_kind: i64,
    itemsize: i64,
    tensors: i64,
}

impl Job<'_> {
    fn read_wants(&self) -> Result<Vec<Want>> {
        ensure!(self.wants.dims(4, 1)? == 1, "a want has five numbers");
        let wants = (0..).zip(self.wants.rows()).map(|(number, row)| Want {
            number,
            batch: row[0],
            src_kind: row[1],
            dst_kind: row[2],
            itemsize: row[3],
            tensors: row[4],
        });
        Ok(wants.collect())
    }

    /// The error for a box that `rank` needs and nobody holds.
    fn gap_error(&self, want: i64, area: &[i64], rank: usize) -> Error {
        let (start, shape) = area.split_at(area.len() / 2);
        let slices = start.iter().zip(shape).map(|(low, extent)| format!("{low}:{}", low + extent));
        let slices = slices.collect::<Vec<_>>().join(", ");
        let name = self.names.get(want as usize).map_or("a tensor", String::as_str);
        Error(format!(
            "the source has a gap: no rank holds {name}[{slices}], which rank {rank} needs"
        ))
    }
}

/// The same box in every tensor of a batch.
pub struct Overlap {
    pub want: i64,
    /// Which of the planning rank's pieces of the tensor the box lies in on each side, or -1.
    pub src_piece: i64,
    pub dst_piece: i64,
    /// The box's start, then its shape.
    pub area: Vec<i64>,
    tensors: u64,
    /// The overlap's bytes within the shipment, tensor after tensor.
    pub bytes: Range<u64>,
}

/// How an overlap may be divided: into rows, along its first dim that is longer than 1.
pub struct Rows {
    pub dim: usize,
    pub per_tensor: u64,
    pub row_bytes: u64,
}

impl Overlap {
    pub fn rows(&self) -> Rows {
        let shape = &self.area[self.area.len() / 2..];
        let dim = shape.iter().position(|&extent| extent > 1).unwrap_or(0);
        let per_tensor = shape[dim] as u64;
        let row_bytes = (self.bytes.end - self.bytes.start) / self.tensors / per_tensor;
        Rows { dim, per_tensor, row_bytes }
    }
}

/// All that one set of receivers needs from one set of holders.
pub struct Shipment {
    /// Both are indices into `Shipments::rank_sets`.
    pub holders: usize,
    pub receivers: usize,
    pub overlaps: Vec<Overlap>,
    pub total_bytes: u64,
}

impl Shipment {
    /// The overlap that has the byte at `offset`, and all later ones.
    pub fn overlaps_from(&self, offset: u64) -> &[Overlap] {
        let first = self.overlaps.partition_point(|overlap| overlap.bytes.end <= offset);
        &self.overlaps[first..]
    }

    /// Moves an offset to the nearest boundary between rows.
    pub fn snap_to_row(&self, offset: u64) -> u64 {
        let Some(overlap) = self.overlaps_from(offset).first() else { return self.total_bytes };
        let row_bytes = overlap.rows().row_bytes;
        let nearest_row = (offset - overlap.bytes.start + row_bytes / 2) / row_bytes;
        overlap.bytes.start + nearest_row * row_bytes
    }

    /// The bytes that a share stands for, in whole rows.
    pub fn bytes_of(&self, share: &Share) -> Range<u64> {
        if share.end - share.begin == share.denominator {
            return 0..self.total_bytes;
        }
        let begin = fraction_of(self.total_bytes, share.begin, share.denominator);
        let end = fraction_of(self.total_bytes, share.end, share.denominator);
        self.snap_to_row(begin)..self.snap_to_row(end)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Side {
    Src,
    Dst,
}

/// Numbers sets of ranks. Equal sets get one number, so that all ranks tell shipments apart alike.
#[derive(Default)]
struct RankSets {
    all: Vec<RankSet>,
    numbers: HashMap<Vec<usize>, usize>,
    /// The answers of `owners`, by the groups of the pieces.
    cache: HashMap<(Side, Vec<usize>), Vec<usize>>,
}

impl RankSets {
    /// The numbers of the set of ranks that have one of `pieces`, of those that have two, and so
    /// on.
    ///
    /// A rank has several where it keeps a box twice, and then it must receive the box twice.
    fn owners(&mut self, job: &Job, side: Side, pieces: &[&Piece]) -> &[usize] {
        let groups = match side {
            Side::Src => &job.src.groups,
            Side::Dst => &job.dst.groups,
        };
        let key = (side, pieces.iter().map(|piece| piece.group).collect());
        self.cache.entry(key).or_insert_with(|| {
            let ranks = pieces.iter().flat_map(|piece| &groups[piece.group]).copied().collect();
            let number_of = |ranks| {
                *self.numbers.entry(ranks).or_insert_with_key(|ranks| {
                    self.all.push(RankSet::new(ranks.clone(), job.nodes));
                    self.all.len() - 1
                })
            };
            split_by_repeats(ranks).into_iter().map(number_of).collect()
        })
    }
}

/// The ranks that occur at least once, then those that occur at least twice, and so on.
fn split_by_repeats(mut ranks: Vec<usize>) -> Vec<Vec<usize>> {
    ranks.sort_unstable();
    let mut layers = Vec::<Vec<usize>>::new();
    for repeats in ranks.chunk_by(|left, right| left == right) {
        if layers.len() < repeats.len() {
            layers.resize(repeats.len(), vec![]);
        }
        for (layer, &rank) in layers.iter_mut().zip(repeats) {
            layer.push(rank);
        }
    }
    layers
}

type PiecesByKind<'a> = HashMap<i64, Vec<Piece<'a>>>;

/// Checks a layout, and lists its pieces that are not empty. Those of `rank` are marked as its own.
fn pieces_by_kind<'a>(
    job: &Job,
    layout: &BoxTable<'a>,
    rank: Option<usize>,
) -> Result<PiecesByKind<'a>> {
    let groups = &layout.groups;
    let located_ranks = job.devices.unwrap_or(job.nodes).len().min(job.nodes.len());
    ensure!(groups.iter().flatten().all(|&rank| rank < located_ranks), "a rank has no node");
    let dims = layout.pieces.dims(2, 2)?;
    let is_own_group: Vec<_> =
        groups.iter().map(|ranks| rank.is_some_and(|rank| ranks.contains(&rank))).collect();

    let mut kinds = HashMap::<_, (Vec<_>, i64)>::new();
    for row in layout.pieces.rows() {
        let kind = row[0];
        let group = row[1] as usize;
        let (start, shape) = row[2..].split_at(dims);
        ensure!(groups.get(group).is_some_and(|ranks| !ranks.is_empty()), "a piece has no ranks");
        for &coordinate in start {
            size(coordinate)?;
        }

        // An empty piece is dropped, but still counts among the rank's own.
        let (pieces, own_count) = kinds.entry(kind).or_default();
        let mut own = None;
        if is_own_group[group] {
            own = Some(OwnPiece { want: 0, index: *own_count });
            *own_count += 1;
        }
        if volume(shape)? > 0 {
            pieces.push(Piece { group, own, start, shape });
        }
    }
    Ok(kinds.into_iter().map(|(kind, (pieces, _))| (kind, pieces)).collect())
}

/// The ranks at one end of an overlap.
#[derive(Clone, Copy, Default)]
struct Owners {
    rank_set: usize,
    /// The planning rank's piece, if that rank is in the set.
    own: Option<OwnPiece>,
}

/// A batch of tensors, cut into cells by each layout.
struct Batch {
    first_want: i64,
    itemsize: u64,
    tensors: u64,
    held: Cells<Owners>,
    /// A cell has several sets of receivers if some rank needs it more than once.
    needed: Cells<Vec<Owners>>,
}

impl Batch {
    /// Calls `visit` with each overlap's area, its holders if it has any, and its receivers.
    ///
    /// With `only_own`, skips the overlaps of which the planning rank is at neither end.
    fn for_each_overlap(
        &self,
        dims: usize,
        only_own: bool,
        visit: &mut impl FnMut(&[i64], Option<Owners>, Owners) -> Result<()>,
    ) -> Result<()> {
        let mut everything = [vec![0; dims], vec![2 * MAX_SIZE as i64; dims]].concat();
        self.needed.search(&mut everything, 0, &mut |cell, receiver_sets| {
            for &receivers in receiver_sets.into_iter().flatten() {
                self.held.search(&mut cell.to_vec(), 0, &mut |area, holders| {
                    let is_sent = holders.is_some_and(|holders| holders.own.is_some());
                    let is_received = receivers.own.is_some();
                    if only_own && !is_sent && !is_received {
                        return Ok(());
                    }
                    visit(area, holders.copied(), receivers)
                })?;
            }
            Ok(())
        })
    }
}

/// The bytes of one box in all tensors of a batch.
fn batch_bytes(shape: &[i64], itemsize: u64, tensors: u64) -> Result<u64> {
    bounded(volume(shape)?.saturating_mul(itemsize).saturating_mul(tensors))
}

/// A piece that the planning rank needs in each tensor of a batch.
pub struct Need<'a> {
    pub piece: Piece<'a>,
    pub tensors: u64,
}

/// The intersection of two layouts.
pub struct Shipments<'a> {
    pub job: &'a Job<'a>,
    pub dims: usize,
    pub all: Vec<Shipment>,
    pub rank_sets: Vec<RankSet>,
    pub needs: Vec<Need<'a>>,
    /// The bytes that each group of the destination needs.
    pub group_bytes: Vec<u64>,
}

impl<'a> Shipments<'a> {
    /// Finds the shipments that `rank` holds or receives, or with `None`, all of them.
    pub fn new(job: &'a Job<'a>, rank: Option<usize>) -> Result<Self> {
        let src = pieces_by_kind(job, &job.src, rank)?;
        let dst = pieces_by_kind(job, &job.dst, rank)?;
        let dims = job.src.pieces.dims(2, 2)?;
        ensure!(job.dst.pieces.dims(2, 2)? == dims, "the layouts differ in their number of dims");

        let mut shipments = Self {
            job,
            dims,
            all: vec![],
            rank_sets: vec![],
            needs: vec![],
            group_bytes: vec![0; job.dst.groups.len()],
        };
        let batches = shipments.cut_batches(&src, &dst, rank)?;
        shipments.check_overlaps(&batches, rank)?;
        shipments.gather_overlaps(&batches, rank)?;
        Ok(shipments)
    }

    /// Cuts the batches that concern `rank` into cells. Fills `rank_sets`, `needs` and
    /// `group_bytes`.
    fn cut_batches(
        &mut self,
        src: &PiecesByKind<'a>,
        dst: &PiecesByKind<'a>,
        rank: Option<usize>,
    ) -> Result<Vec<Batch>> {
        let job = self.job;
        let mut rank_sets = RankSets::default();
        let mut splits = 0;
        let mut batches = vec![];
        for wants in job.read_wants()?.chunk_by(|left, right| left.batch == right.batch) {
            let first = &wants[0];
            let itemsize = size(first.itemsize)?;
            let tensors = size(first.tensors)?;
            ensure!(itemsize > 0 && tensors > 0, "a batch is empty");

            let needed = self.record_needs(dst, wants, itemsize, tensors)?;
            let needed: Vec<_> = needed.iter().collect();
            let held: Vec<_> = src.get(&first.src_kind).into_iter().flatten().collect();
            let has_own_piece = held.iter().chain(&needed).any(|piece| piece.own.is_some());
            if rank.is_some() && !has_own_piece {
                continue;
            }

            // A rank that holds a cell twice sends it from its first piece.
            let held = Cells::new(&held, 0, &mut splits, &mut |pieces| Owners {
                rank_set: rank_sets.owners(job, Side::Src, pieces)[0],
                own: pieces.iter().find_map(|piece| piece.own),
            })?;
            // The planning rank's n-th piece is served with the ranks that have at least n.
            let needed = Cells::new(&needed, 0, &mut splits, &mut |pieces| {
                let mut own_pieces = pieces.iter().filter_map(|piece| piece.own);
                let sets = rank_sets.owners(job, Side::Dst, pieces).iter();
                sets.map(|&rank_set| Owners { rank_set, own: own_pieces.next() }).collect()
            })?;
            batches.push(Batch { first_want: first.number, itemsize, tensors, held, needed });
        }
        self.rank_sets = rank_sets.all;
        Ok(batches)
    }

    /// Returns the destination's pieces for one batch, and adds them to `needs` and `group_bytes`.
    fn record_needs(
        &mut self,
        dst: &PiecesByKind<'a>,
        wants: &[Want],
        itemsize: u64,
        tensors: u64,
    ) -> Result<Vec<Piece<'a>>> {
        let mut needed = vec![];
        for want in wants {
            for piece in dst.get(&want.dst_kind).into_iter().flatten() {
                let bytes = batch_bytes(piece.shape, itemsize, tensors)?;
                self.group_bytes[piece.group] = bounded(self.group_bytes[piece.group] + bytes)?;

                let own = piece.own.map(|own| OwnPiece { want: want.number, ..own });
                let piece = Piece { own, ..*piece };
                if own.is_some() {
                    self.needs.push(Need { piece, tensors });
                }
                needed.push(piece);
            }
        }
        Ok(needed)
    }

    /// Refuses a gap in the source, or too many overlaps, before any overlap takes up memory.
    fn check_overlaps(&self, batches: &[Batch], rank: Option<usize>) -> Result<()> {
        let mut count = 0;
        for batch in batches {
            batch.for_each_overlap(
                self.dims,
                rank.is_some(),
                &mut |area, holders, receivers| {
                    if holders.is_none() {
                        let receiver = rank.unwrap_or(self.rank_sets[receivers.rank_set].ranks[0]);
                        return Err(self.job.gap_error(batch.first_want, area, receiver));
                    }
                    count += 1;
                    ensure!(count <= MAX_OVERLAPS, "the layouts meet in over 2^23 distinct boxes");
                    Ok(())
                },
            )?;
        }
        Ok(())
    }

    /// Appends each overlap to the shipment between its holders and its receivers.
    fn gather_overlaps(&mut self, batches: &[Batch], rank: Option<usize>) -> Result<()> {
        let dims = self.dims;
        let mut numbers = HashMap::new();
        for batch in batches {
            batch.for_each_overlap(dims, rank.is_some(), &mut |area, holders, receivers| {
                // `check_overlaps` has seen that there are holders.
                let holders = holders.unwrap_or_default();
                let ends = (holders.rank_set, receivers.rank_set);
                let number = *numbers.entry(ends).or_insert_with(|| {
                    self.all.push(Shipment {
                        holders: holders.rank_set,
                        receivers: receivers.rank_set,
                        overlaps: vec![],
                        total_bytes: 0,
                    });
                    self.all.len() - 1
                });

                let shipment = &mut self.all[number];
                let begin = shipment.total_bytes;
                let bytes = batch_bytes(&area[dims..], batch.itemsize, batch.tensors)?;
                shipment.total_bytes = bounded(begin + bytes)?;
                shipment.overlaps.push(Overlap {
                    want: receivers.own.map_or(batch.first_want, |own| own.want),
                    src_piece: holders.own.map_or(NO_PIECE, |own| own.index),
                    dst_piece: receivers.own.map_or(NO_PIECE, |own| own.index),
                    area: area.to_vec(),
                    tensors: batch.tensors,
                    bytes: begin..shipment.total_bytes,
                });
                Ok(())
            })?;
        }
        Ok(())
    }

    pub fn holders(&self, shipment: &Shipment) -> &RankSet {
        &self.rank_sets[shipment.holders]
    }

    pub fn receivers(&self, shipment: &Shipment) -> &RankSet {
        &self.rank_sets[shipment.receivers]
    }

    /// The receivers of each node that has no holder.
    fn remote_receivers(&self, shipment: &Shipment) -> impl Iterator<Item = &[usize]> {
        let holders = self.holders(shipment);
        let by_node = self.receivers(shipment).by_node.iter();
        by_node.filter(|(node, _)| holders.on_node(*node).is_empty()).map(|(_, ranks)| &ranks[..])
    }

    /// Whether the remote receivers hand the shipment on, which takes at least two of them.
    fn is_relayed(&self, shipment: &Shipment) -> bool {
        self.job.wave_bytes > 0 && self.remote_receivers(shipment).flatten().nth(1).is_some()
    }

    /// The trees of the remote receivers, if the shipment is relayed.
    pub fn relay_trees(&self, shipment: &Shipment) -> Option<RelayTrees<'_>> {
        if !self.is_relayed(shipment) {
            return None;
        }
        Some(RelayTrees::new(self.remote_receivers(shipment).collect(), self.job.wave_bytes))
    }

    /// Emits the shares of `rank` that go straight from a holder to a receiver.
    pub fn direct_shares(&self, shipment: &Shipment, rank: usize, emit: &mut impl FnMut(Share)) {
        let holders = self.holders(shipment);
        let node = self.job.nodes[rank];
        let local_holders = holders.on_node(node);
        if !local_holders.is_empty() {
            let local_receivers = self.receivers(shipment).on_node(node);
            share_within_node(local_holders, local_receivers, self.job.devices, rank, emit);
        }
        if !self.is_relayed(shipment) {
            let mut remote: Vec<_> = self.remote_receivers(shipment).flatten().copied().collect();
            remote.sort_unstable();
            share_evenly(&holders.ranks, &remote, rank, emit);
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Three tensors of one kind, with two bytes an element and two dims.
    pub fn job<'a>(src: (&[usize], &'a [i64]), dst: (&[usize], &'a [i64])) -> Job<'a> {
        let [src, dst] = [src, dst].map(|(ranks, pieces)| BoxTable {
            groups: vec![ranks.to_vec()],
            pieces: Matrix::new(pieces, 6).unwrap(),
        });
        let wants = Matrix::new(&[0, 0, 0, 2, 3], 5).unwrap();
        Job { src, dst, wants, names: &[], nodes: &[0; 4], devices: None, wave_bytes: 1 << 20 }
    }

    #[test]
    fn a_gap_in_the_source_is_named() {
        let job = job((&[0], &[0, 0, 0, 0, 4, 4]), (&[1], &[0, 0, 0, 0, 6, 4]));
        let Err(Error(text)) = Shipments::new(&job, Some(1)) else { panic!() };
        assert!(text.contains("a tensor[4:6, 0:4]"));
    }
}
