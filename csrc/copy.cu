// C launchers for ctypes. With no torch header, this compiles in seconds.
// Each runs on the current device, returns a cudaError_t and never waits for the stream.
#include <cuda_runtime.h>

#include "copy.cuh"

namespace pydist {

template <class Table>
__global__ void __launch_bounds__(kThreads, 4) copy_kernel(Table table, Launch launch) {
  copy_thread(table, launch, blockIdx.x, threadIdx.x);
}

template <class Table>
int start(Table table, int64_t total, cudaStream_t stream) {
  Launch launch = plan_launch(total);
  if (launch.blocks == 0) return cudaSuccess;
  if (launch.blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&table, &launch};
  return cudaLaunchKernel(copy_kernel<Table>, launch.blocks, kThreads, arguments, 0, stream);
}

}  // namespace pydist

extern "C" {

int pydist_copy_intervals(const int64_t* rows, int64_t count, int64_t total, char* flat, char* packed,
                          int64_t itemsize, int64_t scatter, cudaStream_t stream) {
  pydist::IntervalTable table{rows, count, flat, packed, itemsize, scatter != 0};
  return pydist::start(table, total, stream);
}

int pydist_copy_strided(const int64_t* rows, int64_t count, int64_t total, const int64_t* src_bases,
                        const int64_t* dst_bases, cudaStream_t stream) {
  return pydist::start(pydist::StridedTable{rows, count, src_bases, dst_bases}, total, stream);
}

const char* pydist_error_text(int code) { return cudaGetErrorString(cudaError_t(code)); }

}
