// Device memory is host memory. What matters is which copies block the host.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "stand_in.h"

using namespace stand_in;

namespace {

constexpr int kPinned = -1, kPageable = -2;  // places that are no device

struct Allocation {
  size_t bytes;
  int place;
};

struct Heap {
  std::mutex mutex;
  std::map<const char*, Allocation> allocations;
  size_t used[kMaxDevices] = {};
};

Heap& heap() {
  static auto* instance = new Heap;
  return *instance;
}

cudaError_t allocate(void** pointer, size_t bytes, int place) {
  REQUIRE_CUDA();
  create_context();
  std::lock_guard lock(heap().mutex);
  if (place >= 0) {
    if (heap().used[place] + bytes > kDeviceBytes) return cudaErrorMemoryAllocation;
    heap().used[place] += bytes;
  }
  *pointer = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  heap().allocations[static_cast<char*>(*pointer)] = {bytes, place};
  return cudaSuccess;
}

int place_of(const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  std::lock_guard lock(heap().mutex);
  auto next = heap().allocations.upper_bound(address);
  if (next == heap().allocations.begin()) return kPageable;
  auto& [start, allocation] = *std::prev(next);
  return address < start + allocation.bytes ? allocation.place : kPageable;
}

}  // namespace

EXPORT cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, current_device());
}

EXPORT cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, kPinned);
}

EXPORT cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, kPinned);
}

// Freeing waits for every stream of the device. Freeing null is the usual way to make a context.
EXPORT cudaError_t cudaFree(void* pointer) {
  REQUIRE_CUDA();
  create_context();
  if (!pointer) return cudaSuccess;
  cudaDeviceSynchronize();
  std::lock_guard lock(heap().mutex);
  Allocation allocation = heap().allocations.extract(static_cast<char*>(pointer)).mapped();
  if (allocation.place >= 0) heap().used[allocation.place] -= allocation.bytes;
  munmap(pointer, allocation.bytes + 1);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

EXPORT cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  REQUIRE_CUDA();
  create_context();
  *total_bytes = kDeviceBytes;
  *free_bytes = kDeviceBytes - heap().used[current_device()];
  return cudaSuccess;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  int place = place_of(pointer);
  *found = {};
  found->device = std::max(place, 0);
  found->devicePointer = found->hostPointer = const_cast<void*>(pointer);
  found->type = place == kPageable ? cudaMemoryTypeUnregistered
                : place == kPinned ? cudaMemoryTypeHost
                                   : cudaMemoryTypeDevice;
  return cudaSuccess;
}

// A copy from pageable memory is staged at once. A copy to pageable memory blocks until it is done.
EXPORT cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t stream) {
  REQUIRE_CUDA();
  if (place_of(from) == kPageable) {
    std::string staged(static_cast<const char*>(from), bytes);
    enqueue(stream, [to, staged] { memcpy(to, staged.data(), staged.size()); });
    return cudaSuccess;
  }
  enqueue(stream, [=] { memmove(to, from, bytes); });
  return place_of(to) == kPageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                       cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

EXPORT cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  REQUIRE_CUDA();
  enqueue(stream, [=] { memset(pointer, value, bytes); });
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return cudaMemsetAsync(pointer, value, bytes, nullptr);
}
