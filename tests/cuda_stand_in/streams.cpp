// A stream is a thread that runs a queue of tasks in order. An event is a position in such a queue.
#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "stand_in.h"

using namespace stand_in;
using Clock = std::chrono::steady_clock;

struct CUstream_st {
  int device;
  std::deque<Task> tasks;
  long enqueued = 0, finished = 0;
  bool has_thread = false;
};

namespace {

constexpr long kLaunchQueueLength = 1024;  // a launch blocks the host while this many are queued

// The point that a stream has passed once `tasks` of its tasks have finished.
struct Position {
  cudaStream_t stream = nullptr;
  long tasks = 0;

  bool is_passed() const { return !stream || stream->finished >= tasks; }
};

// One lock guards every stream and event.
struct Streams {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<cudaStream_t> all;
  cudaStream_t defaults[kMaxDevices] = {};

  cudaStream_t create() {
    create_context();
    return all.emplace_back(new CUstream_st{current_device()});
  }
};

Streams& streams() {
  static auto* instance = new Streams;
  return *instance;
}

void run_tasks(cudaStream_t stream) {
  sigset_t every_signal;
  sigfillset(&every_signal);
  pthread_sigmask(SIG_BLOCK, &every_signal, nullptr);
  pthread_setname_np(pthread_self(), "stand-in-stream");
  std::unique_lock lock(streams().mutex);
  while (true) {
    streams().changed.wait(lock, [&] { return !stream->tasks.empty(); });
    Task task = std::move(stream->tasks.front());
    stream->tasks.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    stream->finished++;
    streams().changed.notify_all();
  }
}

Position end_of(cudaStream_t stream) {
  std::lock_guard lock(streams().mutex);
  return {stream, stream->enqueued};
}

bool has_passed(const Position& position) {
  std::lock_guard lock(streams().mutex);
  return position.is_passed();
}

void sleep_until(const Position& position) {
  std::unique_lock lock(streams().mutex);
  streams().changed.wait(lock, [&] { return position.is_passed(); });
}

std::atomic<long> synchronizations = 0;

// Real CUDA spins while the host waits. That is optional here, since tests share few cores.
cudaError_t block_host_until(const Position& position) {
  if (cudaError_t error = check_not_capturing()) return error;
  ++synchronizations;
  static bool spins = setting("STAND_IN_SPIN");
  while (spins && !has_passed(position)) std::this_thread::yield();
  sleep_until(position);
  return process_error();
}

cudaError_t query(const Position& position) {
  REQUIRE_CUDA();
  create_context();  // as any runtime call does on a thread that has not chosen a device
  if (cudaError_t error = check_not_capturing()) return error;
  return has_passed(position) ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

struct CUevent_st {
  Position position;
  bool is_in_capture = false;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};

namespace stand_in {

cudaStream_t resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  std::lock_guard lock(streams().mutex);
  cudaStream_t& found = streams().defaults[current_device()];
  return found ? found : found = streams().create();
}

void enqueue(cudaStream_t stream, Task task) {
  stream = resolve(stream);
  if (capture_task(stream, task)) return;
  std::unique_lock lock(streams().mutex);
  streams().changed.wait(lock,
                         [&] { return stream->enqueued - stream->finished < kLaunchQueueLength; });
  if (!stream->has_thread) {
    stream->has_thread = true;
    std::thread(run_tasks, stream).detach();
  }
  stream->tasks.push_back(std::move(task));
  stream->enqueued++;
  streams().changed.notify_all();
}

bool is_idle(cudaStream_t stream) { return has_passed(end_of(resolve(stream))); }

}  // namespace stand_in

// Streams

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  REQUIRE_CUDA();
  std::lock_guard lock(streams().mutex);
  *stream = streams().create();
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// For tests: how many times the host has waited for a stream or an event.
EXPORT long stand_in_synchronizations() { return synchronizations; }

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(end_of(resolve(stream))); }

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return block_host_until(end_of(resolve(stream)));
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  REQUIRE_CUDA();
  resolve(nullptr);
  std::vector<Position> ends;
  {
    std::lock_guard lock(streams().mutex);
    for (cudaStream_t stream : streams().all)
      if (stream->device == current_device()) ends.push_back({stream, stream->enqueued});
  }
  for (const Position& end : ends)
    if (cudaError_t error = block_host_until(end)) return error;
  return cudaSuccess;
}

EXPORT cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  enqueue(stream, [=] { function(data); });
  return cudaSuccess;
}

// Events. One that has never been recorded reads as complete.

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) {
  REQUIRE_CUDA();
  create_context();
  *event = new CUevent_st;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  REQUIRE_CUDA();
  stream = resolve(stream);
  auto note_time = [time = event->time] { *time = Clock::now(); };
  is_idle(stream) ? note_time() : enqueue(stream, note_time);
  event->is_in_capture = is_captured(stream);
  std::lock_guard lock(streams().mutex);
  event->position = {stream, stream->enqueued};
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event->position); }

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return block_host_until(Position(event->position));
}

EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  REQUIRE_CUDA();
  Position position = event->position;
  if (event->is_in_capture) {
    join_capture(resolve(stream), position.stream);
  } else if (!has_passed(position)) {
    enqueue(stream, [position] { sleep_until(position); });
  }
  return cudaSuccess;
}
