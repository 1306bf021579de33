//! Divides a logical tensor into *cells*: disjoint boxes, each wholly inside the pieces that have
//! it.
//!
//! The first dim is cut wherever a piece begins or ends, which gives *slabs*. Each slab is then cut
//! along the next dim by the pieces that reach into it, and so on. The tree of cuts is also the
//! search index.
//!
//! A box that is held in one slice is called an *area*: its start, followed by its shape.

use crate::error::{MAX_ROWS, Result, ensure};

/// Identifies one of the planning rank's pieces.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct OwnPiece {
    /// The want that the piece serves. It means nothing in the source.
    pub want: i64,
    /// The piece's position among the rank's pieces of the tensor.
    pub index: i64,
}

/// A box of a logical tensor that one group of ranks has.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub group: usize,
    /// Set if the planning rank is in the group.
    pub own: Option<OwnPiece>,
    pub start: &'a [i64],
    pub shape: &'a [i64],
}

impl Piece<'_> {
    fn end(&self, dim: usize) -> i64 {
        self.start[dim] + self.shape[dim]
    }
}

/// A tree of cuts, with a label of type `T` for each cell.
pub enum Cells<T> {
    /// Cuts along one dim. `slabs[i]` spans `bounds[i]..bounds[i + 1]`.
    Cut { bounds: Vec<i64>, slabs: Vec<Cells<T>> },
    /// A cell, with its label.
    Held(T),
    /// A box that lies in no piece.
    Gap,
}

impl<T> Cells<T> {
    /// Cuts by `pieces` along `dim` and all later dims.
    ///
    /// `label` says what to store for a cell, given its pieces in their original order.
    /// `splits` counts how often a cut has split a piece, over all tensors, to stop at a limit.
    pub fn new(
        pieces: &[&Piece],
        dim: usize,
        splits: &mut u64,
        label: &mut impl FnMut(&[&Piece]) -> T,
    ) -> Result<Self> {
        let Some(first) = pieces.first() else { return Ok(Self::Gap) };
        if dim == first.start.len() {
            return Ok(Self::Held(label(pieces)));
        }

        let mut bounds: Vec<_> =
            pieces.iter().flat_map(|piece| [piece.start[dim], piece.end(dim)]).collect();
        bounds.sort_unstable();
        bounds.dedup();

        let slab_at = |position| bounds.partition_point(|&bound| bound < position);
        let mut pieces_by_slab = vec![vec![]; bounds.len() - 1];
        for &piece in pieces {
            let reached = &mut pieces_by_slab[slab_at(piece.start[dim])..slab_at(piece.end(dim))];
            *splits += reached.len().saturating_sub(1) as u64;
            ensure!(*splits <= MAX_ROWS, "a layout's pieces cross in over {MAX_ROWS} places");
            for slab in reached {
                slab.push(piece);
            }
        }

        let slabs = pieces_by_slab
            .iter()
            .map(|pieces| Self::new(pieces, dim + 1, splits, label))
            .collect::<Result<_>>()?;
        Ok(Self::Cut { bounds, slabs })
    }

    /// Calls `visit` with each part of `area` and the label of its cell, or `None` in a gap.
    ///
    /// `area` is narrowed in place from `dim` on, to spare allocations, and is then restored.
    pub fn search<'a>(
        &'a self,
        area: &mut [i64],
        dim: usize,
        visit: &mut impl FnMut(&[i64], Option<&'a T>) -> Result<()>,
    ) -> Result<()> {
        let (bounds, slabs) = match self {
            Self::Gap => return visit(area, None),
            Self::Held(label) => return visit(area, Some(label)),
            Self::Cut { bounds, slabs } => (bounds, slabs),
        };
        let extent_index = area.len() / 2 + dim;
        let begin = area[dim];
        let end = begin + area[extent_index];

        let mut part_begin = begin;
        let mut next_bound = bounds.partition_point(|&bound| bound <= begin);
        while part_begin < end {
            let part_end = bounds.get(next_bound).map_or(end, |&bound| bound.min(end));
            area[dim] = part_begin;
            area[extent_index] = part_end - part_begin;
            // There is no slab before the first bound or after the last.
            match next_bound.checked_sub(1).and_then(|index| slabs.get(index)) {
                Some(slab) => slab.search(area, dim + 1, visit)?,
                None => visit(area, None)?,
            }
            part_begin = part_end;
            next_bound += 1;
        }

        area[dim] = begin;
        area[extent_index] = end - begin;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_each_element_once_with_its_holders() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut area = || [rng.i64(0..5), rng.i64(0..5), rng.i64(1..5), rng.i64(1..5)];
        let has = |a: &[i64], i: i64| {
            (a[0]..a[0] + a[2]).contains(&(i / 9)) && (a[1]..a[1] + a[3]).contains(&(i % 9))
        };
        for _ in 0..500 {
            let (areas, mut wanted) = ([area(), area(), area()], area());
            let pieces = [0, 1, 2].map(|group| {
                let (start, shape) = areas[group].split_at(2);
                Piece { group, own: None, start, shape }
            });
            let mut label = |held: &[&Piece]| held.iter().map(|p| p.group).collect::<Vec<_>>();
            let cells = Cells::new(&pieces.each_ref(), 0, &mut 0, &mut label).unwrap();
            let mut seen = [0; 81];
            cells
                .search(&mut wanted, 0, &mut |cell, parts| {
                    for i in (0..81).filter(|&i| has(cell, i)) {
                        seen[i as usize] += 1;
                        let holders: Vec<_> = (0..3).filter(|&part| has(&areas[part], i)).collect();
                        assert_eq!(parts.cloned().unwrap_or_default(), holders);
                    }
                    Ok(())
                })
                .unwrap();
            assert!((0..81).all(|i| seen[i as usize] == i32::from(has(&wanted, i))));
        }
    }
}
