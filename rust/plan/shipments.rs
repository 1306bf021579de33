//! Intersects two layouts. All that one crowd of ranks needs from another is a shipment.
//!
//! A shipment is measured in bytes and divided by arithmetic. Tensors that are cut alike are of one
//! kind, and are intersected once. So the work grows with neither the replicas nor the layers.

use std::collections::HashMap;

use crate::error::{MAX_SIZE, Result, bounded, ensure, size, volume};
use crate::matrix::Matrix;
use crate::plan::balance::{Crowd, Share, nearby, spread};
use crate::plan::cells::{Cells, Piece};
use crate::plan::relay::Fan;

const MOST_OVERLAPS: usize = 1 << 23;

/// A layout: each group's ranks, and rows of (kind, group, start, shape).
pub type BoxTable<'a> = (Vec<Vec<usize>>, Matrix<'a>);

pub struct Job<'a> {
    pub src: BoxTable<'a>,
    pub dst: BoxTable<'a>,
    /// Rows of (batch, source kind, destination kind, itemsize, count). A batch is `count` tensors
    /// that move alike. It has a row, or want, for each kind that they are needed as.
    pub wants: Matrix<'a>,
    /// For errors, a tensor of each want.
    pub names: &'a [String],
    /// By rank.
    pub nodes: &'a [i64],
    pub devices: Option<&'a [i64]>,
    /// The least that is worth relaying apart. With 0, nothing is relayed.
    pub wave_bytes: u64,
}

/// A box that each tensor of a batch has.
pub struct Overlap {
    pub want: i64,
    /// Which of the planning rank's pieces of the tensor it lies in on each side, or -1.
    pub pieces: [i64; 2],
    /// Start, then shape.
    pub area: Vec<i64>,
    count: u64,
    /// Its bytes within the shipment, tensor after tensor.
    pub span: (u64, u64),
}

impl Overlap {
    /// The dim along which it may be divided, its size, and the bytes of one step along it.
    pub fn grain(&self) -> (usize, u64, u64) {
        let shape = &self.area[self.area.len() / 2..];
        let dim = shape.iter().position(|&n| n > 1).unwrap_or(0);
        let rows = shape[dim] as u64;
        (dim, rows, (self.span.1 - self.span.0) / self.count / rows)
    }
}

pub struct Shipment {
    pub holders: usize,
    pub needers: usize,
    pub overlaps: Vec<Overlap>,
    pub total: u64,
}

impl Shipment {
    /// The overlaps from the one that has byte `at` on.
    pub fn from(&self, at: u64) -> &[Overlap] {
        &self.overlaps[self.overlaps.partition_point(|overlap| overlap.span.1 <= at)..]
    }

    /// The nearest row boundary.
    pub fn snap(&self, at: u64) -> u64 {
        self.from(at).first().map_or(self.total, |overlap| {
            let (begin, grain) = (overlap.span.0, overlap.grain().2);
            begin + (at - begin + grain / 2) / grain * grain
        })
    }

    pub fn locate(&self, share: &Share) -> (u64, u64) {
        let at = |n| (u128::from(self.total) * u128::from(n) / u128::from(share.of)) as u64;
        if share.end - share.begin == share.of {
            return (0, self.total);
        }
        (self.snap(at(share.begin)), self.snap(at(share.end)))
    }
}

/// Every crowd once, so that all ranks tell shipments apart alike.
#[derive(Default)]
struct Crowds {
    all: Vec<Crowd>,
    by_ranks: HashMap<Vec<usize>, usize>,
    by_groups: HashMap<(bool, Vec<usize>), Vec<usize>>,
}

impl Crowds {
    /// The ranks that have one of `pieces`, then those that have two, and so on.
    fn layers(&mut self, job: &Job, is_src: bool, pieces: &[&Piece]) -> &[usize] {
        let groups = if is_src { &job.src.0 } else { &job.dst.0 };
        let key = (is_src, pieces.iter().map(|piece| piece.group).collect());
        self.by_groups.entry(key).or_insert_with(|| {
            let mut ranks: Vec<_> = pieces.iter().flat_map(|p| &groups[p.group]).copied().collect();
            ranks.sort_unstable();
            let mut layers = Vec::<Vec<usize>>::new();
            for (layer, &rank) in ranks.chunk_by(|a, b| a == b).flat_map(|r| r.iter().enumerate()) {
                layers.resize(layers.len().max(layer + 1), vec![]);
                layers[layer].push(rank);
            }
            let number = |ranks| {
                *self.by_ranks.entry(ranks).or_insert_with_key(|ranks| {
                    self.all.push(Crowd::new(ranks.clone(), job.nodes));
                    self.all.len() - 1
                })
            };
            layers.into_iter().map(number).collect()
        })
    }
}

