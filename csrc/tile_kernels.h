// The one source of `TileKernels`. Each tile_<instruction set>.cpp includes it in an unnamed namespace, after
// setting kLanes (floats in a vector) and kVectors (vectors across a patch of a product).
//
// It includes no shared header itself: their inline functions must not be compiled for a wider target.

#include "tile_vector.h"

#include "tile_product.h"

// Keeps a strip of panels in L1, and the rounding of a long dot product small.
constexpr int64_t kDepthChunk = kStripColumns > kLine ? 128 : 256;
// Likewise keeps a strip of the rows that a gradient sums in L1.
constexpr int64_t kSourceChunk = kStripColumns > kLine ? kLargestBlock / 2 : kLargestBlock;

// A tile on the diagonal computes no line that lies wholly below it, and copies those from above.
inline void mirror(const PooledRows& pooled, const Tile& tile, float* out) {
  const int64_t first = tile.rows.begin;
  for (int64_t start = 0; start < tile.columns.size(); start += kLine) {
    const Range partners = pooled.partners({first + start, first + start + kLine}).within(tile.rows);
    for (int64_t row = round_down(partners.begin - first, 4); row < start; row += 4) {
      for (int64_t column = start; column < start + kLine; column += 4) {
        transpose_quads(out + row * tile.stride + column, tile.stride, out + column * tile.stride + row,
                        tile.stride);
      }
    }
  }
}

// Writes the dot products of `matrix`'s rows to `out`, for at least the tile's pairs that share a group.
template <typename Format>
inline void dot_products(const PooledRows& pooled, const Matrix& matrix, const Tile& tile, float* out) {
  alignas(kLine * sizeof(float)) float panels[kStripColumns * kDepthChunk];
  for (int64_t start = 0; start < matrix.length; start += kDepthChunk) {
    const int64_t depth = std::min(matrix.length - start, int64_t{kDepthChunk});
    for (int64_t column = tile.columns.begin; column < tile.columns.end; column += kStripColumns) {
      const Range strip = tile.columns.within({column, column + kStripColumns});
      const Range partners = pooled.partners(strip).within(tile.rows).within({0, strip.end});
      if (partners.empty()) continue;
      const Range packed = pooled.partners(partners).within(strip).widened_to(kLine);
      for (int64_t line = packed.begin; line < packed.end; line += kLine) {
        pack_panel(matrix.row(line) + start, matrix.stride, depth, panels + (line - column) * kDepthChunk);
      }
      const Range rows = partners.widened_to(2);
      for (int64_t row = rows.begin; row < rows.end; row += kPatchRows) {
        const Range patch = rows.within({row, row + kPatchRows});
        const Range lines = pooled.partners(patch).within({row, strip.end}).widened_to(kLine).within(packed);
        if (lines.empty()) continue;
        float* target = out + (row - tile.rows.begin) * tile.stride + (lines.begin - tile.columns.begin);
        const float* panel = panels + (lines.begin - column) * kDepthChunk;
        multiply<Format>({matrix.row(row) + start, matrix.stride, 1, panel, kDepthChunk * kLine, kLine, target,
                          tile.stride, depth, start > 0},
                         patch.size(), lines.size());
      }
    }
  }
  if (tile.rows.begin == tile.columns.begin) mirror(pooled, tile, out);
}

struct KernelValue {
  Vector value;  // k(d), minus the mixture's typical value.
  Vector steepness;  // -k'(d)
};

// One exponential serves all five: if m = exp(t) - 1, then exp(2t) - 1 = m (m + 2).
class DoublingRates {
 public:
  explicit DoublingRates(const Mixture& mixture) : typical_(mixture.typical) {
    for (int index = 0; index < kDefaultKernels; ++index) gaussians_[index] = mixture.gaussians[index];
  }

  KernelValue operator()(Vector distance) const {
    Vector less_one = value_less(exp_of_nonpositive(distance * -gaussians_[0].rate), 1);
    Vector exponential = less_one + 1;
    KernelValue sum{broadcast(-typical_), Vector{}};
#pragma GCC unroll 5
    for (int index = 0; index < kDefaultKernels; ++index) {
      sum.value += gaussians_[index].weight * less_one;
      sum.steepness += gaussians_[index].steepness * exponential;
      less_one *= less_one + 2;
      // Adding 1 loses the digits of a small exponential, and squaring doubles the relative error. So the wide
      // kernels, whose exponentials are near 1, add, and the narrow ones square.
      exponential = index < kDefaultKernels / 2 ? less_one + 1 : exponential * exponential;
    }
    return sum;
  }

