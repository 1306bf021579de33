// Strided boxes that are cast, blended or digested as they are read.
//
// A block takes one tile of one box, and a thread takes cells of eight elements. A cell that lies
// aligned within one run moves in whole words, and any other an element at a time.
//
// What is done to the elements is an *op*: `Convert` or `Digest`. An op has `element` for a single
// one, `cell` for a whole cell, and `fetch` to load the destination's old cell if it needs that.
#pragma once

#include "floats.cuh"

namespace pydist {

constexpr int kCell = 8;
constexpr int kCellsInFlight = 2;  // Cells that a thread loads before it stores any.
constexpr int kTile = 8 * kThreads * kCell;  // The elements of one thread block.

// Eight elements, packed into 32-bit parts so that they stay in registers.
template <class Bits>
struct Cell {
  static constexpr int kBytes = kCell * sizeof(Bits);
  static constexpr int kPerPart = 4 / sizeof(Bits);
  uint32_t parts[kBytes / 4];

  PYDIST_FN Bits operator[](int i) const {
    return Bits(parts[i / kPerPart] >> i % kPerPart * (32 / kPerPart));
  }

  // Sets an element. They must be set in ascending order, since a part's first clears the rest.
  PYDIST_FN void put(int i, uint32_t bits) {
    int part = i / kPerPart;
    parts[part] = i % kPerPart ? parts[part] | bits << i % kPerPart * (32 / kPerPart) : bits;
  }

  // What the kernel also writes must not come through the read-only cache.
  PYDIST_FN void read(int64_t address, bool is_written = false) {
    auto from = reinterpret_cast<const uint4*>(address);
    if constexpr (kBytes < kWord) {
      uint64_t both = load<uint64_t>(from);
      parts[0] = uint32_t(both);
      parts[1] = uint32_t(both >> 32);
    } else {
      PYDIST_UNROLL
      for (int i = 0; i < kBytes / 4; i += 4) {
        uint4 word = is_written ? from[i / 4] : load<uint4>(from + i / 4);
        parts[i] = word.x, parts[i + 1] = word.y, parts[i + 2] = word.z, parts[i + 3] = word.w;
      }
    }
  }

  PYDIST_FN void write(int64_t address) const {
    auto to = reinterpret_cast<char*>(address);
    if constexpr (kBytes < kWord) {
      store(to, uint64_t(parts[1]) << 32 | parts[0]);
    } else {
      PYDIST_UNROLL
      for (int i = 0; i < kBytes / 4; i += 4) {
        store(to + 4 * i, uint4{parts[i], parts[i + 1], parts[i + 2], parts[i + 3]});
      }
    }
  }
};

// Casts from format S to format D, or blends into the values that are there.
template <class S, class D, bool kBlends>
struct Convert {
  using Src = typename S::Bits;
  using Dst = typename D::Bits;
  static constexpr int kDstAlign = kWord;
  Weights weights;

  PYDIST_FN Dst value(Src source, Dst old) const {
    if constexpr (kBlends) return D::narrow(weights.blend(D::widen(old), S::widen(source)));
    return D::narrow(S::widen(source));
  }

  PYDIST_FN void element(Src source, int64_t dst) {
    auto to = reinterpret_cast<Dst*>(dst);
    store(reinterpret_cast<char*>(to), value(source, kBlends ? *to : 0));
  }

  PYDIST_FN void fetch(Cell<Dst>& old, int64_t dst) const {
    if (kBlends) old.read(dst, true);
  }

  PYDIST_FN void cell(const Cell<Src>& source, const Cell<Dst>& old, int64_t dst) {
    Cell<Dst> out;
    PYDIST_UNROLL
    for (int i = 0; i < kCell; ++i) out.put(i, value(source[i], old[i]));
    out.write(dst);
  }
};

// In place of a format: elements that are moved or digested as they are.
template <class Word>
struct Raw {
  using Bits = Word;
  static PYDIST_FN Bits widen(Bits bits) { return bits; }
  static PYDIST_FN Bits narrow(Bits bits) { return bits; }
};

// The sum of rust/digest.rs. A "destination" is a value's place among the packed ones.
template <class S, class D>
struct Digest {
  using Src = typename S::Bits;
  using Dst = typename D::Bits;
  static constexpr int kDstAlign = 1;
  uint64_t sum = 0;

  PYDIST_FN void add(Src bits, uint32_t position) {
    uint32_t spread = (position + 1) * 0x9e3779b1u;
    sum += uint64_t(D::narrow(S::widen(bits))) * ((spread ^ spread >> 15) * 0x85ebca6bu | 1);
  }

  PYDIST_FN void element(Src bits, int64_t dst) { add(bits, uint32_t(dst / sizeof(Dst))); }
  PYDIST_FN void fetch(Cell<Dst>&, int64_t) const {}

  PYDIST_FN void cell(const Cell<Src>& source, const Cell<Dst>&, int64_t dst) {
    PYDIST_UNROLL
    for (int i = 0; i < kCell; ++i) add(source[i], uint32_t(dst / sizeof(Dst)) + i);
  }
};

// One thread's part of a tile, which lies in `row`.
template <class Op>
PYDIST_FN void tile_thread(const Table& table, int64_t row, Op& op, int64_t tile, int thread) {
  using Src = typename Op::Src;
  using Dst = typename Op::Dst;
  int64_t begin = (tile - table.begin(row)) * kTile;
  int64_t stop = least(begin + kTile, table.field(row, Table::kSize));
  PYDIST_ROLLED
  for (int64_t pass = begin + thread * kCell; pass < stop;
       pass += kCellsInFlight * kThreads * kCell) {
    Cell<Src> source[kCellsInFlight] = {};
    Cell<Dst> old[kCellsInFlight] = {};
    int64_t targets[kCellsInFlight];  // Where each loaded cell goes, or -1.
    PYDIST_UNROLL
    for (int i = 0; i < kCellsInFlight; ++i) {
      int64_t position = pass + i * kThreads * kCell;
      targets[i] = -1;
      if (position >= stop) continue;
      Table::Run run = table.locate(row, position);
      auto from = [&] { return run.src + run.into * int64_t(sizeof(Src)); };
      auto to = [&] { return run.dst + run.into * int64_t(sizeof(Dst)); };
      bool is_aligned = from() % least(kWord, Cell<Src>::kBytes) == 0 && to() % Op::kDstAlign == 0;
      if (is_aligned && run.into + kCell <= run.length) {
        source[i].read(from());
        targets[i] = to();
        op.fetch(old[i], targets[i]);
        continue;
      }
      PYDIST_ROLLED
      for (int64_t end = least(position + kCell, stop); position < end; ++position, ++run.into) {
        if (run.into == run.length) run = table.locate(row, position);
        op.element(load<Src>(reinterpret_cast<const void*>(from())), to());
      }
    }
    PYDIST_UNROLL
    for (int i = 0; i < kCellsInFlight; ++i) {
      if (targets[i] >= 0) op.cell(source[i], old[i], targets[i]);
    }
  }
}

// Adds the threads' sums to `total`, by warp and then with one atomic for the block.
// Every thread of a block calls this once, with the same `total`.
PYDIST_FN void add_up(uint64_t* total, uint64_t sum) {
#ifdef __CUDA_ARCH__
  __shared__ uint64_t warps[kThreads / kWarp];
  for (int step = kWarp / 2; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int i = 1; i < kThreads / kWarp; ++i) sum += warps[i];
  atomicAdd(reinterpret_cast<unsigned long long*>(total), sum);
#else
  *total += sum;
#endif
}

}  // namespace pydist
