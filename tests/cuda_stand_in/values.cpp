// Gives CUDA tensors real values.
//
// Each CUDA operator first runs as usual, which allocates its results and launches kernels that do
// nothing. Then the CPU's version of the operator is queued on the same stream, over the same
// memory. So values appear in stream order, as they do on a GPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAStream.h>

#include <set>

#include "fused_operators.h"
#include "stand_in.h"

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;
using c10::Stack;

// These change no values, or do their work through the runtime's own copies.
const std::set<std::string> kLeftAlone = {
    "aten::_fused_sdp_choice", "aten::_local_scalar_dense", "aten::is_pinned", "aten::is_set_to",
    "aten::record_stream",     "aten::resize_",             "aten::set_",
};

// True inside an operator that is being handled, whose inner operators need no values of their own.
thread_local bool is_nested;

struct NestedScope {
  NestedScope() { is_nested = true; }
  ~NestedScope() { is_nested = false; }
};

// A CPU tensor over a CUDA tensor's memory. It does not keep that memory alive, as a kernel's
// argument would not. A CPU argument is copied, as a launch copies a kernel's arguments.
Tensor on_cpu(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  c10::impl::ExcludeDispatchKeyGuard no_modes(
      DispatchKeySet(DispatchKeySet::FULL) -
      DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::Python) -
      DispatchKeySet(DispatchKey::CPU));
  auto* impl = tensor.unsafeGetTensorImpl();
  if (impl->is_wrapped_number()) return Tensor(impl->shallow_copy_and_detach(0, true));
  if (!tensor.is_cuda()) return tensor.clone();
  void* data = tensor.numel() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
  return at::from_blob(data, tensor.sizes(), tensor.strides(), [](void*) {},
                       at::TensorOptions().dtype(tensor.dtype()), at::Device(at::kCPU));
}

IValue on_cpu(const IValue& value) {
  if (value.isTensor()) return on_cpu(value.toTensor());
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(on_cpu(item));
  return list;
}

void copy_result(const IValue& to, const IValue& from) {
  if (to.isTensorList()) {
    for (size_t index = 0; index < to.toListRef().size(); index++)
      copy_result(to.toListRef()[index], from.toListRef()[index]);
  } else if (to.isTensor() && to.toTensor().defined() && from.toTensor().defined()) {
    const Tensor &target = to.toTensor(), &source = from.toTensor();
    if (target.numel() && target.const_data_ptr() != source.const_data_ptr())
      target.copy_(source.reshape(target.sizes()));
  }
}

c10::Device device_of(const Stack& arguments) {
  for (const IValue& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().is_cuda()) return argument.toTensor().device();
    if (argument.isTensorList() && !argument.toListRef().empty())
      return device_of(argument.toListRef().vec());
  }
  return {c10::kCUDA, c10::cuda::current_device()};
}

// Random numbers follow the CUDA generator's seed and offset, and leave the CPU's generator alone.
at::Generator cpu_generator_like(const IValue& given, c10::Device device) {
  at::Generator cuda =
      given.isGenerator() ? given.toGenerator() : at::globalContext().defaultGenerator(device);
  bool is_capturing = stand_in::is_captured(c10::cuda::getCurrentCUDAStream(device.index()));
  uint64_t offset = is_capturing ? 0 : cuda.get_offset();
  return at::detail::createCPUGenerator(cuda.current_seed() * 0x9e3779b1 + offset);
}

Stack arguments_on_cpu(const OperatorHandle& op, const Stack& given) {
  Stack arguments;
  for (const IValue& argument : given) {
    bool is_generator = op.schema().arguments()[arguments.size()].name() == "generator";
    arguments.push_back(is_generator ? IValue(cpu_generator_like(argument, device_of(given)))
                                     : on_cpu(argument));
  }
  return arguments;
}

// An index that is out of range fails a device-side assert, as it does in a real kernel.
void run_on_cpu(const OperatorHandle& op, Stack stack, const Stack& results) {
  c10::InferenceMode no_autograd;
  try {
    op.callBoxed(stack);
    for (size_t index = 0; index < results.size(); index++)
      copy_result(results[index], stack[index]);
  } catch (const std::exception& error) {
    std::string text = error.what();
    if (text.find("out of bounds") != text.npos || text.find("out of range") != text.npos)
      return stand_in::fail_device_assert();
    fprintf(stderr, "stand-in: no values for %s: %.200s\n", op.schema().name().c_str(),
            text.c_str());
  }
}

// Such an operator reads values to learn the shape of its result, and so waits for the stream.
bool needs_values_now(const OperatorHandle& op, const Stack& given) {
  if (op.schema().name() != "aten::index")
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  for (const IValue& index : given[1].toListRef())
    if (index.isTensor() && index.toTensor().defined() && index.toTensor().dtype() == at::kBool)
      return true;
  return false;
}

void run_now(const OperatorHandle& op, const Stack& given, Stack* stack) {
  c10::Device device = device_of(given);
  c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
  Stack results = arguments_on_cpu(op, given);
  op.callBoxed(results);
  stack->resize(stack->size() - given.size());
  for (const IValue& result : results)
    stack->push_back(result.isTensor() ? IValue(result.toTensor().to(device)) : result);
}

void handle(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  auto below = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (is_nested || below.highestPriorityTypeId() != DispatchKey::CUDA)
    return op.redispatchBoxed(below, stack);
  const std::string& name = op.schema().name();
  Stack given(stack->end() - op.schema().arguments().size(), stack->end());
  if (name == "aten::copy_" && !(given[0].toTensor().is_cuda() && given[1].toTensor().is_cuda()))
    return op.redispatchBoxed(below, stack);  // a copy to or from the host, which memory.cpp does
  if (auto fused = stand_in::kFusedOperators.find(name); fused != stand_in::kFusedOperators.end()) {
    stack->resize(stack->size() - given.size());
    for (const IValue& result : fused->second(given)) stack->push_back(result);
    return;
  }

  NestedScope nested;
  if (needs_values_now(op, given)) return run_now(op, given, stack);
  op.redispatchBoxed(below, stack);
  Stack results;
  for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); result++)
    results.push_back(on_cpu(*result));
  stand_in::enqueue(c10::cuda::getCurrentCUDAStream(device_of(given).index()),
                    [op, arguments = arguments_on_cpu(op, given), results] {
                      run_on_cpu(op, arguments, results);
                    });
}

bool computes_on_cuda(const OperatorHandle& op) {
  const std::string& name = op.schema().name();
  const auto& returns = op.schema().returns();
  bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return name.rfind("aten::", 0) == 0 && !kLeftAlone.count(name) && !is_view &&
         !op.hasKernelForDispatchKey(DispatchKey::BackendSelect) &&
         (op.hasKernelForDispatchKey(DispatchKey::CUDA) || name == "aten::copy_");
}

// BackendSelect is the last dispatch key before the device's own, and every call passes it.
const bool is_registered = [] {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (op && op->hasSchema() && computes_on_cuda(*op)) {
      new c10::RegistrationHandleRAII(dispatcher.registerImpl(
          name, DispatchKey::BackendSelect, c10::KernelFunction::makeFromBoxedFunction<&handle>(),
          std::nullopt, nullptr, "the CUDA stand-in"));
    }
  }
  // These have no version for the CPU, nor one in fused_operators.h, so torch must not choose them.
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseCuDNN(false);
  at::globalContext().setUserEnabledCuDNN(false);
  return true;
}();

}  // namespace
