// The kernels for bf16 rows. One instruction multiplies two pairs of bf16 values and adds both products in fp32.
#include "target.h"
#include "tile.h"

#if defined(__x86_64__) && __has_include(<avx512bf16intrin.h>)

#include <immintrin.h>

namespace audoformer {

AUDOFORMER_BEGIN_TARGET("avx512f,avx512bw,avx512bf16,fma")
namespace {
constexpr int kLanes = 16;
constexpr int kVectors = 4;
#include "tile_kernels.h"

struct Bf16Pairs {
  static constexpr int64_t kValuesPerWord = 2;

  static float multiply(float a, float b) { return low_half(a) * low_half(b) + high_half(a) * high_half(b); }

  static Vector multiply_add(Vector a, Vector b, Vector sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }

  // To the nearest bf16 number.
  static Vector rounded(Vector value) { return (Vector)(((VectorBits)value + 0x8000) & 0xFFFF0000); }

  static const Matrix& distance_operand(const PooledRows& pooled) { return pooled.bf16->paired_columns; }
  static const Matrix& gradient_operand(const PooledRows& pooled) { return pooled.bf16->paired_rows; }

  // Pairs up the tile's pulls along the dimension that the gradient of `side` sums over.
  static const float* pulls_operand(const Tile& tile, Side side) {
    const int64_t rows = tile.rows.size(), columns = tile.columns.size(), stride = tile.stride;
    float* paired = tile.pair_weights;
    if (side == Side::kRows) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < columns; column += kLanes) {
          const __m256bh halves = _mm512_cvtneps_pbh(load(tile.pulls + row * stride + column));
          std::memcpy(paired + row * stride + column / 2, &halves, sizeof halves);
        }
      }
    } else {
      for (int64_t row = 0; row < rows; row += 2) {
        for (int64_t column = 0; column < columns; column += kLanes) {
          const VectorBits low = (VectorBits)load(tile.pulls + row * stride + column);
          const VectorBits high = (VectorBits)load(tile.pulls + (row + 1) * stride + column);
          store(paired + row / 2 * stride + column, (Vector)(high | low >> 16));
        }
      }
    }
    return paired;
  }
};
}  // namespace
AUDOFORMER_END_TARGET

// The gain over the fp32 kernels has been measured only on AMD's processors.
const TileKernels* avx512_bf16_kernels() {
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd") ? &kKernels<Bf16Pairs> : nullptr;
}

}  // namespace audoformer

#else

const audoformer::TileKernels* audoformer::avx512_bf16_kernels() { return nullptr; }

#endif