/// Each kind's pieces. Those of `rank` are numbered in their order.
fn kinds<'a>(
    job: &Job,
    (groups, table): &BoxTable<'a>,
    rank: Option<usize>,
) -> Result<HashMap<i64, Vec<Piece<'a>>>> {
    let places = job.devices.unwrap_or(job.nodes).len().min(job.nodes.len());
    ensure!(groups.iter().flatten().all(|&rank| rank < places), "a rank has no node");
    let dims = table.dims(2, 2)?;
    let mine: Vec<_> = groups.iter().map(|g| rank.is_some_and(|r| g.contains(&r))).collect();
    let mut kinds = HashMap::<_, (Vec<_>, i64)>::new();
    for row in table.rows() {
        let (group, (start, shape)) = (row[1] as usize, row[2..].split_at(dims));
        ensure!(groups.get(group).is_some_and(|g| !g.is_empty()), "a piece has no ranks");
        start.iter().try_for_each(|&at| size(at).map(drop))?;
        let (pieces, count) = kinds.entry(row[0]).or_default();
        let own = mine[group].then_some([0, *count]);
        *count += i64::from(mine[group]);
        if volume(shape)? > 0 {
            pieces.push(Piece { group, own, start, shape });
        }
    }
    Ok(kinds.into_iter().map(|(kind, (pieces, _))| (kind, pieces)).collect())
}

/// A crowd, and the planning rank's want and piece if it is in that crowd.
type End = (usize, Option<[i64; 2]>);

struct Batch {
    /// Its first want.
    first: i64,
    itemsize: u64,
    count: u64,
    held: Cells<End>,
    needed: Cells<Vec<End>>,
}

impl Batch {
    /// Calls `visit` with each box, its holders if any, and its needers. Unless `all` are wanted,
    /// only those that the planning rank is at an end of.
    fn overlaps(
        &self,
        dims: usize,
        all: bool,
        visit: &mut impl FnMut(&[i64], Option<End>, End) -> Result<()>,
    ) -> Result<()> {
        let mut everything = [vec![0; dims], vec![2 * MAX_SIZE as i64; dims]].concat();
        self.needed.search(&mut everything, 0, &mut |cell, layers| {
            layers.into_iter().flatten().try_for_each(|&needers| {
                self.held.search(&mut cell.to_vec(), 0, &mut |area, holders| {
                    let is_own = needers.1.or(holders.and_then(|end| end.1)).is_some();
                    if all || is_own { visit(area, holders.copied(), needers) } else { Ok(()) }
                })
            })
        })
    }
}

fn bytes(shape: &[i64], itemsize: u64, count: u64) -> Result<u64> {
    bounded(volume(shape)?.saturating_mul(itemsize).saturating_mul(count))
}

pub struct Shipments<'a> {
    pub job: &'a Job<'a>,
    pub dims: usize,
    pub all: Vec<Shipment>,
    pub crowds: Vec<Crowd>,
    /// What the planning rank needs, each with its batch's count.
    pub needs: Vec<(Piece<'a>, u64)>,
    /// The bytes that each group of the destination needs.
    pub group_bytes: Vec<u64>,
}

impl<'a> Shipments<'a> {
    /// Those that `rank` is at an end of, or all.
    pub fn new(job: &'a Job<'a>, rank: Option<usize>) -> Result<Self> {
        let (src, dst) = (kinds(job, &job.src, rank)?, kinds(job, &job.dst, rank)?);
        let dims = job.src.1.dims(2, 2)?;
        ensure!(job.dst.1.dims(2, 2)? == dims, "the layouts differ in their number of dims");
        ensure!(job.wants.dims(4, 1)? == 1, "a want has five numbers");
        let group_bytes = vec![0; job.dst.0.len()];
        let mut shipments =
            Self { job, dims, all: vec![], crowds: vec![], needs: vec![], group_bytes };
        let (mut crowds, mut numbers) = (Crowds::default(), HashMap::new());
        let (mut work, mut batches) = (0, vec![]);
        let wants: Vec<_> = (0..).zip(job.wants.rows()).collect();
        for batch in wants.chunk_by(|a, b| a.1[0] == b.1[0]) {
            let (first, row) = batch[0];
            let (itemsize, count) = (size(row[3])?, size(row[4])?);
            ensure!(itemsize > 0 && count > 0, "a batch is empty");
            let mut needed = vec![];
            for (want, row) in batch {
                for piece in dst.get(&row[2]).into_iter().flatten() {
                    let held = &mut shipments.group_bytes[piece.group];
                    *held = bounded(*held + bytes(piece.shape, itemsize, count)?)?;
                    needed.push(Piece { own: piece.own.map(|[_, n]| [*want, n]), ..*piece });
                }
            }
            shipments.needs.extend(needed.iter().filter(|p| p.own.is_some()).map(|&p| (p, count)));
            let held: Vec<_> = src.get(&row[1]).into_iter().flatten().collect();
            if rank.is_some() && !held.iter().copied().chain(&needed).any(|p| p.own.is_some()) {
                continue;
            }
            let held = Cells::new(&held, 0, &mut work, &mut |pieces| {
                (crowds.layers(job, true, pieces)[0], pieces.iter().find_map(|piece| piece.own))
            })?;
            let needed = Cells::new(&Vec::from_iter(&needed), 0, &mut work, &mut |pieces| {
                let own = pieces.iter().filter_map(|piece| piece.own).map(Some);
                let layers = crowds.layers(job, false, pieces).iter().copied();
                layers.zip(own.chain(std::iter::repeat(None))).collect::<Vec<_>>()
            })?;
            batches.push(Batch { first, itemsize, count, held, needed });
        }

        // They are counted before any is stored.
        let mut overlaps = 0;
        for batch in &batches {
            batch.overlaps(dims, rank.is_none(), &mut |area, holder, (needers, _)| {
                let needer = || rank.unwrap_or(crowds.all[needers].ranks[0]);
                ensure!(holder.is_some(), "{}", gap(job, batch.first, area, needer()));
                overlaps += 1;
                ensure!(overlaps <= MOST_OVERLAPS, "the layouts meet in over 2^23 distinct boxes");
                Ok(())
            })?;
        }
        for batch @ &Batch { first, itemsize, count, .. } in &batches {
            batch.overlaps(dims, rank.is_none(), &mut |area, holder, (needers, place)| {
                let (holders, own) = holder.unwrap_or_default();
                let number = *numbers.entry((holders, needers)).or_insert_with(|| {
                    shipments.all.push(Shipment { holders, needers, overlaps: vec![], total: 0 });
                    shipments.all.len() - 1
                });
                let (shipment, bytes) =
                    (&mut shipments.all[number], bytes(&area[dims..], itemsize, count)?);
                let span = (shipment.total, bounded(shipment.total + bytes)?);
                let [want, piece] = place.unwrap_or([first, -1]);
                let (pieces, area) = ([own.map_or(-1, |own| own[1]), piece], area.to_vec());
                shipment.overlaps.push(Overlap { want, pieces, area, count, span });
                shipment.total = span.1;
                Ok(())
            })?;
        }
        Ok(Self { crowds: crowds.all, ..shipments })
    }

