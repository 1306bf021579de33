// Strided boxes that are cast, blended or digested as they are read.
//
// A block takes one tile of one box, and a thread takes cells of eight elements. A cell that lies
// aligned within one run moves in whole words, and any other an element at a time.
#pragma once

#include "floats.cuh"

namespace pydist {

constexpr int kCell = 8;
constexpr int kDepth = 2;  // Cells that a thread loads before it stores any.
constexpr int kTile = 8 * kThreads * kCell;

template <class Bits>
struct Cell {
  static constexpr int kBytes = kCell * sizeof(Bits), kPer = 4 / sizeof(Bits);
  uint32_t words[kBytes / 4];

  PYDIST_FN Bits operator[](int i) const { return Bits(words[i / kPer] >> i % kPer * (32 / kPer)); }

  // In ascending order.
  PYDIST_FN void put(int i, uint32_t bits) {
    words[i / kPer] = i % kPer ? words[i / kPer] | bits << i % kPer * (32 / kPer) : bits;
  }

  // What the kernel also writes must not come through the read-only cache.
  PYDIST_FN void read(int64_t address, bool is_written = false) {
    auto from = reinterpret_cast<const uint4*>(address);
    if constexpr (kBytes < kWord) {
      uint64_t both = load<uint64_t>(from);
      words[0] = uint32_t(both), words[1] = uint32_t(both >> 32);
    } else {
      PYDIST_UNROLL
      for (int i = 0; i < kBytes / 4; i += 4) {
        uint4 word = is_written ? from[i / 4] : load<uint4>(from + i / 4);
        words[i] = word.x, words[i + 1] = word.y, words[i + 2] = word.z, words[i + 3] = word.w;
      }
    }
  }

  PYDIST_FN void write(int64_t address) const {
    auto to = reinterpret_cast<char*>(address);
    if constexpr (kBytes < kWord) {
      store(to, uint64_t(words[1]) << 32 | words[0]);
    } else {
      PYDIST_UNROLL
      for (int i = 0; i < kBytes / 4; i += 4) {
        store(to + 4 * i, uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
      }
    }
  }
};

template <class S, class D, bool kBlends>
struct Convert {
  using Src = typename S::Bits;
  using Dst = typename D::Bits;
  static constexpr int kDstAlign = kWord;
  Weights weights;

  PYDIST_FN Dst value(Src fresh, Dst old) const {
    if constexpr (kBlends) return D::narrow(weights.blend(D::widen(old), S::widen(fresh)));
    return D::narrow(S::widen(fresh));
  }

  PYDIST_FN void element(Src fresh, int64_t dst) {
    auto to = reinterpret_cast<Dst*>(dst);
    store(reinterpret_cast<char*>(to), value(fresh, kBlends ? *to : 0));
  }

  PYDIST_FN void fetch(Cell<Dst>& old, int64_t dst) const {
    if (kBlends) old.read(dst, true);
  }

  PYDIST_FN void cell(const Cell<Src>& fresh, const Cell<Dst>& old, int64_t dst) {
    Cell<Dst> out;
    PYDIST_UNROLL
    for (int i = 0; i < kCell; ++i) out.put(i, value(fresh[i], old[i]));
    out.write(dst);
  }
};

// Words that are moved or digested as they are.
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

  PYDIST_FN void cell(const Cell<Src>& fresh, const Cell<Dst>&, int64_t dst) {
    PYDIST_UNROLL
    for (int i = 0; i < kCell; ++i) add(fresh[i], uint32_t(dst / sizeof(Dst)) + i);
  }
};

template <class Op>
PYDIST_FN void tile_thread(const Table& table, int64_t row, Op& op, int64_t tile, int thread) {
  using Src = typename Op::Src;
  using Dst = typename Op::Dst;
  int64_t begin = (tile - table.begin(row)) * kTile;
  int64_t stop = least(begin + kTile, table.field(row, Table::kSize));
  PYDIST_ROLLED
  for (int64_t pass = begin + thread * kCell; pass < stop; pass += kDepth * kThreads * kCell) {
    Cell<Src> fresh[kDepth] = {};
    Cell<Dst> old[kDepth] = {};
    int64_t targets[kDepth];
    PYDIST_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      int64_t at = pass + i * kThreads * kCell;
      targets[i] = -1;
      if (at >= stop) continue;
      Table::Run run = table.locate(row, at);
      auto from = [&] { return run.src + run.into * int64_t(sizeof(Src)); };
      auto to = [&] { return run.dst + run.into * int64_t(sizeof(Dst)); };
      bool is_aligned = from() % least(kWord, Cell<Src>::kBytes) == 0 && to() % Op::kDstAlign == 0;
      if (is_aligned && run.into + kCell <= run.length) {
        fresh[i].read(from());
        op.fetch(old[i], targets[i] = to());
        continue;
      }
      PYDIST_ROLLED
      for (int64_t end = least(at + kCell, stop); at < end; ++at, ++run.into) {
        if (run.into == run.length) run = table.locate(row, at);
        op.element(load<Src>(reinterpret_cast<const void*>(from())), to());
      }
    }
    PYDIST_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (targets[i] >= 0) op.cell(fresh[i], old[i], targets[i]);
    }
  }
}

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
