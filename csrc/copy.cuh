// The copy kernel's body and launch arithmetic. Plain C++, so that it also runs on the host.
//
// A table's runs, laid end to end, form one stream of bytes. A warp takes a span of that stream
// and a thread takes 16-byte cells of the span, so the work is even however the runs are sized.
// A thread copies the aligned destination words that begin in its cell.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PYDIST_FN __host__ __device__ __forceinline__
#define PYDIST_UNROLL _Pragma("unroll")
#else
#define PYDIST_FN inline
#define PYDIST_UNROLL
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
#endif

// The host check defines this to count the writes to each byte.
#ifndef PYDIST_ON_STORE
#define PYDIST_ON_STORE(address, bytes)
#endif

namespace pydist {

constexpr int kWord = 16;
constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // Words that a thread loads before it stores any.
constexpr int64_t kStep = kWord * kWarp * kInFlight;
constexpr int64_t kLongestSpan = 16 * kStep;  // Long enough to pay for one binary search.
constexpr int64_t kWarpsWanted = 16384;       // Enough to fill the largest cards.

PYDIST_FN int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
PYDIST_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Launch {
  int64_t total, span, blocks;
};

inline Launch plan_launch(int64_t total) {
  int64_t span = least(ceil_div(total, kWarpsWanted * kStep) * kStep, kLongestSpan);
  return {total, span, total ? ceil_div(total, span * (kThreads / kWarp)) : 0};
}

template <class T>
PYDIST_FN T load(const void* address) {
#ifdef __CUDA_ARCH__
  return __ldg(static_cast<const T*>(address));
#else
  return *static_cast<const T*>(address);
#endif
}

template <class T>
PYDIST_FN void store(char* address, T value) {
#ifdef __CUDA_ARCH__
  __stwb(reinterpret_cast<T*>(address), value);
#else
  PYDIST_ON_STORE(address, sizeof(T));
  *reinterpret_cast<T*>(address) = value;
#endif
}

// A contiguous run, and how far into it some position of the stream lies.
struct Run {
  const char* src;
  char* dst;
  int64_t length, into;
};

// Rows of (start, end in the packed data), in elements.
struct IntervalTable {
  const int64_t* rows;
  int64_t count;
  char *flat, *packed;
  int64_t itemsize;
  bool scatter;

  PYDIST_FN int64_t end(int64_t row) const { return load<int64_t>(rows + 2 * row + 1) * itemsize; }

  PYDIST_FN Run locate(int64_t row, int64_t at) const {
    int64_t begin = row ? end(row - 1) : 0;
    char *here = flat + load<int64_t>(rows + 2 * row) * itemsize, *there = packed + begin;
    return {scatter ? there : here, scatter ? here : there, end(row) - begin, at - begin};
  }
};

// Rows of (buffers, offsets, pitches, run, end in the stream), in bytes. Pairs are source first.
struct StridedTable {
  const int64_t* rows;
  int64_t count;
  const int64_t *src_bases, *dst_bases;

  PYDIST_FN int64_t field(int64_t row, int i) const { return load<int64_t>(rows + 8 * row + i); }
  PYDIST_FN int64_t end(int64_t row) const { return field(row, 7); }

