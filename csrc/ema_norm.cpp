// `add_ema_norm` and its backward pass. Both are bound by memory, so each fetches a row only once, and one loop
// walks several arrays, which keeps more requests under way.
#include "ema_norm.h"

#include <cmath>

#include "bf16.h"
#include "parallel.h"

namespace audoformer {
namespace {

constexpr int64_t kRowsInATask = 64;
constexpr int64_t kLeastParallelValues = 1 << 15;

// The mean of `value(column)`. In double, it keeps its digits far from zero, and no square overflows.
template <typename Value>
double mean_of(int64_t width, const Value& value) {
  constexpr int kSums = 16;  // Separate sums let the compiler use vectors.
  double sums[kSums] = {};
  int64_t column = 0;
  for (; column + kSums <= width; column += kSums) {
    for (int lane = 0; lane < kSums; ++lane) sums[lane] += value(column + lane);
  }
  double total = 0;
  for (; column < width; ++column) total += value(column);
  for (double sum : sums) total += sum;
  return total / width;
}

// Gives a row's values a mean of 0 and a deviation of 1.
struct Standardiser {
  Standardiser(const float* row, const EmaNormShape& shape) {
    mean = mean_of(shape.width, [&](int64_t at) { return row[at]; });
    const double variance = mean_of(shape.width, [&](int64_t at) { return (row[at] - mean) * (row[at] - mean); });
    scale = 1 / std::sqrt(variance + shape.eps);
  }

  float operator()(float value) const { return static_cast<float>((value - mean) * scale); }

  double mean;
  double scale;
};

template <typename Branch, typename Normed>
void forward_row(const EmaNormCall& call, int64_t row) {
  const int64_t width = call.shape.width, start = row * width;
  const float decay = call.shape.decay, branch_share = 1 - call.shape.decay;
  const float *x = call.x + start, *acc = call.acc + start, *weight = call.weight, *bias = call.bias;
  const Branch* branch = static_cast<const Branch*>(call.branch) + start;
  float *total = call.total + start, *average = call.average + start;
  Normed* normed = static_cast<Normed*>(call.normed) + start;

#pragma omp simd
  for (int64_t at = 0; at < width; ++at) {
    total[at] = x[at] + branch[at];
    average[at] = decay * acc[at] + branch_share * branch[at];
  }
  const Standardiser standardised(total, call.shape);
#pragma omp simd
  for (int64_t at = 0; at < width; ++at) normed[at] = standardised(total[at]) * weight[at] + bias[at];
}

template <typename Branch, typename Normed>
void backward_row(const EmaNormBackwardCall& call, int64_t row, float* grad_weight, float* grad_bias) {
  const int64_t width = call.shape.width, start = row * width;
  const float decay = call.shape.decay, branch_share = 1 - call.shape.decay;
  const float *grad_total = call.grad_total + start, *grad_average = call.grad_average + start;
  const float *total = call.total + start, *weight = call.weight;
  const Normed* grad_normed = static_cast<const Normed*>(call.grad_normed) + start;
  float *grad_x = call.grad_x + start, *grad_acc = call.grad_acc + start;
  Branch* grad_branch = static_cast<Branch*>(call.grad_branch) + start;

  // Until the last loop, these two rows of the results hold the standardised row and its gradient.
  float *standard = grad_acc, *grad_standard = grad_x;
  const Standardiser standardised(total, call.shape);
#pragma omp simd
  for (int64_t at = 0; at < width; ++at) {
    standard[at] = standardised(total[at]);
    grad_standard[at] = grad_normed[at] * weight[at];
    grad_weight[at] += grad_normed[at] * standard[at];
    grad_bias[at] += grad_normed[at];
  }
  const float offset = mean_of(width, [&](int64_t at) { return grad_standard[at]; });
  const float slope = mean_of(width, [&](int64_t at) { return grad_standard[at] * standard[at]; });
  const float scale = standardised.scale;
#pragma omp simd
  for (int64_t at = 0; at < width; ++at) {
    grad_x[at] = grad_total[at] + (grad_standard[at] - offset - slope * standard[at]) * scale;
    grad_branch[at] = grad_x[at] + branch_share * grad_average[at];
    grad_acc[at] = decay * grad_average[at];
  }
}

#ifdef __x86_64__
// `flatten` compiles a copy of the work, and of all that it calls, for the wider vectors.
template <typename Work>
__attribute__((target("avx2,fma"), flatten)) void with_avx2(const Work& work) {
  work();
}

template <typename Work>
__attribute__((target("avx512f,fma"), flatten)) void with_avx512(const Work& work) {
  work();
}
#endif

// Splits the rows into `parts`, and calls `body(part, row, Branch(), Normed())` for each row.
template <typename Body>
Status for_each_row(const EmaNormShape& shape, int64_t parts, const Body& body) {
  parallel_for(shape.rows * shape.width < kLeastParallelValues ? 1 : shape.threads, parts, [&](int64_t part) {
    const auto work = [&] {
      for (int64_t row = shape.rows * part / parts; row < shape.rows * (part + 1) / parts; ++row) {
        if (shape.branch_is_bf16) {
          shape.normed_is_bf16 ? body(part, row, Bf16(), Bf16()) : body(part, row, Bf16(), float());
        } else {
          shape.normed_is_bf16 ? body(part, row, float(), Bf16()) : body(part, row, float(), float());
        }
      }
    };
#ifdef __x86_64__
    if (shape.instruction_set == kAvx512) return with_avx512(work);
    if (shape.instruction_set == kAvx2) return with_avx2(work);
#endif
    work();
  });
  return kDone;
}

}  // namespace
}  // namespace audoformer

Status audoformer_ema_norm(const EmaNormCall* call) {
  const int64_t parts = call->shape.rows / audoformer::kRowsInATask + 1;
  return audoformer::for_each_row(call->shape, parts, [&](int64_t, int64_t row, auto branch, auto normed) {
    audoformer::forward_row<decltype(branch), decltype(normed)>(*call, row);
  });
}

Status audoformer_ema_norm_backward(const EmaNormBackwardCall* call) {
  const int64_t width = call->shape.width;
  return audoformer::for_each_row(call->shape, call->parts, [&](int64_t part, int64_t row, auto branch, auto normed) {
    float* sums = call->partial_sums + part * 2 * width;
    audoformer::backward_row<decltype(branch), decltype(normed)>(*call, row, sums, sums + width);
  });
}
