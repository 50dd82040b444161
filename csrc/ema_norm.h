// The C interface of the CPU's `add_ema_norm`. kernels/audoformer_kernels/ema_norm/cpu_backend.py mirrors it.
#pragma once

#include <cstdint>

#include "mmd.h"

// What both passes need. Arrays are dense and row-major.
struct EmaNormShape {
  int64_t rows;
  int64_t width;
  double decay;
  double eps;
  // These two arrays and their gradients hold bf16 or fp32 values.
  int32_t branch_is_bf16;
  int32_t normed_is_bf16;

  int32_t threads;
  InstructionSet instruction_set;
};

struct EmaNormCall {
  const float* x;
  const void* branch;
  const float* acc;
  const float* weight;
  const float* bias;
  float* total;
  float* average;
  void* normed;
  EmaNormShape shape;
};

struct EmaNormBackwardCall {
  const float* grad_total;
  const float* grad_average;
  const void* grad_normed;
  const float* total;
  const float* weight;
  float* grad_x;
  void* grad_branch;
  float* grad_acc;
  // [parts, 2, width], and zero at first. Each part of the rows adds its gradients of the weight and the bias.
  float* partial_sums;
  int64_t parts;
  EmaNormShape shape;
};

extern "C" {
__attribute__((visibility("default"))) Status audoformer_ema_norm(const EmaNormCall* call);
__attribute__((visibility("default"))) Status audoformer_ema_norm_backward(const EmaNormBackwardCall* call);
}
