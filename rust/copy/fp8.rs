//! Block FP8: finds each block's largest magnitude, quantises, and dequantises.
//!
//! A weight is divided into a grid of *blocks*, each with one scale. A *bin* is the `f32` that
//! holds a block's largest magnitude, and later its scale. A *sheet* is a matrix that is part of a
//! weight, and need not begin or end at a block's edge. A *band* is those of a sheet's rows that
//! lie in the same blocks.
//!
//! A *pass* goes through the sheets band by band and row by row, in the order of memory. It keeps a
//! state for each block of the band, and touches a bin only before and after. `Measure` finds the
//! largest magnitudes, and `Scale` quantises or dequantises.
//!
//! `csrc/fp8.cuh` gives the same bits. Nothing branches on a value, so each loop is vectorised.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::copy::convert::{Bf16, F16, F32, Float};
use crate::copy::e4m3::E4m3;
use crate::copy::engine::{self, Buffer};
use crate::copy::run::PREFETCH_BYTES;
use crate::error::{Error, Result, bounded, ensure, size};
use crate::matrix::Matrix;

/// How far prefetching runs ahead in a sheet with short rows.
const LEAD_BYTES: usize = 4 * PREFETCH_BYTES;
/// The width of nearly every model's blocks. The loop is compiled apart for it.
const USUAL_WIDTH: usize = 128;

// The instruction sets for which the loops are compiled.
const PLAIN: u8 = 0;
#[cfg(target_arch = "x86_64")]
const AVX2: u8 = 1;
#[cfg(target_arch = "x86_64")]
const AVX512: u8 = 2;

/// Where a sheet lies in the source or in the destination. The offset and the strides are in bytes.
#[derive(Clone, Copy)]
struct SheetSide {
    buffer: usize,
    offset: usize,
    row_stride: usize,
    column_stride: usize,
}

/// A matrix on each side, and where it lies among its weight's blocks.
struct Sheet {
    sides: [SheetSide; 2],
    /// [rows, columns].
    shape: [usize; 2],
    /// The row and the column of the first element within its block.
    corner: [usize; 2],
    /// The bin of that block.
    first_bin: usize,
    /// The bins from one row of blocks to the next.
    bin_pitch: usize,
    /// The elements of this sheet and all before it.
    end: u64,
}

/// Those of a row's elements that lie in one block.
#[derive(Clone, Copy)]
struct BlockRow {
    starts: [*mut u8; 2],
    /// The bytes from one element to the next, on each side.
    strides: [usize; 2],
    len: usize,
}

/// What is done to each block.
trait Pass {
    /// The bytes of an element on each side. A pass that writes nothing has 0 on the second.
    const UNITS: [usize; 2];
    /// What the pass keeps for a block while it goes through that block's rows.
    type State: Copy;
    fn begin(bin: &AtomicU32) -> Self::State;
    unsafe fn apply<const SET: u8>(row: BlockRow, state: &mut Self::State);
    fn finish(_state: Self::State, _bin: &AtomicU32) {}
}

/// Raises each bin to the largest magnitude in its block. Several threads may share a block.
struct Measure<S>(S);

impl<S: Float> Pass for Measure<S> {
    const UNITS: [usize; 2] = [size_of::<S::Bits>(), 0];
    type State = S::Bits;

    fn begin(_: &AtomicU32) -> Self::State {
        S::Bits::default()
    }

    #[inline(always)]
    unsafe fn apply<const SET: u8>(row: BlockRow, largest: &mut Self::State) {
        // SAFETY: the row lies in its buffer.
        let magnitude = |i: usize| unsafe {
            row.starts[0].add(i * row.strides[0]).cast::<S::Bits>().read_unaligned() & S::MAGNITUDE
        };
        *largest = (0..row.len).map(magnitude).fold(*largest, Ord::max);
    }

    #[inline(always)]
    fn finish(largest: Self::State, bin: &AtomicU32) {
        bin.fetch_max(S::widen(largest).to_bits(), Ordering::Relaxed);
    }
}

/// Converts from format `S` to format `D`, one of which is FP8, by each block's scale.
struct Scale<S, D>(S, D);

impl<S: Float, D: Float> Pass for Scale<S, D> {
    const UNITS: [usize; 2] = [size_of::<S::Bits>(), size_of::<D::Bits>()];
    /// The factor by which values are multiplied.
    type State = f32;

