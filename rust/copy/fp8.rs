//! Block FP8: finds each block's largest magnitude, quantises, and dequantises.
//!
//! `csrc/fp8.cuh` gives the same bits. Nothing branches on a value, so each run is vectorised.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::copy::convert::{Bf16, F16, F32, Float};
use crate::copy::e4m3::E4m3;
use crate::copy::engine::{self, Buffer};
use crate::copy::run::AHEAD;
use crate::error::{Error, Result, bounded, ensure, size};
use crate::matrix::Matrix;

/// A matrix on each side, in bytes, and where it lies among a grid's blocks.
struct Sheet {
    /// For each side: buffer, offset, row stride and column stride.
    sides: [[usize; 4]; 2],
    shape: [usize; 2],
    /// Within its first block.
    corner: [usize; 2],
    bin: usize,
    pitch: usize,
    /// The elements of this sheet and all before it.
    end: u64,
}

/// Some of a row's elements that lie in one block.
#[derive(Clone, Copy)]
struct Run {
    at: [*mut u8; 2],
    steps: [usize; 2],
    len: usize,
}

/// The instructions that a loop may count on.
const PLAIN: u8 = 0;
#[cfg(target_arch = "x86_64")]
const AVX2: u8 = 1;
#[cfg(target_arch = "x86_64")]
const AVX512: u8 = 2;

trait Pass {
    /// The bytes of an element on each side. A pass that writes nothing has none on the second.
    const UNITS: [usize; 2];
    /// What it keeps for a block while it goes through that block's rows.
    type State: Copy;
    fn open(bin: &AtomicU32) -> Self::State;
    unsafe fn apply<const SET: u8>(run: Run, state: &mut Self::State);
    fn close(_state: Self::State, _bin: &AtomicU32) {}
}

struct Measure<S>(S);

const LEAD: usize = 4 * AHEAD;
const USUAL: usize = 128;

impl<S: Float> Pass for Measure<S> {
    const UNITS: [usize; 2] = [size_of::<S::Bits>(), 0];
    type State = S::Bits;

    fn open(_: &AtomicU32) -> Self::State {
        S::Bits::default()
    }

    #[inline(always)]
    unsafe fn apply<const SET: u8>(run: Run, state: &mut Self::State) {
        // SAFETY: the run lies in its buffer.
        let size = |i: usize| unsafe {
            run.at[0].add(i * run.steps[0]).cast::<S::Bits>().read_unaligned() & S::MAGNITUDE
        };
        *state = (0..run.len).map(size).fold(*state, Ord::max);
    }

    #[inline(always)]
    fn close(top: Self::State, bin: &AtomicU32) {
        bin.fetch_max(S::widen(top).to_bits(), Ordering::Relaxed);
    }
}

struct Scale<S, D>(S, D);

impl<S: Float, D: Float> Pass for Scale<S, D> {
    const UNITS: [usize; 2] = [size_of::<S::Bits>(), size_of::<D::Bits>()];
    type State = f32;

    fn open(bin: &AtomicU32) -> f32 {
        let scale = f32::from_bits(bin.load(Ordering::Relaxed));
        if Self::UNITS[1] == 1 { 1.0 / scale } else { scale }
    }

    #[inline(always)]
    unsafe fn apply<const SET: u8>(run: Run, &mut factor: &mut f32) {
        #[allow(unused_mut)]
        let mut done = 0;
        #[cfg(target_arch = "x86_64")]
        if std::any::TypeId::of::<S>() == std::any::TypeId::of::<Bf16>() && run.steps == [2, 1] {
            // SAFETY: the run is packed and lies in both buffers, and the instructions are there.
            done = unsafe {
                match SET {
                    AVX512 => super::codes::avx512(run.at, run.len, factor),
                    AVX2 => super::codes::avx2(run.at, run.len, factor),
                    _ => 0,
                }
            };
        }
        for i in done..run.len {
            // SAFETY: the run lies in both buffers.
            unsafe {
                let bits = run.at[0].add(i * run.steps[0]).cast::<S::Bits>().read_unaligned();
                let to = run.at[1].add(i * run.steps[1]).cast::<D::Bits>();
                to.write_unaligned(D::narrow(S::widen(bits) * factor));
            }
        }
    }
}

impl Sheet {
    /// Rows that lie in the same blocks, which are `wide` and have a state each.
    #[inline(always)]
    unsafe fn band<P: Pass, const SET: u8>(
        &self,
        sides: [&[Buffer]; 2],
        rows: Range<usize>,
        steps: [usize; 2],
        wide: usize,
        states: &mut [P::State],
    ) {
        let (columns, first) = (self.shape[1], wide - self.corner[1] % wide);
        // Whole rows ahead, since a sheet may have only some of its tensor's columns.
        let bytes = columns * P::UNITS[0];
        let lead = if bytes > LEAD { AHEAD } else { LEAD.div_ceil(bytes) * self.sides[0][2] };
        let starts = [0, 1].map(|side| {
            let [buffer, offset, ..] = self.sides[side];
            sides[side].get(buffer).map_or(std::ptr::null_mut(), |buffer| buffer.at(offset))
        });
        for row in rows {
            let mut at = [0, 1].map(|side| starts[side].wrapping_add(row * self.sides[side][2]));
            let (mut left, mut len) = (columns, first);
            for state in &mut *states {
                len = len.min(left);
                // SAFETY: the caller has checked the sheet. The usual length is worth unrolling.
                unsafe {
                    if len == USUAL {
                        engine::prefetch(at[0].wrapping_add(lead), USUAL * P::UNITS[0]);
                        P::apply::<SET>(Run { at, steps, len: USUAL }, state)
                    } else {
                        P::apply::<SET>(Run { at, steps, len }, state)
                    }
                }
                at = [0, 1].map(|side| at[side].wrapping_add(len * steps[side]));
                (left, len) = (left - len, wide);
            }
        }
    }
}

