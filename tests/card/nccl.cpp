// A model of NCCL. A message is a file, and a group is one kernel that spins until all its messages
// are matched. Like the real one, it waits for a stalled peer for ever, ends a receive from a dead
// one as if it had arrived, and pins the pages of a registered buffer at their first use.
#include <nccl.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <utility>

#include "card.h"

using std::filesystem::exists;
using std::to_string;

enum Fault { kNone, kRefuses, kIsDeaf, kFlipsABit };
struct Registration { size_t size; char* pages; };

struct ncclComm {
  std::string folder;
  int rank, size, device;
  bool is_blocking;
  char* buffers;
  std::atomic<ncclResult_t> state = ncclInProgress;
  std::atomic<bool> is_aborted;
  std::map<std::string, long> counts;
  std::map<char*, Registration> registered;

  std::string file_of(int peer) { return folder + "/rank" + to_string(peer); }

  bool has_died(int peer) {
    int process = 0;
    std::string word, state = "Z";
    std::ifstream(file_of(peer)) >> process;
    std::ifstream("/proc/" + to_string(process) + "/stat") >> word >> word >> state;
    return state == "Z";
  }
};

namespace {

constexpr size_t kChannelBytes = 16 << 20;
constexpr int kDefaultChannels = 64;

void publish(const std::string& path, const char* data, size_t size) {
  std::ofstream(path + "~").write(data, size);
  std::filesystem::rename(path + "~", path);
}

struct Message {
  ncclComm* comm;
  char* data;
  size_t size;
  int peer;
  bool is_sent;
  std::string path;
  bool has_begun, has_ended;

  void receive() {
    if (std::filesystem::file_size(path) != size) fputs("NCCL's sizes differ\n", stderr), abort();
    if (card_state.nccl_fault != kIsDeaf) std::ifstream(path).read(data, size);
    if (card_state.nccl_fault == kFlipsABit && size > 64) data[size / 2] ^= 1;
    std::filesystem::remove(path);
  }

  bool advance() {
    if (has_ended || comm->is_aborted) return true;
    if (is_sent && !std::exchange(has_begun, true)) publish(path, data, size);
    if (exists(path) == is_sent) return has_ended = comm->has_died(peer);
    if (!is_sent) receive();
    return has_ended = true;
  }
};

thread_local int depth;
thread_local std::vector<Message> group;
thread_local Stream* group_stream;

// Work that a blocking communicator does before it returns, and any other in a thread.
ncclResult_t carry_out(ncclComm* comm, std::function<void()> work) {
  comm->state = ncclInProgress;
  std::thread thread([=] { work(), comm->state = ncclSuccess; });
  comm->is_blocking ? thread.join() : thread.detach();
  return comm->is_blocking ? ncclSuccess : ncclInProgress;
}

void keep_streams_going() {
  for (;; usleep(500)) {
    LOCKED;
    for (Stream* stream : streams) stream->has_peers && stream->run_to(stream->queued);
  }
}

ncclResult_t post(char* data, size_t size, int peer, ncclComm* comm, cudaStream_t stream, bool is_sent) {
  if (comm->state != ncclSuccess || stream_of(stream)->device != current_device) return ncclInvalidUsage;
  if (comm->device != current_device) return ncclInvalidUsage;
  if (auto* entry = entry_at(comm->registered, data)) {
    auto& [length, pages] = entry->second;
    int file = entry_at(blocks, data)->second.file;
    pages = pages ?: (char*)mmap(0, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    data = pages + (data - entry->first);
  }
  auto link = to_string(is_sent ? comm->rank : peer) + "-" + to_string(is_sent ? peer : comm->rank);
  ncclGroupStart();
  group.push_back({comm, data, size, peer, is_sent, comm->folder + "/" + link + "-" + to_string(comm->counts[link]++)});
  group_stream = stream_of(stream);
  return ncclGroupEnd();
}

size_t width(ncclDataType_t type) {
  if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) return 8;
  return type <= ncclUint8 ? 1 : type == ncclFloat16 || type == ncclBfloat16 ? 2 : 4;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = card_state.nccl_version ?: NCCL_VERSION_CODE, ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof *id, "%s/nccl-%x", getenv("SIMULATED_CARD"), std::random_device()());
  return std::filesystem::create_directory(id->internal), ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  static std::once_flag once;
  std::call_once(once, [] { std::thread(keep_streams_going).detach(); });
  if (config->magic != 0xcafebeef || config->size <= offsetof(ncclConfig_t, maxCTAs)) return ncclInvalidArgument;
  if (card_state.nccl_fault == kRefuses) return ncclSystemError;
  char* buffers = allocate((config->maxCTAs > 0 ? config->maxCTAs : kDefaultChannels) * kChannelBytes, current_device);
  if (!buffers) return ncclUnhandledCudaError;
  ncclComm* comm = *made = new ncclComm{id.internal, rank, size, current_device, config->blocking != 0, buffers};
  ++card_state.communicators;
  return carry_out(comm, [=] {
    for (long ms = 0; ms < card_state.nccl_start_ms && !comm->is_aborted; ++ms) usleep(1000);
    if (!comm->is_aborted) publish(comm->file_of(rank), to_string(getpid()).data(), to_string(getpid()).size());
    for (int peer = 0; peer < size; ++peer) {
      while (!exists(comm->file_of(peer)) && !comm->is_aborted) usleep(1000);
    }
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm && !comm->is_aborted.exchange(true)) unmap(comm->buffers), --card_state.communicators;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) { return *state = comm->state, ncclSuccess; }

ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buffer, size_t size, void** handle) {
  if (!entry_at(blocks, buffer)) return ncclUnhandledCudaError;  // It is asleep.
  return comm->registered[(char*)buffer] = {size}, *handle = buffer, ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle) {
  return comm->registered.erase((char*)handle), ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (--depth || group.empty()) return ncclSuccess;
  auto messages = std::make_shared<std::vector<Message>>(std::exchange(group, {}));
  return carry_out(messages->front().comm, [messages, stream = group_stream] {
    usleep(1000);  // Whoever does not wait for the launch gets ahead of it.
    stream->has_peers = true;
    stream->put([=] {
      bool have_ended = true;
      for (Message& message : *messages) have_ended &= message.advance();
      return have_ended;
    });
  });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return post((char*)data, count * width(type), peer, comm, stream, true);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return post((char*)data, count * width(type), peer, comm, stream, false);
}

}
