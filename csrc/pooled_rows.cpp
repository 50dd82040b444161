#include "pooled_rows.h"

#include <numeric>

#include "bf16.h"
#include "parallel.h"

namespace audoformer {
namespace {

constexpr int64_t kBlocksWanted = 12;
constexpr float kZoom = 0x1p64f;

// The block size fixes the order of the sums, so it must not depend on the number of threads.
int64_t choose_block_rows(int64_t count) {
  if (count <= kLargestBlock) return round_up(count, 2 * kLine) / 2;  // See `run_in_halves`.
  return std::clamp(round_up(count / kBlocksWanted, kSmallestBlock), kSmallestBlock, kLargestBlock);
}

bool suits_bf16(const MmdCall& call, const std::vector<float>& mean, double mean_squared_distance) {
  // With groups, the products are too small a part of the work to gain anything.
  if (call.instruction_set != kAvx512Bf16 || call.group_starts) return false;
  // Centred rows would no longer be bf16 numbers. With a mean this near the origin, leaving them uncentred costs
  // the distances at most about three of fp32's 24 bits.
  return std::inner_product(mean.begin(), mean.end(), mean.begin(), 0.0) <= 4 * mean_squared_distance;
}

double squared_norm(const float* aligned_row, int64_t padded_length) {
  const Quad* quads = reinterpret_cast<const Quad*>(aligned_row);
  Quad sums[4] = {};
  for (int64_t start = 0; start < padded_length / 4; start += 4) {
    for (int index = 0; index < 4; ++index) sums[index] += quads[start + index] * quads[start + index];
  }
  double total = 0;
  for (Quad sum : sums) total += (double{sum[0]} + sum[1]) + (double{sum[2]} + sum[3]);
  return total;
}

}  // namespace

// A float64 mean as the sum of two floats: centring stays in fp32, and identical rows become exactly zero.
struct PooledRows::Mean {
  std::vector<float> high;
  std::vector<float> low;
  int64_t rows;
};

struct PooledRows::BlockTotals {
  double squared_norms;
  double diagonal_weight;
};

Bf16Features::Bf16Features(const Matrix& features, int64_t rows, int threads)
    : paired_columns(rows, round_up(features.length, 2) / 2), paired_rows(rows / 2, features.length) {
  parallel_for(threads, rows / kLine, [&](int64_t line) {
    for (int64_t row = line * kLine; row < (line + 1) * kLine; ++row) {
      const float* values = features.row(row);
      float* __restrict words = paired_columns.row(row);
      for (int64_t word = 0; word < paired_columns.length; ++word) {
        words[word] = bf16_pair(values[2 * word], values[2 * word + 1]);
      }
    }
    for (int64_t row = line * kLine; row < (line + 1) * kLine; row += 2) {
      const float *low = features.row(row), *high = features.row(row + 1);
      float* __restrict words = paired_rows.row(row / 2);
      for (int64_t word = 0; word < features.stride; ++word) words[word] = bf16_pair(low[word], high[word]);
    }
  });
}

PooledRows::PooledRows(const MmdCall& call, int threads)
    : count(call.x_rows + call.y_rows),
      padded_count(round_up(count, kLine)),
      block_rows(choose_block_rows(count)),
      features(padded_count, call.width),
      coefficients(padded_count, call.rank),
      squared_norms(padded_count),
      groups_(padded_count, Range{0, count}),
      wanted_before_(padded_count + 1) {
  for (int64_t position = 0; position < padded_count; ++position) {
    const bool wanted = position < count && wants_gradient(call, position);
    wanted_before_[position + 1] = wanted_before_[position] + wanted;
    if (position >= count) {
      groups_[position] = {position, position + 1};
    } else if (call.group_starts) {
      groups_[position] = {call.group_starts[position], call.group_ends[position]};
    }
  }

  const Mean mean = mean_of_counted_rows(call, threads);
  const double distance_per_norm = 2.0 / std::max<int64_t>(mean.rows - 1, 1);
  const BlockTotals totals = fill_blocks(call, mean, threads);
  diagonal_weight = totals.diagonal_weight;
  mean_squared_distance = distance_per_norm * totals.squared_norms;

  if (mean_squared_distance > kZoom || mean_squared_distance < 1 / kZoom) {
    zoom = mean_squared_distance > kZoom ? 1 / kZoom : kZoom;
    mean_squared_distance = distance_per_norm * fill_blocks(call, mean, threads).squared_norms;
  } else if (suits_bf16(call, mean.high, mean_squared_distance)) {
    const std::vector<float> zeros(call.width);
    fill_blocks(call, Mean{zeros, zeros, mean.rows}, threads);
    bf16.emplace(features, padded_count, threads);
  }
}

PooledRows::BlockTotals PooledRows::fill_blocks(const MmdCall& call, const Mean& mean, int threads) {
  std::vector<BlockTotals> totals(blocks());
  parallel_for(threads, blocks(), [&](int64_t index) { totals[index] = fill_block(call, mean, block(index)); });
  BlockTotals sum{};
  for (const BlockTotals& total : totals) {
    sum.squared_norms += total.squared_norms;
    sum.diagonal_weight += total.diagonal_weight;
  }
  return sum;
}

PooledRows::Mean PooledRows::mean_of_counted_rows(const MmdCall& call, int threads) const {
  const int64_t width = call.width;
  Mean mean{std::vector<float>(width), std::vector<float>(width), 0};
  // Differences from any one row keep their digits in fp32, however far the rows are from the origin.
  const float* origin = nullptr;
  for (int64_t position = 0; position < count; ++position) {
    if (is_counted(call, position) && mean.rows++ == 0) origin = row_at(call, call.x, call.y, position);
  }
  if (!origin) return mean;

  const int64_t stride = features.stride;
  Floats block_sums(blocks() * stride);
  parallel_for(threads, blocks(), [&](int64_t index) {
    float* __restrict sums = block_sums.at(index * stride);
    std::fill_n(sums, width, 0.0f);
    for (int64_t position = block(index).begin; position < block(index).end; ++position) {
      if (!is_counted(call, position)) continue;
      prefetch_ahead(call, call.x, call.y, position);
      const float* row = row_at(call, call.x, call.y, position);
      for (int64_t column = 0; column < width; ++column) sums[column] += row[column] - origin[column];
    }
  });

  for (int64_t column = 0; column < width; ++column) {
    double sum = 0;
    for (int64_t index = 0; index < blocks(); ++index) sum += *block_sums.at(index * stride + column);
    const double value = origin[column] + sum / mean.rows;
    mean.high[column] = static_cast<float>(value);
    mean.low[column] = static_cast<float>(value - mean.high[column]);
  }
  return mean;
}

PooledRows::BlockTotals PooledRows::fill_block(const MmdCall& call, const Mean& mean, Range rows) {
  BlockTotals totals{};
  for (int64_t position = rows.begin; position < rows.end; ++position) {
    float* __restrict centred = features.row(position);
    float* factors = coefficients.row(position);
    if (is_counted(call, position)) {
      prefetch_ahead(call, call.x, call.y, position);
      const float* row = row_at(call, call.x, call.y, position);
      for (int64_t column = 0; column < call.width; ++column) {
        centred[column] = (row[column] - mean.high[column]) - mean.low[column];
      }
      for (int64_t column = 0; zoom != 1 && column < call.width; ++column) centred[column] *= zoom;
      std::fill(centred + call.width, centred + features.stride, 0.0f);
      if (call.coefficients) {
        std::copy_n(call.coefficients + position * call.rank, call.rank, factors);
      } else {
        factors[0] = position < call.x_rows ? 1.0f / call.x_rows : -1.0f / call.y_rows;
      }
    } else {
      std::fill_n(centred, features.stride, 0.0f);
      std::fill_n(factors, call.rank, 0.0f);
    }

    const double norm = squared_norm(centred, round_up(call.width, kLine));
    *squared_norms.at(position) = static_cast<float>(norm);
    totals.squared_norms += norm;
    for (int64_t column = 0; column < call.rank; ++column) {
      totals.diagonal_weight += double{factors[column]} * factors[column];
    }
  }
  return totals;
}

}  // namespace audoformer
