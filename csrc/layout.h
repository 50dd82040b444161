// Padding, alignment and index ranges.
#pragma once

#include <algorithm>
#include <cstdint>

namespace audoformer {

// Floats in a cache line. Every padded length is a multiple of it, so no vector loop has a remainder.
constexpr int64_t kLine = 16;

constexpr int64_t round_down(int64_t value, int64_t step) { return value / step * step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return round_down(value + step - 1, step); }

// An odd number of lines spreads a matrix's column over all the sets of a cache.
constexpr int64_t row_stride(int64_t length) { return (round_up(length, kLine) / kLine | 1) * kLine; }

// Four floats: the vector that every target has.
typedef float Quad __attribute__((vector_size(4 * sizeof(float)), may_alias));

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range widened_to(int64_t step) const { return {round_down(begin, step), round_up(end, step)}; }
};

}  // namespace audoformer
