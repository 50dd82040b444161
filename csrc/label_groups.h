// Turns integer labels into groups and coefficients, as `_from_hard_labels` in pair_weights.py does. In torch
// that takes some thirty small ops, which cost a batch as much as its pairs do.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "mmd.h"

namespace audoformer {

class LabelGroups {
 public:
  explicit LabelGroups(const MmdCall& call)
      : call_(call), count_(call.x_rows + call.y_rows), order_(count_), starts_(count_), ends_(count_),
        counted_(count_), coefficients_(count_) {
    sort_by_label();
    int64_t classes = 0;
    for (int64_t start = 0, end = 0; start < count_; start = end) {
      const int64_t label = label_of(order_[start]);
      int64_t from_x = 0;
      for (; end < count_ && label_of(order_[end]) == label; ++end) from_x += order_[end] < call.x_rows;
      const int64_t from_y = end - start - from_x;
      const bool shared = label >= 0 && from_x > 0 && from_y > 0;
      classes += shared;
      for (int64_t position = start; position < end; ++position) {
        // A row with no partner on the other side becomes a group of one, which costs no work.
        starts_[position] = shared ? start : position;
        ends_[position] = shared ? end : position + 1;
        counted_[position] = label >= 0;
        coefficients_[position] = shared ? (position < start + from_x ? from_x : -from_y) : 0;
      }
    }
    const double scale = 1 / std::sqrt(static_cast<double>(std::max<int64_t>(classes, 1)));
    for (float& signed_count : coefficients_) signed_count = signed_count ? scale / signed_count : 0;
  }

  // The same call, with these groups in place of its labels.
  MmdCall call() const {
    MmdCall grouped = call_;
    grouped.coefficients = coefficients_.data();
    grouped.rank = 1;
    grouped.counted = counted_.data();
    grouped.order = order_.data();
    grouped.group_starts = starts_.data();
    grouped.group_ends = ends_.data();
    return grouped;
  }

 private:
  int64_t label_of(int64_t row) const {
    const int64_t label = row < call_.x_rows ? call_.x_labels[row] : call_.y_labels[row - call_.x_rows];
    return std::max<int64_t>(label, -1);
  }

  // A radix sort, which is stable and needs one pass for up to 255 classes.
  void sort_by_label() {
    const auto key = [&](int64_t row) { return static_cast<uint64_t>(label_of(row)) + 1; };
    uint64_t bits = 0;
    for (int64_t row = 0; row < count_; ++row) bits |= key(row);
    std::iota(order_.begin(), order_.end(), 0);
    std::vector<int64_t> sorted(count_);
    for (int shift = 0; shift < 64 && bits >> shift; shift += 8) {
      int64_t places[257] = {};
      for (int64_t row : order_) ++places[(key(row) >> shift & 255) + 1];
      std::partial_sum(places, places + 257, places);
      for (int64_t row : order_) sorted[places[key(row) >> shift & 255]++] = row;
      order_.swap(sorted);
    }
  }

  const MmdCall& call_;
  const int64_t count_;
  std::vector<int64_t> order_;
  std::vector<int64_t> starts_;
  std::vector<int64_t> ends_;
  std::vector<uint8_t> counted_;
  std::vector<float> coefficients_;
};

}  // namespace audoformer
