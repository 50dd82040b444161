#include "target.h"
#include "tile.h"

namespace audoformer {
namespace {
[[maybe_unused]] constexpr int kLanes = 16;
[[maybe_unused]] constexpr int kVectors = 4;
}  // namespace

#if defined(AUDOFORMER_EMULATE_AVX512)

// For tests on processors without AVX-512: the same shapes, in whatever instructions the build allows.
namespace {
#include "tile_kernels.h"
}  // namespace

const TileKernels* avx512_kernels() { return &kKernels<Fp32>; }

#elif defined(__x86_64__)

AUDOFORMER_BEGIN_TARGET("avx512f,fma")
namespace {
#include "tile_kernels.h"
}  // namespace
AUDOFORMER_END_TARGET

const TileKernels* avx512_kernels() { return __builtin_cpu_supports("avx512f") ? &kKernels<Fp32> : nullptr; }

#else

const TileKernels* avx512_kernels() { return nullptr; }

#endif

}  // namespace audoformer
