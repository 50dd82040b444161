// The C interface of the CPU MMD kernel. kernels/audoformer_kernels/mmd/cpu_backend.py mirrors it.
#pragma once

#include <cstdint>

// With kAvx512Bf16 the caller promises that every value of the rows is a bf16 number, though it may be stored
// as a float. The kernels can then multiply in bf16, which is twice as fast, and still add in fp32.
enum InstructionSet : int32_t { kPortable, kAvx2, kAvx512, kAvx512Bf16 };

enum Status : int32_t { kDone, kOutOfMemory, kUnsupportedInstructionSet };

// Arrays are dense and row-major. `coefficients` to `unbiased` are the fields of `PairWeights` in
// pair_weights.py, where null has the meaning of None.
struct MmdCall {
  const float* x;
  const float* y;
  int64_t x_rows;
  int64_t y_rows;
  int64_t width;

  // If `labelled`, these stand for `coefficients` to `group_ends`. A row with a negative label is ignored.
  const int64_t* x_labels;
  const int64_t* y_labels;
  int32_t labelled;

  const float* coefficients;
  int64_t rank;  // The number of columns of `coefficients`; 1 if that is null.
  const uint8_t* counted;
  const int64_t* order;
  const int64_t* group_starts;
  const int64_t* group_ends;
  int32_t unbiased;

  const float* bandwidths;  // Null: the default five.
  const float* weights;     // Null: equal, summing to 1.
  int64_t kernels;          // The length of `bandwidths`.

  float* loss;
  float* grad_x;  // Null: not wanted.
  float* grad_y;

  int32_t threads;
  InstructionSet instruction_set;
};

extern "C" {
// The total size of the kernels' argument structs. Python compares it with its own, to detect a stale build.
__attribute__((visibility("default"))) int32_t audoformer_call_size();
__attribute__((visibility("default"))) int32_t audoformer_supports(InstructionSet instruction_set);
__attribute__((visibility("default"))) Status audoformer_mmd(const MmdCall* call);
}
