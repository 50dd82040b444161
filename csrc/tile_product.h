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
  int64_t depth;  // The length of the sum, in words.
  bool accumulate;
};

template <typename Format, int Rows, int Vectors>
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

#ifndef __clang__  // Clang spills the AVX-512 patch when this loop is unrolled.
#pragma GCC unroll 2
#endif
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
      for (int vector = 0; vector < Vectors; ++vector) {
        sums[row][vector] = Format::multiply_add(a_value, b_values[vector], sums[row][vector]);
      }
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

template <typename Format, int Rows>
inline void multiply_rows(const Product& product, int64_t columns) {
  int64_t column = 0;
  for (; column + kPatchColumns <= columns; column += kPatchColumns) {
    multiply_patch<Format, Rows, kVectors>(product, column);
  }
  if constexpr (kPatchColumns > 2 * kLine) {
    if (column + 2 * kLine <= columns) {
      multiply_patch<Format, Rows, 2 * kLine / kLanes>(product, column);
      column += 2 * kLine;
    }
  }
  if constexpr (kPatchColumns > kLine) {
    for (; column < columns; column += kLine) multiply_patch<Format, Rows, kLine / kLanes>(product, column);
  }
}

// Computes `rows` rows of C if that is 2 or 4, and otherwise kPatchRows. `columns` is a multiple of kLine.
template <typename Format>
inline void multiply(const Product& product, int64_t rows, int64_t columns) {
  switch (rows) {
    case 2: return multiply_rows<Format, 2>(product, columns);
    case 4: return multiply_rows<Format, 4>(product, columns);
    default: return multiply_rows<Format, kPatchRows>(product, columns);
  }
}

inline void transpose_quads(const float* source, int64_t source_stride, float* target,
                            int64_t target_stride) {
  const Quad* in = reinterpret_cast<const Quad*>(source);
  Quad* out = reinterpret_cast<Quad*>(target);
  const int64_t in_step = source_stride / 4, out_step = target_stride / 4;
  const Quad a = in[0], b = in[in_step], c = in[2 * in_step], d = in[3 * in_step];
  const Quad ab_low{a[0], b[0], a[1], b[1]}, ab_high{a[2], b[2], a[3], b[3]};
  const Quad cd_low{c[0], d[0], c[1], d[1]}, cd_high{c[2], d[2], c[3], d[3]};
  out[0] = Quad{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  out[out_step] = Quad{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  out[2 * out_step] = Quad{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  out[3 * out_step] = Quad{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

// Transposes `depth` columns of kLine rows into a panel, which is the layout of a product's B.
inline void pack_panel(const float* rows, int64_t stride, int64_t depth, float* panel) {
  const int64_t whole_quads = round_down(depth, 4);
  for (int64_t k = 0; k < whole_quads; k += 4) {
    for (int64_t row = 0; row < kLine; row += 4) {
      transpose_quads(rows + row * stride + k, stride, panel + k * kLine + row, kLine);
    }
  }
  for (int64_t k = whole_quads; k < depth; ++k) {
    for (int64_t row = 0; row < kLine; ++row) panel[k * kLine + row] = rows[row * stride + k];
  }
}
