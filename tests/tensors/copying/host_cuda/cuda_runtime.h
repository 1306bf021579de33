// Stands in for CUDA's runtime, so that g++ builds csrc/copy.cu and a launch is a loop on the host.
#define __global__
#define __launch_bounds__(...)

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;

inline struct { int x; } blockIdx, threadIdx;

inline const char* cudaGetErrorString(cudaError_t) { return "an error"; }

template <class A, class B>
cudaError_t cudaLaunchKernel(void (*kernel)(A, B), int blocks, int threads, void** arguments, int,
                             cudaStream_t) {
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      kernel(*static_cast<A*>(arguments[0]), *static_cast<B*>(arguments[1]));
    }
  }
  return cudaSuccess;
}
