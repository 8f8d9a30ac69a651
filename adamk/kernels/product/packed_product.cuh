// The product of a frame of packed weights with rows of 16-bit activations.
//
// Two slabs make the 16 rows of mma.m16n8k16's A operand, and its 8 columns of B are two quads of batch rows. The
// tensor core sums a group's codes in float32, and the scale is applied to that sum, so no weight is ever rounded.
#pragma once
#include "product/packed_tile.cuh"

// Sums of a tile's rows over one warp's columns, held as TileSums holds them.
template <class F, class S, class K> struct PackedSums {
  using Tile = PackedTile<F, S, K>;
  using Unpack = Codes<F, typename K::Type>;
  static constexpr int GROUPS = Tile::GROUPS, QUADS = ceil_div(S::BATCH, QUAD_ROWS), OCTETS = ceil_div(QUADS, 2);

  float c[GROUPS][QUADS] = {};

  template <class Inputs> DEV void add(int frame, Inputs activations, int columns, int warp, int lane) {
    int row = S::Tiles::input_row(lane);
    const char* inputs = nullptr;
    if constexpr (!HELD<Inputs>)
      inputs = shared<char>(activations + opaque(least(row, S::BATCH - 1) * S::ACTIVATION_ROW_BYTES + warp * UNIT_BYTES + lane % 4 * 16));
    Tile tile(frame, warp, lane);
    tile.template for_each_unit<HELD<Inputs>>(columns, [&](int unit) {
      uint4 even[OCTETS] = {}, odd[OCTETS] = {};  // pairs of columns: x and y are in the first run, z and w in the second
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        if constexpr (HELD<Inputs>) {
          even[octet] = activations.at(unit, 2 * octet), odd[octet] = activations.at(unit, 2 * octet + 1);
        } else {
          auto mine = reinterpret_cast<const uint4*>(inputs + octet * 2 * QUAD_ROWS * S::ACTIVATION_ROW_BYTES + unit * Tile::ROUND_COLUMNS * 2);
          if (octet * 2 * QUAD_ROWS + row < S::BATCH) even[octet] = mine[0], odd[octet] = mine[4];
        }
      }
#pragma unroll
      for (int top = 0; top < GROUPS; top += 2) add_slabs(tile, top, unit, even, odd);
    });
  }

  DEV float sum(int group, int quad) const { return c[group][quad] * Unpack::GAIN; }

 private:
  DEV void add_slabs(const Tile& tile, int top, int unit, const uint4 (&even)[OCTETS], const uint4 (&odd)[OCTETS]) {
    typename Tile::Words words[2] = {tile.words(top, unit), tile.words(top + 1, unit)};
#pragma unroll
    for (int first = 0; first < Tile::RUNS; first += Tile::SCALED_RUNS) {
      float scales[2] = {tile.scale(top, unit, first), tile.scale(top + 1, unit, first)}, whole[OCTETS][4] = {};
      u32 offsets[2] = {Unpack::offset(tile.stored_zero(top, unit, first)), Unpack::offset(tile.stored_zero(top + 1, unit, first))};
#pragma unroll
      for (int run = first; run < first + Tile::SCALED_RUNS; run++) {
        if (HAS_BLOCKS<F> && run > first)
          offsets[0] = Unpack::offset(tile.stored_zero(top, unit, run)), offsets[1] = Unpack::offset(tile.stored_zero(top + 1, unit, run));
        uint4 upper = Unpack::pairs(words[0].run(run), offsets[0]), lower = Unpack::pairs(words[1].run(run), offsets[1]);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          uint4 e = even[octet], o = odd[octet];
          K::Type::mma(whole[octet], {upper.x, lower.x, upper.z, lower.z}, run ? e.z : e.x, run ? e.w : e.y);
          K::Type::mma(whole[octet], {upper.y, lower.y, upper.w, lower.w}, run ? o.z : o.x, run ? o.w : o.y);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * QUADS; i++) {
        int slab = i / QUADS, quad = i % QUADS;
        c[top + slab][quad] += scales[slab] * whole[quad / 2][slab * 2 + quad % 2];
      }
    }
  }
};

template <class F> struct PackedTiles : PackedRows<F> {
  static constexpr bool IN_DIGITS = false;
  static constexpr int INPUT_BYTES = UNIT_BYTES, ROW_LANES = 4;
  static DEV int input_row(int lane) { return lane / 4 % 2 * QUAD_ROWS + lane / 8; }
  template <class S, class K> using Sums = PackedSums<F, S, K>;
};
