// The inner loops of the MMD and the search, which are compiled once for each instruction set.
//
// A tile is the pairs between two blocks of rows. The "pull" of a pair is its coefficient in the gradient,
// `-W_ij k'(d_ij)`, so that the gradient of row i is `4 sum_j pull_ij (z_j - z_i)`.
#pragma once

#include <cmath>
#include <cstring>
#include <vector>

#include "bf16.h"
#include "layout.h"
#include "mixture.h"
#include "pooled_rows.h"

namespace audoformer {

// One thread's working memory.
struct Tile {
  static int64_t floats_needed(int64_t block_rows) { return 2 * block_rows * row_stride(block_rows); }

  Tile(int64_t block_rows, float* memory)
      : stride(row_stride(block_rows)),
        pulls(memory),
        pair_weights(memory + block_rows * stride),
        row_pulls(block_rows),
        column_pulls(block_rows) {}

  Range rows{};
  Range columns{};
  int64_t stride;
  float* pulls;  // Holds the dot products until they are turned into pulls.
  float* pair_weights;  // Free for other use once the pulls are known.
  std::vector<double> row_pulls;  // Sums of `pulls`.
  std::vector<double> column_pulls;
};

enum class Side { kRows, kColumns };

// The queries that a neighbour search multiplies at once.
constexpr int64_t kQueryStrip = 64;

// Rows of a search, and for each the inverse of its length.
struct ScaledRows {
  const float* words;
  const float* scales;
  int64_t count;
};

// A word is 32 bits: a float or, for kAvx512Bf16, two bf16 values.
struct TileKernels {
  // Returns the tile's share of the loss, and fills in its pulls if `need_grad`.
  double (*evaluate)(const PooledRows& pooled, const Mixture& mixture, bool need_grad, Tile& tile);
  // Adds `sum_j pull_ij z_j` to `sums`, laid out like the features, for each i on one side of the tile.
  void (*add_pulled_rows)(const PooledRows& pooled, const Tile& tile, Side side, float* sums);

  float (*dot)(const float* a, const float* b, int64_t words);
  // Converts to fp32 from bf16 if `bfloat`, and otherwise from fp16.
  void (*widen)(const uint16_t* halves, bool bfloat, int64_t count, float* out);
  // Fills `out`, which is kQueryStrip wide, with the cosines of an even number of rows and of queries that are
  // in panels of kLine. `largest` gets each query's maximum, ignoring NaN.
  void (*cosines)(const ScaledRows& rows, const ScaledRows& queries, int64_t words, float* out, float* largest);
};

// Each is null if this processor cannot run it.
const TileKernels* portable_kernels();
const TileKernels* avx2_kernels();
const TileKernels* avx512_kernels();
const TileKernels* avx512_bf16_kernels();

inline const TileKernels* kernels_for(InstructionSet instruction_set) {
  switch (instruction_set) {
    case kPortable: return portable_kernels();
    case kAvx2: return avx2_kernels();
    case kAvx512: return avx512_kernels();
    case kAvx512Bf16: return avx512_bf16_kernels();
  }
  return nullptr;
}

}  // namespace audoformer
