// Streams, events and waits. Kernels run at once, but the host is shown as little of that as CUDA may show it:
// an event passes, and a copy to pinned memory arrives, only when the host waits for it.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <deque>

#include "graph.h"

namespace simulated {

// The work of all streams, in the order in which it was queued. A ticket is a place in that order.
class Queue {
 public:
  using Ticket = int64_t;

  Ticket take_ticket() { return ++last_; }
  bool has_passed(Ticket ticket) const { return ticket <= passed_; }
  bool is_idle() const { return has_passed(last_); }

  void copy_later(const at::Tensor& to, const at::Tensor& from) {
    at::Tensor values = from.clone();
    std::lock_guard lock(mutex_);
    copies_.push_back({take_ticket(), to, values});
  }

  void finish() { finish_up_to(last_); }

  void finish_up_to(Ticket ticket) {
    enter_driver();
    Unobserved unobserved;
    std::vector<Copy> arrived;  // dropped after the lock, since dropping a tensor may take the GIL
    std::lock_guard lock(mutex_);
    for (; !copies_.empty() && copies_.front().ticket <= ticket; copies_.pop_front()) {
      Copy& copy = arrived.emplace_back(std::move(copies_.front()));
      copy.to.copy_(copy.from);
    }
    passed_ = std::max(passed_.load(), ticket);
  }

 private:
  struct Copy {
    Ticket ticket;
    at::Tensor to, from;
  };

  ForkSafeMutex mutex_;
  std::deque<Copy> copies_;
  std::atomic<Ticket> last_ = 0, passed_ = 0;
};
inline Queue& queue = *new Queue;

enum SyncDebugMode { kAllow, kWarn, kRaise };
inline std::atomic<int> sync_debug_mode = kAllow;

inline void refuse_in_capture(c10::StreamId stream) {
  if (Graph* graph = Graph::capturing_on(stream)) graph->invalidate("operation not permitted when stream is capturing");
}

inline void wait_for_stream(c10::StreamId stream) {
  TORCH_CHECK(sync_debug_mode != kRaise, "called a synchronizing CUDA operation");
  if (sync_debug_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation");
  refuse_in_capture(stream);
  queue.finish();
}

struct Event {
  Queue::Ticket ticket;
  std::chrono::steady_clock::time_point time;
  bool in_capture;
};

// The interface through which torch's neutral code, autograd's engine above all, reaches a device.
struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = or_current(device.index()); }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, current_streams[or_current(device.index())]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, kDefaultStream); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last = kDefaultStream;
    return stream_on(device, ++last);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }

  bool isStreamCapturing(const c10::Stream& stream) const override { return Graph::capturing_on(stream.id()); }
  bool queryStream(const c10::Stream&) const override { return queue.is_idle(); }
  void synchronizeStream(const c10::Stream& stream) const override { wait_for_stream(stream.id()); }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    refuse_in_capture(current_streams[or_current(device)]);
    queue.finish();
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    enter_driver();
    delete as_event(*event);
    *event = new Event{queue.take_ticket(), std::chrono::steady_clock::now(), isStreamCapturing(stream)};
  }

  void block(void* event, const c10::Stream& stream) const override {
    Graph* graph = Graph::capturing;
    if (graph && event && as_event(event)->in_capture) graph->join(stream.id());
  }

  bool queryEvent(void* event) const override { return !event || queue.has_passed(as_event(event)->ticket); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete as_event(event); }

  void synchronizeEvent(void* event) const override {
    if (!event) return;
    if (as_event(event)->in_capture) refuse_in_capture(current_streams[current_device]);
    queue.finish_up_to(as_event(event)->ticket);
  }

  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(first) && queryEvent(second),
                "Both events must be completed before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(as_event(second)->time - as_event(first)->time).count();
  }

 private:
  static Event* as_event(void* event) { return static_cast<Event*>(event); }

  static c10::Stream stream_on(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, or_current(device.index())}, id);
  }
};

}  // namespace simulated
