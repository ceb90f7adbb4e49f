// Making and ending NCCL communicators. Each of these calls blocks the host until its peers come.
#include "nccl_comm.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <thread>
#include <utility>

using namespace stand_in;
using std::string;
using std::to_string;

namespace {

const char* last_error = "";

string path_of(const ncclComm& comm, const string& topic, int from, int to) {
  static const string* folder = [] {
    const char* chosen = getenv("STAND_IN_FOLDER");
    auto* path = new string(chosen ? chosen : "/dev/shm/cuda-stand-in-" + to_string(getuid()));
    std::error_code ignored;
    std::filesystem::create_directories(*path, ignored);
    return path;
  }();
  return *folder + "/" + comm.id + "." + topic + "." + to_string(from) + "." + to_string(to);
}

bool exists(const string& path) { return access(path.c_str(), F_OK) == 0; }
bool is_alive(pid_t pid) { return exists("/proc/" + to_string(pid) + "/exe"); }

// NCCL refuses two ranks that have both the same host and the same GPU.
ncclResult_t meet(ncclComm& comm, int gpu) {
  const char* host = getenv("NCCL_HOSTID");
  auto all = comm.exchange("init", to_string(getpid()) + " " + to_string(gpu) + (host ? host : ""));
  if (!all) return ncclInternalError;
  std::vector<pid_t> pids;
  std::set<string> places;
  for (const string& greeting : *all) {
    pids.push_back(std::stoi(greeting));
    places.insert(greeting.substr(greeting.find(' ')));
  }
  comm.pids = pids;
  bool may_share = NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 0) &&
                   setting("NCCL_MULTI_RANK_GPU_ENABLE");
  if (places.size() == all->size() || may_share) return ncclSuccess;
  last_error = "Duplicate GPU detected";
  return ncclInvalidUsage;
}

}  // namespace

void ncclComm::post(const string& topic, int to, const string& data) {
  string path = path_of(*this, topic, rank, to), draft = path + "~";
  std::ofstream(draft, std::ios::binary) << data;
  rename(draft.c_str(), path.c_str());
}

bool ncclComm::is_taken(const string& topic, int to) {
  return !exists(path_of(*this, topic, rank, to));
}

// Over NVLink or shared memory, nothing tells a rank that its peer has died. A socket does.
bool ncclComm::wait_until(int peer, const std::function<bool()>& condition) {
  static bool uses_sockets = setting("STAND_IN_NETWORK", getenv("NCCL_HOSTID") != nullptr);
  for (int microseconds = 50; !condition(); microseconds = std::min(2 * microseconds, 5000)) {
    if (is_aborted) return false;
    if (uses_sockets && !pids.empty() && !is_alive(pids[peer]) && !condition()) {
      last_error = "socketProgress: Connection closed by remote peer";
      state = ncclRemoteError;
    }
    usleep(microseconds);
  }
  return true;
}

std::optional<string> ncclComm::take(const string& topic, int from) {
  string path = path_of(*this, topic, from, rank);
  if (!wait_until(from, [&] { return exists(path); })) return std::nullopt;
  std::ostringstream data;
  data << std::ifstream(path, std::ios::binary).rdbuf();
  unlink(path.c_str());
  return data.str();
}

std::optional<std::vector<string>> ncclComm::exchange(const string& topic, const string& data) {
  for (int peer = 0; peer < size; peer++) post(topic, peer, data);
  std::vector<string> all;
  for (int peer = 0; peer < size; peer++) {
    auto theirs = take(topic, peer);
    if (!theirs) return std::nullopt;
    all.push_back(std::move(*theirs));
  }
  return all;
}

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  long now = std::chrono::steady_clock::now().time_since_epoch().count();
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%ld", getpid(), now);
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                           ncclConfig_t* config) {
  create_context();
  ncclComm_t comm = *made = new ncclComm{id.internal, rank, size};
  int gpu = current_physical_device();
  if (!config || config->blocking != 0) return meet(*comm, gpu);
  comm->state = ncclInProgress;
  std::thread([=] { comm->state = meet(*comm, gpu); }).detach();
  return ncclInProgress;
}

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

// Every rank of the parent takes part, also one that will be in no new communicator.
EXPORT ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made,
                                  ncclConfig_t*) {
  *made = nullptr;
  string topic = "split" + to_string(parent->splits++);
  auto all = parent->exchange(topic, to_string(color) + " " + to_string(key));
  if (!all) return ncclInternalError;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int size = 0, rank = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    int their_color, their_key;
    std::istringstream((*all)[peer]) >> their_color >> their_key;
    if (their_color != color) continue;
    size++;
    rank += std::pair(their_key, peer) < std::pair(key, parent->rank);
  }
  *made = new ncclComm{parent->id + topic + "color" + to_string(color), rank, size};
  return meet(**made, current_physical_device());
}

// Waits for this rank's operations, and then until each peer has called it too or has died.
EXPORT ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->wait_until(comm->rank, [&] { return comm->unfinished == 0; });
  if (std::exchange(comm->is_finalized, true)) return ncclSuccess;
  for (int peer = 0; peer < comm->size; peer++) comm->post("finalize", peer);
  for (int peer = 0; peer < int(comm->pids.size()); peer++) {
    string path = path_of(*comm, "finalize", peer, comm->rank);
    comm->wait_until(peer, [&] { return exists(path) || !is_alive(comm->pids[peer]); });
    unlink(path.c_str());
  }
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }

EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->is_aborted = true;  // torch aborts a communicator twice, the second time as null
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->state;
  return ncclSuccess;
}

EXPORT const char* ncclGetLastError(ncclComm_t) { return last_error; }

EXPORT ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
