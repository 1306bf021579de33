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
#include "copy.cu"

using namespace pydist;
using Bytes = std::vector<char>;

int card_launch(void*, std::function<void()> kernel) { return kernel(), 0; }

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

  template <class Start>
  void check(Start start, int64_t cuts = 0) {
    watched = dst.data(), wide_bytes = 0, writes.assign(dst.size(), 0);
    start();
    Bytes wanted(dst.size());
    std::vector<uint8_t> once(dst.size());
    for (Copy c : copies) {
      std::memcpy(&wanted[c.dst], &src[c.src], c.bytes);
      std::memset(&once[c.dst], 1, c.bytes);
    }
    require(dst == wanted, "wrong bytes");
    require(writes == once, "a byte was not written exactly once");
    require(total - wide_bytes <= 30 * (int64_t(copies.size()) + cuts), "narrow stores inside a run");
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
  int64_t grain = 16 << below(6), step = 1 + below(2), lanes = below(2) ? 8 : 32;
  std::vector<int32_t> firsts;
  for (int64_t row = 0, at = 0; at < packed; at += grain) {
    while (rows[2 * row + 1] <= at) ++row;
    firsts.push_back(row);
  }
  char *src = scatter ? other + skew : flat, *dst = scatter ? flat : other + skew;
  int64_t span = step * grain * itemsize, src_bytes = c.src.data() + c.src.size() - src;
  c.check([&] {
    pydist_intervals(rows.data(), firsts.data(), step, span, c.total, itemsize, src, dst, src_bytes,
                     scatter, lanes, nullptr);
  }, c.total / span);
}

static void strided(int64_t count, int64_t longest) {
  Case c;
  std::vector<int64_t> rows;
  for (int64_t i = 0, dst = 0; i < count; ++i) {
    int64_t run = 1 + below(longest), runs = 1 + below(9), src = 3 + below(99), planes = 1 + below(2);
    int64_t src_pitch = below(2 * run), dst_pitch = run + below(20), hop = planes > 1 && below(2);
    int64_t buffer = hop ? 0 : below(2), src_leap = hop ? 0 : below(99), dst_leap = runs * dst_pitch;
    for (int64_t k = 0; k < planes * runs; ++k) {
      c.add({src + k / runs * (3 * hop + src_leap) + k % runs * src_pitch, dst + k * dst_pitch, run});
    }
    rows.insert(rows.end(), {buffer, 0, src - 3 * buffer, dst, src_pitch, dst_pitch, run, c.total,
                             run * runs, hop, 0, src_leap, dst_leap, 0});
    dst += planes * dst_leap;
  }
  c.allocate();
  int64_t src_bases[] = {int64_t(c.src.data()), int64_t(c.src.data() + 3)};
  int64_t dst_bases[] = {int64_t(c.dst.data())};
  int64_t cut = rows[14 * below(count) + 7];
  c.check([&] {
    pydist_strided(rows.data(), count, 0, cut, src_bases, dst_bases, nullptr);
    pydist_strided(rows.data(), count, cut, c.total, src_bases, dst_bases, nullptr);
  });
}

// Each pair of formats, beside the same arithmetic an element at a time.
template <class S, class D>
static int boxes(int64_t before, int64_t after, int64_t longest, bool transposes) {
  using Src = typename S::Bits;
  using Dst = typename D::Bits;
  int64_t grain = below(2) ? 8 : 1, tiles = 0, count = 1 + below(3), a = sizeof(Src), b = sizeof(Dst);
  std::vector<int64_t> rows;
  std::vector<std::pair<int64_t, int64_t>> pairs;
  int64_t src_size = 0, dst_size = 0;
  for (int64_t i = 0; i < count; ++i) {
    int64_t run = grain * (1 + below(longest)), runs = 1 + below(5), src = grain * below(9);
    int64_t src_pitch = grain * below(2 * longest), dst_pitch = run + grain * below(3);
    int64_t dst = dst_size, planes = 1 + below(2), src_leap = grain * below(9), dst_leap = runs * dst_pitch;
    if (transposes) {
      run = dst_pitch = src_leap = 1, runs = grain * (1 + below(300 / grain));
      planes = grain * (1 + below(300 / grain)), src_pitch = planes + grain * below(3);
      dst_leap = runs + grain * below(3);
    }
    for (int64_t k = 0, plane = run * runs; k < planes * plane; ++k) {
      pairs.push_back({src + k / plane * src_leap + k % plane / run * src_pitch + k % run,
                       dst + k / plane * dst_leap + k % plane / run * dst_pitch + k % run});
    }
    int64_t size = run * runs * planes;
    tiles += transposes ? ceil_div(runs, kSide) * ceil_div(planes, kSide) : ceil_div(size, kTile);
    rows.insert(rows.end(), {0, 0, src * a, dst * b, src_pitch * a, dst_pitch * b, run, tiles,
                             run * runs, 0, 0, src_leap * a, dst_leap * b, size});
    src_size = std::max(src_size, pairs.back().first + 1), dst_size = pairs.back().second + 1;
  }
  std::vector<Src> src(src_size);
  std::vector<Dst> dst(dst_size);
  for (auto& bits : src) bits = rng();
  for (auto& bits : dst) bits = rng();
  Weights weights = below(2) ? Weights{0.25f, 0.75f} : Weights{};
  std::vector<Dst> wanted = dst;
  std::vector<uint8_t> once(dst_size * b);
  Digest<S, D> digest;
  for (auto [from, to] : pairs) {
    float fresh = S::widen(src[from]);
    wanted[to] = D::narrow(weights.rest ? weights.blend(D::widen(dst[to]), fresh) : fresh);
    std::memset(&once[to * b], 1, b);
    digest.add(src[from], to);
  }
  int64_t src_base = int64_t(src.data()), dst_base = int64_t(dst.data()), cut = below(tiles + 1);
  watched = reinterpret_cast<char*>(dst.data()), wide_bytes = 0, writes.assign(once.size(), 0);
  uint64_t sum = 0;
  for (auto [begin, end] : {std::pair{int64_t(0), cut}, {cut, tiles}}) {
    pydist_convert(rows.data(), count, begin, end, &src_base, &dst_base, before, after,
                   same_bits<int64_t>(weights), transposes, nullptr);
  }
  if (!transposes) pydist_digest(rows.data(), count, 0, tiles, &src_base, &sum, before, after, nullptr);
  require(dst == wanted && (transposes || sum == digest.sum), "wrong values");
  require(writes == once, "a byte was not written exactly once");
  require(grain == 1 || wide_bytes == int64_t(pairs.size()) * b, "narrow stores in aligned runs");
  return 0;
}

