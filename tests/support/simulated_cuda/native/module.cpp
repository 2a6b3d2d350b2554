// Registers the simulated device with torch, and gives Python what `torch.cuda` needs of it.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Resize.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Generator.h>

#include "kernels.h"

namespace py = pybind11;
using namespace simulated;

namespace at {

// torch looks these hooks up by their class's name, once. So this library must be loaded before torch asks.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return process_with_context != 0; }

  DeviceIndex deviceCount() const override { return simulated::device_count(); }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  DeviceIndex current_device() const override { return getCurrentDevice(); }
  Device getDeviceFromPtr(void*) const override { return {kCUDA, getCurrentDevice()}; }

  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* pointer) const override { return pinned.contains(pointer); }

  const Generator& getDefaultGenerator(DeviceIndex device) const override { return default_generator(device); }
  Generator getNewGenerator(DeviceIndex device) const override { return new_generator(device); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, simulated::DeviceGuard);

PYBIND11_MODULE(simulated_cuda_native, module) {
  module.def("register_kernels", [] {
    c10::SetAllocator(c10::kCUDA, &device_allocator);
    register_kernels();
  });

  module.def("device_count", &simulated::device_count);
  module.def("current_device", [] { return int{current_device}; });
  module.def("set_device", [](c10::DeviceIndex device) { simulated::DeviceGuard().setDevice({c10::kCUDA, device}); });
  module.def("has_context", [] { return process_with_context != 0; });
  module.def("in_bad_fork", &in_bad_fork);
  module.def("default_generator", [](int device) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(default_generator(device)));
  });

  module.def("sync_debug_mode", [] { return sync_debug_mode.load(); });
  module.def("set_sync_debug_mode", [](int mode) { sync_debug_mode = mode; });

  module.attr("CAPACITY") = kCapacity;
  module.def("bytes_in_use", [] { return bytes_in_use.load(); });
  module.def("peak_bytes", [] { return peak_bytes.load(); });
  module.def("reset_peak", [] { peak_bytes = bytes_in_use.load(); });
  module.def("resize_storage", [](uintptr_t address, size_t bytes) {
    auto* storage = reinterpret_cast<c10::StorageImpl*>(address);
    c10::DeviceGuard guard(storage->device());
    at::native::resize_bytes_cpu(storage, bytes);
  });

  module.def("pinned_bytes", [] { return PinnedAllocator::allocated_bytes.load(); });
  module.def("refuse_pinning", [](bool refused) { pinning_refused = refused; });
  module.def("unregister_host_memory", [](uintptr_t start) { pinned.remove(reinterpret_cast<void*>(start)); });
  module.def("register_host_memory", [](uintptr_t start, size_t bytes) {
    return register_host_memory(reinterpret_cast<void*>(start), bytes);
  });

  module.def("is_capturing", [] { return Graph::capturing_on(current_streams[current_device]) != nullptr; });
  module.def("end_allocating_to_pool", &end_allocating_to_pool);
  py::class_<Pool, std::shared_ptr<Pool>>(module, "Pool").def(py::init());
  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def("begin_capture", &Graph::begin_capture)
      .def("end_capture", &Graph::end_capture)
      .def("replay", &Graph::replay);
}
