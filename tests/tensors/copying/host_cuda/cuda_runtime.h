// Stands in for CUDA's runtime, so that g++ builds csrc/copy.cu and a launch is a loop on the host.
#include <tuple>

#define __global__
#define __launch_bounds__(...)

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;

inline thread_local struct { int x; } blockIdx, threadIdx;

inline const char* cudaGetErrorString(cudaError_t) { return "an error"; }

template <class... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), int blocks, int threads,
                             void** arguments, int, cudaStream_t) {
  std::tuple<Arguments...> given{*static_cast<Arguments*>(*arguments++)...};
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) std::apply(kernel, given);
  }
  return cudaSuccess;
}
