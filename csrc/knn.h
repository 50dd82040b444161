// The C interface of the CPU neighbour search. kernels/audoformer_kernels/knn/cpu_backend.py mirrors it.
#pragma once

#include <cstdint>

#include "mmd.h"

enum RowType : int64_t { kFloat32, kBfloat16, kFloat16 };

// Arrays are dense and row-major. A bank row's id is its label if there are labels, and otherwise its number.
// With kAvx512Bf16, the bank must be bf16, of an even width and aligned to four bytes.
struct KnnCall {
  const float* queries;
  const void* bank;
  const int64_t* exclude;  // Null, or for each query an id that it may not return.
  const int64_t* labels;   // Null, or for each bank row a label; a negative one bars the row.
  float* similarities;     // `k` for each query, the best first; NaN where no row is left.
  int64_t* ids;            // Likewise; -1 where no row is left.

  int64_t query_rows;
  int64_t bank_rows;
  int64_t width;
  int64_t k;
  RowType bank_type;

  int32_t threads;
  InstructionSet instruction_set;
};

extern "C" __attribute__((visibility("default"))) Status audoformer_knn(const KnnCall* call);
