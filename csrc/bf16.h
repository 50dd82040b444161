// Two bf16 values in one 32-bit word. A bf16 number is the upper 16 bits of a float.
//
// Words are typed as floats, so that the same code can move and transpose the operands of either format.
#pragma once

#include <cstdint>
#include <cstring>

namespace audoformer {

inline uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// One bf16 value in memory. A tie is rounded to the even one, as in torch.
struct Bf16 {
  operator float() const { return from_bits(uint32_t{bits} << 16); }

  void operator=(float value) {
    const uint32_t wide = bits_of(value);
    bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }

  uint16_t bits;
};

inline float bf16_pair(float low, float high) {
  return from_bits((bits_of(high) & 0xFFFF0000) | bits_of(low) >> 16);
}

inline float low_half(float word) { return from_bits(bits_of(word) << 16); }
inline float high_half(float word) { return from_bits(bits_of(word) & 0xFFFF0000); }

}  // namespace audoformer