 private:
  Gaussian gaussians_[kDefaultKernels];
  float typical_;
};

class AnyRates {
 public:
  explicit AnyRates(const Mixture& mixture) : mixture_(mixture) {}

  KernelValue operator()(Vector distance) const {
    KernelValue sum{broadcast(-mixture_.typical), Vector{}};
    for (const Gaussian& gaussian : mixture_.gaussians) {
      const Exponential exponential = exp_of_nonpositive(distance * -gaussian.rate);
      sum.value += gaussian.weight * value_less(exponential, gaussian.offset);
      sum.steepness += gaussian.steepness * value_less(exponential, 0);
    }
    return sum;
  }

 private:
  const Mixture& mixture_;
};

// Turns the dot products into pulls, in place, and returns the weighted sum of the kernel's values.
template <typename Format, typename Kernel>
double apply_kernel(const PooledRows& pooled, const Kernel kernel, Tile& tile) {
  const int64_t first = tile.columns.begin;
  const float* column_norms = pooled.squared_norms.at(first);
  double loss = 0;
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    float* pulls = tile.pulls + (row - tile.rows.begin) * tile.stride;
    float* weights = tile.pair_weights + (row - tile.rows.begin) * tile.stride;
    const Range partners = pooled.partners({row, row + 1}).within(tile.columns);
    const Range paired = partners.empty() ? Range{0, 0} : Range{partners.begin - first, partners.end - first};
    const Range computed = paired.widened_to(kLanes);
    std::fill(pulls, pulls + paired.begin, 0.0f);
    std::fill(pulls + paired.end, pulls + tile.columns.size(), 0.0f);
    std::fill(weights + computed.begin, weights + paired.begin, 0.0f);
    std::fill(weights + paired.end, weights + computed.end, 0.0f);
    if (tile.rows.begin == first) weights[row - first] = 0;

    const float row_norm = *pooled.squared_norms.at(row);
    Vector row_loss{}, row_pull{};
    for (int64_t column = computed.begin; column < computed.end; column += kLanes) {
      const Vector distance = (load(column_norms + column) + row_norm) - 2 * load(pulls + column);
      const KernelValue pair = kernel(at_least(distance, 0));
      const Vector weight = load(weights + column);
      // The sums of the pulls must be those of the rounded ones, or the gradient would not cancel.
      const Vector pull = Format::rounded(weight * pair.steepness);
      store(pulls + column, pull);
      row_loss += weight * pair.value;
      row_pull += pull;
    }
    loss += sum_of_lanes(row_loss);
    tile.row_pulls[row - tile.rows.begin] = sum_of_lanes(row_pull);
  }
  return loss;
}

// The sums over x and over y nearly cancel, so only short runs are added in fp32.
inline void sum_columns(Tile& tile) {
  double* sums = tile.column_pulls.data();
  std::fill_n(sums, tile.columns.size(), 0.0);
  for (int64_t start = 0; start < tile.rows.size(); start += kLine) {
    for (int64_t column = 0; column < tile.columns.size(); column += kLanes) {
      Vector run{};
      for (int64_t row = start; row < start + kLine; ++row)
        run += load(tile.pulls + row * tile.stride + column);
      for (int lane = 0; lane < kLanes; ++lane) sums[column + lane] += run[lane];
    }
  }
}

template <typename Format>
double evaluate(const PooledRows& pooled, const Mixture& mixture, bool need_grad, Tile& tile) {
  dot_products<Format>(pooled, Format::distance_operand(pooled), tile, tile.pulls);
  dot_products<Fp32>(pooled, pooled.coefficients, tile, tile.pair_weights);
  const double loss = mixture.rates_double ? apply_kernel<Format>(pooled, DoublingRates(mixture), tile)
                                           : apply_kernel<Format>(pooled, AnyRates(mixture), tile);
  if (tile.rows.begin == tile.columns.begin) return loss;
  // A tile above the diagonal also stands for its mirror image.
  if (need_grad) sum_columns(tile);
  return 2 * loss;
}

