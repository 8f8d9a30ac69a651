// Unpacks weight codes in registers, exactly. F is the generated struct of a format (adamk/graph/codecs/grouped.py).
//
// A few bits at the bottom of a 16-bit number are a subnormal, and so proportional to the integer that they spell. One
// fused multiply-add then brings two codes into the normal range and takes the zero point off, with no rounding.
#pragma once
#include "product/fp4_codes.cuh"

constexpr int SLAB_ROWS = 8, RECORD_COLUMNS = 128, RUN_COLUMNS = 32;

template <class F, class Type> struct Codes {
  static constexpr int RUN_WORDS = F::BITS / 4;  // for a lane's 8 columns of a run
  // What `pairs` gives, times this and the scale, is the weight.
  static constexpr float GAIN = F::FLOATING ? 1 << Fp4Codes<F, Type>::GAIN_BITS : 1 << (Type::MANTISSA_BITS - 1);

  // `stored` is the address of the scale itself.
  static DEV float scale(const char* stored) {
    if constexpr (F::SCALE_BYTES == 4) return *reinterpret_cast<const float*>(stored);
    else if constexpr (F::SCALE_BYTES == 1) return as_float((u32)*reinterpret_cast<const unsigned char*>(stored) << 23);
    else return F::Scale::low(*reinterpret_cast<const u16*>(stored));
  }

  // What `pairs` adds to take a zero point off. A symmetric format stores none. For FP4 it is a factor, from a block's byte.
  static DEV u32 offset(const char* stored) {
    if constexpr (FP4) return Fp4Codes<F, Type>::factor(HAS_BLOCKS<F> ? *reinterpret_cast<const unsigned char*>(stored) : 0);
    else if constexpr (F::FLOATING) return 0;
    else if constexpr (F::ZEROS == 0) return NEGATIVE | power(F::BITS - Type::MANTISSA_BITS);
    else return Type::fma(*reinterpret_cast<const u16*>(stored) * BOTH, NEGATIVE | power(Type::BIAS), 0);
  }

  // Where in a record the block of a lane's columns lies, in the first run of a unit. The second run's follows it.
  static DEV int block_at(int unit, int lane) { return F::BLOCKS + unit * LANES + (lane & ~1); }

  // Eight neighbouring columns, two to a word.
  static DEV uint4 pairs(const u32* words, u32 offset) {
    if constexpr (FP4) return Fp4Codes<F, Type>::pairs(words[0], offset);
    else if constexpr (F::FLOATING) return {fp8<0>(words[0]), fp8<8>(words[0]), fp8<0>(words[1]), fp8<8>(words[1])};
    else if constexpr (F::BITS == 8) return {integer<0>(words[0], offset), integer<0>(words[0] >> 8, offset),
                                             integer<0>(words[1], offset), integer<0>(words[1] >> 8, offset)};
    else return {integer<0>(words[0], offset), integer<0>(words[0] >> 8, offset), integer<4>(words[0], offset), integer<4>(words[0] >> 8, offset)};
  }

 private:
  static constexpr bool FP4 = F::FLOATING && F::BITS == 4;
  static constexpr u32 BOTH = 0x00010001, NEGATIVE = 0x8000 * BOTH;

  static DEV constexpr u32 power(int exponent) { return (u32)((exponent + Type::BIAS) << Type::MANTISSA_BITS) * BOTH; }

  template <int SHIFT> static DEV u32 integer(u32 word, u32 offset) {
    return Type::fma(word & (((1 << F::BITS) - 1) << SHIFT) * BOTH, power(Type::BIAS - SHIFT), offset);
  }

  // The code's exponent and mantissa go to the same fields of the wider type, where subnormals match too.
  template <int SHIFT> static DEV u32 fp8(u32 word) {
    constexpr int UP = Type::MANTISSA_BITS - 3, FP8_BIAS = 7;
    u32 magnitude = (SHIFT ? word >> (SHIFT - UP) : word << UP) & (0x7f << UP) * BOTH;
    return Type::fma(magnitude | (word << (8 - SHIFT) & NEGATIVE), power(Type::BIAS - FP8_BIAS), 0);
  }
};
