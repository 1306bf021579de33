// Block FP8, bit for bit as in rust/copy/fp8.rs: largest magnitudes, quantising and dequantising.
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
    uint32_t size = bits & 0x7f;
    float normal = same_bits<float>(size == 0x7f ? 0x7fc00000 : (size << 20) + (120 << 23));
    float value = size < 8 ? float(size) * 0x1p-9f : normal;
    return bits >> 7 ? -value : value;
  }

  // Clamps. The value is a number.
  static PYDIST_FN Bits narrow(float x) {
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return Bits(pair);
#else
    float size = fminf(fabsf(x), 448);
    uint32_t bits = same_bits<uint32_t>(size) - (120 << 23);
    uint32_t code = size < 0x1p-6f ? uint32_t(rintf(size * 512))
                                   : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return Bits(code | (same_bits<uint32_t>(x) >> 24 & 0x80));
#endif
  }
};

// Rows as for `Sheets` in Rust, and then each one's end in FP8 blocks.
struct Sheets {
  const int64_t* rows;
  int64_t count;
  const int64_t *src_bases, *dst_bases;
  uint32_t* bins;
  int64_t block_rows, block_columns;

  PYDIST_FN int64_t field(int64_t row, int i) const { return load<int64_t>(rows + 15 * row + i); }
  PYDIST_FN int64_t end(int64_t row) const { return field(row, 14); }
};

// Every thread of a block calls this once, with the same `bin`.
PYDIST_FN void raise_to(uint32_t* bin, uint32_t bits) {
#ifdef __CUDA_ARCH__
  for (int step = kWarp / 2; step; step /= 2) bits = max(bits, __shfl_xor_sync(~0u, bits, step));
  if (threadIdx.x % kWarp == 0) atomicMax(bin, bits);
#else
  if (bits > *bin) *bin = bits;
#endif
}

// With `kMeasures`, it only reads, and D does not matter.
template <class S, class D, bool kMeasures>
PYDIST_FN void sheet_thread(const Sheets& sheets, int64_t tile, int thread) {
  using Src = typename S::Bits;
  using Dst = typename D::Bits;
  int64_t row = search(sheets, 0, sheets.count - 1, tile);
  auto field = [&](int i) { return sheets.field(row, i); };
  tile -= row ? sheets.end(row - 1) : 0;
  int64_t across = quotient(field(11) + field(9) - 1, sheets.block_columns) + 1;
  int64_t down = quotient(tile, across), right = tile - down * across;
  int64_t top = down * sheets.block_rows - field(10), left = right * sheets.block_columns - field(11);
  int64_t first_row = top < 0 ? 0 : top, first_column = left < 0 ? 0 : left;
  int rows = int(least(top + sheets.block_rows, field(8)) - first_row);
  int columns = int(least(left + sheets.block_columns, field(9)) - first_column);
  int64_t src_down = field(2), src_step = field(3), dst_down = field(6), dst_step = field(7);
  int64_t src = load<int64_t>(sheets.src_bases + field(0)) + field(1);
  int64_t dst = kMeasures ? 0 : load<int64_t>(sheets.dst_bases + field(4)) + field(5);
  src += first_row * src_down + first_column * src_step;
  dst += first_row * dst_down + first_column * dst_step;

  uint32_t *bin = sheets.bins + field(12) + down * field(13) + right, largest = 0;
  float scale = kMeasures ? 1 : same_bits<float>(*bin);
  float factor = sizeof(Dst) == 1 ? 1 / scale : scale;
  auto take = [&](Src bits) {
    uint32_t size = same_bits<uint32_t>(S::widen(bits)) & 0x7fffffff;
    largest = size > largest ? size : largest;
    return D::narrow(S::widen(bits) * factor);
  };
  auto is_wide = [&](int64_t first, int64_t pitch, int64_t step, int64_t unit) {
    return step == unit && (first | pitch) % least(kWord, kCell * unit) == 0;
  };
  int wide = columns / kCell * kCell;
  if (!is_wide(src, src_down, src_step, sizeof(Src))) wide = 0;
  if (!kMeasures && !is_wide(dst, dst_down, dst_step, sizeof(Dst))) wide = 0;

  constexpr int kDown = kThreads / kAcross;
  PYDIST_ROLLED
  for (int x = thread % kAcross * kCell; x < wide; x += kAcross * kCell) {
    PYDIST_ROLLED
    for (int y = thread / kAcross; y < rows; y += kRowsInFlight * kDown) {
      Cell<Src> cells[kRowsInFlight] = {};
      PYDIST_UNROLL
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (y + i * kDown < rows) cells[i].read(src + (y + i * kDown) * src_down + x * sizeof(Src));
      }
      PYDIST_UNROLL
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (y + i * kDown >= rows) break;
        Cell<Dst> out;
        PYDIST_UNROLL
        for (int k = 0; k < kCell; ++k) out.put(k, take(cells[i][k]));
        if (!kMeasures) out.write(dst + (y + i * kDown) * dst_down + x * sizeof(Dst));
      }
    }
  }
  PYDIST_ROLLED
  for (int x = wide + thread % kAcross; x < columns; x += kAcross) {
    PYDIST_ROLLED
    for (int y = thread / kAcross; y < rows; y += kDown) {
      Dst out = take(load<Src>(reinterpret_cast<const void*>(src + y * src_down + x * src_step)));
      if (!kMeasures) store(reinterpret_cast<char*>(dst + y * dst_down + x * dst_step), out);
    }
  }
  if (kMeasures) raise_to(bin, largest);
}

}  // namespace pydist
