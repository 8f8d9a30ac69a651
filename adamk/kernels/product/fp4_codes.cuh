// Widens 4-bit floats in registers, exactly. adamk/graph/codecs/fp4.py says where their bits lie.
//
// A code's exponent and mantissa go to the same fields of the wider type, where subnormals match too. One multiplication
// then makes up for the exponent's bias, and applies NVFP4's factor for the block: the two have 6 bits between them.
#pragma once
#include "core/basics.cuh"

template <class F> constexpr bool HAS_BLOCKS = requires { F::BLOCKS; };

template <class F, class Type> struct Fp4Codes {
  static constexpr int GAIN_BITS = !HAS_BLOCKS<F> ? 0 : Type::NARROW_RANGE ? 7 : 8;  // leaves room for the largest block's factor

  // What `pairs` multiplies by. `block` is 0 where there are none.
  static DEV u32 factor(u32 block) {
    constexpr int EXPONENT = HAS_BLOCKS<F> ? 2 * Type::BIAS - 1 - GAIN_BITS - Fp16::BIAS - 7 : 2 * Type::BIAS - 1;
    return block * (BOTH << (Type::MANTISSA_BITS - 3)) + (EXPONENT << Type::MANTISSA_BITS) * BOTH;
  }

  // Eight neighbouring columns, two to a word.
  static DEV uint4 pairs(u32 word, u32 factor) {
    return {pair<6, 15>(word, factor), pair<3, 12>(word, factor), pair<0, 13>(word, factor), pair<9, 14>(word, factor)};
  }

 private:
  static constexpr u32 BOTH = 0x00010001, SIGNS = 0x8000 * BOTH, MAGNITUDES = (7 << (Type::MANTISSA_BITS - 1)) * BOTH;

  template <int UP> static DEV u32 shifted(u32 word) {
    if constexpr (UP < 0) return word >> -UP;
    else return word << UP;
  }

  template <int MAGNITUDE, int SIGN> static DEV u32 pair(u32 word, u32 factor) {
    constexpr int UP = Type::MANTISSA_BITS - 1 - MAGNITUDE;
    u32 fields = UP == 15 - SIGN ? shifted<UP>(word) & (MAGNITUDES | SIGNS) : (shifted<UP>(word) & MAGNITUDES) | (word << (15 - SIGN) & SIGNS);
    return Type::fma(fields, factor, SIGNS);
  }
};
