// Runs the kernel's own body and launch arithmetic for every thread, on random tables. Compares the
// bytes with memcpy's and counts the writes to each. Buffers have no slack, so ASan sees strays.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

static const char* watched;
static std::vector<uint8_t> writes;
static int64_t wide_bytes;

static void count(const char* address, int bytes) {
  for (int i = 0; i < bytes; ++i) ++writes.at(address - watched + i);
  wide_bytes += bytes == 16 ? 16 : 0;
}
#define PYDIST_ON_STORE count
#include "copy.cuh"

using namespace pydist;
using Bytes = std::vector<char>;

static std::mt19937_64 rng(1);
static int64_t below(int64_t limit) { return rng() % limit; }

static void require(bool condition, const char* what) {
  if (!condition) std::printf("FAILED: %s\n", what), std::exit(1);
}

struct Copy {
  int64_t src, dst, bytes;
};

struct Case {
  Bytes src, dst;
  std::vector<Copy> copies;
  int64_t total = 0;

  void add(Copy copy) { copies.push_back(copy), total += copy.bytes; }

  void allocate() {
    int64_t src_size = 0, dst_size = 0;
    for (Copy c : copies) {
      src_size = std::max(src_size, c.src + c.bytes), dst_size = std::max(dst_size, c.dst + c.bytes);
    }
    src = Bytes(src_size), dst = Bytes(dst_size);
    for (char& byte : src) byte = char(rng());
  }

  template <class Table>
  void check(const Table& table) {
    watched = dst.data(), wide_bytes = 0, writes.assign(dst.size(), 0);
    Launch launch = plan_launch(total);
    for (int64_t block = 0; block < launch.blocks; ++block) {
      for (int thread = 0; thread < kThreads; ++thread) copy_thread(table, launch, block, thread);
    }
    Bytes wanted(dst.size());
    std::vector<uint8_t> once(dst.size());
    for (Copy c : copies) {
      std::memcpy(&wanted[c.dst], &src[c.src], c.bytes);
      std::memset(&once[c.dst], 1, c.bytes);
    }
    require(dst == wanted, "wrong bytes");
    require(writes == once, "a byte was not written exactly once");
    require(total - wide_bytes <= 30 * int64_t(copies.size()), "narrow stores inside a run");
  }
};

static void intervals(int64_t count, int64_t longest) {
  int64_t itemsize = 1 << below(5), at = 0, packed = 0, skew = below(4) * itemsize;
  bool scatter = below(2);
  std::vector<std::pair<int64_t, int64_t>> spans;
  for (int64_t i = 0; i < count; ++i) {
    spans.push_back({at + below(3), 1 + below(ceil_div(longest, itemsize))});
    at = spans.back().first + spans.back().second;
  }
  std::shuffle(spans.begin(), spans.end(), rng);
  Case c;
  std::vector<int64_t> rows;
  for (auto [start, size] : spans) {
    int64_t here = start * itemsize, there = skew + packed * itemsize;
    c.add({scatter ? there : here, scatter ? here : there, size * itemsize});
    rows.insert(rows.end(), {start, packed += size});
  }
  c.allocate();
  char *flat = (scatter ? c.dst : c.src).data(), *other = (scatter ? c.src : c.dst).data();
  c.check(IntervalTable{rows.data(), count, flat, other + skew, itemsize, scatter});
}

static void strided(int64_t count, int64_t longest) {
  Case c;
  std::vector<int64_t> rows;
  for (int64_t i = 0, dst = 0; i < count; ++i) {
    int64_t run = 1 + below(longest), runs = 1 + below(9), src = 3 + below(99);
    int64_t src_pitch = below(2 * run), dst_pitch = run + below(20), buffer = below(2);
    for (int64_t k = 0; k < runs; ++k) c.add({src + k * src_pitch, dst + k * dst_pitch, run});
    rows.insert(rows.end(), {buffer, 0, src - 3 * buffer, dst, src_pitch, dst_pitch, run, c.total});
    dst += runs * dst_pitch;
  }
  c.allocate();
  int64_t src_bases[] = {int64_t(c.src.data()), int64_t(c.src.data() + 3)};
  int64_t dst_bases[] = {int64_t(c.dst.data())};
  c.check(StridedTable{rows.data(), count, src_bases, dst_bases});
}

// Too large to run, so only the arithmetic is checked.
static void beyond_32_bits() {
  for (int64_t run : {int64_t(24), (int64_t(1) << 33) + 8}) {
    int64_t total = (int64_t(1) << 36) / run * run, base = 4096;
    int64_t row[] = {0, 0, 5, 7, run + 1, run + 2, run, total};
    Run last = StridedTable{row, 1, &base, &base}.locate(0, total - 1);
    require(int64_t(last.dst) == base + 7 + (total / run - 1) * (run + 2), "a far run's address");
    require(last.into == run - 1, "a far run's offset");
    Launch launch = plan_launch(total);
    int64_t per_block = launch.span * (kThreads / kWarp);
    require(launch.blocks == ceil_div(total, per_block) && launch.span % kStep == 0, "a huge launch");
  }
}

int main() {
  for (int i = 0; i < 1500; ++i) {
    int64_t longest = int64_t(1) << below(13);
    intervals(1 + below(40), longest);
    strided(1 + below(9), longest);
  }
  intervals(100000, 800);  // Enough for a warp to take several steps.
  beyond_32_bits();
  std::puts("all passed");
}
