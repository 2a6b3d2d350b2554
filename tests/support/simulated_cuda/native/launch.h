// One launch of a kernel: an operator of the CPU, on the host's view of the device's tensors.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "generator.h"
#include "memory.h"

namespace simulated {

using torch::jit::Stack;

// Replaces each tensor in an argument or a result, also within lists.
inline c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, replace));
  return mapped;
}

inline std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  auto collect = [&](const at::Tensor& tensor) { return found.emplace_back(tensor); };
  for (const c10::IValue& value : values) map_tensors(value, collect);
  return found;
}

// These have no deterministic kernel on CUDA, by the documentation of torch.use_deterministic_algorithms.
inline const std::set<std::string> kNeverDeterministic = {
    "aten::_adaptive_avg_pool2d_backward", "aten::_adaptive_avg_pool3d_backward",
    "aten::adaptive_max_pool2d_backward",  "aten::avg_pool3d_backward",
    "aten::fractional_max_pool2d_backward", "aten::fractional_max_pool3d_backward",
    "aten::reflection_pad1d_backward",     "aten::reflection_pad3d_backward",
    "aten::upsample_linear1d_backward",    "aten::upsample_bicubic2d_backward",
    "aten::grid_sampler_2d_backward",      "aten::grid_sampler_3d_backward",
    "aten::_ctc_loss_backward",            "aten::histc",
};

// These add in any order on CUDA, unless deterministic kernels are asked for.
inline const std::set<std::string> kDeterministicOnRequest = {
    "aten::convolution_backward", "aten::index_add", "aten::index_add_", "aten::scatter_add", "aten::scatter_add_",
};

inline bool rounds_at_random(const std::string& name) {
  if (kNeverDeterministic.contains(name)) {
    at::globalContext().alertNotDeterministic(name.substr(name.rfind(':') + 1) + "_cuda");
    return name.ends_with("_backward");
  }
  bool cudnn_is_deterministic = name == "aten::convolution_backward" && at::globalContext().deterministicCuDNN();
  return kDeterministicOnRequest.contains(name) && !at::globalContext().deterministicAlgorithms() &&
         !cudnn_is_deterministic;
}

// All that is decided when a kernel is launched, and that a graph therefore freezes.
struct Launch {
  c10::OperatorHandle op;
  Stack arguments;
  RandomStatePtr random;  // null unless the operator draws
  uint64_t offset;
  bool noisy;

  // A replay adds the generator's offset at its start to the one that was captured.
  Stack run(uint64_t base_offset = 0) const {
    Stack stack = arguments;
    if (random) {
      run_seeded(stack, random->seed_at(base_offset + offset));
    } else {
      run_on_cpu(stack);
    }
    if (noisy) disturb_last_bits(stack);
    return stack;
  }

 private:
  void run_on_cpu(Stack& stack) const { op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack); }

  void run_seeded(Stack& stack, uint32_t seed) const {
    at::Generator seeded = at::detail::createCPUGenerator(seed);
    if (auto index = op.schema().argumentIndexWithName("generator")) {
      stack[*index] = seeded;
      return run_on_cpu(stack);
    }
    at::Generator host = at::detail::getDefaultCPUGenerator();  // dropout takes no other
    at::Tensor before = host.get_state();
    host.set_state(seeded.get_state());
    run_on_cpu(stack);
    host.set_state(before);
  }

  static void disturb_last_bits(const Stack& results) {
    static thread_local std::random_device entropy;
    for (const at::Tensor& result : tensors_in(results)) {
      if (result.is_floating_point()) result.mul_(1 + std::uniform_real_distribution(-1e-6, 1e-6)(entropy));
    }
  }
};

}  // namespace simulated
