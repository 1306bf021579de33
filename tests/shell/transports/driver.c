// A stand-in for libcuda, under the real cuda-bindings. Device memory is a nameless file, and an
// IPC handle says where its owner has that open. Like the real one, it reuses addresses, wants a
// current context, and refuses a process its own handles.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
typedef struct { char path[64]; } Handle;

static struct Block { char* base; size_t size; int file; long long id; } blocks[4096];
static long long count;
static __thread int depth;
int can_export = 1, opened;

static struct Block* find(char* at) {
  for (struct Block* b = blocks; depth && b < blocks + count; ++b) {
    if (b->base && b->base <= at && at < b->base + b->size) return b;
  }
  return NULL;
}

static int map(char** at, int file) {
  struct stat status;
  if (!depth) return INVALID_CONTEXT;
  if (fstat(file, &status)) return INVALID_VALUE;
  *at = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  blocks[count] = (struct Block){*at, status.st_size, file, count + 1};
  return ++count, OK;
}

int cuInit(unsigned flags) { return OK; }
int cuDeviceGet(int* device, int index) { return *device = index, OK; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = blocks, OK; }
int cuCtxPushCurrent(void* context) { return context == blocks ? ++depth, OK : INVALID_CONTEXT; }
int cuCtxPopCurrent(void** context) { return --depth, OK; }
int cuCtxSynchronize() { return depth ? OK : INVALID_CONTEXT; }

int cuMemAlloc(char** at, size_t size) {
  int file = memfd_create("card", 0);
  return ftruncate(file, size) ? INVALID_VALUE : map(at, file);
}

int cuMemFree(char* at) {
  struct Block* b = find(at);
  if (!b || b->base != at) return INVALID_VALUE;
  return munmap(at, b->size), close(b->file), b->base = NULL, OK;
}

int cuMemGetAddressRange(char** base, size_t* size, char* at) {
  struct Block* b = find(at);
  return b ? *base = b->base, *size = b->size, OK : INVALID_VALUE;
}

int cuPointerGetAttribute(void* out, int attribute, char* at) {
  struct Block* b = find(at);
  if (b && attribute == 7) return *(long long*)out = b->id, OK;  // BUFFER_ID
  if (b && attribute == 10) return *(char*)out = can_export, OK;  // IS_LEGACY_CUDA_IPC_CAPABLE
  return INVALID_VALUE;
}

int cuIpcGetMemHandle(Handle* handle, char* at) {
  struct Block* b = find(at);
  memset(handle, 0, sizeof *handle);
  return b ? sprintf(handle->path, "/proc/%d/fd/%d", getpid(), b->file), OK : INVALID_VALUE;
}

int cuIpcOpenMemHandle(char** at, Handle handle, unsigned flags) {
  int owner = 0;
  sscanf(handle.path, "/proc/%d", &owner);
  if (owner == getpid() || flags != 1) return INVALID_CONTEXT;
  return ++opened, map(at, open(handle.path, O_RDWR));
}

int cuIpcCloseMemHandle(char* at) { return cuMemFree(at); }

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long flags, int* out) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  return *function ? OK : NOT_FOUND;
}
