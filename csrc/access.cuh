// What all kernels share: loads, stores and the search of a table.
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

constexpr int kWord = 16;
constexpr int kWarp = 32;
constexpr int kThreads = 256;

PYDIST_FN int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
PYDIST_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A GPU divides 32-bit numbers several times faster.
PYDIST_FN int64_t quotient(int64_t a, int64_t b) {
  return a < b ? 0 : a >> 32 ? a / b : uint32_t(a) / uint32_t(b);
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

// The first row in [low, high] that ends after `at`.
template <class Rows>
PYDIST_FN int64_t search(const Rows& table, int64_t low, int64_t high, int64_t at) {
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

// The rows of rust/copy/table.rs: planes a leap apart, each of runs a pitch apart. Pairs are source
// first. A row's end counts in whatever its kernel divides among threads, and its size in units.
struct Table {
  enum { kBuffer, kOffset = 2, kPitch = 4, kRun = 6, kEnd, kPlane, kHop, kLeap = 11, kSize = 13 };
  const int64_t* rows;
  int64_t count;
  const int64_t *src_bases, *dst_bases;  // A digest has no `dst_bases`.

  PYDIST_FN int64_t field(int64_t row, int i) const { return load<int64_t>(rows + 14 * row + i); }
  PYDIST_FN int64_t end(int64_t row) const { return field(row, kEnd); }
  PYDIST_FN int64_t begin(int64_t row) const { return row ? end(row - 1) : 0; }
  PYDIST_FN int64_t row_of(int64_t at) const { return search(*this, 0, count - 1, at); }

  // The address of a plane's first run.
  PYDIST_FN int64_t start(int64_t row, int side, int64_t plane) const {
    int64_t buffer = field(row, kBuffer + side), offset = field(row, kOffset + side);
    if (plane) {
      buffer += plane * field(row, kHop + side);
      offset += plane * field(row, kLeap + side);
    }
    const int64_t* bases = side ? dst_bases : src_bases;
    return (bases ? load<int64_t>(bases + buffer) : 0) + offset;
  }

  // The run in which a row's `at`-th unit lies.
  struct Run {
    int64_t src, dst, length, into;
  };

  PYDIST_FN Run locate(int64_t row, int64_t at) const {
    int64_t size = field(row, kPlane), plane = quotient(at, size), run = field(row, kRun);
    int64_t index = quotient(at -= plane * size, run);
    return {start(row, 0, plane) + index * field(row, kPitch),
            start(row, 1, plane) + index * field(row, kPitch + 1), run, at - index * run};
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