  PYDIST_FN Run locate(int64_t row, int64_t at) const {
    int64_t into = at - (row ? end(row - 1) : 0), run = field(row, 6);
    // A GPU divides 32-bit numbers several times faster.
    int64_t index = into < run ? 0 : into >> 32 ? into / run : uint32_t(into) / uint32_t(run);
    int64_t src = load<int64_t>(src_bases + field(row, 0)) + field(row, 2) + index * field(row, 4);
    int64_t dst = load<int64_t>(dst_bases + field(row, 1)) + field(row, 3) + index * field(row, 5);
    return {reinterpret_cast<const char*>(src), reinterpret_cast<char*>(dst), run, into - index * run};
  }
};

// The first row in [low, high] that ends after `at`.
template <class Table>
PYDIST_FN int64_t search(const Table& table, int64_t low, int64_t high, int64_t at) {
  while (low < high) {
    int64_t middle = low + (high - low) / 2;
    if (table.end(middle) <= at) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The same from a row that is probably near, by doubling steps.
template <class Table>
PYDIST_FN int64_t advance(const Table& table, int64_t row, int64_t at) {
  int64_t low = row;
  for (int64_t step = 1; table.end(row) <= at; step *= 2) {
    low = row + 1;
    row = least(row + step, table.count - 1);
  }
  return search(table, low, row, at);
}

// Four bytes from any address, in the widest loads that it allows.
PYDIST_FN uint32_t load_quarter(const char* src) {
  auto address = reinterpret_cast<uintptr_t>(src);
  if (address % 4 == 0) return load<uint32_t>(src);
  if (address % 2 == 0) return load<uint16_t>(src) | uint32_t(load<uint16_t>(src + 2)) << 16;
  return load<uint8_t>(src) | uint32_t(load<uint16_t>(src + 1)) << 8 |
         uint32_t(load<uint8_t>(src + 3)) << 24;
}

PYDIST_FN uint4 load_word(const char* src) {
  auto address = reinterpret_cast<uintptr_t>(src);
  if (address % 16 == 0) return load<uint4>(src);
  if (address % 8 == 0) {
    uint64_t low = load<uint64_t>(src), high = load<uint64_t>(src + 8);
    return {uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)};
  }
  return {load_quarter(src), load_quarter(src + 4), load_quarter(src + 8), load_quarter(src + 12)};
}

template <class T>
PYDIST_FN int move(const char* src, char* dst) {
  store(dst, load<T>(src));
  return sizeof(T);
}

// The ragged end of a run: under a word, in the widest accesses that both sides allow.
PYDIST_FN void copy_edge(const char* src, char* dst, int bytes) {
  while (bytes > 0) {
    auto both = reinterpret_cast<uintptr_t>(src) | reinterpret_cast<uintptr_t>(dst);
    int moved = bytes >= 8 && both % 8 == 0   ? move<uint64_t>(src, dst)
                : bytes >= 4 && both % 4 == 0 ? move<uint32_t>(src, dst)
                : bytes >= 2 && both % 2 == 0 ? move<uint16_t>(src, dst)
                                              : move<uint8_t>(src, dst);
    src += moved, dst += moved, bytes -= moved;
  }
}

// Copies a cell's ragged ends. A cell begins at most one whole word: that one is only loaded,
// and its destination is returned, so that the caller can keep several loads in flight.
template <class Table>
PYDIST_FN char* copy_cell(const Table& table, int64_t& row, int64_t at, int64_t stop, uint4& word) {
  while (at < stop) {
    row = advance(table, row, at);
    Run run = table.locate(row, at);
    const char* src = run.src + run.into;
    char* dst = run.dst + run.into;
    int64_t left = run.length - run.into;
    int mine = int(least(stop - at, left));
    int skip = int(-reinterpret_cast<uintptr_t>(dst) % kWord);
    if (run.into == 0) copy_edge(src, dst, int(least(skip, left)));
    if (skip < mine) {
      if (left - skip >= kWord) {
        word = load_word(src + skip);
        return dst + skip;
      }
      copy_edge(src + skip, dst + skip, int(left - skip));
    }
    at += mine;
  }
  return nullptr;
}

template <class Table>
PYDIST_FN void copy_thread(const Table& table, Launch launch, int64_t block, int thread) {
  int64_t begin = (block * (kThreads / kWarp) + thread / kWarp) * launch.span;
  int64_t stop = least(begin + launch.span, launch.total);
  if (begin >= stop) return;
  int64_t row = search(table, 0, table.count - 1, begin);
  for (int64_t at = begin + thread % kWarp * kWord; at < stop; at += kStep) {
    uint4 words[kInFlight] = {};
    char* targets[kInFlight];
    PYDIST_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      int64_t cell = at + i * kWord * kWarp;
      targets[i] = copy_cell(table, row, cell, least(cell + kWord, stop), words[i]);
    }
    PYDIST_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (targets[i]) store(targets[i], words[i]);
    }
  }
}

}  // namespace pydist
