#include "floats.h"

#include <array>
#include <new>

#include "layout.h"

namespace audoformer {
namespace {

constexpr std::align_val_t kAlignment{kLine * sizeof(float)};
constexpr int64_t kMostKeptFloats = (32 << 20) / sizeof(float);

struct Kept {
  int64_t count = 0;
  Floats::Pointer data;
};

// Newest first. Its size is fixed so that a destructor never allocates.
thread_local std::array<Kept, 16> kept;

Floats::Pointer take_or_allocate(int64_t count) {
  for (auto buffer = kept.begin(); buffer != kept.end(); ++buffer) {
    if (buffer->data && buffer->count == count) {
      Floats::Pointer data = std::move(buffer->data);
      std::move(buffer + 1, kept.end(), buffer);
      return data;
    }
  }
  return Floats::Pointer(static_cast<float*>(::operator new(count * sizeof(float), kAlignment)));
}

}  // namespace

Floats::Floats(int64_t count) : count_(count), data_(take_or_allocate(count)) {}

Floats::~Floats() {
  if (!data_ || count_ > kMostKeptFloats) return;
  std::move_backward(kept.begin(), kept.end() - 1, kept.end());
  kept.front() = {count_, std::move(data_)};
  int64_t total = 0;
  for (Kept& buffer : kept) {
    if (buffer.data) total += buffer.count;
    if (total > kMostKeptFloats) buffer.data.reset();
  }
}

void Floats::Free::operator()(float* data) const { ::operator delete(data, kAlignment); }

}  // namespace audoformer
