// What the stand-in's files share. README.md lists what is modelled and what is not.
//
// torch calls into the stand-in while its libraries load and while the process exits. Global state
// is therefore built on first use and never destructed.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <functional>

// Marks a function that replaces the one of the same name in an NVIDIA library.
#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns the error from the calling function if CUDA cannot be used in this process.
#define REQUIRE_CUDA() \
  if (cudaError_t error = stand_in::process_error()) return error

namespace stand_in {

constexpr int kMaxDevices = 64;
constexpr size_t kDeviceBytes = size_t{8} << 30;

// A number from an environment variable.
inline long setting(const char* name, long otherwise = 0) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

// runtime.cpp
cudaError_t process_error();
void fail_device_assert();
int current_device();  // this thread's, as a position in CUDA_VISIBLE_DEVICES
int current_physical_device();
void create_context();

// streams.cpp
using Task = std::function<void()>;
cudaStream_t resolve(cudaStream_t stream);  // turns a default-stream handle into a real stream
void enqueue(cudaStream_t stream, Task task);
bool is_idle(cudaStream_t stream);

// graphs.cpp
bool capture_task(cudaStream_t stream, Task& task);  // false if the stream is not being captured
bool is_captured(cudaStream_t stream);
void join_capture(cudaStream_t stream, cudaStream_t captured);
cudaError_t check_not_capturing();  // for a call that is illegal during a capture, and spoils it

}  // namespace stand_in
