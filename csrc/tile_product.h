// The matrix product `C (+)= A B` on a patch of C that stays in registers. Part of tile_kernels.h.

constexpr int kPatchRows = 6;
constexpr int64_t kPatchColumns = kVectors * kLanes;
// Whole lines of B are worked through together, so that each is fetched once.
constexpr int64_t kStripColumns = kPatchColumns > kLine ? kPatchColumns : kLine;

struct Product {
  const float* a;
  int64_t a_row_step;
  int64_t a_depth_step;
  const float* b;
  int64_t b_line_step;  // From one run of kLine columns to the next.
  int64_t b_depth_step;
  float* c;
  int64_t c_row_step;
  int64_t depth;
  bool accumulate;
};

template <int Rows, int Vectors>
inline void multiply_patch(const Product& product, int64_t first_column) {
  const float* a = product.a;
  const float* b = product.b + first_column / kLine * product.b_line_step + first_column % kLine;
  float* c = product.c + first_column;
  const int64_t a_row_step = product.a_row_step, a_depth_step = product.a_depth_step;
  const int64_t b_line_step = product.b_line_step, b_depth_step = product.b_depth_step;
  const int64_t c_row_step = product.c_row_step, depth = product.depth;

  Vector sums[Rows][Vectors];
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      sums[row][vector] = Vector{};
      if (vector * kLanes % kLine == 0) __builtin_prefetch(c + row * c_row_step + vector * kLanes, 1);
    }
  }

#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    Vector b_values[Vectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      const int64_t column = vector * kLanes;
      b_values[vector] = load(b + k * b_depth_step + column / kLine * b_line_step + column % kLine);
    }
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Vector a_value = broadcast(a[k * a_depth_step + row * a_row_step]);
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) sums[row][vector] += a_value * b_values[vector];
    }
  }

  const bool accumulate = product.accumulate;
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      float* target = c + row * c_row_step + vector * kLanes;
      store(target, accumulate ? load(target) + sums[row][vector] : sums[row][vector]);
    }
  }
}

template <int Rows>
inline void multiply_rows(const Product& product, int64_t columns) {
  int64_t column = 0;
  for (; column + kPatchColumns <= columns; column += kPatchColumns) {
    multiply_patch<Rows, kVectors>(product, column);
  }
  if constexpr (kPatchColumns > kLine) {
    for (; column < columns; column += kLine) multiply_patch<Rows, kLine / kLanes>(product, column);
  }
}

// `rows` is 2, 4 or 6, and `columns` is a multiple of kLine.
inline void multiply(const Product& product, int64_t rows, int64_t columns) {
  switch (rows) {
    case 2: return multiply_rows<2>(product, columns);
    case 4: return multiply_rows<4>(product, columns);
    default: return multiply_rows<kPatchRows>(product, columns);
  }
}
