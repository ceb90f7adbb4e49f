// Graph capture. A graph is a list of tasks, which a launch runs in the order of their capture.
// A process makes one capture at a time.
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "stand_in.h"

using namespace stand_in;

struct CUgraph_st {
  std::vector<Task> tasks;
};

namespace {

struct Capture {
  std::mutex mutex;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;  // null between captures
  std::set<cudaStream_t> streams;
  std::thread::id thread;
  cudaStreamCaptureMode mode;
  bool is_spoilt = false;
};

Capture& capture() {
  static auto* instance = new Capture;
  return *instance;
}

thread_local cudaStreamCaptureMode mode_of_thread = cudaStreamCaptureModeGlobal;

}  // namespace

namespace stand_in {

bool is_captured(cudaStream_t stream) {
  std::lock_guard lock(capture().mutex);
  return capture().streams.count(stream);
}

bool capture_task(cudaStream_t stream, Task& task) {
  std::lock_guard lock(capture().mutex);
  if (!capture().streams.count(stream)) return false;
  capture().graph->tasks.push_back(std::move(task));
  return true;
}

void join_capture(cudaStream_t stream, cudaStream_t captured) {
  std::lock_guard lock(capture().mutex);
  if (capture().streams.count(captured)) capture().streams.insert(stream);
}

// In the default, global mode, a query or a wait on any thread spoils a capture.
cudaError_t check_not_capturing() {
  std::lock_guard lock(capture().mutex);
  bool is_own = capture().thread == std::this_thread::get_id();
  bool is_illegal = is_own ? capture().mode != cudaStreamCaptureModeRelaxed &&
                                 mode_of_thread != cudaStreamCaptureModeRelaxed
                           : capture().mode == cudaStreamCaptureModeGlobal &&
                                 mode_of_thread == cudaStreamCaptureModeGlobal;
  if (!capture().graph || !is_illegal) return cudaSuccess;
  capture().is_spoilt = true;
  return cudaErrorStreamCaptureUnsupported;
}

}  // namespace stand_in

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mode_of_thread);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  stream = resolve(stream);
  std::lock_guard lock(capture().mutex);
  capture().id++;
  capture().graph = new CUgraph_st;
  capture().streams = {stream};
  capture().thread = std::this_thread::get_id();
  capture().mode = mode;
  capture().is_spoilt = false;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  std::lock_guard lock(capture().mutex);
  *graph = std::exchange(capture().graph, nullptr);
  capture().streams.clear();
  return capture().is_spoilt ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_captured(resolve(stream)) ? cudaStreamCaptureStatusActive
                                         : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* graph,
                                            const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                            const cudaGraphEdgeData**,
#endif
                                            size_t*) {
  if (id) *id = capture().id;
  if (graph) *graph = capture().graph;
  return cudaStreamIsCapturing(stream, status);
}

EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->tasks.size();
  return cudaSuccess;
}

// Graphs are never freed, so an executable graph can be the graph itself.
EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                                 unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  enqueue(stream, [graph = reinterpret_cast<cudaGraph_t>(executable)] {
    for (const Task& task : graph->tasks) task();
  });
  return cudaSuccess;
}
