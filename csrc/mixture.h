// The Gaussian kernels, as functions of the squared distance d.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "mmd.h"

namespace audoformer {

constexpr int kDefaultKernels = 5;

// One kernel. Its value is `weight * (exp(-rate * d) - offset)`. A constant leaves the loss alone, so the offset
// is whichever of 0 and 1 is nearer to a typical pair's exponential. That saves fp32's digits for what varies.
struct Gaussian {
  float rate;
  float weight;
  float offset;
  float steepness;  // weight * rate
};

// The bandwidth for rows that were multiplied by `zoom`. It may not round to 0, which switches a kernel off.
inline double zoomed(double bandwidth, double zoom) {
  return zoom < 1 && bandwidth > 0 ? std::fmax(bandwidth * zoom * zoom, 0x1p-100) : bandwidth * zoom * zoom;
}

struct Mixture {
  Mixture(const MmdCall& call, double mean_squared_distance, double zoom) : rates_double(!call.bandwidths) {
    const int64_t count = rates_double ? kDefaultKernels : call.kernels;
    double typical_value = 0;
    for (int64_t index = count - 1; index >= 0; --index) {
      const double bandwidth = rates_double
                                   ? std::ldexp(mean_squared_distance, static_cast<int>(index - count / 2))
                                   : zoomed(call.bandwidths[index], zoom);
      const double rate = bandwidth < FLT_MIN ? 0 : 1 / bandwidth;
      const double weight = call.weights ? call.weights[index] : 1.0 / count;
      const double exponential = std::exp(-rate * mean_squared_distance);
      const float offset = rates_double || exponential > 0.5 ? 1 : 0;
      gaussians.push_back({float(rate), float(weight), offset, float(weight * rate)});
      typical_value += weight * (exponential - offset);
      at_zero += weight * (1 - offset);
    }
    typical = static_cast<float>(typical_value);
    at_zero -= typical;
  }

  // True for the default bandwidths: each rate is twice the one before, and every offset is 1.
  const bool rates_double;
  std::vector<Gaussian> gaussians;
  // Subtracted from each pair's value, which keeps the sums over x-x, y-y and x-y pairs small before they
  // cancel.
  float typical;
  // A row's value with itself, less `typical`.
  double at_zero = 0;
};

}  // namespace audoformer
