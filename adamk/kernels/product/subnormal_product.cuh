// The product of a frame of symmetric 4-bit weights with bf16 activations in registers, for which a code is only masked.
//
// A code at the bottom of a bf16 is a subnormal, and so proportional to the integer that it spells. The tensor cores take it as
// it is. The activations are scaled up to meet it, and each group's sum starts from what the zero point takes off. Both are done
// once for a chunk, so this pays where a chunk meets several frames.
#pragma once
#include "product/direct_gather.cuh"
#include "product/packed_product.cuh"

// A word's codes at bits 0 and 16 are multiples of 2^-133, and those at bits 4 and 20 of 2^-129.
constexpr u32 LOW_CODES = 0x000f000f, HIGH_CODES = 0x00f000f0, NEGATIVE_PAIR = 0x80008000;
// So their activations are multiplied by 2^64 and 2^60, which is exact wherever halves are.
constexpr u32 LOW_FACTORS = 0x5f805f80, HIGH_FACTORS = 0x5d805d80;
constexpr float SUBNORMAL_GAIN = 0x1p69f;

template <class S, class K> struct SubnormalGather : DirectGather<S, K> {
  using Direct = DirectGather<S, K>;
  static constexpr int UNITS = Direct::UNITS, OCTETS = Direct::SETS;
  static_assert(!K::Type::NARROW_RANGE && Direct::PIECES == 2, "the factors are bf16, and an octet of a unit is two vectors");

  struct Inputs : HeldInputs<UNITS, 2 * OCTETS> {
    const float (&starts)[UNITS * OCTETS][4];

    DEV float start(int unit, int octet, int i) const { return starts[least(this->first + unit, UNITS - 1) * OCTETS + octet][i]; }
  };

  struct Chunk : Direct::Chunk {
    float starts[UNITS * OCTETS][4] = {};

    DEV Inputs from(int column) const { return {Direct::Chunk::from(column), starts}; }
  };

  static DEV void run(Consumer<K>& c, int chunk, Chunk& held) {
    constexpr u32 LOW = NEGATIVE_PAIR | 0x88888888 & LOW_CODES, HIGH = NEGATIVE_PAIR | 0x88888888 & HIGH_CODES;
    Direct::run(c, chunk, held);
#pragma unroll
    for (int i = 0; i < UNITS * OCTETS * 2; i++) {
      uint4& x = held.x[i];
      x = {Bf16::fma(x.x, LOW_FACTORS, NEGATIVE_PAIR), Bf16::fma(x.y, HIGH_FACTORS, NEGATIVE_PAIR),
           Bf16::fma(x.z, LOW_FACTORS, NEGATIVE_PAIR), Bf16::fma(x.w, HIGH_FACTORS, NEGATIVE_PAIR)};
      float (&start)[4] = held.starts[i / 2];
      if (i % 2 == 0) start[0] = start[1] = start[2] = start[3] = 0;
      Bf16::mma(start, {LOW, LOW, HIGH, HIGH}, x.x, x.y), Bf16::mma(start, {LOW, LOW, HIGH, HIGH}, x.z, x.w);
    }
  }
};

// Sums of a tile's rows over one warp's columns, held as TileSums holds them.
template <class F, class S, class K> struct SubnormalSums {
  using Tile = PackedTile<F, S, K>;
  static constexpr int GROUPS = Tile::GROUPS, QUADS = ceil_div(S::BATCH, QUAD_ROWS), OCTETS = ceil_div(QUADS, 2);
  static_assert(F::BITS == 4 && !F::FLOATING && !F::ZEROS && F::SCALE_COLUMNS >= UNIT_COLUMNS, "a unit has one scale, and 8 for its zero point");

  float c[GROUPS][QUADS] = {};

  template <class Inputs> DEV void add(int frame, Inputs activations, int columns, int warp, int lane) {
    Tile tile(frame, warp, lane);
    tile.template for_each_unit<true>(columns, [&](int unit) {
#pragma unroll
      for (int top = 0; top < GROUPS; top += 2) add_slabs(tile, top, unit, activations);
    });
  }

  DEV float sum(int group, int quad) const { return c[group][quad] * SUBNORMAL_GAIN; }

 private:
  template <class Inputs> DEV void add_slabs(const Tile& tile, int top, int unit, const Inputs& activations) {
    typename Tile::Words upper = tile.words(top, unit), lower = tile.words(top + 1, unit);
    float scales[2] = {tile.scale(top, unit, 0), tile.scale(top + 1, unit, 0)}, whole[OCTETS][4];
#pragma unroll
    for (int i = 0; i < OCTETS * 4; i++) whole[i / 4][i % 4] = activations.start(unit, i / 4, i % 4);
#pragma unroll
    for (int i = 0; i < 2 * Tile::RUNS; i++) {
      int run = i / 2, odd = i % 2;
      u32 u = *upper.run(run) >> 8 * odd, l = *lower.run(run) >> 8 * odd;
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        uint4 x = activations.at(unit, 2 * octet + odd);
        Bf16::mma(whole[octet], {u & LOW_CODES, l & LOW_CODES, u & HIGH_CODES, l & HIGH_CODES}, run ? x.z : x.x, run ? x.w : x.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) {
      int slab = i / QUADS, quad = i % QUADS;
      c[top + slab][quad] += scales[slab] * whole[quad / 2][slab * 2 + quad % 2];
    }
  }
};

template <class F> struct SubnormalTiles : PackedTiles<F> {
  template <class S, class K> using Sums = SubnormalSums<F, S, K>;
};
