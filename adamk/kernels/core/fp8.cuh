// The 8-bit floats of a KV cache: E4M3, which has no infinity, and NaN where all seven low bits are set.
#pragma once
#include "core/basics.cuh"

// Rounds to the nearest, or to even, and stops at 448. What is not finite becomes NaN, so that its sequence still fails.
DEV u32 to_fp8(float x) {
  constexpr u32 NOT_A_NUMBER = 0x7f, REBIAS = (127 - 7) << 3;
  u32 bits = as_bits(x) & 0x7fffffff, held = least(bits, as_bits(448.f));
  // The last bit of 2^14 is worth 2^-9, as that of a subnormal is.
  u32 subnormal = as_bits(as_float(held) + 0x1p14f) - as_bits(0x1p14f), normal = (held + 0x7ffff + (held >> 20 & 1) >> 20) - REBIAS;
  return (bits >= 0x7f800000 ? NOT_A_NUMBER : held < as_bits(0x1p-6f) ? subnormal : normal) | as_bits(x) >> 24 & 0x80;
}

// The word's two low bytes as a pair of fp16, exactly.
DEV u32 fp8_to_fp16(u32 word) {
#ifdef CONVERTS_FP8
  return converted_fp8(word);
#else
  u32 apart = word & 0xff | word << 8 & 0xff0000, fields = (apart & 0x007f007f) << 7;
  u32 not_numbers = fields + 0x00800080 & 0x40004000;
  return Fp16::fma(fields | not_numbers | apart << 8 & 0x80008000, 0x5c005c00, 0x80008000);  // times 2^8
#endif
}

// Eight neighbouring numbers.
DEV uint4 fp8_to_fp16(u32 first, u32 second) { return {fp8_to_fp16(first), fp8_to_fp16(first >> 16), fp8_to_fp16(second), fp8_to_fp16(second >> 16)}; }

// Whether attention's struct is of such a cache. It then has the layer's scales, by which stored numbers are multiplied.
template <class S> constexpr bool CACHES_FP8 = requires { S::key_scale(0); };