template <typename Format>
void add_pulled_rows(const PooledRows& pooled, const Tile& tile, Side side, float* sums) {
  const bool by_rows = side == Side::kRows;
  const Range own = by_rows ? tile.rows : tile.columns;
  const Range others = by_rows ? tile.columns : tile.rows;
  const int64_t own_step = by_rows ? tile.stride : 1;
  const int64_t other_step = by_rows ? 1 : tile.stride;
  const Range targets = pooled.partners(others).within(own).widened_to(2);
  const int64_t stride = pooled.features.stride;
  const int64_t padded_width = round_up(pooled.features.length, kLine);

  // Runs of up to a patch's rows, in twos, whose gradients are wanted.
  Range patches[kLargestBlock / 2], sources_of[kLargestBlock / 2];
  int64_t count = 0;
  for (int64_t start = targets.begin, end; start < targets.end; start = std::max(end, start + 2)) {
    end = start;
    while (end < std::min(start + kPatchRows, targets.end) && pooled.wanted({end, end + 2})) end += 2;
    if (end == start) continue;
    patches[count] = {start, end};
    sources_of[count] = pooled.partners({start, end}).within(others);
    count += !sources_of[count].empty();
  }

  constexpr int64_t kPerWord = Format::kValuesPerWord;
  const float* tile_pulls = Format::pulls_operand(tile, side);
  const Matrix& features = Format::gradient_operand(pooled);
  for (int64_t column = 0; column < padded_width; column += kStripColumns) {
    const int64_t columns = std::min(padded_width - column, int64_t{kStripColumns});
    for (int64_t first = others.begin; first < others.end; first += kSourceChunk * kPerWord) {
      for (int64_t index = 0; index < count; ++index) {
        const Range patch = patches[index];
        const Range sources = sources_of[index].within({first, first + kSourceChunk * kPerWord});
        if (sources.empty()) continue;
        const int64_t first_word = sources.begin / kPerWord;
        const int64_t words = sources.widened_to(kPerWord).size() / kPerWord;
        const float* pulls = tile_pulls + (patch.begin - own.begin) * own_step +
                             (first_word - others.begin / kPerWord) * other_step;
        multiply<Format>({pulls, own_step, other_step, features.row(first_word) + column, kLine, stride,
                          sums + patch.begin * stride + column, stride, words, true},
                         patch.size(), columns);
      }
    }
  }
}

template <typename Format>
float dot(const float* a, const float* b, int64_t words) {
  Vector sums[2] = {};
  int64_t word = 0;
  for (; word + 2 * kLanes <= words; word += 2 * kLanes) {
    sums[0] = Format::multiply_add(load(a + word), load(b + word), sums[0]);
    sums[1] = Format::multiply_add(load(a + word + kLanes), load(b + word + kLanes), sums[1]);
  }
  const Vector lanes = sums[0] + sums[1];
  Quad quad{};
  for (int index = 0; index < kLanes / 4; ++index) quad += reinterpret_cast<const Quad*>(&lanes)[index];
  float total = (quad[0] + quad[1]) + (quad[2] + quad[3]);
  for (; word < words; ++word) total += Format::multiply(a[word], b[word]);
  return total;
}

void widen(const uint16_t* halves, bool bfloat, int64_t count, float* out) {
  for (int64_t index = 0; index < count; ++index) {
    const uint32_t half = halves[index], magnitude = half & 0x7FFF;
    const uint32_t as_fp16 = (half >> 15 << 31) | magnitude << 13 | (magnitude >= 0x7C00 ? 0x7F800000 : 0);
    const uint32_t bits = bfloat ? half << 16 : as_fp16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    out[index] = bfloat ? value : value * 0x1p112f;  // The difference of the exponents' biases.
  }
}

template <typename Format>
void cosines(const ScaledRows& rows, const ScaledRows& queries, int64_t words, float* out, float* largest) {
  for (int64_t column = 0; column < queries.count; column += kStripColumns) {
    const int64_t columns = std::min(queries.count - column, int64_t{kStripColumns});
    for (int64_t start = 0; start < words; start += kDepthChunk) {
      const int64_t depth = std::min(words - start, int64_t{kDepthChunk});
      const float* panel = queries.words + column * words + start * kLine;
      for (int64_t row = 0; row < rows.count; row += kPatchRows) {
        multiply<Format>({rows.words + row * words + start, words, 1, panel, words * kLine, kLine,
                          out + row * kQueryStrip + column, kQueryStrip, depth, start > 0},
                         rows.count - row, columns);
      }
    }
  }
  for (int64_t column = 0; column < queries.count; column += kLanes) {
    const Vector query_scales = load(queries.scales + column);
    Vector most = broadcast(-INFINITY);
    for (int64_t row = 0; row < rows.count; ++row) {
      const Vector cosine = load(out + row * kQueryStrip + column) * rows.scales[row] * query_scales;
      store(out + row * kQueryStrip + column, cosine);
      most = cosine > most ? cosine : most;
    }
    store(largest + column, most);
  }
}

template <typename Format>
constexpr TileKernels kKernels{evaluate<Format>, add_pulled_rows<Format>, dot<Format>, widen, cosines<Format>};
