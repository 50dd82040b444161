// Drives the kernel over awkward shapes, in arrays of the exact size, so that a sanitiser sees any overrun.
// It also checks that every output is written and that the instruction sets agree.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "bf16.h"
#include "knn.h"
#include "mmd.h"

namespace {

enum Kind { kPlain, kLossOnly, kClassWeights, kGroups, kLabels, kKinds };

struct Shape {
  int64_t x_rows, y_rows, width;
};

float cut_to_bf16(float value) { return audoformer::high_half(value); }

// The loss, then both gradients.
std::vector<float> run(Shape shape, Kind kind, InstructionSet instruction_set) {
  std::mt19937 random(0);
  const auto normal = [&](int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = cut_to_bf16(std::normal_distribution<float>()(random));
    return values;
  };
  const int64_t rows = shape.x_rows + shape.y_rows, rank = kind == kClassWeights ? 5 : 1;
  const auto x = normal(shape.x_rows * shape.width), y = normal(shape.y_rows * shape.width);
  const auto coefficients = normal(rows * rank);
  const std::vector<float> bandwidths{0.01f, 0.0f, 3.0f * shape.width}, weights{0.2f, 0.3f, 0.5f};

  std::vector<int64_t> order(rows), starts(rows), ends(rows);
  std::vector<uint8_t> counted(rows, 1);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (int64_t start = 0, end; start < rows; start = end) {
    end = std::min<int64_t>(rows, start + 1 + random() % 2 * (random() % 110));
    std::fill(starts.begin() + start, starts.begin() + end, start);
    std::fill(ends.begin() + start, ends.begin() + end, end);
    counted[start] = end > start + 1;
  }

  std::vector<int64_t> labels(rows);
  for (int64_t& label : labels) label = static_cast<int64_t>(random() % 6) * 1000 - 1;

  const bool need_x = kind != kLossOnly, need_y = need_x && kind != kLabels;
  std::vector<float> result{NAN}, grad_x(need_x * x.size(), NAN), grad_y(need_y * y.size(), NAN);
  MmdCall call{};
  call.x = x.data();
  call.y = y.data();
  call.x_rows = shape.x_rows;
  call.y_rows = shape.y_rows;
  call.width = shape.width;
  call.rank = rank;
  if (kind == kClassWeights || kind == kGroups) {
    call.coefficients = coefficients.data();
    call.counted = counted.data();
  }
  if (kind == kClassWeights) {
    call.bandwidths = bandwidths.data();
    call.weights = weights.data();
    call.kernels = bandwidths.size();
  }
  if (kind == kGroups) {
    call.order = order.data();
    call.group_starts = starts.data();
    call.group_ends = ends.data();
  }
  call.labelled = kind == kLabels;
  call.x_labels = labels.data();
  call.y_labels = labels.data() + shape.x_rows;
  call.loss = result.data();
  call.grad_x = grad_x.data();
  call.grad_y = grad_y.data();
  call.threads = 3;
  call.instruction_set = instruction_set;
  if (audoformer_mmd(&call) != kDone) return {NAN};
  result.insert(result.end(), grad_x.begin(), grad_x.end());
  result.insert(result.end(), grad_y.begin(), grad_y.end());
  return result;
}

// Every row of the bank, so that the ragged blocks and the rows that are copied all show.
std::vector<float> search(Shape shape, InstructionSet instruction_set) {
  std::vector<float> queries(shape.x_rows * shape.width), bank(shape.y_rows * shape.width);
  for (size_t index = 0; index < queries.size(); ++index) queries[index] = cut_to_bf16(std::sin(index + 1.0f));
  for (size_t index = shape.width; index < bank.size(); ++index) bank[index] = cut_to_bf16(std::cos(index * 0.7f));
  std::vector<float> similarities(shape.x_rows * shape.y_rows);
  std::vector<int64_t> ids(similarities.size());
  KnnCall call{queries.data(), bank.data(),  nullptr,     nullptr,      similarities.data(), ids.data(),
                     shape.x_rows,   shape.y_rows, shape.width, shape.y_rows, kFloat32,            3,
                     instruction_set};
  std::vector<uint16_t> bf16_bank(bank.size());
  if (instruction_set == kAvx512Bf16) {
    for (size_t index = 0; index < bank.size(); ++index) bf16_bank[index] = audoformer::bits_of(bank[index]) >> 16;
    call.bank = bf16_bank.data();
    call.bank_type = kBfloat16;
  }
  if (audoformer_knn(&call) != kDone) return {NAN};
  return similarities;
}

// False if either holds a NaN, as an output that was never written does.
bool agree(const std::vector<float>& actual, const std::vector<float>& expected) {
  return std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(),
                    [](float a, float b) { return std::abs(a - b) <= 1e-3f * (1 + std::abs(b)); });
}

}  // namespace

int main() {
  const Shape shapes[] = {{1, 1, 1}, {0, 3, 5}, {16, 32, 16}, {20, 29, 17}, {9, 8, 261}, {101, 70, 75},
                          {120, 110, 33}};
  for (const Shape shape : {Shape{1, 1, 1}, {3, 49, 37}, {70, 97, 261}, {790, 15, 90}, {3, 49, 70}}) {
    for (const InstructionSet instruction_set : {kAvx2, kAvx512, kAvx512Bf16}) {
      if (instruction_set == kAvx512Bf16 && shape.width % 2) continue;
      if (!audoformer_supports(instruction_set)) continue;
      if (!agree(search(shape, instruction_set), search(shape, kPortable))) return 2;
    }
  }
  for (const Shape shape : shapes) {
    for (int kind = 0; kind < kKinds; ++kind) {
      const std::vector<float> expected = run(shape, Kind(kind), kPortable);
      for (const InstructionSet instruction_set : {kAvx2, kAvx512}) {
        if (audoformer_supports(instruction_set) &&
            !agree(run(shape, Kind(kind), instruction_set), expected)) {
          std::printf("instruction set %d is wrong for kind %d at width %d\n", instruction_set, kind,
                      static_cast<int>(shape.width));
          return 1;
        }
      }
      // The bf16 kernels round their gradients' coefficients, so only their loss is compared here.
      if (audoformer_supports(kAvx512Bf16)) {
        const std::vector<float> result = run(shape, Kind(kind), kAvx512Bf16);
        if (!agree({result[0]}, {expected[0]}) || !agree(result, result)) return 3;
      }
    }
  }
}
