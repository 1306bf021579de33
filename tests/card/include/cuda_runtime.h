// Lets g++ build csrc/copy.cu. A launch is a loop over its threads, which `card_launch` schedules.
#include <functional>
#include <tuple>

#define __global__
#define __launch_bounds__(...)

enum cudaError_t : int { cudaSuccess, cudaErrorInvalidConfiguration = 9 };
using cudaStream_t = void*;

inline thread_local struct { int x; } blockIdx, threadIdx;

inline const char* cudaGetErrorString(cudaError_t) { return "a simulated error"; }

int card_launch(void* stream, std::function<void()> kernel);

template <class... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), int blocks, int threads,
                             void** arguments, int, cudaStream_t stream) {
  std::tuple<Arguments...> given{*static_cast<Arguments*>(*arguments++)...};
  return cudaError_t(card_launch(stream, [=] {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) std::apply(kernel, given);
    }
  }));
}
