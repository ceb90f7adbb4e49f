// Devices, contexts and errors, with the few calls that torch makes to the driver, NVML and cuBLAS.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "stand_in.h"

namespace stand_in {
namespace {

constexpr int kMultiprocessors = 8;
constexpr int kComputeCapability = 8;
constexpr int kSharedBytes = 48 << 10;
constexpr int kThreadsPerBlock = 1024;

thread_local int device_of_thread = 0;
std::atomic<bool> has_context[kMaxDevices];
std::atomic<bool> has_failed_assert;

int installed_gpus() { return setting("STAND_IN_GPUS", 4); }

// CUDA reads CUDA_VISIBLE_DEVICES once, up to the first entry that names no GPU.
struct VisibleDevices {
  std::vector<int> physical;
  pid_t reader = getpid();

  VisibleDevices() {
    const char* listed = getenv("CUDA_VISIBLE_DEVICES");
    for (int index = 0; !listed && index < installed_gpus(); index++) physical.push_back(index);
    std::istringstream entries(listed ? listed : "");
    for (std::string entry; std::getline(entries, entry, ',');) {
      int index = -1;
      if (sscanf(entry.c_str(), "GPU-%x", &index) != 1) sscanf(entry.c_str(), "%d", &index);
      if (index < 0 || index >= installed_gpus()) break;
      physical.push_back(index);
    }
  }
};

const VisibleDevices& visible() {
  static auto* devices = new VisibleDevices;
  return *devices;
}

// values.cpp links against torch, so it can be loaded only after torch's own libraries. torch asks
// for a device's properties as it starts CUDA, which is before its first operator on a GPU.
void load_values() {
  static bool is_loaded = [] {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(&load_values), &self);
    std::string path = self.dli_fname;
    path.replace(path.rfind('/') + 1, std::string::npos, "libvalues.so");
    if (dlopen(path.c_str(), RTLD_NOW)) return true;
    fprintf(stderr, "stand-in: %s\n", dlerror());
    abort();
  }();
  (void)is_loaded;
}

int not_supported() { return cudaErrorNotSupported; }

}  // namespace

cudaError_t process_error() {
  if (visible().physical.empty()) return cudaErrorNoDevice;
  if (visible().reader != getpid()) return cudaErrorInitializationError;  // in a forked child
  return has_failed_assert ? cudaErrorAssert : cudaSuccess;
}

void fail_device_assert() { has_failed_assert = true; }
int current_device() { return device_of_thread; }
int current_physical_device() { return visible().physical[device_of_thread]; }
void create_context() { has_context[device_of_thread] = true; }

}  // namespace stand_in

using namespace stand_in;

// The CUDA runtime

EXPORT cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible().physical.size();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

EXPORT cudaError_t cudaGetDevice(int* device) {
  *device = device_of_thread;
  return has_failed_assert ? cudaSuccess : process_error();
}

EXPORT cudaError_t cudaSetDevice(int device) {
  if (!has_failed_assert) REQUIRE_CUDA();
  if (device < 0 || device >= int(visible().physical.size())) return cudaErrorInvalidDevice;
  device_of_thread = device;
  create_context();
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetLastError() { return has_failed_assert ? cudaErrorAssert : cudaSuccess; }

EXPORT cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

// torch divides by many of these when it plans a kernel's launch.
EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
  REQUIRE_CUDA();
  load_values();
  *found = {};
  strcpy(found->name, "CUDA stand-in");
  found->uuid.bytes[3] = found->pciBusID = visible().physical[device];
  found->major = kComputeCapability;
  found->totalGlobalMem = kDeviceBytes;
  found->l2CacheSize = 4 << 20;
  found->unifiedAddressing = 1;
  found->warpSize = 32;
  found->multiProcessorCount = kMultiprocessors;
  found->maxBlocksPerMultiProcessor = 32;
  found->maxThreadsPerBlock = kThreadsPerBlock;
  found->maxThreadsPerMultiProcessor = 2 * kThreadsPerBlock;
  found->regsPerBlock = found->regsPerMultiprocessor = 64 << 10;
  found->sharedMemPerBlock = found->sharedMemPerBlockOptin = kSharedBytes;
  found->sharedMemPerMultiprocessor = kSharedBytes;
  found->maxThreadsDim[0] = found->maxThreadsDim[1] = kThreadsPerBlock;
  found->maxThreadsDim[2] = 64;
  found->maxGridSize[0] = INT_MAX;
  found->maxGridSize[1] = found->maxGridSize[2] = USHRT_MAX;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = kComputeCapability; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMultiProcessorCount: *value = kMultiprocessors; break;
    case cudaDevAttrMaxGridDimX: *value = INT_MAX; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = kSharedBytes; break;
    default: *value = kThreadsPerBlock;
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long,
                                                    cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver. A context's handle is the address of its flag.

EXPORT int cuInit(unsigned) { return process_error(); }
EXPORT int cuCtxSetCurrent(void*) { return 0; }

EXPORT int cuCtxGetCurrent(void** context) {
  *context = has_context[device_of_thread] ? &has_context[device_of_thread] : nullptr;
  return 0;
}

EXPORT int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context[device];
  return 0;
}

EXPORT int cuDevicePrimaryCtxRetain(void** context, int device) {
  has_context[device] = true;
  *context = &has_context[device];
  return 0;
}

EXPORT int cuDeviceGetAttribute(int* value, int, int) {
  *value = 0;
  return 0;
}

EXPORT int cuGetErrorString(int, const char** text) {
  *text = "the stand-in does not have this driver call";
  return 0;
}

// NVML, through which torch counts GPUs without starting CUDA. A handle is the index plus one.

EXPORT int nvmlInit() { return 0; }
EXPORT int nvmlInit_v2() { return 0; }

EXPORT int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = installed_gpus();
  return 0;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t* handle) {
  *handle = index + 1;
  return 0;
}

EXPORT int nvmlDeviceGetUUID(size_t handle, char* text, unsigned size) {
  snprintf(text, size, "GPU-%08zx-0000-0000-0000-000000000000", handle - 1);
  return 0;
}

// cuBLAS computes nothing here, since values.cpp does. torch only needs handles and one algorithm.

EXPORT int cublasCreate_v2(void** handle) {
  *handle = new char;
  return 0;
}

EXPORT int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                          void*, int* algorithms) {
  *algorithms = 1;
  return 0;
}
