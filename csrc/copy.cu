// pydist's CUDA kernels, and the C launchers that pydist/copy/launchers.py calls through ctypes.
//
// Each job is one launch, however many tensors it has. A table on the device describes it with
// buffer numbers and offsets, and each row records where its work ends. So a thread finds its row
// by a search, and the work is even whatever the tensors' sizes. Callers have checked every bound.
//
//   copy.cuh       strided copies of bytes
//   convert.cuh    casts, blends and digests, in the formats of floats.cuh
//   transpose.cuh  copies that transpose
//   intervals.cuh  gathers and scatters of a flat tensor's intervals
//   fp8.cuh        block FP8
//
// Those headers have the body of one thread, which gives the same bits as its twin in rust/. The
// tests also build them with g++, and run every thread in a loop. A *word* is 16 bytes, and a
// *unit* is a byte in a plain copy and an element otherwise.
//
// A launcher runs on the current device, returns a cudaError_t and never waits for the stream.
// With no torch header, this file compiles in seconds.
#include <cuda_runtime.h>

#include <type_traits>

#include "convert.cuh"
#include "copy.cuh"
#include "fp8.cuh"
#include "intervals.cuh"
#include "transpose.cuh"

namespace pydist {

__global__ void __launch_bounds__(kThreads, 4) copy_kernel(Table table, Launch launch) {
  copy_thread(table, launch, blockIdx.x, threadIdx.x);
}

template <class Unit, int kLanes>
__global__ void __launch_bounds__(kThreads) interval_kernel(Intervals job) {
  interval_thread<Unit, kLanes>(job, blockIdx.x, threadIdx.x);
}

template <class Op>
__global__ void __launch_bounds__(kThreads, 4) convert_kernel(Table table, int64_t first, Op op) {
  int64_t tile = first + blockIdx.x;
  tile_thread(table, table.row_of(tile), op, tile, threadIdx.x);
}

template <class Op>
__global__ void __launch_bounds__(kThreads, 2) transpose_kernel(Table table, int64_t first, Op op) {
  transpose_thread(table, op, first + blockIdx.x, threadIdx.x);
}

template <class Op>
__global__ void __launch_bounds__(kThreads, 4) digest_kernel(Table table, uint64_t* sums) {
  Op op;
  int64_t row = table.row_of(blockIdx.x);
  tile_thread(table, row, op, blockIdx.x, threadIdx.x);
  add_up(sums + table.field(row, Table::kBuffer + 1), op.sum);
}

template <class S, class D, Use kUse>
__global__ void __launch_bounds__(kThreads, 3) sheet_kernel(Sheets sheets) {
  sheet_thread<S, D, kUse>(sheets, blockIdx.x, threadIdx.x);
}

template <class Word>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(const int64_t* addresses, const char* values, int64_t count) {
  int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= count) return;
  auto target = reinterpret_cast<char*>(load<int64_t>(addresses + index));
  store(target, load<Word>(values + index * sizeof(Word)));
}

// Launches a kernel, unless it has nothing to do.
template <class... Arguments>
int start(void (*kernel)(Arguments...), int64_t blocks, cudaStream_t stream, Arguments... given) {
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&given...};
  return cudaLaunchKernel(kernel, blocks, kThreads, arguments, 0, stream);
}

// Calls `call` with a value of each format's type.
// Formats are numbered as in `FORMATS` of launchers.py.
template <class Call>
int with_formats(int64_t before, int64_t after, Call call) {
  auto with_src = [&](auto src) {
    return after == 0 ? call(src, F16()) : after == 1 ? call(src, Bf16()) : call(src, F32());
  };
  return before == 0 ? with_src(F16()) : before == 1 ? with_src(Bf16()) : with_src(F32());
}

// As `with_formats`, but a negative `before` asks for raw elements of that many bytes.
template <class Call>
int with_words(int64_t before, int64_t after, Call call) {
  auto raw = [&](auto words) { return call(words, words); };
  return before == -1   ? raw(Raw<uint8_t>())
         : before == -2 ? raw(Raw<uint16_t>())
         : before == -4 ? raw(Raw<uint32_t>())
                        : with_formats(before, after, call);
}

}  // namespace pydist

using namespace pydist;