// One sheet through all three passes, beside the same arithmetic an element at a time.
template <class F>
static int sheet(int64_t format) {
  using Bits = typename F::Bits;
  int64_t grain = below(2) ? 8 : 1, unit = sizeof(Bits), high = 1 + below(99), wide = grain * (1 + below(40));
  int64_t rows = 1 + below(150), columns = 1 + below(300), top = below(high), left = below(wide) / grain * grain;
  int64_t pitch = ceil_div(columns, grain) * grain, size = (rows - 1) * pitch + columns;
  int64_t across = ceil_div(left + columns, wide), tiles = across * ceil_div(top + rows, high);
  std::vector<Bits> plain(size), back(size);
  std::vector<uint8_t> codes(size), once(size);
  std::vector<uint32_t> bins(tiles), largest(tiles);
  for (auto& bits : plain) bits = F::narrow(float(below(20001) - 10000) / float(1 + below(999)));
  auto each = [&](auto visit) {
    for (int64_t i = 0; i < rows * columns; ++i) {
      int64_t y = i / columns, x = i % columns;
      visit(y * pitch + x, (top + y) / high * across + (left + x) / wide);
    }
  };
  auto run = [&](int64_t pass, void* src, int64_t a, void* dst, int64_t b) {
    int64_t row[] = {0, 0, pitch * a, a, 0, 0, pitch * b, b, rows, columns, top, left, 0, across, tiles};
    int64_t src_base = int64_t(src), dst_base = int64_t(dst);
    watched = static_cast<char*>(dst), writes.assign(size * b, 0);
    pydist_sheets(row, 1, 0, tiles, &src_base, &dst_base, bins.data(), high, wide, format, pass, nullptr);
  };
  run(0, plain.data(), unit, nullptr, 0);
  each([&](int64_t at, int64_t bin) {
    largest[bin] = std::max(largest[bin], same_bits<uint32_t>(fabsf(F::widen(plain[at]))));
    once[at] = 1;
  });
  require(bins == largest, "wrong maxima");
  for (auto& bits : bins) bits = same_bits<uint32_t>(fmaxf(same_bits<float>(bits), 1e-12f) / 448);
  run(1, plain.data(), unit, codes.data(), 1);
  require(writes == once, "a byte was not written exactly once");
  run(2, codes.data(), 1, back.data(), unit);
  each([&](int64_t at, int64_t bin) {
    float scale = same_bits<float>(bins[bin]);
    require(codes[at] == E4m3::narrow(F::widen(plain[at]) * (1 / scale)), "wrong codes");
    require(back[at] == F::narrow(E4m3::widen(codes[at]) * scale), "wrong values");
  });
  return 0;
}

// Too large to run, so only the arithmetic is checked.
static void beyond_32_bits() {
  for (int64_t run : {int64_t(24), (int64_t(1) << 33) + 8}) {
    int64_t total = (int64_t(1) << 36) / run * run, base = 4096;
    int64_t row[] = {0, 0, 5, 7, run + 1, run + 2, run, total, total, 0, 0, 0, 0, total};
    Table::Run last = Table{row, 1, &base, &base}.locate(0, total - 1);
    require(int64_t(last.dst) == base + 7 + (total / run - 1) * (run + 2), "a far run's address");
    require(last.into == run - 1, "a far run's offset");
    Launch launch = plan_launch(0, total);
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
  for (int i = 0; i < 400; ++i) {
    int64_t before = below(3), after = below(3), longest = int64_t(1) << below(12);
    with_formats(before, after, [&](auto src, auto dst) {
      return boxes<decltype(src), decltype(dst)>(before, after, longest, i % 10 == 0);
    });
  }
  for (int i = 0; i < 60; ++i) {
    with_formats(i % 3, 0, [&](auto format, auto) { return sheet<decltype(format)>(i % 3); });
  }
  strided(20000, 800);  // Enough for a warp to take several steps.
  beyond_32_bits();
  std::puts("all passed");
}
