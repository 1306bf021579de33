//! Divides a logical tensor into cells: disjoint boxes, each wholly inside the pieces that hold it.
//!
//! Cuts go across the first dim, then within each slab across the next. The tree of cuts is also
//! the search index.

use crate::error::{MAX_ROWS, Result, ensure};

/// A box of a logical tensor that one group of ranks holds.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub group: usize,
    /// If the planning rank is in the group: the want, and which of the rank's pieces this is.
    pub own: Option<[i64; 2]>,
    pub start: &'a [i64],
    pub shape: &'a [i64],
}

impl Piece<'_> {
    fn end(&self, dim: usize) -> i64 {
        self.start[dim] + self.shape[dim]
    }
}

pub enum Cells<T> {
    /// `slabs[i]` spans `bounds[i]..bounds[i + 1]`.
    Cut {
        bounds: Vec<i64>,
        slabs: Vec<Cells<T>>,
    },
    Held(T),
    Gap,
}

impl<T> Cells<T> {
    /// `label` says what to store for a cell, given its pieces in their original order.
    /// `work` counts the steps taken over all tensors, to stop at a limit.
    pub fn new(
        pieces: &[&Piece],
        dim: usize,
        work: &mut u64,
        label: &mut impl FnMut(&[&Piece]) -> T,
    ) -> Result<Self> {
        let Some(first) = pieces.first() else { return Ok(Self::Gap) };
        if dim == first.start.len() {
            return Ok(Self::Held(label(pieces)));
        }
        let mut bounds: Vec<_> = pieces.iter().flat_map(|p| [p.start[dim], p.end(dim)]).collect();
        bounds.sort_unstable();
        bounds.dedup();
        let mut inside = vec![vec![]; bounds.len() - 1];
        for &piece in pieces {
            let index = |at| bounds.partition_point(|&bound| bound < at);
            let slabs = &mut inside[index(piece.start[dim])..index(piece.end(dim))];
            *work += slabs.len().saturating_sub(1) as u64;
            ensure!(*work <= MAX_ROWS, "a layout's pieces cross in over {MAX_ROWS} places");
            slabs.iter_mut().for_each(|slab| slab.push(piece));
        }
        let slabs = inside.iter().map(|pieces| Self::new(pieces, dim + 1, work, label));
        Ok(Self::Cut { slabs: slabs.collect::<Result<_>>()?, bounds })
    }

    /// Calls `found` for each part of a box, with its cell's label or with none in a gap.
    /// `area` is the box's start, then its shape.
    pub fn search<'a>(
        &'a self,
        area: &mut [i64],
        dim: usize,
        found: &mut impl FnMut(&[i64], Option<&'a T>) -> Result<()>,
    ) -> Result<()> {
        let (bounds, slabs) = match self {
            Self::Gap => return found(area, None),
            Self::Held(label) => return found(area, Some(label)),
            Self::Cut { bounds, slabs } => (bounds, slabs),
        };
        let extent = area.len() / 2 + dim;
        let (begin, end) = (area[dim], area[dim] + area[extent]);
        let (mut at, mut next) = (begin, bounds.partition_point(|&bound| bound <= begin));
        while at < end {
            let stop = bounds.get(next).map_or(end, |&bound| bound.min(end));
            (area[dim], area[extent]) = (at, stop - at);
            match next.checked_sub(1).and_then(|slab| slabs.get(slab)) {
                Some(slab) => slab.search(area, dim + 1, found)?,
                None => found(area, None)?,
            }
            (at, next) = (stop, next + 1);
        }
        (area[dim], area[extent]) = (begin, end - begin);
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
