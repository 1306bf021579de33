// Intervals of a flat tensor to and from packed data, for elements of any size.
//
// A group of lanes walks one span of the packed data, run by run. A table names the run in which
// each span begins, so nothing is searched. Stores are aligned words, except at a run's ends.
#pragma once

#include "access.cuh"

namespace pydist {

struct Intervals {
  const int64_t* rows;    // (start, end in the packed data), in elements.
  const int32_t* firsts;  // Span n begins in row firsts[n * step].
  int64_t step, span, total, itemsize;  // The span and the total are in bytes.
  const char* src;
  char* dst;
  int64_t src_bytes, scatter;
};

PYDIST_FN uint32_t funnel(uint32_t low, uint32_t high, unsigned bits) {
#ifdef __CUDA_ARCH__
  return __funnelshift_r(low, high, bits);
#else
  return uint32_t((uint64_t(high) << 32 | low) >> bits);
#endif
}

// A word from any address, out of the one or two aligned words that hold it.
PYDIST_FN uint4 load_shifted(const char* src) {
  unsigned shift = reinterpret_cast<uintptr_t>(src) % kWord, bits = shift % 4 * 8;
  uint4 a = load<uint4>(src - shift);
  if (shift == 0) return a;
  uint4 b = load<uint4>(src - shift + kWord);
  if (shift & 8) a = {a.z, a.w, b.x, b.y}, b = {b.z, b.w, 0, 0};
  if (shift & 4) a = {a.y, a.z, a.w, b.x}, b.x = b.y;
  return {funnel(a.x, a.y, bits), funnel(a.y, a.z, bits), funnel(a.z, a.w, bits),
          funnel(a.w, b.x, bits)};
}

// One lane's part of a run. `has_margin` says that the source goes on for a word on both sides.
template <class Unit, int kLanes>
PYDIST_FN void copy_run(const char* src, char* dst, int bytes, bool has_margin, int lane) {
  constexpr int kUnit = sizeof(Unit), kEdge = (kWord / kUnit + kLanes - 1) / kLanes;
  int head = int(least(bytes, -reinterpret_cast<uintptr_t>(dst) % kWord));
  int tail = head + (bytes - head) / kWord * kWord;
  Unit before[kEdge], after[kEdge];
  PYDIST_UNROLL
  for (int i = 0; i < kEdge; ++i) {
    int at = (lane + i * kLanes) * kUnit;
    before[i] = at < head ? load<Unit>(src + at) : 0;
    after[i] = tail + at < bytes ? load<Unit>(src + tail + at) : 0;
  }
  // Lane 0 starts on a 128-byte line of the destination, so that no store splits a sector.
  int at = head - int(reinterpret_cast<uintptr_t>(dst + head) % 128) + lane * kWord;
  if (at < head) at += kLanes * kWord;
  if (has_margin) {
    for (; at < tail; at += kLanes * kWord) store(dst + at, load_shifted(src + at));
  } else {
    PYDIST_ROLLED
    for (; at < tail; at += kLanes * kWord) store(dst + at, load_word(src + at));
  }
  PYDIST_UNROLL
  for (int i = 0; i < kEdge; ++i) {
    int at = (lane + i * kLanes) * kUnit;
    if (at < head) store(dst + at, before[i]);
    if (tail + at < bytes) store(dst + tail + at, after[i]);
  }
}

template <class Unit, int kLanes>
PYDIST_FN void interval_thread(const Intervals& job, int64_t block, int thread) {
  int64_t group = block * (kThreads / kLanes) + thread / kLanes, at = group * job.span;
  if (at >= job.total) return;
  const int64_t* row = job.rows + 2 * int64_t(load<int32_t>(job.firsts + group * job.step));
  int64_t stop = least(at + job.span, job.total);
  int64_t begin = row == job.rows ? 0 : load<int64_t>(row - 1) * job.itemsize;
  for (; at < stop; row += 2) {
    uint4 pair = load<uint4>(row);
    int64_t flat = (int64_t(pair.y) << 32 | pair.x) * job.itemsize + (at - begin);
    begin = (int64_t(pair.w) << 32 | pair.z) * job.itemsize;
    int bytes = int(least(begin, stop) - at);
    int64_t from = job.scatter ? at : flat, to = job.scatter ? flat : at;
    bool has_margin = from >= kWord && from + bytes + kWord <= job.src_bytes;
    copy_run<Unit, kLanes>(job.src + from, job.dst + to, bytes, has_margin, thread % kLanes);
    at += bytes;
  }
}

}  // namespace pydist
