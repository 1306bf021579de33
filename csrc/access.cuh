// What all kernels share: loads, stores and the search of a table. copy.cu has the overview.
// Kernel bodies are plain C++, so that they also run on the host.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PYDIST_FN __host__ __device__ __forceinline__
#define PYDIST_UNROLL _Pragma("unroll")
#define PYDIST_ROLLED _Pragma("unroll 1")
#else
#define PYDIST_FN inline
#define PYDIST_UNROLL
#define PYDIST_ROLLED
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
#endif

// The host check defines this to count the writes to each byte.
#ifndef PYDIST_ON_STORE
#define PYDIST_ON_STORE(address, bytes)
#endif

namespace pydist {

constexpr int kWord = 16;  // The bytes of the widest load or store.
constexpr int kWarp = 32;
constexpr int kThreads = 256;  // In every thread block.

PYDIST_FN int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
PYDIST_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A GPU divides 32-bit numbers several times faster.
PYDIST_FN int64_t quotient(int64_t a, int64_t b) {
  return a < b ? 0 : a >> 32 ? a / b : uint32_t(a) / uint32_t(b);
}

// Reads through the read-only cache, so the kernel must not write there.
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

// A binary search for the first row in [low, high] that ends after `position`.
template <class Rows>
PYDIST_FN int64_t search(const Rows& table, int64_t low, int64_t high, int64_t position) {
  while (low < high) {
    int64_t middle = low + (high - low) / 2;
    if (table.end(middle) <= position) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The rows of rust/copy/table.rs: planes a leap apart, each of runs a pitch apart.
struct Table {
  // A row's columns. Those marked as pairs have the source's value, and then the destination's.
  enum {
    kBuffer = 0,  // Pair: the buffer of the first run.
    kOffset = 2,  // Pair: that run's offset, in bytes.
    kPitch = 4,   // Pair: the bytes from one run to the next.
    kRun = 6,     // The units of a run.
    kEnd = 7,     // The work of this row and all before it: bytes, tiles or squares, by kernel.
    kPlane = 8,   // The units of a plane.
    kHop = 9,     // Pair: the buffers from one plane to the next.
    kLeap = 11,   // Pair: the bytes from one plane to the next.
    kSize = 13,   // The units of the whole row.
    kWidth = 14,
  };
  const int64_t* rows;
  int64_t count;
  const int64_t *src_bases, *dst_bases;  // Each buffer's address. A digest has no `dst_bases`.

  PYDIST_FN int64_t field(int64_t row, int column) const {
    return load<int64_t>(rows + kWidth * row + column);
  }
  PYDIST_FN int64_t end(int64_t row) const { return field(row, kEnd); }
  PYDIST_FN int64_t begin(int64_t row) const { return row ? end(row - 1) : 0; }
  PYDIST_FN int64_t row_of(int64_t position) const { return search(*this, 0, count - 1, position); }

  // The address of a plane's first run, in the source for side 0 and in the destination for 1.
  PYDIST_FN int64_t start(int64_t row, int side, int64_t plane) const {
    int64_t buffer = field(row, kBuffer + side);
    int64_t offset = field(row, kOffset + side);
    if (plane) {
      buffer += plane * field(row, kHop + side);
      offset += plane * field(row, kLeap + side);
    }
    const int64_t* bases = side ? dst_bases : src_bases;
    return (bases ? load<int64_t>(bases + buffer) : 0) + offset;
  }

  // A run's addresses and length, and how many units into it some position lies.
  struct Run {
    int64_t src, dst, length, into;
  };

  // The run that has a row's unit number `position`.
  PYDIST_FN Run locate(int64_t row, int64_t position) const {
    int64_t plane_units = field(row, kPlane);
    int64_t plane = quotient(position, plane_units);
    int64_t run_units = field(row, kRun);
    int64_t in_plane = position - plane * plane_units;
    int64_t run = quotient(in_plane, run_units);
    int64_t src = start(row, 0, plane) + run * field(row, kPitch);
    int64_t dst = start(row, 1, plane) + run * field(row, kPitch + 1);
    return {src, dst, run_units, in_plane - run * run_units};
  }
};

// Four bytes from any address, in the widest loads that it allows.
PYDIST_FN uint32_t load_quarter(const char* src) {
  auto address = reinterpret_cast<uintptr_t>(src);
  if (address % 4 == 0) return load<uint32_t>(src);
  if (address % 2 == 0) return load<uint16_t>(src) | uint32_t(load<uint16_t>(src + 2)) << 16;
  return load<uint8_t>(src) | uint32_t(load<uint16_t>(src + 1)) << 8 |
         uint32_t(load<uint8_t>(src + 3)) << 24;
}

// A word from any address, in the widest loads that it allows. It reads no byte beyond.
PYDIST_FN uint4 load_word(const char* src) {
  auto address = reinterpret_cast<uintptr_t>(src);
  if (address % 16 == 0) return load<uint4>(src);
  if (address % 8 == 0) {
    uint64_t low = load<uint64_t>(src), high = load<uint64_t>(src + 8);
    return {uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)};
  }
  return {load_quarter(src), load_quarter(src + 4), load_quarter(src + 8), load_quarter(src + 12)};
}

}  // namespace pydist
