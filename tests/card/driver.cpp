// As much of the CUDA driver as torch and pydist need: contexts, IPC handles and virtual memory.
#include <dlfcn.h>
#include <fcntl.h>

#include <cstdio>
#include <string>

#include "card.h"

namespace {

constexpr CUresult kOk = CUDA_SUCCESS;
constexpr size_t kPageBytes = 2 << 20;
thread_local std::vector<int> pushed;

struct Pages { int file, device; };

CUcontext context_of(long device) { return CUcontext(device + 16); }
int device_in_use() { return pushed.empty() ? current_device : pushed.back(); }

}  // namespace

extern "C" {

// The header gives many functions a suffix, and callers ask for them without it.
CUresult cuGetProcAddress(const char* name, void** found, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *found = dlsym(self, name) ?: dlsym(self, (std::string(name) + "_v2").c_str());
  return *found ? kOk : CUDA_ERROR_NOT_FOUND;
}

CUresult cuInit(unsigned) { return kOk; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, kOk; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "a simulated error", kOk; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, kOk; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return *value = 0, kOk; }
CUresult cuCtxGetCurrent(CUcontext* found) { return *found = context_of(device_in_use()), kOk; }
CUresult cuCtxPushCurrent(CUcontext context) { return pushed.push_back(long(context) - 16), kOk; }
CUresult cuCtxPopCurrent(CUcontext*) { return pushed.pop_back(), kOk; }
CUresult cuCtxSynchronize() { return wait_for_device(device_in_use()), kOk; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return make_context(device), *context = context_of(device), kOk;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_made) {
  return *flags = 0, *is_made = card_state.contexts >> device & 1, kOk;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return (*address = CUdeviceptr(allocate(size, device_in_use()))) ? kOk : CUDA_ERROR_OUT_OF_MEMORY;
}

// Whether the real one waits for the device is not promised.
CUresult cuMemFree(CUdeviceptr address) { return unmap((void*)address), kOk; }

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  auto* entry = entry_at(blocks, (void*)address);
  if (!entry) return CUDA_ERROR_NOT_FOUND;
  return *base = CUdeviceptr(entry->first), *size = entry->second.size, kOk;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  auto* entry = entry_at(blocks, (void*)address);
  if (entry && attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) return *(long*)value = entry->second.id, kOk;
  if (entry && attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) {
    return *(bool*)value = entry->second.kind == Block::kOwn, kOk;
  }
  return CUDA_ERROR_INVALID_VALUE;
}

// A handle is the owner's process and its file.

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  *handle = {};
  sprintf(handle->reserved, "/proc/%d/fd/%d", getpid(), entry_at(blocks, (void*)address)->second.file);
  return kOk;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned) {
  LOCKED;
  if (atoi(handle.reserved + 6) == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  int file = open(handle.reserved, O_RDWR);
  if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
  size_t size = lseek(file, 0, SEEK_END), right = 4096;
  char* mapped = map({size, file, device_in_use(), Block::kPeers});
  if (card_state.ipc_fault) {
    mmap(mapped + right, size - right, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  }
  return ++card_state.ipc_opens, ++card_state.mappings, *address = CUdeviceptr(mapped), kOk;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  LOCKED;
  return --card_state.mappings, unmap((void*)address), kOk;
}

// Virtual memory, for torch's expandable segments and for an allocator that can sleep.

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return *size = kPageBytes, kOk;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long) {
  *address = CUdeviceptr(mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return kOk;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) { return munmap((void*)address, size), kOk; }

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* where,
                     unsigned long long) {
  int file = new_pages(size, where->location.id);
  if (file < 0) return CUDA_ERROR_OUT_OF_MEMORY;
  return *handle = CUdeviceptr(new Pages{file, where->location.id}), kOk;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return close(((Pages*)handle)->file), delete (Pages*)handle, kOk;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  auto [file, device] = *(Pages*)handle;
  return map({size, dup(file), device, Block::kVirtual}, (char*)address), kOk;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return kOk; }

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  for (size_t at = 0; at < size; at += kPageBytes) {
    if (entry_at(blocks, (char*)address + at)) unmap((char*)address + at);
  }
  return kOk;
}

}
