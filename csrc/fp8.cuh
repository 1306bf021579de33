// Block FP8, bit for bit as in rust/copy/fp8.rs: largest magnitudes, quantising and dequantising.
//
// That file explains sheets and bins.
//
// A thread block takes the part of one sheet that lies in one FP8 block, so it has one scale.
// Its threads stand 16 by 16, and each takes cells of eight elements from every 16th row.
#pragma once

#include "convert.cuh"

namespace pydist {

constexpr int kAcross = 16;
constexpr int kRowsInFlight = 4;

struct E4m3 {
  using Bits = uint8_t;

  static PYDIST_FN float widen(Bits bits) {
    uint32_t magnitude = bits & 0x7f;
    float normal =
        same_bits<float>(magnitude == 0x7f ? 0x7fc00000 : (magnitude << 20) + (120 << 23));
    float value = magnitude < 8 ? float(magnitude) * 0x1p-9f : normal;
    return bits >> 7 ? -value : value;
  }

  // Clamps to 448. The value must not be a NaN.
  static PYDIST_FN Bits narrow(float value) {
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    return Bits(pair);
#else
    float magnitude = fminf(fabsf(value), 448);
    uint32_t bits = same_bits<uint32_t>(magnitude) - (120 << 23);
    uint32_t code = magnitude < 0x1p-6f ? uint32_t(rintf(magnitude * 512))
                                        : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return Bits(code | (same_bits<uint32_t>(value) >> 24 & 0x80));
#endif
  }
};

// Rows as for `Sheets` in Rust, and then each one's end in FP8 blocks.
struct Sheets {
  enum {
    kSrcBuffer, kSrcOffset, kSrcRowStride, kSrcColumnStride,
    kDstBuffer, kDstOffset, kDstRowStride, kDstColumnStride,
    kRows, kColumns,
    kTop, kLeft,  // Where the sheet begins within its first FP8 block.
    kFirstBin, kBinPitch,
    kEnd,
    kWidth,
  };
  const int64_t* rows;
  int64_t count;
  const int64_t *src_bases, *dst_bases;
  uint32_t* bins;
  int64_t block_rows, block_columns;
  uint64_t* sums = nullptr;  // For a digest, one for each destination buffer.