extern "C" {

// The arguments are the fields of `Intervals`, and how many threads copy a run together.
int pydist_intervals(const int64_t* rows, const int32_t* firsts, int64_t step, int64_t span,
                     int64_t total, int64_t itemsize, const char* src, char* dst, int64_t src_bytes,
                     int64_t scatter, int64_t lanes, cudaStream_t stream) {
  Intervals job{rows, firsts, step, span, total, itemsize, src, dst, src_bytes, scatter};
  auto few = itemsize == 1 ? interval_kernel<uint8_t, 8> : interval_kernel<uint16_t, 8>;
  auto many = itemsize == 1 ? interval_kernel<uint8_t, 32> : interval_kernel<uint16_t, 32>;
  return start(lanes == 8 ? few : many, ceil_div(total, span * (kThreads / lanes)), stream, job);
}

// Copies the bytes from `begin` to `end` of a `Table` that has `count` rows.
int pydist_strided(const int64_t* rows, int64_t count, int64_t begin, int64_t end,
                   const int64_t* src_bases, const int64_t* dst_bases, cudaStream_t stream) {
  Launch launch = plan_launch(begin, end);
  Table table{rows, count, src_bases, dst_bases};
  return start(copy_kernel, launch.blocks, stream, table, launch);
}

// Converts a `Table`'s tiles from `begin` to `end`, or with `transposes`, its squares.
// `weights` has the bits of two floats, or is 0 for a cast.
int pydist_convert(const int64_t* rows, int64_t count, int64_t begin, int64_t end,
                   const int64_t* src_bases, const int64_t* dst_bases, int64_t before,
                   int64_t after, int64_t weights, int64_t transposes, cudaStream_t stream) {
  auto run = [&](auto op) {
    op.weights = same_bits<Weights>(weights);
    Table table{rows, count, src_bases, dst_bases};
    auto kernel = transposes ? transpose_kernel<decltype(op)> : convert_kernel<decltype(op)>;
    return start(kernel, end - begin, stream, table, begin, op);
  };
  return with_words(before, after, [&](auto src, auto dst) {
    using S = decltype(src);
    using D = decltype(dst);
    if constexpr (std::is_same_v<decltype(S::widen(0)), float>) {
      if (weights) return run(Convert<S, D, true>());
    }
    return run(Convert<S, D, false>());
  });
}

// Adds each row's digest to the entry of `sums` that its destination buffer numbers.
int pydist_digest(const int64_t* rows, int64_t count, int64_t, int64_t end,
                  const int64_t* src_bases, uint64_t* sums, int64_t before, int64_t after,
                  cudaStream_t stream) {
  return with_words(before, after, [&](auto src, auto dst) {
    using Op = Digest<decltype(src), decltype(dst)>;
    return start(digest_kernel<Op>, end, stream, Table{rows, count, src_bases, nullptr}, sums);
  });
}

// `pass` is 0 to measure values of the format `plain`, 1 to quantise them, and 2 to dequantise
// into that format.
int pydist_sheets(const int64_t* rows, int64_t count, int64_t begin, int64_t end,
                  const int64_t* src_bases, const int64_t* dst_bases, uint32_t* bins,
                  int64_t block_rows, int64_t block_columns, int64_t plain, int64_t pass,
                  cudaStream_t stream) {
  Sheets sheets{rows, count, src_bases, dst_bases, bins, block_rows, block_columns};
  return with_formats(plain, plain, [&](auto format, auto) {
    using F = decltype(format);
    auto kernel = pass == 0   ? sheet_kernel<F, F, Use::kMeasure>
                  : pass == 1 ? sheet_kernel<F, E4m3, Use::kWrite>
                              : sheet_kernel<E4m3, F, Use::kWrite>;
    return start(kernel, end - begin, stream, sheets);
  });
}

// Adds what a `pass` of 1 or 2 would write to `sums`, by each sheet's destination buffer.
int pydist_digest_sheets(const int64_t* rows, int64_t count, int64_t begin, int64_t end,
                         const int64_t* src_bases, uint64_t* sums, uint32_t* bins,
                         int64_t block_rows, int64_t block_columns, int64_t plain, int64_t pass,
                         cudaStream_t stream) {
  Sheets sheets{rows, count, src_bases, nullptr, bins, block_rows, block_columns, sums};
  return with_formats(plain, plain, [&](auto format, auto) {
    using F = decltype(format);
    auto kernel =
        pass == 1 ? sheet_kernel<F, E4m3, Use::kDigest> : sheet_kernel<E4m3, F, Use::kDigest>;
    return start(kernel, end - begin, stream, sheets);
  });
}

// Writes `count` values of `size` bytes, each to its own address.
int pydist_scatter(const int64_t* addresses, const char* values, int64_t count, int64_t size,
                   cudaStream_t stream) {
  auto kernel = size == 1   ? scatter_kernel<uint8_t>
                : size == 2 ? scatter_kernel<uint16_t>
                : size == 4 ? scatter_kernel<uint32_t>
                            : scatter_kernel<uint64_t>;
  return start(kernel, ceil_div(count, kThreads), stream, addresses, values, count);
}

// Python needs these two to count a table's tiles and squares.
int pydist_tile_numel() { return kTile; }

int pydist_square_side() { return kSide; }

const char* pydist_error_text(int code) { return cudaGetErrorString(cudaError_t(code)); }

}