    fn begin(bin: &AtomicU32) -> f32 {
        let scale = f32::from_bits(bin.load(Ordering::Relaxed));
        let quantises = Self::UNITS[1] == 1;
        if quantises { 1.0 / scale } else { scale }
    }

    #[inline(always)]
    unsafe fn apply<const SET: u8>(row: BlockRow, &mut factor: &mut f32) {
        #[allow(unused_mut)]
        let mut done = 0;
        #[cfg(target_arch = "x86_64")]
        if std::any::TypeId::of::<S>() == std::any::TypeId::of::<Bf16>() && row.strides == [2, 1] {
            // SAFETY: the row is packed and lies in both buffers, and the instructions are there.
            done = unsafe {
                match SET {
                    AVX512 => super::codes::avx512(row.starts, row.len, factor),
                    AVX2 => super::codes::avx2(row.starts, row.len, factor),
                    _ => 0,
                }
            };
        }
        for i in done..row.len {
            // SAFETY: the row lies in both buffers.
            unsafe {
                let bits = row.starts[0].add(i * row.strides[0]).cast::<S::Bits>().read_unaligned();
                let target = row.starts[1].add(i * row.strides[1]).cast::<D::Bits>();
                target.write_unaligned(D::narrow(S::widen(bits) * factor));
            }
        }
    }
}

impl Sheet {
    /// Reads a row that has a sheet's fields in order. Its `end` follows from the previous sheet's.
    fn from_row(row: &[i64], previous_end: u64) -> Result<Self> {
        let numbers = row.iter().map(|&number| Ok(size(number)? as usize));
        let numbers = numbers.collect::<Result<Vec<_>>>()?;
        let malformed = || Err(Error("a sheet has 14 numbers, and a size".into()));
        let [ref sides @ .., rows, columns, top, left, first_bin, bin_pitch] = numbers[..] else {
            return malformed();
        };
        if sides.len() != 8 || rows == 0 || columns == 0 {
            return malformed();
        }
        let sides = [&sides[..4], &sides[4..]].map(|side| SheetSide {
            buffer: side[0],
            offset: side[1],
            row_stride: side[2],
            column_stride: side[3],
        });
        let numel = (rows as u64).saturating_mul(columns as u64);
        let end = bounded(numel.saturating_add(previous_end))?;
        Ok(Self { sides, shape: [rows, columns], corner: [top, left], first_bin, bin_pitch, end })
    }

    /// Applies a pass to the rows of one band. `states` has an entry for each of the band's blocks.
    #[inline(always)]
    unsafe fn apply_to_band<P: Pass, const SET: u8>(
        &self,
        sides: [&[Buffer]; 2],
        rows: Range<usize>,
        strides: [usize; 2],
        block_columns: usize,
        states: &mut [P::State],
    ) {
        let columns = self.shape[1];
        let first_block_len = block_columns - self.corner[1] % block_columns;
        // Prefetch whole rows ahead, since a sheet may have only some of its tensor's columns.
        let row_bytes = columns * P::UNITS[0];
        let lead = if row_bytes > LEAD_BYTES {
            PREFETCH_BYTES
        } else {
            LEAD_BYTES.div_ceil(row_bytes) * self.sides[0].row_stride
        };
        // A pass that writes nothing has no destination buffer.
        let origins = [0, 1].map(|side| {
            let SheetSide { buffer, offset, .. } = self.sides[side];
            sides[side].get(buffer).map_or(std::ptr::null_mut(), |buffer| buffer.at(offset))
        });
        for row in rows {
            let mut starts =
                [0, 1].map(|side| origins[side].wrapping_add(row * self.sides[side].row_stride));
            let mut remaining = columns;
            let mut len = first_block_len;
            for state in &mut *states {
                len = len.min(remaining);
                // SAFETY: the caller has checked the sheet.
                unsafe {
                    // With a constant length the loop is unrolled.
                    if len == USUAL_WIDTH {
                        engine::prefetch(starts[0].wrapping_add(lead), USUAL_WIDTH * P::UNITS[0]);
                        P::apply::<SET>(BlockRow { starts, strides, len: USUAL_WIDTH }, state)
                    } else {
                        P::apply::<SET>(BlockRow { starts, strides, len }, state)
                    }
                }
                starts = [0, 1].map(|side| starts[side].wrapping_add(len * strides[side]));
                remaining -= len;
                len = block_columns;
            }
        }
    }
}

/// The sheets of one pass, which are read once and run on any buffers.
pub struct Sheets {
    sheets: Vec<Sheet>,
    /// The [rows, columns] of a block.
    block: [usize; 2],
}

