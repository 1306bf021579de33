//! Intersects two layouts. A layout comes as parts: a list of pieces, and the ranks that hold it.
//!
//! All that one destination part needs from one set of holders is a route. A route is measured in
//! bytes and divided among its holders, so the work depends on the parts and not on the ranks.

use std::collections::{BTreeMap, HashMap};

use crate::error::{Error, MAX_ROWS, Result, bounded, ensure, size, volume};
use crate::matrix::Matrix;
use crate::plan::balance::{Share, assign};
use crate::plan::cells::{Cells, Piece};

/// Ranks, and rows of (tensor, id, itemsize, start, shape).
pub type Part<'a> = (Vec<usize>, Matrix<'a>);

/// Who holds a cell: an index into `holders`, and the planning rank's own piece, if any.
type Label = (usize, Option<i64>);

struct Overlap {
    src_id: Option<i64>,
    dst_id: i64,
    /// Start, then shape.
    area: Vec<i64>,
    /// Its bytes within the route.
    span: (u64, u64),
}

impl Overlap {
    /// The dim along which it may be divided, and the bytes of one step along that dim.
    fn grain(&self) -> (usize, u64) {
        let shape = &self.area[self.area.len() / 2..];
        let dim = shape.iter().position(|&n| n > 1).unwrap_or(0);
        (dim, (self.span.1 - self.span.0) / shape[dim] as u64)
    }
}

/// The bytes of a route that a share stands for, moved to the nearest row boundaries.
fn locate(route: &[Overlap], share: &Share) -> (u64, u64) {
    let total = route.last().map_or(0, |overlap| overlap.span.1);
    let snap = |fraction: u64| {
        let at = (u128::from(total) * u128::from(fraction) / u128::from(share.of)) as u64;
        route.get(route.partition_point(|overlap| overlap.span.1 <= at)).map_or(total, |overlap| {
            let (begin, grain) = (overlap.span.0, overlap.grain().1);
            begin + (at - begin + grain / 2) / grain * grain
        })
    };
    (snap(share.begin), snap(share.end))
}

pub struct Planner<'a> {
    dst: &'a [Part<'a>],
    tiers: &'a [&'a [i64]],
    names: &'a [String],
    rank: Option<usize>,
    dims: usize,
    cells: HashMap<i64, Cells<Label>>,
    holders: Vec<Vec<usize>>,
}

fn pieces<'a>(part: usize, table: Matrix<'a>, dims: usize) -> Result<Vec<Piece<'a>>> {
    ensure!(table.dims(3, 2)? == dims, "the parts differ in their number of dims");
    let mut pieces = Vec::with_capacity(table.rows().len());
    for row in table.rows() {
        let (start, shape) = row[3..].split_at(dims);
        start.iter().try_for_each(|&at| size(at).map(drop))?;
        let itemsize = size(row[2])?;
        if bounded(volume(shape)?.saturating_mul(itemsize))? > 0 {
            pieces.push(Piece { part, tensor: row[0], id: row[1], itemsize, start, shape });
        }
    }
    Ok(pieces)
}

