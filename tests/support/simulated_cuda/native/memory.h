// Device memory and pinned memory, both of which are the host's.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>

#include <map>

#include "state.h"

namespace simulated {

constexpr size_t kCapacity = size_t{2} << 30;  // bytes, of all devices together

inline std::atomic<size_t> bytes_in_use = 0, peak_bytes = 0;

// One allocation. A tensor on the device owns it; a graph only remembers it, as a real one remembers an address.
struct Block {
  explicit Block(c10::Storage storage) : host(std::move(storage)), bytes(host.nbytes()) {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes_in_use + bytes <= kCapacity,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    peak_bytes = std::max(peak_bytes.load(), bytes_in_use += bytes);
  }

  c10::Storage host;  // the same memory, as the CPU's kernels see it
  size_t bytes;
  bool freed = false;
  bool in_graph_pool = false;
  bool used_by_other_stream = false;
};
using BlockPtr = std::shared_ptr<Block>;

// While torch's allocator believes that a capture is under way, it frees no block that a second stream has used.
inline std::atomic<bool> allocating_to_pool = false;
inline std::atomic<size_t> deferred_bytes = 0;

inline void free_block(void* context) {
  std::unique_ptr<BlockPtr> owner(static_cast<BlockPtr*>(context));
  Block& block = **owner;
  block.freed = true;
  if (block.used_by_other_stream && allocating_to_pool) {
    deferred_bytes += block.bytes;
  } else {
    bytes_in_use -= block.bytes;
  }
}

inline void end_allocating_to_pool() {
  TORCH_CHECK(allocating_to_pool.exchange(false), "endAllocatePool: not currently recording to mempool_id");
  bytes_in_use -= deferred_bytes.exchange(0);
}

inline c10::DataPtr as_device_memory(const c10::Storage& host, c10::DeviceIndex device) {
  auto* owner = new BlockPtr(std::make_shared<Block>(host));
  return {host.mutable_data(), owner, &free_block, c10::Device(c10::kCUDA, device)};
}

inline const BlockPtr& block_of(const c10::Storage& storage) {
  auto* owner = storage.data_ptr().cast_context<BlockPtr>(&free_block);
  TORCH_CHECK(owner, "this memory was not allocated by the simulated device");
  return *owner;
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    enter_driver();
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true);
    return as_device_memory(host, current_device);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
inline DeviceAllocator device_allocator;

// The ranges of host memory that are pinned.
class PinnedRanges {
 public:
  void add(const void* start, size_t bytes) {
    std::lock_guard lock(mutex_);
    sizes_[address(start)] = bytes;
  }

  // Gives the range's size.
  size_t remove(const void* start) {
    std::lock_guard lock(mutex_);
    auto range = sizes_.extract(address(start));
    return range ? range.mapped() : 0;
  }

  bool contains(const void* pointer) {
    std::lock_guard lock(mutex_);
    auto next = sizes_.upper_bound(address(pointer));
    if (next == sizes_.begin()) return false;
    auto [start, bytes] = *std::prev(next);
    return address(pointer) < start + bytes;
  }

 private:
  static uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

  ForkSafeMutex mutex_;
  std::map<uintptr_t, size_t> sizes_;
};
inline PinnedRanges& pinned = *new PinnedRanges;  // never destroyed: tensors may outlive the statics

inline std::atomic<bool> pinning_refused = false;

// cudaHostRegister. A refusal also stays behind as the thread's last error.
inline int register_host_memory(const void* start, size_t bytes) {
  constexpr int kErrorMemoryAllocation = 2;
  if (pinning_refused) {
    last_error = "out of memory";
    return kErrorMemoryAllocation;
  }
  pinned.add(start, bytes);
  return 0;
}

struct PinnedAllocator final : c10::Allocator {
  static inline std::atomic<size_t> allocated_bytes = 0;

  c10::DataPtr allocate(size_t bytes) override {
    enter_driver();
    TORCH_CHECK(!pinning_refused, "CUDA error: out of memory");
    bytes = std::max<size_t>(bytes, 1);
    void* start = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    pinned.add(start, bytes);
    allocated_bytes += bytes;
    return {start, start, &release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  static void release(void* start) {
    allocated_bytes -= pinned.remove(start);
    c10::GetDefaultCPUAllocator()->raw_deallocate(start);
  }
};
inline PinnedAllocator pinned_allocator;

}  // namespace simulated
