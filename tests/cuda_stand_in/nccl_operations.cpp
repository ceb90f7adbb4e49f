// NCCL's collectives and transfers. The host blocks only to connect; the rest runs on the stream.
#include <cstring>
#include <memory>
#include <set>
#include <utility>

#include "nccl_comm.h"
#include "reductions.h"

using namespace stand_in;
using std::string;
using std::to_string;
using Inputs = std::vector<string>;  // each rank's, in the communicator's order

namespace {

// A send of up to this size ends without its receiver, while the connection has a free slot.
constexpr size_t kSmallSendBytes = 16384;  // NCCL_P2P_LL_THRESHOLD
constexpr long kSlots = 8;                 // NCCL_STEPS

// The operations between ncclGroupStart and ncclGroupEnd progress together. So each phase runs for
// all of them before the next phase runs for any. A phase that an operation lacks is empty.
struct Operation {
  ncclComm_t comm;
  cudaStream_t stream;
  Task offer_connection, accept_connection;  // on the host
  Task send, receive, confirm;               // on the stream
};

thread_local int group_depth;
thread_local std::vector<Operation>* group;

void run_phase(const std::vector<Operation>& operations, Task Operation::*phase) {
  for (const Operation& operation : operations)
    if (operation.*phase) (operation.*phase)();
}

void launch(const std::vector<Operation>& operations) {
  run_phase(operations, &Operation::offer_connection);
  run_phase(operations, &Operation::accept_connection);
  std::map<cudaStream_t, std::vector<Operation>> by_stream;
  for (const Operation& operation : operations) by_stream[operation.stream].push_back(operation);
  for (auto& [stream, batch] : by_stream) {
    int count = is_captured(stream) ? 0 : 1;
    for (const Operation& operation : batch) operation.comm->unfinished += count;
    enqueue(stream, [batch = batch, count] {
      run_phase(batch, &Operation::send);
      run_phase(batch, &Operation::receive);
      run_phase(batch, &Operation::confirm);
      for (const Operation& operation : batch) operation.comm->unfinished -= count;
    });
  }
}

ncclResult_t submit(const Operation& operation) {
  ncclGroupStart();
  group->push_back(operation);
  return ncclGroupEnd();
}

// Names a message. Each replay of a captured operation gets a new name.
struct Topic {
  string name;
  std::shared_ptr<long> runs = std::make_shared<long>(0);

  string next() const { return name + "run" + to_string(++*runs); }
  string current() const { return name + "run" + to_string(*runs); }
};

// Every rank gets every rank's input, and computes its own output from them.
ncclResult_t collective(const string& name, const void* input, size_t bytes, ncclComm_t comm,
                        cudaStream_t stream, std::function<void(const Inputs&)> compute) {
  Topic topic{to_string(comm->collectives++) + name + "of" + to_string(bytes)};
  Operation operation{comm, resolve(stream)};
  if (!std::exchange(comm->is_connected, true))
    operation.accept_connection = [=] { comm->exchange("connect"); };
  operation.send = [=] {
    string data = input ? string(static_cast<const char*>(input), bytes) : "";
    string message = topic.next();
    for (int peer = 0; peer < comm->size; peer++) comm->post(message, peer, data);
  };
  operation.receive = [=] {
    Inputs inputs;
    for (int peer = 0; peer < comm->size; peer++) {
      auto data = comm->take(topic.current(), peer);
      if (!data) return;
      inputs.push_back(std::move(*data));
    }
    compute(inputs);
  };
  return submit(operation);
}

// Concatenates `bytes` of each input, from `offset` on.
void concatenate(void* output, const Inputs& inputs, size_t offset, size_t bytes) {
  for (size_t rank = 0; rank < inputs.size(); rank++)
    memcpy(static_cast<char*>(output) + rank * bytes, inputs[rank].data() + offset, bytes);
}

// The first transfer in each direction between two ranks blocks both hosts until they connect.
Operation transfer(ncclComm_t comm, cudaStream_t stream, int peer, long number, const string& own,
                   const string& theirs) {
  Operation operation{comm, resolve(stream)};
  if (number == 0) {
    operation.offer_connection = [=] { comm->post(own, peer); };
    operation.accept_connection = [=] { comm->take(theirs, peer); };
  }
  return operation;
}

string transfer_name(long number) { return "transfer" + to_string(number); }

}  // namespace

