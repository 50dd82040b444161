#include "tile.h"

namespace audoformer {
namespace {

// 128 bits: SSE2 on x86-64 and NEON on ARM, which has twice the registers.
constexpr int kLanes = 4;
#ifdef __aarch64__
constexpr int kVectors = 4;
#else
constexpr int kVectors = 2;
#endif
#include "tile_kernels.h"

}  // namespace

const TileKernels* portable_kernels() { return &kKernels<Fp32>; }

}  // namespace audoformer