/// Both sides' buffers, and the bins.
type Memory<'a> = ([&'a [Buffer]; 2], &'a [AtomicU32]);

/// The offset of the element at `index` of a matrix that begins at `first`. It saturates.
fn offset_of(first: usize, index: [usize; 2], strides: [usize; 2]) -> usize {
    let down = index[0].saturating_mul(strides[0]);
    let across = index[1].saturating_mul(strides[1]);
    first.saturating_add(down).saturating_add(across)
}

impl Sheets {
    /// Each row has a `Sheet`'s fields in order, without its `end`.
    pub fn new(rows: Matrix, block: [usize; 2]) -> Result<Self> {
        ensure!(block.iter().all(|side| (1..=1 << 16).contains(side)), "a block's side is bad");
        let mut sheets = vec![];
        let mut end = 0;
        for row in rows.rows() {
            let sheet = Sheet::from_row(row, end)?;
            end = sheet.end;
            sheets.push(sheet);
        }
        Ok(Self { sheets, block })
    }

    /// Checks that every sheet lies within its buffers and within `bins` bins.
    ///
    /// `units` are as in `Pass`, and `size_of` gives a buffer's bytes by side and number.
    pub fn check(
        &self,
        units: [usize; 2],
        bins: usize,
        size_of: impl Fn(usize, usize) -> usize,
    ) -> Result<()> {
        for sheet in &self.sheets {
            let last_element = sheet.shape.map(|extent| extent - 1);
            for (side, &place) in sheet.sides.iter().enumerate() {
                let SheetSide { buffer, offset, row_stride, column_stride } = place;
                let end =
                    offset_of(offset + units[side], last_element, [row_stride, column_stride]);
                let is_unused = units[side] == 0;
                ensure!(is_unused || end <= size_of(side, buffer), "buffer {buffer} is too small");
            }
            let last_block =
                [0, 1].map(|dim| (sheet.corner[dim] + last_element[dim]) / self.block[dim]);
            let last_bin = offset_of(sheet.first_bin, last_block, [sheet.bin_pitch, 1]);
            ensure!(last_bin < bins, "there are too few scales");
        }
        Ok(())
    }

