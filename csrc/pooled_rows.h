// The rows of x and y: pooled, sorted by group, centred and padded.
#pragma once

#include <optional>
#include <vector>

#include "floats.h"
#include "layout.h"
#include "mmd.h"

namespace audoformer {

// Multiples of the widest micro-kernel's columns. The largest keeps a tile's operands in L2.
constexpr int64_t kSmallestBlock = 64;
constexpr int64_t kLargestBlock = 192;

struct Matrix {
  Matrix(int64_t rows, int64_t columns)
      : length(columns), stride(row_stride(columns)), values(rows * stride) {}

  float* row(int64_t index) { return values.at(index * stride); }
  const float* row(int64_t index) const { return values.at(index * stride); }

  int64_t length;
  int64_t stride;
  Floats values;
};

// The features as words of two bf16 values, for each of the two products that they enter.
struct Bf16Features {
  Bf16Features(const Matrix& features, int64_t rows, int threads);

  Matrix paired_columns;  // Word (i, c) holds columns 2c and 2c + 1 of row i.
  Matrix paired_rows;     // Word (i, c) holds column c of rows 2i and 2i + 1.
};

class PooledRows {
 public:
  PooledRows(const MmdCall& call, int threads);

  int64_t blocks() const { return (padded_count + block_rows - 1) / block_rows; }
  Range block(int64_t index) const {
    return {index * block_rows, std::min((index + 1) * block_rows, padded_count)};
  }

  // Covers every row that shares a group with one of `rows`.
  Range partners(Range rows) const { return {groups_[rows.begin].begin, groups_[rows.end - 1].end}; }

  // Whether the gradient of one of `rows` is asked for.
  bool wanted(Range rows) const { return wanted_before_[rows.end] > wanted_before_[rows.begin]; }

  const int64_t count;
  const int64_t padded_count;
  const int64_t block_rows;
  Matrix features;
  std::optional<Bf16Features> bf16;  // If this is set, the features are not centred.
  Matrix coefficients;
  Floats squared_norms;
  double mean_squared_distance = 0;
  double diagonal_weight = 0;  // The trace of W.
  // What the rows were multiplied by: 1, unless their squares would near the ends of fp32's range.
  float zoom = 1;

 private:
  struct Mean;
  struct BlockTotals;

  Mean mean_of_counted_rows(const MmdCall& call, int threads) const;
  BlockTotals fill_blocks(const MmdCall& call, const Mean& mean, int threads);
  BlockTotals fill_block(const MmdCall& call, const Mean& mean, Range rows);

  std::vector<Range> groups_;
  std::vector<int64_t> wanted_before_;
};

inline bool is_counted(const MmdCall& call, int64_t position) {
  return position < call.x_rows + call.y_rows && (!call.counted || call.counted[position]);
}

inline bool wants_gradient(const MmdCall& call, int64_t position) {
  return (call.order ? call.order[position] : position) < call.x_rows ? call.grad_x : call.grad_y;
}

// The row of `x` or `y`, or of arrays shaped like them, that sorting put at `position`.
template <typename Float>
Float* row_at(const MmdCall& call, Float* x, Float* y, int64_t position) {
  const int64_t row = call.order ? call.order[position] : position;
  return row < call.x_rows ? x + row * call.width : y + (row - call.x_rows) * call.width;
}

// Sorted rows are scattered, so the processor cannot guess which comes next.
__attribute__((always_inline)) inline void prefetch_ahead(const MmdCall& call, const float* x, const float* y,
                                                          int64_t position) {
  constexpr int64_t kRowsAhead = 3;
  if (!call.order || position + kRowsAhead >= call.x_rows + call.y_rows) return;
  const float* row = row_at(call, x, y, position + kRowsAhead);
  for (int64_t column = 0; column < call.width; column += kLine) __builtin_prefetch(row + column);
}

}  // namespace audoformer
