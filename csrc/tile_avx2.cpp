#include "target.h"
#include "tile.h"

namespace audoformer {

#ifdef __x86_64__

AUDOFORMER_BEGIN_TARGET("avx2,fma")
namespace {
constexpr int kLanes = 8;
constexpr int kVectors = 2;
#include "tile_kernels.h"
}  // namespace
AUDOFORMER_END_TARGET

const TileKernels* avx2_kernels() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kKernels<Fp32> : nullptr;
}

#else

const TileKernels* avx2_kernels() { return nullptr; }

#endif

}  // namespace audoformer
