// The device's kernels: each checks CUDA's rules, and then launches the CPU's kernel on the same memory.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "streams.h"

namespace simulated {

// A tensor with the shape of `like`, on memory of either side.
inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor& like) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// One call of an operator on the device.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments)
      : op_(op), name_(op.schema().name()), arguments_(std::move(arguments)), device_(find_device()),
        stream_(current_streams[device_]), graph_(Graph::capturing_on(stream_)) {}

  Stack run() {
    check_devices();
    if (waits()) wait_for_stream(stream_);
    RandomStatePtr random = random_state();
    Launch launch{op_, arguments_on_host(), random, random ? random->advance() : 0, rounds_at_random(name_)};
    if (is_copy_with_host() && is_non_blocking() && defer_copy(launch.arguments)) return {arguments_[0]};

    bool is_recorded = graph_ && !name_.starts_with("aten::empty");
    if (is_recorded) graph_->back_up(blocks());
    Stack results = launch.run();
    if (is_recorded) graph_->record(launch, blocks(), tensors_in(results));

    for (Operand& operand : operands_) follow_resize(operand);
    for (c10::IValue& result : results) {
      result = map_tensors(result, [&](const at::Tensor& tensor) { return result_on_device(tensor); });
    }
    return results;
  }

 private:
  struct Operand {
    at::Tensor on_device, on_host;
    BlockPtr block;
  };

  bool is_copy() const { return name_ == "aten::copy_"; }
  bool is_non_blocking() const { return arguments_[2].toBool(); }
  bool is_indexing() const { return name_ == "aten::index" || name_ == "aten::_index_put_impl_"; }

  bool is_copy_with_host() const {
    return is_copy() && (arguments_[0].toTensor().is_cpu() || arguments_[1].toTensor().is_cpu());
  }

  c10::DeviceIndex find_device() const {
    for (const c10::IValue& argument : arguments_) {
      if (argument.isDevice() && argument.toDevice().is_cuda()) return or_current(argument.toDevice().index());
    }
    for (const at::Tensor& tensor : tensors_in(arguments_)) {
      if (tensor.is_cuda()) return tensor.device().index();
    }
    return current_device;
  }

  // From the host, a kernel takes only single numbers to read, and indices.
  void check_devices() const {
    c10::Device device(c10::kCUDA, device_);
    TORCH_CHECK(device_ < device_count(), "CUDA error: invalid device ordinal");
    for (size_t index = 0; index < arguments_.size() && !is_copy(); index++) {
      bool is_list = arguments_[index].isList(), is_output = is_written(op_.schema().arguments()[index]);
      for (const at::Tensor& tensor : tensors_in(arguments_[index])) {
        bool may_be_on_host = is_list ? is_indexing() : tensor.dim() == 0 && !is_output;
        TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host),
                    "Expected all tensors to be on the same device, but found ", device, " and ", tensor.device(),
                    " in ", name_);
      }
    }
  }

  // Whether the host must wait for the device, to read a value or a size, or to make a blocking copy.
  bool waits() const {
    if (is_copy()) return is_copy_with_host() && !is_non_blocking();
    if (is_indexing()) return indexing_waits();
    if (name_ == "aten::repeat_interleave") return arguments_.back().isNone();  // no output_size was given
    return op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape);
  }

  bool indexing_waits() const {
    std::vector<at::Tensor> indices = tensors_in(arguments_[1]);
    bool is_masked_fill = name_ != "aten::index" && indices.size() == 1 && arguments_[2].toTensor().is_cpu();
    return std::ranges::any_of(indices, [&](const at::Tensor& index) {
      return index.is_cpu() ? index.dim() > 0 : index.scalar_type() == at::kBool && !is_masked_fill;
    });
  }

  // For a non-blocking copy between host and device. Gives whether it was left for the next wait.
  bool defer_copy(const Stack& on_host) const {
    bool to_host = arguments_[0].toTensor().is_cpu();
    bool is_pinned = pinned.contains(arguments_[to_host ? 0 : 1].toTensor().storage().data());
    TORCH_CHECK(is_pinned || !graph_,
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned.");
    if (!to_host || !is_pinned || graph_) return false;
    queue.copy_later(on_host[0].toTensor(), on_host[1].toTensor());
    return true;
  }

  RandomStatePtr random_state() const {
    if (!op_.hasTag(at::Tag::nondeterministic_seeded)) return nullptr;
    auto given = std::ranges::find_if(arguments_, &c10::IValue::isGenerator);
    RandomStatePtr state = state_of(given == arguments_.end() ? default_generator(device_) : given->toGenerator());
    TORCH_CHECK(state->capturing || !graph_, "Attempt to increase offset for a CUDA generator not in capture mode.");
    TORCH_CHECK(!state->capturing || graph_, "Offset increment outside graph capture encountered unexpectedly.");
    return state;
  }

  Stack arguments_on_host() {
    Stack on_host;
    for (const c10::IValue& argument : arguments_) {
      on_host.push_back(argument.isDevice()
                            ? c10::Device(c10::kCPU)
                            : map_tensors(argument, [&](const at::Tensor& tensor) { return operand_on_host(tensor); }));
    }
    return on_host;
  }

  at::Tensor operand_on_host(const at::Tensor& tensor) {
    if (tensor.is_cuda()) {
      const BlockPtr& block = block_of(tensor.storage());
      return operands_.emplace_back(Operand{tensor, tensor_on(block->host, tensor), block}).on_host;
    }
    // A number from the host is one of the kernel's parameters, so a graph freezes it.
    bool is_frozen = graph_ && !is_copy() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return is_frozen ? tensor.clone() : tensor;
  }

  std::vector<BlockPtr> blocks() const {
    std::vector<BlockPtr> blocks;
    for (const Operand& operand : operands_) blocks.push_back(operand.block);
    return blocks;
  }

  c10::DataPtr allocated(const c10::Storage& host) const {
    c10::DataPtr memory = as_device_memory(host, device_);
    if (graph_) graph_->add_to_pool(*static_cast<BlockPtr*>(memory.get_context()));
    return memory;
  }

  // A kernel may resize the tensor that it was given for its output.
  void follow_resize(const Operand& operand) const {
    const auto& [on_device, on_host, block] = operand;
    if (on_device.storage().data() != on_host.storage().data()) {
      on_device.storage().set_data_ptr_noswap(allocated(on_host.storage()));
      on_device.storage().set_nbytes(on_host.storage().nbytes());
    }
    if (on_device.sizes() != on_host.sizes() || on_device.strides() != on_host.strides()) {
      on_device.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides(),
                                                             on_host.storage_offset());
    }
  }

  at::Tensor result_on_device(const at::Tensor& result) const {
    if (is_copy()) return arguments_[0].toTensor();
    for (const Operand& operand : operands_) {
      if (result.is_same(operand.on_host)) return operand.on_device;
    }
    for (const Operand& operand : operands_) {
      if (result.is_alias_of(operand.on_host)) return tensor_on(operand.on_device.storage(), result);
    }
    const c10::Storage& host = result.storage();
    c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), allocated(host), &device_allocator,
                         /*resizable=*/true);
    return tensor_on(storage, result);
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  Stack arguments_;
  c10::DeviceIndex device_;
  c10::StreamId stream_;
  Graph* graph_;
  std::vector<Operand> operands_;
};

