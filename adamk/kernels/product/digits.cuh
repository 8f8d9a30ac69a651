// Activations as whole numbers of 23 bits, in three signed bytes, for the integer tensor cores.
//
// A warp's columns of one row and chunk share a quantum, so each is right to one part in 8 million of the largest. A
// unit's 64 columns lie as [3 digits][4 lanes][2 runs][2 halves] words, and a word holds its 4 columns as 0, 2, 1, 3:
// the order in which masks take codes out of packed weights.
#pragma once
#include "core/basics.cuh"

constexpr int DIGITS = 3, DIGIT_BYTES = 64;  // in a unit

struct DigitWriter {
  float quantum, factor;

  // All lanes call this, each with its largest magnitude. One that is not finite makes the quantum so too.
  DEV explicit DigitWriter(float largest) {
    constexpr float MOST = 4e6f;
    quantum = as_float(lane_maximum(as_bits(larger_magnitude(largest, 1e-30f)))) * (1 / MOST), factor = quotient(1.f, quantum);
  }

  // Where the lowest digits of a unit's columns from this one on lie. It is a multiple of 4.
  static DEV int offset(u32 column) { return column / 8 % 4 * 16 + column / 32 % 2 * 8 + column / 4 % 2 * 4; }

  DEV void write(u32* lowest, const float (&x)[4]) const {
    // The sum rounds to a whole number, and leaves the digits in its mantissa, plus 128, 128 and 64.
    constexpr float MAGIC = 0x800000 + 0x408080;
    u32 a = as_bits(fmaf(x[0], factor, MAGIC)), b = as_bits(fmaf(x[1], factor, MAGIC));
    u32 c = as_bits(fmaf(x[2], factor, MAGIC)), d = as_bits(fmaf(x[3], factor, MAGIC));
    u32 even = chosen_bytes(a, c, 0x5140), odd = chosen_bytes(b, d, 0x5140);
    u32 highest = chosen_bytes(chosen_bytes(a, c, 0x62), chosen_bytes(b, d, 0x62), 0x5410);
    lowest[0] = chosen_bytes(even, odd, 0x5410) ^ 0x80808080;
    lowest[DIGIT_BYTES / 4] = chosen_bytes(even, odd, 0x7632) ^ 0x80808080;
    lowest[DIGIT_BYTES / 2] = (highest + 0x40404040) ^ 0x80808080;
  }
};