/// The sheets of one pass, checked once and run on any buffers.
pub struct Sheets {
    sheets: Vec<Sheet>,
    block: [usize; 2],
}

/// Both sides' buffers, and the bins.
type Memory<'a> = ([&'a [Buffer]; 2], &'a [AtomicU32]);

impl Sheets {
    /// Rows hold a `Sheet`'s numbers in order, without its end.
    pub fn new(rows: Matrix, block: [usize; 2]) -> Result<Self> {
        ensure!(block.iter().all(|side| (1..=1 << 16).contains(side)), "a block's side is bad");
        let (mut sheets, mut end) = (vec![], 0);
        for row in rows.rows() {
            let n = row.iter().map(|&n| Ok(size(n)? as usize)).collect::<Result<Vec<_>>>()?;
            ensure!(n.len() == 14 && n[8] > 0 && n[9] > 0, "a sheet has 14 numbers, and a size");
            end = bounded((n[8] as u64).saturating_mul(n[9] as u64).saturating_add(end))?;
            let sides = [[n[0], n[1], n[2], n[3]], [n[4], n[5], n[6], n[7]]];
            let (shape, corner) = ([n[8], n[9]], [n[10], n[11]]);
            sheets.push(Sheet { sides, shape, corner, bin: n[12], pitch: n[13], end });
        }
        Ok(Self { sheets, block })
    }

    /// `units` are as in `Pass`, and `len` gives a buffer's bytes by side and number.
    pub fn check(
        &self,
        units: [usize; 2],
        bins: usize,
        len: impl Fn(usize, usize) -> usize,
    ) -> Result<()> {
        let reach = |first: usize, counts: [usize; 2], steps: [usize; 2]| {
            (0..2).fold(first, |at, d| at.saturating_add(counts[d].saturating_mul(steps[d])))
        };
        for sheet in &self.sheets {
            let last = sheet.shape.map(|n| n - 1);
            for (side, &[buffer, offset, down, across]) in sheet.sides.iter().enumerate() {
                let need = reach(offset + units[side], last, [down, across]);
                ensure!(
                    units[side] == 0 || need <= len(side, buffer),
                    "buffer {buffer} is too small"
                );
            }
            let blocks = [0, 1].map(|d| (sheet.corner[d] + last[d]) / self.block[d]);
            ensure!(reach(sheet.bin, blocks, [sheet.pitch, 1]) < bins, "there are too few scales");
        }
        Ok(())
    }

