// The product of a frame of integer weights with a few rows of activations in digits.
//
// Turning codes into 16-bit numbers takes longer than bringing them from memory. As signed bytes they need a mask at
// most, and mma.m16n8k32 takes twice as many. Its columns of B hold the digits of two batch rows: column n has digit
// n / 4 * 2 + n % 2 of row n / 2 % 2. Sums are exact up to the group's scale.
#pragma once
#include "product/digits.cuh"
#include "product/packed_tile.cuh"

// Sums of a tile's rows over one warp's columns, held as TileSums holds them, in units of the digits' quantum.
template <class F, class S, class K> struct DigitSums {
  using Tile = PackedTile<F, S, K>;
  static constexpr int GROUPS = Tile::GROUPS, QUADS = 1, DUOS = ceil_div(S::BATCH, 2), INPUT_BYTES = DIGITS * DIGIT_BYTES;
  static constexpr int MIDDLE = 1 << (F::BITS - 1), ONE = 1 << (8 - F::BITS);  // a code sits at the top of its byte
  static_assert(S::BATCH <= QUAD_ROWS && !F::FLOATING, "digits of up to four rows meet integer codes");

  float c[GROUPS][DUOS] = {};

  DEV void add(int frame, int activations, int columns, int warp, int lane) {
    int row = lane / 8 % 2, digit = lane / 16 * 2 + lane / 4 % 2;
    int first = least(row, S::BATCH - 1) * S::ACTIVATION_ROW_BYTES + warp * INPUT_BYTES + least(digit, DIGITS - 1) * DIGIT_BYTES;
    const char* inputs = shared<char>(activations + opaque(first + lane % 4 * 16));
    Tile tile(frame, warp, lane);
    tile.for_each_unit(columns, [&](int unit) {
      uint4 x[DUOS] = {};
#pragma unroll
      for (int duo = 0; duo < DUOS; duo++)
        if (digit < DIGITS && 2 * duo + row < S::BATCH)
          x[duo] = *reinterpret_cast<const uint4*>(inputs + 2 * duo * S::ACTIVATION_ROW_BYTES + unit * K::CONSUMER_WARPS * INPUT_BYTES);
      add_unit(tile, unit, x);
    });
  }

  // Lanes two apart hold the low digits and the high one of the same rows.
  DEV float sum(int group, int) const {
    bool high = lane_index() & 2;
    float weight = high ? 65536.f / ONE : 1.f / ONE, first = c[group][0] * weight, last = c[group][DUOS - 1] * weight;
    return (high ? last : first) + from_partner(high ? first : last, 2);
  }

 private:
  // A lane's 8 columns of a run, as (code - MIDDLE) * ONE.
  static DEV uint2 signed_bytes(const u32* words) {
    if constexpr (F::BITS == 8) return {words[0] ^ 0x80808080, words[1] ^ 0x80808080};
    else return {flip_and_mask(words[0] << 4, 0x80808080, 0xf0f0f0f0), flip_and_mask(words[0], 0x80808080, 0xf0f0f0f0)};
  }

  DEV void add_unit(const Tile& tile, int unit, const uint4 (&x)[DUOS]) {
    typename Tile::Words words[GROUPS];
#pragma unroll
    for (int slab = 0; slab < GROUPS; slab++) words[slab] = tile.words(slab, unit);
#pragma unroll
    for (int first = 0; first < Tile::RUNS; first += Tile::SCALED_RUNS) {
      // The last entry is for a matrix of ones, by which other zero points are made up for.
      int whole[GROUPS / 2 + 1][DUOS][4] = {};
#pragma unroll
      for (int run = first; run < first + Tile::SCALED_RUNS; run++) {
        auto multiply = [&](int pair, uint4 a) {
#pragma unroll
          for (int duo = 0; duo < DUOS; duo++) integer_mma(whole[pair][duo], a, run ? x[duo].z : x[duo].x, run ? x[duo].w : x[duo].y);
        };
#pragma unroll
        for (int pair = 0; pair < GROUPS / 2; pair++) {
          uint2 upper = signed_bytes(words[2 * pair].run(run)), lower = signed_bytes(words[2 * pair + 1].run(run));
          multiply(pair, {upper.x, lower.x, upper.y, lower.y});
        }
        constexpr u32 ONES = ONE * 0x01010101;
        if constexpr (F::ZEROS > 0) multiply(GROUPS / 2, {ONES, ONES, ONES, ONES});
      }
#pragma unroll
      for (int i = 0; i < GROUPS * DUOS; i++) {
        int slab = i / DUOS, duo = i % DUOS;
        const int *mine = whole[slab / 2][duo] + slab % 2 * 2, *ones = whole[GROUPS / 2][duo];
        int sum = mine[0] + mine[1] * 256;
        if constexpr (F::ZEROS > 0) sum += (MIDDLE - tile.zero(slab, unit, first)) * (ones[0] + ones[1] * 256);
        c[slab][duo] += tile.scale(slab, unit, first) * (float)sum;
      }
    }
  }
};

template <class F> struct DigitTiles : PackedRows<F> {
  static constexpr bool IN_DIGITS = true;
  static constexpr int INPUT_BYTES = DIGITS * DIGIT_BYTES;
  template <class S, class K> using Sums = DigitSums<F, S, K>;
};