  PYDIST_FN int64_t field(int64_t row, int column) const {
    return load<int64_t>(rows + kWidth * row + column);
  }
  PYDIST_FN int64_t end(int64_t row) const { return field(row, kEnd); }
};

// Raises a bin to the largest of the threads' magnitudes, with one atomic for each warp.
// Every thread of a block calls this once, with the same `bin`.
PYDIST_FN void raise_to(uint32_t* bin, uint32_t bits) {
#ifdef __CUDA_ARCH__
  for (int step = kWarp / 2; step; step /= 2) bits = max(bits, __shfl_xor_sync(~0u, bits, step));
  if (threadIdx.x % kWarp == 0) atomicMax(bin, bits);
#else
  if (bits > *bin) *bin = bits;
#endif
}

// What becomes of the values that a thread has read.
enum class Use {
  kMeasure,  // Their largest magnitude goes to the block's bin. D does not matter.
  kWrite,    // They are scaled and written.
  kDigest,   // They are scaled and summed. A "destination" is then a place among packed values.
};

// One thread's part of an FP8 block.
template <class S, class D, Use kUse>
PYDIST_FN void sheet_thread(const Sheets& sheets, int64_t tile, int thread) {
  using Src = typename S::Bits;
  using Dst = typename D::Bits;
  constexpr bool kMeasures = kUse == Use::kMeasure;
  constexpr bool kWrites = kUse == Use::kWrite;
  Digest<Raw<Dst>, Raw<Dst>> digest;
  int64_t row = search(sheets, 0, sheets.count - 1, tile);
  auto field = [&](int i) { return sheets.field(row, i); };
  tile -= row ? sheets.end(row - 1) : 0;

  // Find the FP8 block among the sheet's, and the part of it that lies in the sheet.
  int64_t last_column = field(Sheets::kLeft) + field(Sheets::kColumns) - 1;
  int64_t blocks_across = quotient(last_column, sheets.block_columns) + 1;
  int64_t block_row = quotient(tile, blocks_across);
  int64_t block_column = tile - block_row * blocks_across;
  int64_t top = block_row * sheets.block_rows - field(Sheets::kTop);
  int64_t left = block_column * sheets.block_columns - field(Sheets::kLeft);
  int64_t first_row = top < 0 ? 0 : top;
  int64_t first_column = left < 0 ? 0 : left;
  int rows = int(least(top + sheets.block_rows, field(Sheets::kRows)) - first_row);
  int columns = int(least(left + sheets.block_columns, field(Sheets::kColumns)) - first_column);

  int64_t src_pitch = field(Sheets::kSrcRowStride), src_step = field(Sheets::kSrcColumnStride);
  int64_t dst_pitch = field(Sheets::kDstRowStride), dst_step = field(Sheets::kDstColumnStride);
  int64_t src =
      load<int64_t>(sheets.src_bases + field(Sheets::kSrcBuffer)) + field(Sheets::kSrcOffset);
  int64_t dst = field(Sheets::kDstOffset);
  if (kWrites) dst += load<int64_t>(sheets.dst_bases + field(Sheets::kDstBuffer));
  src += first_row * src_pitch + first_column * src_step;
  dst += first_row * dst_pitch + first_column * dst_step;

  uint32_t* bin = sheets.bins + field(Sheets::kFirstBin) + block_row * field(Sheets::kBinPitch) +
                  block_column;
  uint32_t largest = 0;
  float scale = kMeasures ? 1 : same_bits<float>(*bin);
  float factor = sizeof(Dst) == 1 ? 1 / scale : scale;
  auto process = [&](Src bits) {
    uint32_t magnitude = same_bits<uint32_t>(S::widen(bits)) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
    return D::narrow(S::widen(bits) * factor);
  };

  // The first `cell_columns` columns move in whole cells, and the rest an element at a time.
  auto has_whole_cells = [&](int64_t first, int64_t pitch, int64_t step, int64_t unit) {
    return step == unit && (first | pitch) % least(kWord, kCell * unit) == 0;
  };
  int cell_columns = columns / kCell * kCell;
  if (!has_whole_cells(src, src_pitch, src_step, sizeof(Src))) cell_columns = 0;
  if (kWrites && !has_whole_cells(dst, dst_pitch, dst_step, sizeof(Dst))) cell_columns = 0;

  constexpr int kDown = kThreads / kAcross;
  PYDIST_ROLLED
  for (int column = thread % kAcross * kCell; column < cell_columns; column += kAcross * kCell) {
    PYDIST_ROLLED
    for (int y = thread / kAcross; y < rows; y += kRowsInFlight * kDown) {
      Cell<Src> cells[kRowsInFlight] = {};
      PYDIST_UNROLL
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (y + i * kDown < rows) {
          cells[i].read(src + (y + i * kDown) * src_pitch + column * sizeof(Src));
        }
      }
      PYDIST_UNROLL
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (y + i * kDown >= rows) break;
        Cell<Dst> out;
        PYDIST_UNROLL
        for (int k = 0; k < kCell; ++k) out.put(k, process(cells[i][k]));
        int64_t to = dst + (y + i * kDown) * dst_pitch + column * sizeof(Dst);
        if (kWrites) out.write(to);
        if (kUse == Use::kDigest) digest.cell(out, out, to);
      }
    }
  }
  PYDIST_ROLLED
  for (int column = cell_columns + thread % kAcross; column < columns; column += kAcross) {
    PYDIST_ROLLED
    for (int y = thread / kAcross; y < rows; y += kDown) {
      auto from = reinterpret_cast<const void*>(src + y * src_pitch + column * src_step);
      Dst out = process(load<Src>(from));
      int64_t to = dst + y * dst_pitch + column * dst_step;
      if (kWrites) store(reinterpret_cast<char*>(to), out);
      if (kUse == Use::kDigest) digest.element(out, to);
    }
  }
  if (kMeasures) raise_to(bin, largest);
  if constexpr (kUse == Use::kDigest) add_up(sheets.sums + field(Sheets::kDstBuffer), digest.sum);
}

}  // namespace pydist
