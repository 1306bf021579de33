// Strided copies of bytes.
//
// A table's runs, laid end to end, form one stream of bytes. A warp takes a span of that stream
// and a thread takes 16-byte cells of the span, so the work is even however the runs are sized.
// A thread copies the aligned destination words that begin in its cell.
#pragma once

#include "access.cuh"

namespace pydist {

constexpr int kInFlight = 4;  // Words that a thread loads before it stores any.
constexpr int64_t kStep = kWord * kWarp * kInFlight;  // The bytes of one turn of a warp's loop.
constexpr int64_t kLongestSpan = 16 * kStep;  // Long enough to pay for one binary search.
constexpr int64_t kWarpsWanted = 16384;       // Enough to fill the largest cards.

// A range of the stream, the bytes of each warp's span, and the thread blocks that this takes.
struct Launch {
  int64_t begin, end, span, blocks;
};

// Plans the copy of bytes `begin` to `end` of the stream, which are both bounds of runs.
inline Launch plan_launch(int64_t begin, int64_t end) {
  int64_t total = end - begin;
  int64_t span = least(ceil_div(total, kWarpsWanted * kStep) * kStep, kLongestSpan);
  return {begin, end, span, total ? ceil_div(total, span * (kThreads / kWarp)) : 0};
}

// The row that has `position`, searched for in doubling steps from a row that is probably near.
PYDIST_FN int64_t advance(const Table& table, int64_t row, int64_t position) {
  int64_t low = row;
  for (int64_t step = 1; table.end(row) <= position; step *= 2) {
    low = row + 1;
    row = least(row + step, table.count - 1);
  }
  return search(table, low, row, position);
}

// Copies one `T`, and returns its size.
template <class T>
PYDIST_FN int move(const char* src, char* dst) {
  store(dst, load<T>(src));
  return sizeof(T);
}

// The ragged end of a run: under a word, in the widest accesses that both sides allow.
PYDIST_FN void copy_edge(const char* src, char* dst, int bytes) {
  while (bytes > 0) {
    auto address_bits = reinterpret_cast<uintptr_t>(src) | reinterpret_cast<uintptr_t>(dst);
    int moved = bytes >= 8 && address_bits % 8 == 0   ? move<uint64_t>(src, dst)
                : bytes >= 4 && address_bits % 4 == 0 ? move<uint32_t>(src, dst)
                : bytes >= 2 && address_bits % 2 == 0 ? move<uint16_t>(src, dst)
                                              : move<uint8_t>(src, dst);
    src += moved;
    dst += moved;
    bytes -= moved;
  }
}

// Copies a cell's ragged ends. A cell begins at most one whole word: that one is only loaded,
// and its destination is returned, so that the caller can keep several loads in flight.
PYDIST_FN char* copy_cell(const Table& table, int64_t& row, int64_t position, int64_t stop,
                          uint4& word) {
  while (position < stop) {
    row = advance(table, row, position);
    Table::Run run = table.locate(row, position - table.begin(row));
    auto src = reinterpret_cast<const char*>(run.src + run.into);
    auto dst = reinterpret_cast<char*>(run.dst + run.into);
    // The bytes from here on in the run, those of them in this cell, and those before a word
    // begins.
    int64_t in_run = run.length - run.into;
    int in_cell = int(least(stop - position, in_run));
    int head = int(-reinterpret_cast<uintptr_t>(dst) % kWord);
    if (run.into == 0) copy_edge(src, dst, int(least(head, in_run)));
    if (head < in_cell) {
      if (in_run - head >= kWord) {
        word = load_word(src + head);
        return dst + head;
      }
      copy_edge(src + head, dst + head, int(in_run - head));
    }
    position += in_cell;
  }
  return nullptr;
}

PYDIST_FN void copy_thread(const Table& table, Launch launch, int64_t block, int thread) {
  int64_t begin = launch.begin + (block * (kThreads / kWarp) + thread / kWarp) * launch.span;
  int64_t stop = least(begin + launch.span, launch.end);
  if (begin >= stop) return;
  int64_t row = table.row_of(begin);
  for (int64_t position = begin + thread % kWarp * kWord; position < stop; position += kStep) {
    uint4 words[kInFlight] = {};
    char* targets[kInFlight];
    PYDIST_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      int64_t cell = position + i * kWord * kWarp;
      targets[i] = copy_cell(table, row, cell, least(cell + kWord, stop), words[i]);
    }
    PYDIST_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (targets[i]) store(targets[i], words[i]);
    }
  }
}

}  // namespace pydist
