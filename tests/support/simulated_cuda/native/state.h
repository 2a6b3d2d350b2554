// What CUDA keeps for each process and each thread.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Stream.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <utility>

namespace simulated {

constexpr int kMostDevices = 8;
constexpr c10::StreamId kDefaultStream = 0;

inline int device_count() {
  const char* count = std::getenv("SIMULATED_CUDA_DEVICES");
  return std::min(count ? std::atoi(count) : 1, kMostDevices);
}

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[kMostDevices] = {};
inline thread_local const char* last_error = nullptr;  // the thread's next kernel raises it

inline c10::DeviceIndex or_current(c10::DeviceIndex device) { return device < 0 ? current_device : device; }

inline std::atomic<pid_t> process_with_context = 0;

inline bool in_bad_fork() { return process_with_context != 0 && process_with_context != getpid(); }

// A process that was forked from one that has used the device cannot use it.
inline void enter_driver() {
  TORCH_CHECK(!in_bad_fork(), "CUDA error: initialization error");
  process_with_context = getpid();
}

// Loader workers are forked while other threads run, and must not inherit a lock that one of those holds.
struct ForkSafeMutex {
  void lock() { shared().lock(); }
  void unlock() { shared().unlock(); }

  static std::recursive_mutex& shared() {
    static auto* mutex = [] {
      pthread_atfork([] { shared().lock(); }, [] { shared().unlock(); }, [] { new (&shared()) std::recursive_mutex; });
      return new std::recursive_mutex;
    }();
    return *mutex;
  }
};

// Hides the simulation's own operators from autograd, autocast and Python's dispatch modes.
struct Unobserved {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_modes{c10::autocast_dispatch_keyset | c10::python_ks};
};

}  // namespace simulated
