// The simulated card: its memory is files, and its streams are queues that run as late as they may,
// when something waits for them. So a wait that is missing gives a wrong value every time.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

// What tests set and read. `State` in __init__.py has the same fields, and says what they mean.
struct State {
  long total_bytes = 80l << 30, launch_error, ipc_fault, nccl_fault, nccl_start_ms, nccl_version;
  long contexts, device_waits, launches, ipc_opens, mappings, communicators;
  long host_waits, bytes_to_card, bytes_to_host;
};
extern "C" State card_state;

constexpr int kDevices = 4;

// Never destroyed, since torch frees memory while the process exits.
template <class T>
T& immortal() { return *new T; }

inline auto& big_lock = immortal<std::recursive_mutex>();
#define LOCKED std::lock_guard guard(big_lock)

inline thread_local int current_device;

inline void make_context(int device) { LOCKED; card_state.contexts |= 1 << device; }

struct Stream {
  int device, priority;
  bool has_peers;  // NCCL's must go on while this process waits for something else.
  std::deque<std::function<bool()>> jobs;  // Each returns whether it has ended.
  long queued, ended;

  void put(std::function<bool()> job) { LOCKED; jobs.push_back(job), ++queued; }

  bool run_to(long count) {
    LOCKED;
    for (; ended < count; jobs.pop_front(), ++ended) {
      if (!jobs.front()()) return false;
    }
    return true;
  }

  void wait_for(long count) { while (!run_to(count)) usleep(200); }
};

inline auto& streams = immortal<std::vector<Stream*>>();

inline Stream* new_stream(int priority) {
  LOCKED;
  make_context(current_device);
  return streams.emplace_back(new Stream{current_device, priority});
}

// The handles 0 to 2 mean the current device's default stream.
inline Stream* stream_of(void* handle) {
  LOCKED;
  static Stream* defaults[kDevices];
  if (size_t(handle) > 2) return static_cast<Stream*>(handle);
  return defaults[current_device] = defaults[current_device] ?: new_stream(0);
}

inline void wait_for_device(int device) {
  std::vector<Stream*> all;
  {
    LOCKED;
    all = streams, ++card_state.device_waits, ++card_state.host_waits;
  }
  for (Stream* stream : all) {
    if (stream->device == device) stream->wait_for(stream->queued);
  }
}

struct Block {
  size_t size;
  int file, device;
  enum { kOwn, kVirtual, kPeers } kind;
  long id;
};

inline auto& blocks = immortal<std::map<char*, Block>>();

// The entry of a map from addresses to things with a size, in which an address lies.
template <class Map>
auto* entry_at(Map& map, const void* address) {
  LOCKED;
  auto above = map.upper_bound((char*)address);
  auto* entry = above == map.begin() ? nullptr : &*--above;
  return entry && address < entry->first + entry->second.size ? entry : nullptr;
}

// Of what this process has allocated or mapped. Other processes do not count.
inline long free_bytes(int device) {
  LOCKED;
  long left = card_state.total_bytes;
  for (auto& [address, block] : blocks) left -= block.device == device ? block.size : 0;
  return left;
}

// Returns -1 where the device is full. New memory begins with garbage.
inline int new_pages(size_t size, int device) {
  if (long(size) > free_bytes(device)) return -1;
  int file = memfd_create("card", 0);
  std::vector<char> garbage(std::min<size_t>(size, 4 << 20), 0xA5);
  if (ftruncate(file, size) || write(file, garbage.data(), garbage.size()) < 0) abort();
  return file;
}

inline char* map(Block block, char* address = nullptr) {
  LOCKED;
  static long ids;
  if (block.file < 0) return nullptr;
  make_context(block.device), block.id = ++ids;
  int flags = MAP_SHARED | (address ? MAP_FIXED : 0);
  address = (char*)mmap(address, block.size, PROT_READ | PROT_WRITE, flags, block.file, 0);
  return blocks[address] = block, address;
}

// Waits for nothing, and the address stays taken: work that is still queued on it crashes.
inline void unmap(void* address) {
  LOCKED;
  Block block = blocks.extract((char*)address).mapped();
  mmap(address, block.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  close(block.file);
}

inline char* allocate(size_t size, int device) {
  return map({size, new_pages(size, device), device, Block::kOwn});
}

// The address may be used again, as on a card.
inline void deallocate(void* address) {
  Block block = entry_at(blocks, address)->second;
  wait_for_device(block.device);
  unmap(address), munmap(address, block.size);
}