    /// The needers on each node that has no holder, and whether they pass the shipment on.
    fn far(&self, shipment: &Shipment) -> (impl Iterator<Item = &[usize]>, bool) {
        let (holders, needers) = (&self.crowds[shipment.holders], &self.crowds[shipment.needers]);
        let far = needers.nodes.iter().filter(|(node, _)| holders.on(*node).is_empty());
        let far = far.map(|(_, ranks)| &ranks[..]);
        (far.clone(), self.job.wave_bytes > 0 && far.flatten().nth(1).is_some())
    }

    /// The needers that are served by relay, if any are.
    pub fn fan(&self, shipment: &Shipment) -> Option<Fan<'_>> {
        let (far, is_relayed) = self.far(shipment);
        is_relayed.then(|| Fan::new(far.collect(), self.job.wave_bytes))
    }

    /// The shares of `rank` that go straight from a holder to a needer.
    pub fn shares(&self, shipment: &Shipment, rank: usize, emit: &mut impl FnMut(Share)) {
        let (holders, needers) = (&self.crowds[shipment.holders], &self.crowds[shipment.needers]);
        let node = self.job.nodes[rank];
        if !holders.on(node).is_empty() {
            nearby(holders.on(node), needers.on(node), self.job.devices, rank, emit);
        }
        if let (far, false) = self.far(shipment) {
            let mut far: Vec<_> = far.flatten().copied().collect();
            far.sort_unstable();
            spread(&holders.ranks, &far, rank, emit);
        }
    }
}

fn gap(job: &Job, want: i64, area: &[i64], rank: usize) -> String {
    let (start, shape) = area.split_at(area.len() / 2);
    let spans = start.iter().zip(shape).map(|(at, n)| format!("{at}:{}", at + n));
    let spans = spans.collect::<Vec<_>>().join(", ");
    let name = job.names.get(want as usize).map_or("a tensor", String::as_str);
    format!("the source has a gap: no rank holds {name}[{spans}], which rank {rank} needs")
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Three tensors of one kind, with two bytes an element and two dims.
    pub fn job<'a>(src: (&[usize], &'a [i64]), dst: (&[usize], &'a [i64])) -> Job<'a> {
        let [src, dst] = [src, dst].map(|x| (vec![x.0.to_vec()], Matrix::new(x.1, 6).unwrap()));
        let wants = Matrix::new(&[0, 0, 0, 2, 3], 5).unwrap();
        Job { src, dst, wants, names: &[], nodes: &[0; 4], devices: None, wave_bytes: 1 << 20 }
    }

    #[test]
    fn a_gap_in_the_source_is_named() {
        let job = job((&[0], &[0, 0, 0, 0, 4, 4]), (&[1], &[0, 0, 0, 0, 6, 4]));
        let Err(crate::error::Error(text)) = Shipments::new(&job, Some(1)) else { panic!() };
        assert!(text.contains("a tensor[4:6, 0:4]"));
    }
}
