// The RMS norm before a projection. A gather applies the gain; the scale, which needs every warp's sum of squares,
// is applied to the outputs.
#pragma once
#include "product/warp_grid.cuh"

// Gains lie in their natural order. A lane's operands have the even pairs of its 8 columns in each of two runs, or the odd ones.
DEV void read_gains(int offset, uint4 (&gains)[2]) {
  uint4 a = *shared<uint4>(offset), b = *shared<uint4>(offset + 64);
  gains[0] = {a.x, a.z, b.x, b.z}, gains[1] = {a.y, a.w, b.y, b.w};
}

template <class S, class K> struct Norm {
  static constexpr int WARPS = WarpGrid<S, K>::COLUMN_WARPS;
  // Unnormed values times a gain could leave fp16's range, so each warp first divides its own by their RMS.
  static constexpr bool RESCALED = S::NORMED && K::Type::NARROW_RANGE && !S::Tiles::IN_DIGITS;

  // Some models store a gain less a constant.
  static DEV float gain(float stored) {
    if constexpr (requires { S::GAIN_OFFSET; }) return stored + S::GAIN_OFFSET;
    else return stored;
  }

  // A pair of values, times an EXACT factor and their gains, rounded once.
  static DEV u32 gained(u32 pair, u32 gains, float factor) {
    using Type = typename K::Type;
    constexpr u32 NEGATIVE_ZEROS = 0x80008000;
    if constexpr (RESCALED) pair = Type::fma(pair, Type::pack(factor, factor), NEGATIVE_ZEROS);
    if constexpr (requires { S::GAIN_OFFSET; }) {
      static_assert(S::GAIN_OFFSET == 1, "gains in registers have no other offset");
      return Type::fma(pair, gains, pair);
    }
    return Type::fma(pair, gains, NEGATIVE_ZEROS);
  }

  static DEV uint4 gained(uint4 x, uint4 gains, float factor) {
    return {gained(x.x, gains.x, factor), gained(x.y, gains.y, factor), gained(x.z, gains.z, factor), gained(x.w, gains.w, factor)};
  }

  // Records one warp's sum of squares over COLUMNS of a row, and returns the factor for those columns. An EXACT
  // one is a power of two that fp16 holds.
  template <int COLUMNS, bool EXACT = false> static DEV float note(int warp, int row, float total, bool first_chunk, bool writes) {
    float mean = total * (1.f / COLUMNS) + 1e-20f, factor = RESCALED ? inverse_root(mean) : 1.f;
    if constexpr (RESCALED && EXACT) factor = as_float(as_bits(fminf(factor, 0x1p15f)) & 0x7f800000);
    if (writes) {
      squares(warp, row) = first_chunk ? total : squares(warp, row) + total;
      if constexpr (RESCALED) divisor(warp, row) = EXACT ? as_float(0x7f000000 - as_bits(factor)) : mean * factor;
    }
    return factor;
  }

  // Digits are scaled too, with or without a norm.
  static DEV void note_quantum(int warp, int row, float quantum) { divisor(warp, row) = quantum; }

  // Undoes either factor, in the sums of the chunk last noted.
  static DEV float chunk_scale(int warp, int row) { return RESCALED || S::Tiles::IN_DIGITS ? divisor(warp, row) : 1.f; }

  // Call after a barrier that follows the last chunk.
  static DEV float output_scale(int row) {
    if constexpr (S::NORMED) {
      float total = sum_of<WARPS>([&](int warp) { return squares(warp, row); });
      // An overflowed sum would make the scale 0, and hide the overflow behind finite logits.
      return inverse_root(total * (1.f / S::COLUMNS) + S::EPSILON) + (total - total);
    }
    return 1.f;
  }

 private:
  static DEV float& squares(int warp, int row) { return shared<float>(S::NORM_SUMS)[row * WARPS + warp]; }
  static DEV float& divisor(int warp, int row) { return shared<float>(S::NORM_SUMS)[(S::BATCH + row) * WARPS + warp]; }
};