    /// The rows that begin among the elements `share`.
    #[inline(always)]
    unsafe fn walk<P: Pass, const SET: u8>(&self, (sides, bins): Memory, share: Range<u64>) {
        let ([high, wide], mut states) = (self.block, vec![]);
        for sheet in &self.sheets[self.sheets.partition_point(|sheet| sheet.end <= share.start)..] {
            let ([rows, columns], [top, left]) = (sheet.shape, sheet.corner);
            let begin = sheet.end - (rows * columns) as u64;
            if begin >= share.end {
                break;
            }
            let row_at = |at: u64| (at.saturating_sub(begin) as usize).div_ceil(columns).min(rows);
            let (mut row, end) = (row_at(share.start), row_at(share.end));
            while row < end {
                let band = row..end.min(row + high - (top + row) % high);
                let first = sheet.bin + (top + row) / high * sheet.pitch;
                let bins = &bins[first + left / wide..=first + (left + columns - 1) / wide];
                states.extend(bins.iter().map(P::open));
                row = band.end;
                // SAFETY: the caller has checked the sheets. Known steps let a run vectorise.
                unsafe {
                    match sheet.sides.map(|side| side[3]) {
                        [a, b] if a == P::UNITS[0] && (b == P::UNITS[1] || P::UNITS[1] == 0) => {
                            sheet.band::<P, SET>(sides, band, P::UNITS, wide, &mut states)
                        }
                        steps => sheet.band::<P, SET>(sides, band, steps, wide, &mut states),
                    }
                }
                states.drain(..).zip(bins).for_each(|(state, bin)| P::close(state, bin));
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn walk_wide<P: Pass>(&self, memory: Memory, share: Range<u64>) {
        // SAFETY: the caller's promise.
        unsafe { self.walk::<P, AVX2>(memory, share) }
        // This orders the streamed stores before all that follows.
        std::arch::x86_64::_mm_sfence();
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw")]
    unsafe fn walk_wider<P: Pass>(&self, memory: Memory, share: Range<u64>) {
        // SAFETY: the caller's promise.
        unsafe { self.walk::<P, AVX512>(memory, share) }
        std::arch::x86_64::_mm_sfence();
    }

    fn pass<P: Pass>(&self, memory: Memory, threads: usize) -> Result<()> {
        let (sides, bins) = memory;
        self.check(P::UNITS, bins.len(), |side, buffer| {
            sides[side].get(buffer).filter(|b| side == 0 || b.writable()).map_or(0, Buffer::len)
        })?;
        let total = self.sheets.last().map_or(0, |sheet| sheet.end);
        // SAFETY: the sheets were checked, and so is the instruction set.
        engine::in_shares(total, 2 * total, threads, |share| unsafe {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx512bw") {
                return self.walk_wider::<P>(memory, share);
            } else if is_x86_feature_detected!("avx2") {
                return self.walk_wide::<P>(memory, share);
            }
            self.walk::<P, PLAIN>(memory, share)
        });
        Ok(())
    }

    /// With no dtype `after`, raises each bin to its block's largest magnitude. Otherwise the
    /// bins are scales, and one of the two dtypes is float8_e4m3fn.
    pub fn run(
        &self,
        sides: [&[Buffer]; 2],
        bins: &Buffer,
        dtypes: [&str; 2],
        threads: usize,
    ) -> Result<()> {
        let first = bins.at(0).cast::<AtomicU32>();
        ensure!(bins.writable() && first.is_aligned(), "the scales must be writable and aligned");
        // SAFETY: size and alignment were checked, and the buffer outlives the slice.
        let memory = (sides, unsafe { std::slice::from_raw_parts(first, bins.len() / 4) });
        let is_code = dtypes.map(|dtype| dtype == "float8_e4m3fn");
        macro_rules! with {
            ($plain:ty) => {
                match is_code {
                    [true, _] => self.pass::<Scale<E4m3, $plain>>(memory, threads),
                    [_, true] => self.pass::<Scale<$plain, E4m3>>(memory, threads),
                    _ => self.pass::<Measure<$plain>>(memory, threads),
                }
            };
        }
        match dtypes[usize::from(is_code[0])] {
            "float16" => with!(F16),
            "bfloat16" => with!(Bf16),
            "float32" => with!(F32),
            other => Err(Error(format!("block FP8 does not go with {other}"))),
        }
    }
}

/// The largest magnitude among packed values, or a NaN if there is one.
pub fn largest(values: &Buffer, dtype: &str, threads: usize) -> Result<f32> {
    const ROW: usize = 1 << 15;
    let unit = if dtype == "float32" { 4 } else { 2 };
    let (rows, rest) = (values.len() / unit / ROW, values.len() / unit % ROW);
    let sheet = |first: usize, rows: usize, columns: usize| {
        let side = [0, first * ROW * unit, ROW * unit, unit];
        let end = (first * ROW + rows * columns) as u64;
        Sheet { sides: [side; 2], shape: [rows, columns], corner: [0; 2], bin: 0, pitch: 0, end }
    };
    let sheets = [sheet(0, rows, ROW), sheet(rows, 1, rest)];
    let sheets = sheets.into_iter().filter(|sheet| !sheet.shape.contains(&0)).collect();
    let mut bins = [0u32; ROW / USUAL];
    // SAFETY: the bins outlive their buffer.
    let memory = unsafe { Buffer::new(bins.as_mut_ptr().cast(), size_of_val(&bins), true) };
    let sides = [std::slice::from_ref(values), &[]];
    Sheets { sheets, block: [1 << 16, USUAL] }.run(sides, &memory, [dtype, ""], threads)?;
    Ok(f32::from_bits(bins.into_iter().fold(0, Ord::max)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_and_every_tie_is_rounded_to_even() {
        for bits in 0..0x7e {
            let (low, high) = (E4m3::widen(bits), E4m3::widen(bits + 1));
            let middle = (low + high) / 2.0;
            let found = [low, middle.next_down(), middle, middle.next_up(), -low].map(E4m3::narrow);
            assert_eq!(found, [bits, bits, bits + bits % 2, bits + 1, bits | 0x80]);
        }
        assert_eq!((E4m3::widen(0x7e), E4m3::narrow(1e9)), (448.0, 0x7e));
    }

    #[test]
    fn a_sheet_must_fit_its_buffers_and_its_bins() {
        let row = [0, 0, 8, 2, 0, 0, 4, 1, 3, 4, 1, 0, 0, 2];
        let sheets = Sheets::new(Matrix::new(&row, 14).unwrap(), [2, 2]).unwrap();
        let fits =
            |bins, sizes: [usize; 2]| sheets.check([2, 1], bins, |side, _| sizes[side]).is_ok();
        assert!(
            fits(4, [24, 12]) && !fits(3, [24, 12]) && !fits(4, [23, 12]) && !fits(4, [24, 11])
        );
    }
}
