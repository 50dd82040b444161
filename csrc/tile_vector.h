// Vector arithmetic on GCC's and Clang's vector extensions. Part of tile_kernels.h.

typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));
typedef uint32_t VectorBits __attribute__((vector_size(kLanes * sizeof(float))));

inline Vector load(const float* source) {
  Vector value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

inline void store(float* target, Vector value) { std::memcpy(target, &value, sizeof value); }

// Copies the bits with no float arithmetic, which could alter a word that holds two bf16 values.
inline Vector broadcast(float value) { return (Vector)(bits_of(value) | VectorBits{}); }

inline Vector at_least(Vector value, float floor) { return value < floor ? broadcast(floor) : value; }

inline double sum_of_lanes(Vector value) {
  double total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += value[lane];
  return total;
}

// A format says what the 32-bit words in a product's operands hold. tile_avx512_bf16.cpp has the other one.
struct Fp32 {
  static constexpr int64_t kValuesPerWord = 1;

  static float multiply(float a, float b) { return a * b; }
  static Vector multiply_add(Vector a, Vector b, Vector sum) { return sum + a * b; }
  static Vector rounded(Vector value) { return value; }

  static const Matrix& distance_operand(const PooledRows& pooled) { return pooled.features; }
  static const Matrix& gradient_operand(const PooledRows& pooled) { return pooled.features; }
  static const float* pulls_operand(const Tile& tile, Side) { return tile.pulls; }
};

// exp(t) as `power * (1 + fraction)`, from which both exp(t) and exp(t) - 1 follow to full precision.
struct Exponential {
  Vector power;
  Vector fraction;
};

// exp(t) - offset.
inline Vector value_less(Exponential exponential, float offset) {
  return exponential.power * exponential.fraction + (exponential.power - offset);
}

inline Exponential exp_of_nonpositive(Vector t) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f;  // Has few bits, so its product with an exponent is exact.
  constexpr float kLn2Low = -2.12194440e-4f;
  constexpr float kUnderflow = -88.0f;  // Its biased exponent is 0, which makes the power exactly 0.
  // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
  constexpr float kRounder = 1.5f * (1 << 23) + 127;

  t = at_least(t, kUnderflow);
  const Vector rounded = t * kLog2E + kRounder;
  const Vector exponent = rounded - kRounder;
  const Vector r = (t - exponent * kLn2High) - exponent * kLn2Low;
  const Vector r2 = r * r;
  // Taylor's series, in pairs of terms to shorten the dependency chain. It errs by 6e-9 at |r| = ln(2) / 2.
  const Vector tail = (r * (1.0f / 5040) + 1.0f / 720) * r2 + (r * (1.0f / 120) + 1.0f / 24);
  return {(Vector)((VectorBits)rounded << 23), (tail * r2 + (r * (1.0f / 6) + 0.5f)) * r2 + r};
}
