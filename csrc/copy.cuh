// Strided copies of bytes.
//
// A table's runs, laid end to end, form one stream of bytes. A warp takes a span of that stream
// and a thread takes 16-byte cells of the span, so the work is even however the runs are sized.
// A thread copies the aligned destination words that begin in its cell.
#pragma once

#include "access.cuh"

namespace pydist {

constexpr int kInFlight = 4;  // Words that a thread loads before it stores any.
constexpr int64_t kStep = kWord * kWarp * kInFlight;
constexpr int64_t kLongestSpan = 16 * kStep;  // Long enough to pay for one binary search.
constexpr int64_t kWarpsWanted = 16384;       // Enough to fill the largest cards.

struct Launch {
  int64_t begin, end, span, blocks;
};

// For the bytes from `begin` to `end` of the stream, which are both bounds of runs.
inline Launch plan_launch(int64_t begin, int64_t end) {
  int64_t total = end - begin;
  int64_t span = least(ceil_div(total, kWarpsWanted * kStep) * kStep, kLongestSpan);
  return {begin, end, span, total ? ceil_div(total, span * (kThreads / kWarp)) : 0};
}

// A search from a row that is probably near, by doubling steps.
PYDIST_FN int64_t advance(const Table& table, int64_t row, int64_t at) {
  int64_t low = row;
  for (int64_t step = 1; table.end(row) <= at; step *= 2) {
    low = row + 1;
    row = least(row + step, table.count - 1);
  }
  return search(table, low, row, at);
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
PYDIST_FN char* copy_cell(const Table& table, int64_t& row, int64_t at, int64_t stop,
                          uint4& word) {
  while (at < stop) {
    row = advance(table, row, at);
    Table::Run run = table.locate(row, at - table.begin(row));
    auto src = reinterpret_cast<const char*>(run.src + run.into);
    auto dst = reinterpret_cast<char*>(run.dst + run.into);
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

PYDIST_FN void copy_thread(const Table& table, Launch launch, int64_t block, int thread) {
  int64_t begin = launch.begin + (block * (kThreads / kWarp) + thread / kWarp) * launch.span;
  int64_t stop = least(begin + launch.span, launch.end);
  if (begin >= stop) return;
  int64_t row = table.row_of(begin);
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
