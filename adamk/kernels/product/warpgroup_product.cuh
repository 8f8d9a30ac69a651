// The product of a frame of 16-bit weights with up to 64 rows of activations, by Hopper's warpgroup instruction.
//
// Four warps multiply as one. Each holds 16 batch rows in its registers, as wgmma's A operand. The tile is the B operand,
// which the tensor cores read from the frame themselves, and only once. They take it unit by unit, and swizzled.
#pragma once
#include "product/tile_product.cuh"

// Lane i holds weight rows 2 * (i % 4) and the next of each group, for batch rows i / 4 and i / 4 + 8.
template <class S, class K> struct WarpgroupSums {
  static constexpr int GROUPS = S::TILE_ROWS / GROUP_ROWS, QUADS = 4, SWIZZLE_BYTES = GROUP_ROWS * UNIT_BYTES;
  static constexpr int ROUND_COLUMNS = K::CONSUMER_WARPS * UNIT_COLUMNS, UNITS = ceil_div(S::TILE_COLUMNS, ROUND_COLUMNS);
  static constexpr bool RAGGED = S::COLUMNS % S::TILE_COLUMNS || S::TILE_COLUMNS % ROUND_COLUMNS;
  static_assert(S::BATCH == FRAGMENT_ROWS && S::BATCH_SPLITS == WARPGROUP_WARPS, "a warpgroup has all rows");
  static_assert(K::RING % SWIZZLE_BYTES == 0 && K::FRAME_BYTES % SWIZZLE_BYTES == 0, "a frame starts where the swizzle does");

  float c[GROUPS * QUADS] = {};

  // The tile has `columns` valid columns. A fence must stand between the frame's barrier and this.
  template <class Inputs> DEV void add(int frame, Inputs activations, int columns, int warpgroup, int) {
    start(c, frame, activations, columns, warpgroup);
    end_warpgroup_products(c);
  }

  // The frame and the sums are in use until `end_warpgroup_products`.
  template <class Inputs> static DEV void start(float (&c)[GROUPS * QUADS], int frame, Inputs activations, int columns, int warpgroup) {
    u32 first = uniform(swizzled_rows(frame + warpgroup * S::TILE_ROWS * UNIT_BYTES));
    if constexpr (RAGGED) columns = uniform(columns - warpgroup * UNIT_COLUMNS);
    begin_warpgroup_products(c);
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      if (RAGGED && unit * ROUND_COLUMNS >= columns) break;
#pragma unroll
      for (int i = 0; i < UNIT_FRAGMENTS; i++)
        K::Type::warpgroup_mma(c, activations.at(unit, i), first + (unit * WARPGROUPS * S::TILE_ROWS * UNIT_BYTES + i * FRAGMENT_COLUMNS * 2) / 16);
    }
    commit_warpgroup_products();
  }

  DEV float sum(int group, int quad) const { return c[group * QUADS + quad]; }
  DEV void resume(int group, int quad, float sum) { c[group * QUADS + quad] = sum; }
};

struct WarpgroupTiles : DenseTiles {
  enum : bool { SWIZZLED = true };
  template <class S, class K> using Sums = WarpgroupSums<S, K>;
};
