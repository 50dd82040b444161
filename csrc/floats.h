// Working memory, aligned to a cache line and not initialised.
#pragma once

#include <cstdint>
#include <memory>

namespace audoformer {

// Freed buffers are kept for the calling thread's next call, up to 32 MiB. A training step repeats its
// shapes, and faulting in fresh pages can take longer than the arithmetic of a batch.
class Floats {
 public:
  explicit Floats(int64_t count);
  Floats(Floats&&) = default;
  ~Floats();

  float* at(int64_t index) { return data_.get() + index; }
  const float* at(int64_t index) const { return data_.get() + index; }

  struct Free {
    void operator()(float* data) const;
  };
  using Pointer = std::unique_ptr<float, Free>;

 private:
  int64_t count_;
  Pointer data_;
};

}  // namespace audoformer
