// The device's random generator. As with CUDA's, its state is a seed and an offset that each kernel moves on.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <random>

#include "state.h"

namespace simulated {

struct RandomState {
  uint64_t seed = c10::default_rng_seed_val;
  uint64_t offset = 0;
  bool capturing = false;  // a capture that fails leaves this set

  // Gives the offset for one kernel.
  uint64_t advance() { return std::exchange(offset, offset + 4); }

  // Gives the seed of the CPU's generator that such a kernel draws from.
  uint32_t seed_at(uint64_t place) const {
    std::seed_seq mixer{seed, seed >> 32, place, place >> 32};
    uint32_t mixed;
    mixer.generate(&mixed, &mixed + 1);
    return mixed;
  }
};
using RandomStatePtr = std::shared_ptr<RandomState>;

class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::DeviceIndex device, RandomStatePtr state)
      : GeneratorImpl({c10::kCUDA, device}, c10::DispatchKeySet(c10::DispatchKey::CUDA)), state(std::move(state)) {}

  void set_current_seed(uint64_t seed) override {
    TORCH_CHECK(!state->capturing || seed == state->seed, "Cannot change the seed during CUDA graph capture");
    state->seed = seed;
    state->offset = 0;
  }
  uint64_t current_seed() const override { return state->seed; }
  void set_offset(uint64_t offset) override { state->offset = offset; }
  uint64_t get_offset() const override { return state->offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state->seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Unobserved unobserved;
    uint64_t words[] = {state->seed, state->offset};
    at::Tensor bytes = at::empty({sizeof words}, at::kByte);
    std::memcpy(bytes.data_ptr(), words, sizeof words);
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    uint64_t words[2];
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof words, "RNG state is wrong size");
    std::memcpy(words, bytes.data(), sizeof words);
    set_current_seed(words[0]);
    set_offset(words[1]);
  }

  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state = static_cast<Generator&>(*other).state;
  }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device().index(), state);
  }

  RandomStatePtr state;

 private:
  Generator* clone_impl() const override {
    TORCH_CHECK(!state->capturing, "Cannot call CUDAGeneratorImpl::clone_impl during CUDA graph capture");
    return new Generator(device().index(), std::make_shared<RandomState>(*state));
  }
};

inline at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(device, std::make_shared<RandomState>());
}

inline const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < kMostDevices; index++) made->push_back(new_generator(index));
    return made;
  }();
  return generators->at(or_current(device));
}

inline const RandomStatePtr& state_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->state;
}

}  // namespace simulated
