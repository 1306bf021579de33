// As much of libcudart as torch needs.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <memory>
#include <string>

#include "card.h"

State card_state;

namespace {

using Error = cudaError_t;
constexpr Error kOk = cudaSuccess;

struct Event { Stream* stream; long count; };
struct Pinned { size_t size; };
auto& pinned = immortal<std::map<char*, Pinned>>();

bool is_pageable(const void* at) { return !entry_at(blocks, at) && !entry_at(pinned, at); }

void count_up(long& counter, long amount = 1) { LOCKED; counter += amount; }

Error waited() { return count_up(card_state.host_waits), kOk; }

Error refuse() {
  fputs("one of torch's own kernels was launched on the simulated card\n", stderr);
  abort();
}

int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

int card_launch(void* handle, std::function<void()> kernel) {
  Stream* stream = stream_of(handle);
  if (card_state.launch_error) return card_state.launch_error;
  if (stream->device != current_device) return cudaErrorInvalidResourceHandle;
  stream->put([=] { return kernel(), true; });
  return ++card_state.launches, 0;
}

extern "C" {

Error cudaGetDeviceCount(int* count) { return *count = kDevices, kOk; }
Error cudaGetDevice(int* device) { return *device = current_device, kOk; }
Error cudaSetDevice(int device) { return make_context(current_device = device), kOk; }
Error cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, kOk; }
Error cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, kOk; }
Error cudaGetLastError() { return kOk; }
Error cudaPeekAtLastError() { return kOk; }
Error cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 0, kOk; }
Error cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, kOk; }
Error cudaDeviceSynchronize() { return wait_for_device(current_device), kOk; }

Error cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  *card = {.name = "a simulated card", .totalGlobalMem = size_t(card_state.total_bytes)};
  card->uuid.bytes[0] = device + 1, card->major = 9, card->warpSize = 32;
  card->multiProcessorCount = 132, card->maxThreadsPerBlock = 1024;
  card->maxThreadsPerMultiProcessor = 2048;
  return kOk;
}

Error cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned, unsigned long long,
                                       cudaDriverEntryPointQueryResult* result) {
  cuGetProcAddress(name, found, 0, 0, nullptr);
  // torch wants every function of its list but those for logs, which it would call.
  if (!*found && !strstr(name, "cuLogs")) *found = (void*)unsupported;
  if (result) *result = *found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return kOk;
}

// Memory

Error cudaMemGetInfo(size_t* left, size_t* total) {
  make_context(current_device);
  return *left = std::max(free_bytes(current_device), 0l), *total = card_state.total_bytes, kOk;
}

Error cudaMalloc(void** address, size_t size) {
  return (*address = allocate(size, current_device)) ? kOk : cudaErrorMemoryAllocation;
}

Error cudaFree(void* address) { return address ? deallocate(address) : make_context(current_device), kOk; }

Error cudaHostAlloc(void** address, size_t size, unsigned) {
  LOCKED;
  make_context(current_device);
  *address = memset(aligned_alloc(4096, (size + 4095) / 4096 * 4096), 0xA5, size);
  return pinned[(char*)*address] = {size}, kOk;
}

Error cudaFreeHost(void* address) {
  wait_for_device(current_device);
  LOCKED;
  return pinned.erase((char*)address), free(address), kOk;
}

Error cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  *found = {is_pageable(address) ? cudaMemoryTypeUnregistered : cudaMemoryTypeHost};
  if (auto* entry = entry_at(blocks, address)) *found = {cudaMemoryTypeDevice, entry->second.device};
  return kOk;
}

Error cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  return stream_of(stream)->put([=] { return memset(address, value, size), true; }), kOk;
}

// Pageable memory is read before this returns, and written before this returns.
Error cudaMemcpyAsync(void* dst, const void* src, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  bool from_card = entry_at(blocks, src), to_card = entry_at(blocks, dst);
  if (from_card != to_card) count_up(to_card ? card_state.bytes_to_card : card_state.bytes_to_host, size);
  auto copy = is_pageable(src) ? std::make_shared<std::string>((char*)src, size) : nullptr;
  stream_of(stream)->put([=] { return memmove(dst, copy ? copy->data() : src, size), true; });
  return is_pageable(dst) ? cudaStreamSynchronize(stream) : kOk;
}

Error cudaMemcpyPeerAsync(void* dst, int, const void* src, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(dst, src, size, cudaMemcpyDefault, stream);
}

// torch's own sharing, which the benchmark's peer uses. Events do not cross processes.

Error cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  return Error(cuIpcGetMemHandle((CUipcMemHandle*)handle, CUdeviceptr(address)));
}

Error cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned flags) {
  return Error(cuIpcOpenMemHandle((CUdeviceptr*)address, *(CUipcMemHandle*)&handle, flags));
}

Error cudaIpcCloseMemHandle(void* address) { return Error(cuIpcCloseMemHandle(CUdeviceptr(address))); }
Error cudaIpcGetEventHandle(cudaIpcEventHandle_t*, cudaEvent_t e) { return cudaEventSynchronize(e); }
Error cudaIpcOpenEventHandle(cudaEvent_t* e, cudaIpcEventHandle_t) { return cudaEventCreateWithFlags(e, 0); }

// Streams and events

Error cudaDeviceGetStreamPriorityRange(int* low, int* high) { return *low = 0, *high = -5, kOk; }
Error cudaStreamGetPriority(cudaStream_t s, int* found) { return *found = stream_of(s)->priority, kOk; }

Error cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  return *stream = cudaStream_t(new_stream(priority)), kOk;
}

Error cudaStreamSynchronize(cudaStream_t s) { return stream_of(s)->wait_for(stream_of(s)->queued), waited(); }

Error cudaStreamQuery(cudaStream_t s) {
  return stream_of(s)->run_to(stream_of(s)->queued) ? waited() : cudaErrorNotReady;
}

Error cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return *event = cudaEvent_t(new Event{}), kOk; }
Error cudaEventDestroy(cudaEvent_t event) { return delete (Event*)event, kOk; }
Error cudaEventRecord(cudaEvent_t event, cudaStream_t s) { return cudaEventRecordWithFlags(event, s, 0); }

Error cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t s, unsigned) {
  return *(Event*)event = {stream_of(s), stream_of(s)->queued}, kOk;
}

Error cudaEventQuery(cudaEvent_t event) {
  auto [stream, count] = *(Event*)event;
  return !stream || stream->run_to(count) ? waited() : cudaErrorNotReady;
}

Error cudaEventSynchronize(cudaEvent_t event) {
  if (auto [stream, count] = *(Event*)event; stream) stream->wait_for(count);
  return waited();
}

Error cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t handle, unsigned) {
  if (Event event = *(Event*)handle; event.stream && event.stream != stream_of(s)) {
    stream_of(s)->put([=] { return event.stream->run_to(event.count); });
  }
  return kOk;
}

// There are no graphs, and none of torch's own kernels.

Error cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return kOk; }

Error cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, kOk;
}

Error cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status, unsigned long long*,
                               cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(s, status);
}

Error cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return refuse(); }
Error __cudaLaunchKernel() { return refuse(); }
Error __cudaGetKernel() { return refuse(); }

}
