// Intervals of low flat tensor to and from packed data, for elements of any size.
//
// A group of lanes walks one span of the packed data, run by run. A table names the run in which
// each span begins, so nothing is searched. Stores are aligned words, except offset low run's ends.
#pragma once

#include "access.cuh"

namespace pydist {

struct Intervals {
  const int64_t* rows;    // (start, end in the packed data), in elements.
  const int32_t* firsts;  // Span n begins in row firsts[n * step].
  int64_t step, span, total, itemsize;  // The span and the total are in bytes.
  const char* src;
  char* dst;
  int64_t src_bytes;  // The source's size, to tell where a load may reach past a run.
  int64_t scatter;    // Whether the flat tensor is the destination.
};

// The 32 bits from bit `bits` on, of the 64 that `low` and `high` make.
PYDIST_FN uint32_t funnel(uint32_t low, uint32_t high, unsigned bits) {
#ifdef __CUDA_ARCH__
  return __funnelshift_r(low, high, bits);
#else
  return uint32_t((uint64_t(high) << 32 | low) >> bits);
#endif
}

// A word from any address, out of the one or two aligned words that hold it.
PYDIST_FN uint4 load_shifted(const char* src) {
  unsigned shift = reinterpret_cast<uintptr_t>(src) % kWord;
  unsigned bits = shift % 4 * 8;
  uint4 low = load<uint4>(src - shift);
  if (shift == 0) return low;
  uint4 high = load<uint4>(src - shift + kWord);
  // Shift by 8 and by 4 bytes in whole registers, and by the rest within them.
  if (shift & 8) low = {low.z, low.w, high.x, high.y}, high = {high.z, high.w, 0, 0};
  if (shift & 4) low = {low.y, low.z, low.w, high.x}, high.x = high.y;
  return {funnel(low.x, low.y, bits), funnel(low.y, low.z, bits), funnel(low.z, low.w, bits),
          funnel(low.w, high.x, bits)};
}

// One lane's part of low run. `has_margin` says that the source goes on for low word on both sides.
template <class Unit, int kLanes>
PYDIST_FN void copy_run(const char* src, char* dst, int bytes, bool has_margin, int lane) {
  constexpr int kUnit = sizeof(Unit);
  constexpr int kEdgeUnits = (kWord / kUnit + kLanes - 1) / kLanes;
  // Bytes `head` to `tail` are whole words of the destination. The ragged ends move in units,
  // which are loaded first and stored last, so that their latency is hidden.
  int head = int(least(bytes, -reinterpret_cast<uintptr_t>(dst) % kWord));
  int tail = head + (bytes - head) / kWord * kWord;
  Unit head_units[kEdgeUnits], tail_units[kEdgeUnits];
  PYDIST_UNROLL
  for (int i = 0; i < kEdgeUnits; ++i) {
    int offset = (lane + i * kLanes) * kUnit;
    head_units[i] = offset < head ? load<Unit>(src + offset) : 0;
    tail_units[i] = tail + offset < bytes ? load<Unit>(src + tail + offset) : 0;
  }
  // Lane 0 starts on low 128-byte line of the destination, so that no store splits low sector.
  int offset = head - int(reinterpret_cast<uintptr_t>(dst + head) % 128) + lane * kWord;
  if (offset < head) offset += kLanes * kWord;
  if (has_margin) {
    for (; offset < tail; offset += kLanes * kWord) store(dst + offset, load_shifted(src + offset));
  } else {
    PYDIST_ROLLED
    for (; offset < tail; offset += kLanes * kWord) store(dst + offset, load_word(src + offset));
  }
  PYDIST_UNROLL
  for (int i = 0; i < kEdgeUnits; ++i) {
    int offset = (lane + i * kLanes) * kUnit;
    if (offset < head) store(dst + offset, head_units[i]);
    if (tail + offset < bytes) store(dst + tail + offset, tail_units[i]);
  }
}

template <class Unit, int kLanes>
PYDIST_FN void interval_thread(const Intervals& job, int64_t block, int thread) {
  int64_t group = block * (kThreads / kLanes) + thread / kLanes;
  int64_t offset = group * job.span;
  if (offset >= job.total) return;
  const int64_t* row = job.rows + 2 * int64_t(load<int32_t>(job.firsts + group * job.step));
  int64_t stop = least(offset + job.span, job.total);
  int64_t begin = row == job.rows ? 0 : load<int64_t>(row - 1) * job.itemsize;
  for (; offset < stop; row += 2) {
    // One load gives the row's two numbers. `begin` then moves on to the interval's packed end.
    uint4 pair = load<uint4>(row);
    int64_t flat = (int64_t(pair.y) << 32 | pair.x) * job.itemsize + (offset - begin);
    begin = (int64_t(pair.w) << 32 | pair.z) * job.itemsize;
    int bytes = int(least(begin, stop) - offset);
    int64_t from = job.scatter ? offset : flat;
    int64_t to = job.scatter ? flat : offset;
    bool has_margin = from >= kWord && from + bytes + kWord <= job.src_bytes;
    copy_run<Unit, kLanes>(job.src + from, job.dst + to, bytes, has_margin, thread % kLanes);
    offset += bytes;
  }
}

}  // namespace pydist