impl<'a> Planner<'a> {
    /// Plans for `rank`, or for all ranks. `names` are the tensors', for error messages.
    pub fn new(
        src: &[Part],
        dst: &'a [Part<'a>],
        tiers: &'a [&'a [i64]],
        names: &'a [String],
        rank: Option<usize>,
    ) -> Result<Self> {
        let mut ranks = src.iter().chain(dst).flat_map(|part| &part.0);
        ensure!(
            ranks.all(|&rank| tiers.iter().all(|places| rank < places.len())),
            "a rank has no node"
        );
        let dims = src.iter().chain(dst).next().map_or(Ok(1), |part| part.1.dims(3, 2))?;
        let mut held = vec![];
        for (index, (_, table)) in src.iter().enumerate().filter(|(_, part)| !part.0.is_empty()) {
            held.extend(pieces(index, *table, dims)?);
        }
        let mut held: Vec<_> = held.iter().collect();
        held.sort_by_key(|piece| piece.tensor);

        let mine: Vec<_> = src.iter().map(|p| rank.is_some_and(|r| p.0.contains(&r))).collect();
        let (mut holders, mut known) = (vec![], HashMap::new());
        let mut label = |pieces: &[&Piece]| {
            let mut parts: Vec<_> = pieces.iter().map(|piece| piece.part).collect();
            parts.dedup();
            let set = *known.entry(parts).or_insert_with_key(|parts| {
                let mut ranks: Vec<_> = parts.iter().flat_map(|&p| &src[p].0).copied().collect();
                ranks.sort_unstable();
                ranks.dedup();
                holders.push(ranks);
                holders.len() - 1
            });
            (set, pieces.iter().find(|piece| mine[piece.part]).map(|piece| piece.id))
        };
        let (mut cells, mut work) = (HashMap::new(), 0);
        for pieces in held.chunk_by(|a, b| a.tensor == b.tensor) {
            cells.insert(pieces[0].tensor, Cells::new(pieces, 0, &mut work, &mut label)?);
        }
        Ok(Self { dst, tiers, names, rank, dims, cells, holders })
    }

    fn missing(&self, tensor: i64, area: &[i64], rank: usize) -> Error {
        let (start, shape) = area.split_at(self.dims);
        let spans = start.iter().zip(shape).map(|(at, n)| format!("{at}:{}", at + n));
        let spans = spans.collect::<Vec<_>>().join(", ");
        let name = self.names.get(tensor as usize).map_or("a tensor", String::as_str);
        Error(format!(
            "the source has a gap: no rank holds {name}[{spans}], which rank {rank} needs"
        ))
    }

    /// The routes into one destination part that concern the planning rank, by holder set.
    fn routes(&self, part: usize) -> Result<BTreeMap<usize, Vec<Overlap>>> {
        let (needers, table) = &self.dst[part];
        let receiver = self.rank.or(needers.first().copied()).filter(|r| needers.contains(r));
        let mut routes = BTreeMap::<usize, Vec<Overlap>>::new();
        let (mut gap, mut total, mut count) = (None, 0, 0);
        for piece in pieces(part, *table, self.dims)? {
            total = bounded(total + volume(piece.shape)? * piece.itemsize)?;
            let cells = self.cells.get(&piece.tensor).unwrap_or(&Cells::Gap);
            cells.search(&mut [piece.start, piece.shape].concat(), 0, &mut |area, label| {
                let Some(&(set, src_id)) = label else {
                    gap = gap.take().or(receiver.map(|r| self.missing(piece.tensor, area, r)));
                    return;
                };
                if receiver.is_some() || src_id.is_some() {
                    let route = routes.entry(set).or_default();
                    let begin = route.last().map_or(0, |overlap| overlap.span.1);
                    let bytes = area[self.dims..].iter().product::<i64>() as u64 * piece.itemsize;
                    let span = (begin, begin + bytes);
                    route.push(Overlap { src_id, dst_id: piece.id, area: area.to_vec(), span });
                    count += 1;
                }
            });
            ensure!(count <= MAX_ROWS, "a rank needs more than {MAX_ROWS} transfers");
        }
        gap.map_or(Ok(routes), Err)
    }

    fn each_share(&self, mut visit: impl FnMut(&[Overlap], Share)) -> Result<()> {
        for (part, (needers, _)) in self.dst.iter().enumerate() {
            for (set, route) in self.routes(part)? {
                assign(&self.holders[set], needers, self.tiers, |s| visit(&route, s));
            }
        }
        Ok(())
    }

    /// The planning rank's transfers, in no fixed order, as rows of
    /// (src rank, dst rank, src id or -1, dst id, start, shape).
    pub fn transfers(&self) -> Result<(Vec<i64>, usize)> {
        let (mut out, width) = (vec![], 4 + 2 * self.dims);
        let full = |out: &Vec<i64>| (out.len() / width) as u64 > MAX_ROWS;
        self.each_share(|route, share| {
            if (self.rank != Some(share.src) && self.rank != Some(share.dst)) || full(&out) {
                return;
            }
            let (begin, end) = locate(route, &share);
            let first = route.partition_point(|overlap| overlap.span.1 <= begin);
            for overlap in route[first..].iter().take_while(|o| o.span.0.max(begin) < end) {
                let (dim, grain) = overlap.grain();
                let (from, to) = (begin.max(overlap.span.0), end.min(overlap.span.1));
                let src_id = overlap.src_id.unwrap_or(-1);
                out.extend([share.src as i64, share.dst as i64, src_id, overlap.dst_id]);
                let area = out.len();
                out.extend(&overlap.area);
                out[area + dim] += ((from - overlap.span.0) / grain) as i64;
                out[area + self.dims + dim] = ((to - from) / grain) as i64;
            }
        })?;
        ensure!(!full(&out), "a rank needs more than {MAX_ROWS} transfers");
        Ok((out, width))
    }

    /// Rows of (src rank, dst rank, bytes) for every pair that has any.
    pub fn traffic(&self) -> Result<(Vec<i64>, usize)> {
        let mut links = BTreeMap::<_, i64>::new();
        self.each_share(|route, share| {
            let (begin, end) = locate(route, &share);
            if begin < end {
                let bytes = links.entry([share.src as i64, share.dst as i64]).or_default();
                *bytes = bytes.saturating_add((end - begin) as i64);
            }
        })?;
        Ok((links.into_iter().flat_map(|([src, dst], bytes)| [src, dst, bytes]).collect(), 3))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part<'a>(ranks: &[usize], rows: &'a [i64]) -> Part<'a> {
        (ranks.to_vec(), Matrix::new(rows, 7).unwrap())
    }

    #[test]
    fn two_replicas_each_send_half_and_both_ends_agree() {
        let src = [part(&[0, 1], &[0, 5, 2, 0, 0, 6, 4])];
        let dst = [part(&[2], &[0, 9, 2, 0, 1, 6, 3])];
        let plan = |rank| Planner::new(&src, &dst, &[], &[], rank).unwrap();
        assert_eq!(plan(Some(1)).transfers().unwrap().0, [1, 2, 5, 9, 3, 1, 3, 3]);
        assert_eq!(plan(Some(2)).transfers().unwrap().0[8..], [1, 2, -1, 9, 3, 1, 3, 3]);
        assert_eq!(plan(None).traffic().unwrap().0, [0, 2, 18, 1, 2, 18]);
    }

    #[test]
    fn a_gap_in_the_source_is_named() {
        let src = [part(&[0], &[0, 0, 2, 0, 0, 4, 4])];
        let dst = [part(&[1], &[0, 0, 2, 0, 0, 6, 4])];
        let names = ["w".to_string()];
        let error = Planner::new(&src, &dst, &[], &names, Some(1)).unwrap().transfers();
        assert!(error.unwrap_err().0.contains("w[4:6, 0:4]"));
    }
}
