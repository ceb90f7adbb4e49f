// Kernel launches. A kernel computes nothing, since values.cpp does that an operator at a time.
// Only the kernel of torch.cuda._sleep has an effect: it keeps its stream busy.
#include <chrono>
#include <cstring>
#include <mutex>
#include <set>
#include <thread>

#include "stand_in.h"

using namespace stand_in;

namespace {

constexpr double kCyclesPerSecond = 1.5e9;

struct Kernels {
  std::mutex mutex;
  std::set<const void*> sleeping, loaded;
};

Kernels& kernels() {
  static auto* instance = new Kernels;
  return *instance;
}

// What <<<...>>> passes from the caller to the kernel's host stub.
struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local LaunchConfiguration configuration;

// With lazy loading, CUDA's default, a kernel's first launch may wait for the whole device.
void load(const void* kernel) {
  static bool waits = setting("STAND_IN_LAZY_LOADING");
  std::unique_lock lock(kernels().mutex);
  bool is_new = kernels().loaded.insert(kernel).second;
  lock.unlock();
  if (waits && is_new) cudaDeviceSynchronize();
}

}  // namespace

EXPORT void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

EXPORT void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, void*,
                                   void*, void*, void*, int*) {
  if (strstr(name, "spin_kernel")) kernels().sleeping.insert(kernel);
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                            cudaStream_t stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                              cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

EXPORT cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                                    cudaStream_t stream) {
  REQUIRE_CUDA();
  load(kernel);
  if (kernels().sleeping.count(kernel)) {
    std::chrono::duration<double> time(*static_cast<long*>(arguments[0]) / kCyclesPerSecond);
    enqueue(stream, [time] { std::this_thread::sleep_for(time); });
  }
  return cudaSuccess;
}

// From CUDA 13 the host stubs launch through these two.

EXPORT cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                      size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->maxThreadsPerBlock = 1024;
  found->numRegs = 32;
  found->ptxVersion = found->binaryVersion = 80;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int,
                                                                 size_t) {
  *blocks = 2;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* kernel, int threads, size_t shared_bytes, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
}