EXPORT ncclResult_t ncclGroupStart() {
  if (group_depth++ == 0) group = new std::vector<Operation>;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth == 0) launch(*std::unique_ptr<std::vector<Operation>>(group));
  return ncclSuccess;
}

EXPORT ncclResult_t ncclAllReduce(const void* input, void* output, size_t count,
                                  ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                  cudaStream_t stream) {
  return collective("allreduce", input, count * size_of(type), comm, stream,
                    [=](const Inputs& inputs) { reduce(output, inputs, 0, count, type, op); });
}

EXPORT ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce" + to_string(root), input, count * size_of(type), comm, stream,
                    [=](const Inputs& inputs) {
                      if (comm->rank == root) reduce(output, inputs, 0, count, type, op);
                    });
}

EXPORT ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count,
                                      ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                      cudaStream_t stream) {
  return collective(
      "reducescatter", input, count * size_of(type) * comm->size, comm, stream,
      [=](const Inputs& inputs) { reduce(output, inputs, count * comm->rank, count, type, op); });
}

EXPORT ncclResult_t ncclBroadcast(const void* input, void* output, size_t count,
                                  ncclDataType_t type, int root, ncclComm_t comm,
                                  cudaStream_t stream) {
  size_t bytes = count * size_of(type);
  return collective("broadcast" + to_string(root), comm->rank == root ? input : nullptr, bytes,
                    comm, stream,
                    [=](const Inputs& inputs) { memcpy(output, inputs[root].data(), bytes); });
}

EXPORT ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

EXPORT ncclResult_t ncclAllGather(const void* input, void* output, size_t count,
                                  ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * size_of(type);
  return collective("allgather", input, bytes, comm, stream,
                    [=](const Inputs& inputs) { concatenate(output, inputs, 0, bytes); });
}

EXPORT ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * size_of(type);
  return collective("gather" + to_string(root), input, bytes, comm, stream,
                    [=](const Inputs& inputs) {
                      if (comm->rank == root) concatenate(output, inputs, 0, bytes);
                    });
}

EXPORT ncclResult_t ncclScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                                int root, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * size_of(type);
  return collective("scatter" + to_string(root), comm->rank == root ? input : nullptr,
                    bytes * comm->size, comm, stream, [=](const Inputs& inputs) {
                      memcpy(output, inputs[root].data() + bytes * comm->rank, bytes);
                    });
}

EXPORT ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * size_of(type);
  return collective(
      "alltoall", input, bytes * comm->size, comm, stream,
      [=](const Inputs& inputs) { concatenate(output, inputs, bytes * comm->rank, bytes); });
}

EXPORT ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                             ncclComm_t comm, cudaStream_t stream) {
  long number = comm->sends[peer]++;
  size_t bytes = count * size_of(type);
  Topic topic{transfer_name(number)};
  Operation operation = transfer(comm, stream, peer, number, "sender", "receiver");
  operation.send = [=] {
    comm->post(topic.next(), peer, string(static_cast<const char*>(input), bytes));
  };
  operation.confirm = [=] {
    string awaited =
        bytes > kSmallSendBytes ? topic.current() : Topic{transfer_name(number - kSlots)}.next();
    comm->wait_until(peer, [&] { return comm->is_taken(awaited, peer); });
  };
  return submit(operation);
}

EXPORT ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer,
                             ncclComm_t comm, cudaStream_t stream) {
  long number = comm->receives[peer]++;
  size_t bytes = count * size_of(type);
  Topic topic{transfer_name(number)};
  Operation operation = transfer(comm, stream, peer, number, "receiver", "sender");
  operation.receive = [=] {
    if (auto data = comm->take(topic.next(), peer))
      memcpy(output, data->data(), std::min(bytes, data->size()));
  };
  return submit(operation);
}
