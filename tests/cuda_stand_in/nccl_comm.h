// An NCCL communicator, and the messages through which its ranks meet.
#pragma once

#include <nccl.h>
#include <sys/types.h>

#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "stand_in.h"

// A message is a file in STAND_IN_FOLDER, which its reader removes. Its name holds the
// communicator, a topic, the sender and the receiver. Calls that do not match have different
// topics, and so wait for ever.
struct ncclComm {
  std::string id;
  int rank, size;
  std::vector<pid_t> pids;  // by rank, once the ranks have met
  bool is_connected = false, is_finalized = false;
  long collectives = 0, splits = 0;
  std::map<int, long> sends, receives;  // by peer
  std::atomic<int> unfinished{0};
  std::atomic<bool> is_aborted{false};
  std::atomic<ncclResult_t> state{ncclSuccess};

  void post(const std::string& topic, int to, const std::string& data = "");
  bool is_taken(const std::string& topic, int to);

  // These three block. They give nothing if the communicator is aborted meanwhile.
  bool wait_until(int peer, const std::function<bool()>& condition);
  std::optional<std::string> take(const std::string& topic, int from);
  std::optional<std::vector<std::string>> exchange(const std::string& topic,
                                                   const std::string& data = "");
};