inline void computing_kernel(const c10::OperatorHandle& op, Stack* stack) {
  enter_driver();
  bool launches = op.schema().name() != "aten::copy_" && !op.schema().name().starts_with("aten::empty");
  if (launches && last_error) TORCH_CHECK(false, "CUDA error: ", std::exchange(last_error, nullptr));
  Unobserved unobserved;
  Call call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  for (c10::IValue& result : call.run()) stack->push_back(std::move(result));
}

// Views, `set_` and `resize_` launch nothing, and the CPU's code for them serves any device.
inline void reshaping_kernel(const c10::OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard guard(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

inline void record_stream_kernel(const c10::OperatorHandle&, Stack* stack) {
  block_of(torch::jit::pop(*stack, 2)[0].toTensor().storage())->used_by_other_stream = true;
}

inline std::optional<torch::CppFunction> kernel_for(const c10::OperatorHandle& op) {
  // These have one kernel for all devices, which then branches into code that the CPU build lacks.
  static const std::set<std::string> branching = {
      "aten::copy_", "aten::convolution", "aten::convolution_backward", "aten::native_group_norm"};
  using torch::CppFunction;
  const auto& [name, overload] = op.operator_name();
  if (name == "aten::record_stream") return CppFunction::makeFromBoxedFunction<&record_stream_kernel>();
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !(branching.contains(name) && overload.empty())) return {};

  const auto& arguments = op.schema().arguments();
  bool is_view = !arguments.empty() && arguments[0].alias_info() && !is_written(arguments[0]);
  if (is_view || name == "aten::set_" || name == "aten::resize_") {
    return CppFunction::makeFromBoxedFunction<&reshaping_kernel>();
  }
  return CppFunction::makeFromBoxedFunction<&computing_kernel>();
}

// Collectives get such kernels too, and so go over gloo.
inline void register_kernels() {
  struct Silent : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  c10::WarningUtils::WarningHandlerGuard no_word_of_overriding(&silent);

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (std::string space : {"aten", "c10d"}) {
    auto* library = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      auto op = dispatcher.findSchema(name);
      if (!op || name.getNamespace() != space) continue;
      if (auto kernel = kernel_for(*op)) library->impl(c10::toString(name).c_str(), std::move(*kernel));
    }
  }
}

}  // namespace simulated
