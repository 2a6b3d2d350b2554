// CUDA graphs: launches that are recorded with their addresses and numbers, and repeated.
#pragma once

#include "launch.h"

namespace simulated {

inline void copy_bytes(const c10::Storage& to, const c10::Storage& from) {
  std::memcpy(to.mutable_data(), from.data(), std::min(to.nbytes(), from.nbytes()));
}

// The memory of what was allocated during captures. Any replay may overwrite any of it, and here each one does.
struct Pool {
  std::vector<std::weak_ptr<Block>> blocks;

  void overwrite() {
    std::erase_if(blocks, [](const auto& block) { return block.expired(); });
    for (const auto& block : blocks) {
      if (BlockPtr held = block.lock()) std::memset(held->host.mutable_data(), 0xFF, held->host.nbytes());  // NaN
    }
  }
};

class Graph {
 public:
  // Only one capture can be under way in a process.
  static inline std::atomic<Graph*> capturing = nullptr;

  static Graph* capturing_on(c10::StreamId stream) {
    Graph* graph = capturing;
    return graph && graph->streams_.contains(stream) ? graph : nullptr;
  }

  void begin_capture(std::shared_ptr<Pool> pool) {
    c10::StreamId stream = current_streams[current_device];
    TORCH_CHECK(stream != kDefaultStream, "CUDA graphs must be captured on a non-default stream.");
    pool_ = std::move(pool);
    streams_ = {stream};
    random_ = state_of(default_generator(current_device));
    random_->capturing = true;
    offset_before_ = std::exchange(random_->offset, 0);
    allocating_to_pool = true;
    capturing = this;
  }

  // A real capture runs nothing. This one has run its kernels, to learn their results' shapes, and now undoes them.
  // After a failure, the generator and the allocator stay in capture mode, as they do up to torch 2.12.
  void end_capture() {
    capturing = nullptr;
    for (const auto& [block, before] : std::exchange(overwritten_, {})) copy_bytes(block->host, before);
    offset_per_replay_ = std::exchange(random_->offset, offset_before_);
    pool_->overwrite();
    TORCH_CHECK(!invalid_, "CUDA error: operation failed due to a previous error during capture");
    random_->capturing = false;
    end_allocating_to_pool();
  }

  void invalidate(const char* reason) {
    invalid_ = true;
    TORCH_CHECK(false, "CUDA error: ", reason);
  }

  // For a stream that waits for an event of the capture.
  void join(c10::StreamId stream) {
    if (stream == kDefaultStream) invalidate("operation would make the legacy stream depend on a capturing stream");
    streams_.insert(stream);
  }

  // Any operand may be written: BatchNorm's operators do not declare that they write the running statistics.
  void back_up(const std::vector<BlockPtr>& operands) {
    for (const BlockPtr& block : operands) {
      if (made_.contains(block) || overwritten_.contains(block)) continue;
      c10::Storage before(c10::Storage::use_byte_size_t(), block->host.nbytes(), c10::GetCPUAllocator());
      copy_bytes(before, block->host);
      overwritten_.emplace(block, before);
    }
  }

  void add_to_pool(const BlockPtr& block) {
    block->in_graph_pool = true;
    pool_->blocks.push_back(block);
    made_.insert(block);
  }

  void record(Launch launch, std::vector<BlockPtr> operands, std::vector<at::Tensor> results) {
    nodes_.push_back({std::move(launch), std::move(operands), std::move(results)});
  }

  void replay() {
    enter_driver();
    Unobserved unobserved;
    pool_->overwrite();
    uint64_t base_offset = std::exchange(random_->offset, random_->offset + offset_per_replay_);
    for (const Node& node : nodes_) {
      for (const BlockPtr& block : node.operands) {
        // Real hardware would go on in silence, with whatever has that address now.
        TORCH_CHECK(!block->freed || block->in_graph_pool, "a graph's ", node.launch.op.schema().name(),
                    " uses memory that has been freed");
      }
      std::vector<at::Tensor> results = tensors_in(node.launch.run(base_offset));
      for (size_t index = 0; index < results.size(); index++) {
        const c10::Storage &recorded = node.results[index].storage(), &computed = results[index].storage();
        if (!recorded.is_alias_of(computed)) copy_bytes(recorded, computed);
      }
    }
  }

 private:
  struct Node {
    Launch launch;
    std::vector<BlockPtr> operands;
    std::vector<at::Tensor> results;
  };

  std::vector<Node> nodes_;
  std::shared_ptr<Pool> pool_;
  std::set<BlockPtr> made_;
  std::map<BlockPtr, c10::Storage> overwritten_;
  std::set<c10::StreamId> streams_;
  RandomStatePtr random_;
  uint64_t offset_before_ = 0, offset_per_replay_ = 0;
  bool invalid_ = false;
};

}  // namespace simulated