    /// Applies a pass to the rows that begin among the elements `share`.
    #[inline(always)]
    unsafe fn walk<P: Pass, const SET: u8>(&self, (sides, bins): Memory, share: Range<u64>) {
        let [block_rows, block_columns] = self.block;
        let mut states = vec![];
        let first_sheet = self.sheets.partition_point(|sheet| sheet.end <= share.start);
        for sheet in &self.sheets[first_sheet..] {
            let [rows, columns] = sheet.shape;
            let [top, left] = sheet.corner;
            let sheet_begin = sheet.end - (rows * columns) as u64;
            if sheet_begin >= share.end {
                break;
            }
            let row_at = |element: u64| {
                (element.saturating_sub(sheet_begin) as usize).div_ceil(columns).min(rows)
            };
            let mut row = row_at(share.start);
            let end_row = row_at(share.end);
            while row < end_row {
                let band = row..end_row.min(row + block_rows - (top + row) % block_rows);
                let band_bin = sheet.first_bin + (top + row) / block_rows * sheet.bin_pitch;
                let first_bin = band_bin + left / block_columns;
                let last_bin = band_bin + (left + columns - 1) / block_columns;
                let bins = &bins[first_bin..=last_bin];
                states.extend(bins.iter().map(P::begin));
                row = band.end;

                let strides = sheet.sides.map(|side| side.column_stride);
                let is_packed =
                    strides[0] == P::UNITS[0] && (strides[1] == P::UNITS[1] || P::UNITS[1] == 0);
                // SAFETY: the caller has checked the sheets.
                unsafe {
                    // The first call has constant strides, which let its loop vectorise.
                    if is_packed {
                        sheet.apply_to_band::<P, SET>(
                            sides,
                            band,
                            P::UNITS,
                            block_columns,
                            &mut states,
                        )
                    } else {
                        sheet.apply_to_band::<P, SET>(
                            sides,
                            band,
                            strides,
                            block_columns,
                            &mut states,
                        )
                    }
                }
                states.drain(..).zip(bins).for_each(|(state, bin)| P::finish(state, bin));
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn walk_avx2<P: Pass>(&self, memory: Memory, share: Range<u64>) {
        // SAFETY: the caller's promise.
        unsafe { self.walk::<P, AVX2>(memory, share) }
        // This orders the streamed stores before all that follows.
        std::arch::x86_64::_mm_sfence();
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw")]
    unsafe fn walk_avx512<P: Pass>(&self, memory: Memory, share: Range<u64>) {
        // SAFETY: the caller's promise.
        unsafe { self.walk::<P, AVX512>(memory, share) }
        std::arch::x86_64::_mm_sfence();
    }

    /// Checks the memory, and runs a pass on it with the best instructions that there are.
    fn run_pass<P: Pass>(&self, memory: Memory, threads: usize) -> Result<()> {
        let (sides, bins) = memory;
        self.check(P::UNITS, bins.len(), |side, buffer| {
            let usable_len = if side == 0 { Buffer::len } else { Buffer::writable_len };
            sides[side].get(buffer).map_or(0, usable_len)
        })?;
        let numel = self.sheets.last().map_or(0, |sheet| sheet.end);
        // SAFETY: the sheets were checked, and so is the instruction set.
        engine::in_shares(numel, 2 * numel, threads, |share| unsafe {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx512bw") {
                return self.walk_avx512::<P>(memory, share);
            } else if is_x86_feature_detected!("avx2") {
                return self.walk_avx2::<P>(memory, share);
            }
            self.walk::<P, PLAIN>(memory, share)
        });
        Ok(())
    }

    /// Runs the pass that the source's and the destination's dtypes call for.
    ///
    /// If one of them is float8_e4m3fn, the bins are scales, and the pass quantises or dequantises.
    /// Otherwise it raises each bin to its block's largest magnitude, and there is no destination.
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
        let bins = unsafe { std::slice::from_raw_parts(first, bins.len() / 4) };
        let memory = (sides, bins);

        let is_fp8 = dtypes.map(|dtype| dtype == "float8_e4m3fn");
        let plain_dtype = if is_fp8[0] { dtypes[1] } else { dtypes[0] };
        match plain_dtype {
            "float16" => self.run_with::<F16>(is_fp8, memory, threads),
            "bfloat16" => self.run_with::<Bf16>(is_fp8, memory, threads),
            "float32" => self.run_with::<F32>(is_fp8, memory, threads),
            other => Err(Error(format!("block FP8 does not go with {other}"))),
        }
    }

    /// `run`, where `F` is the format of the side that is not FP8.
    fn run_with<F: Float>(&self, is_fp8: [bool; 2], memory: Memory, threads: usize) -> Result<()> {
        match is_fp8 {
            [true, _] => self.run_pass::<Scale<E4m3, F>>(memory, threads),
            [_, true] => self.run_pass::<Scale<F, E4m3>>(memory, threads),
            _ => self.run_pass::<Measure<F>>(memory, threads),
        }
    }
}

/// The largest magnitude among packed values, or a NaN if there is one.
///
/// The values are measured as a matrix of long rows and one shorter row. All rows share their bins.
pub fn largest(values: &Buffer, dtype: &str, threads: usize) -> Result<f32> {
    const ROW_NUMEL: usize = 1 << 15;
    let itemsize = if dtype == "float32" { 4 } else { 2 };
    let row_stride = ROW_NUMEL * itemsize;
    let sheet = |first_row: usize, rows: usize, columns: usize| {
        let offset = first_row * row_stride;
        Sheet {
            sides: [SheetSide { buffer: 0, offset, row_stride, column_stride: itemsize }; 2],
            shape: [rows, columns],
            corner: [0; 2],
            first_bin: 0,
            bin_pitch: 0,
            end: (first_row * ROW_NUMEL + rows * columns) as u64,
        }
    };
    let numel = values.len() / itemsize;
    let whole_rows = numel / ROW_NUMEL;
    let mut sheets = vec![sheet(0, whole_rows, ROW_NUMEL), sheet(whole_rows, 1, numel % ROW_NUMEL)];
    sheets.retain(|sheet| !sheet.shape.contains(&0));
    let sheets = Sheets { sheets, block: [1 << 16, USUAL_WIDTH] };

    let mut bins = [0u32; ROW_NUMEL / USUAL_WIDTH];
    // SAFETY: the bins outlive their buffer.
    let bin_buffer = unsafe { Buffer::new(bins.as_mut_ptr().cast(), size_of_val(&bins), true) };
    sheets.run([std::slice::from_ref(values), &[]], &bin_buffer, [dtype, ""], threads)?;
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
