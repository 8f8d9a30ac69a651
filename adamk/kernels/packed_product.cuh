// The product of a page of packed weights with rows of activations.
//
// Columns are dealt to the warps in units of 64, as for 16-bit weights. Two slabs make the 16 rows of mma.m16n8k16's
// A operand, and its 8 columns of B are two quads of batch rows. The tensor core sums a group's whole numbers in
// float32, and the scale is applied to that sum, so no weight is ever rounded.
#pragma once
#include "packed_codes.cuh"
#include "tile_product.cuh"

// Sums of a tile's rows over one warp's columns, held as TileSums holds them.
template <class F, class S, class K> struct PackedSums {
  using Unpack = Codes<F, typename K::Type>;
  static constexpr int GROUPS = S::TILE_ROWS / SLAB_ROWS, QUADS = ceil_div(K::BATCH, QUAD_ROWS), OCTETS = ceil_div(QUADS, 2);
  static constexpr int ROUND_COLUMNS = K::CONSUMER_WARPS * UNIT_COLUMNS, UNITS = ceil_div(S::TILE_COLUMNS, ROUND_COLUMNS);
  static constexpr int ROUND_BYTES = ROUND_COLUMNS / RECORD_COLUMNS * F::RECORD_BYTES;
  static constexpr int SLAB_BYTES = ceil_div(S::TILE_COLUMNS, RECORD_COLUMNS) * F::RECORD_BYTES;
  static constexpr int RUNS = UNIT_COLUMNS / RUN_COLUMNS, SCALED_RUNS = least(F::SCALE_COLUMNS / RUN_COLUMNS, RUNS);
  static constexpr int LANE_WORDS = RUNS * Unpack::RUN_WORDS;
  static constexpr bool RAGGED = S::COLUMNS % S::TILE_COLUMNS || S::TILE_COLUMNS % ROUND_COLUMNS;

  float c[GROUPS][QUADS] = {};

  // `activations` is the offset of the tile's first column in batch row 0; the tile has `columns` valid columns.
  DEV void add(int page, int activations, int columns, int warp, int lane) {
    int record = warp / 2 * F::RECORD_BYTES, group = warp % 2 * UNIT_COLUMNS / F::SCALE_COLUMNS * SLAB_ROWS + lane / 4;
    int row = lane / 4 % 2 * QUAD_ROWS + lane / 8;
    Cursor at = {
        shared<char>(page + opaque(record + (warp % 2 * LANES + lane) * LANE_WORDS * 4)),
        shared<char>(page + opaque(record + F::SCALES + group * F::SCALE_BYTES)),
        shared<char>(page + opaque(record + F::ZEROS + group * 2)),
        shared<char>(activations + opaque(least(row, K::BATCH - 1) * S::ACTIVATION_ROW_BYTES + warp * UNIT_BYTES + lane % 4 * 16)),
        row,
    };
    // Without branches between them, one unit's loads overlap another's arithmetic.
    if (!RAGGED || (UNITS - 1) * ROUND_COLUMNS + warp * UNIT_COLUMNS < columns) {
#pragma unroll
      for (int unit = 0; unit < UNITS; unit++) add_unit(at, unit);
    } else {
#pragma unroll 1
      for (int unit = 0; unit * ROUND_COLUMNS + warp * UNIT_COLUMNS < columns; unit++) add_unit(at, unit);
    }
  }

  DEV float sum(int group, int quad) const { return c[group][quad] * Unpack::GAIN; }

 private:
  struct Cursor {
    const char *codes, *scales, *zeros, *inputs;
    int row;
  };
  struct alignas(LANE_WORDS * 4) Words {
    u32 of[LANE_WORDS];
  };

  DEV void add_unit(const Cursor& at, int unit) {
    uint4 even[OCTETS] = {}, odd[OCTETS] = {};  // pairs of columns: x and y are in the first run, z and w in the second
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const char* inputs = at.inputs + octet * 2 * QUAD_ROWS * S::ACTIVATION_ROW_BYTES + unit * ROUND_COLUMNS * 2;
      if (octet * 2 * QUAD_ROWS + at.row < K::BATCH)
        even[octet] = *reinterpret_cast<const uint4*>(inputs), odd[octet] = *reinterpret_cast<const uint4*>(inputs + UNIT_BYTES / 2);
    }
#pragma unroll
    for (int top = 0; top < GROUPS; top += 2) {
      int slabs[2] = {top * SLAB_BYTES + unit * ROUND_BYTES, (top + 1) * SLAB_BYTES + unit * ROUND_BYTES};
      Words words[2] = {*reinterpret_cast<const Words*>(at.codes + slabs[0]), *reinterpret_cast<const Words*>(at.codes + slabs[1])};
#pragma unroll
      for (int first = 0; first < RUNS; first += SCALED_RUNS) {
        float scales[2], whole[OCTETS][4] = {};
        u32 offsets[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
          scales[i] = Unpack::scale(at.scales + slabs[i] + first * SLAB_ROWS * F::SCALE_BYTES);
          offsets[i] = Unpack::offset(at.zeros + slabs[i] + first * SLAB_ROWS * 2);
        }
#pragma unroll
        for (int run = first; run < first + SCALED_RUNS; run++) {
          uint4 upper = Unpack::pairs(words[0].of + run * Unpack::RUN_WORDS, offsets[0]);
          uint4 lower = Unpack::pairs(words[1].of + run * Unpack::RUN_WORDS, offsets[1]);
#pragma unroll
          for (int octet = 0; octet < OCTETS; octet++) {
            uint4 e = even[octet], o = odd[octet];
            K::Type::mma(whole[octet], {upper.x, lower.x, upper.z, lower.z}, run ? e.z : e.x, run ? e.w : e.y);
            K::Type::mma(whole[octet], {upper.y, lower.y, upper.w, lower.w}, run ? o.z : o.x, run ? o.w : o.y);
          }
        }
#pragma unroll
        for (int i = 0; i < 2 * QUADS; i++) c[top + i / QUADS][i % QUADS] += scales[i / QUADS] * whole[i % QUADS / 2][i / QUADS * 2 + i % QUADS % 2];
      }
    }
  }
};

// How a projection reads a packed matrix; see DenseTiles.
template <class F> struct PackedTiles {
  static constexpr int PIECE_ROWS = SLAB_ROWS;
  static constexpr bool LANES_SHARE_INPUTS = true;
  static DEV constexpr u32 bytes(u32 columns) { return ceil_div(columns, RECORD_COLUMNS) * F::RECORD_BYTES; }
  template <class S, class K> using Sums = PackedSums<F, S, K>;
};
