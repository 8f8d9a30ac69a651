// A frame of packed weights, as one lane sees it. Columns are dealt to the warps in units of 64, as for 16-bit weights.
#pragma once
#include "product/packed_codes.cuh"
#include "product/tile_product.cuh"

// How the rows of a packed matrix lie in memory; see DenseTiles.
template <class F> struct PackedRows {
  static constexpr int PIECE_ROWS = SLAB_ROWS;
  static constexpr bool LANES_SHARE_INPUTS = true, POLLS_FREELY = true;
  static DEV constexpr u32 bytes(u32 columns) { return ceil_div(columns, RECORD_COLUMNS) * F::RECORD_BYTES; }
};

// A warp's units among the tile's first `columns`. A visit that picks registers by the unit needs them UNROLLED.
template <class S, class K, bool UNROLLED, class Visit> DEV void for_each_unit(int first_column, int columns, Visit visit) {
  constexpr int ROUND_COLUMNS = K::CONSUMER_WARPS * UNIT_COLUMNS, UNITS = ceil_div(S::TILE_COLUMNS, ROUND_COLUMNS);
  constexpr bool RAGGED = S::COLUMNS % S::TILE_COLUMNS || S::TILE_COLUMNS % ROUND_COLUMNS;
  // Without branches between them, one unit's loads overlap another's arithmetic.
  if (!RAGGED || (UNITS - 1) * ROUND_COLUMNS + first_column < columns) {
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) visit(unit);
  } else if constexpr (UNROLLED) {
#pragma unroll
    for (int unit = 0; unit < UNITS - 1; unit++)
      if (unit * ROUND_COLUMNS + first_column < columns) visit(unit);
  } else {
#pragma unroll 1
    for (int unit = 0; unit * ROUND_COLUMNS + first_column < columns; unit++) visit(unit);
  }
}

template <class F, class S, class K> class PackedTile {
 public:
  static constexpr int GROUPS = S::TILE_ROWS / SLAB_ROWS, ROUND_COLUMNS = K::CONSUMER_WARPS * UNIT_COLUMNS;
  static constexpr int RUNS = UNIT_COLUMNS / RUN_COLUMNS, SCALED_RUNS = least(F::SCALE_COLUMNS / RUN_COLUMNS, RUNS);

  // The lane's codes in one unit of one slab.
  struct alignas(F::BITS * 2) Words {
    u32 of[RUNS * F::BITS / 4];
    DEV const u32* run(int index) const { return of + index * F::BITS / 4; }
  };

  DEV PackedTile(int frame, int warp, int lane) : first_column(warp * UNIT_COLUMNS) {
    int record = warp / 2 * F::RECORD_BYTES, group = warp % 2 * UNIT_COLUMNS / F::SCALE_COLUMNS * SLAB_ROWS + lane / 4;
    codes = shared<char>(frame + opaque(record + (warp % 2 * LANES + lane) * (int)sizeof(Words)));
    scales = shared<char>(frame + opaque(record + F::SCALES + group * F::SCALE_BYTES));
    if constexpr (HAS_BLOCKS<F>) zeros = shared<char>(frame + opaque(record + Codes<F, typename K::Type>::block_at(warp % 2, lane)));
    else zeros = shared<char>(frame + opaque(record + F::ZEROS + group * 2));
  }

  template <bool UNROLLED = false, class Visit> DEV void for_each_unit(int columns, Visit visit) const {
    ::for_each_unit<S, K, UNROLLED>(first_column, columns, visit);
  }

  DEV Words words(int slab, int unit) const { return *reinterpret_cast<const Words*>(codes + at(slab, unit)); }
  DEV float scale(int slab, int unit, int run) const {
    return Codes<F, typename K::Type>::scale(scales + at(slab, unit) + run * SLAB_ROWS * F::SCALE_BYTES);
  }
  // Or the stored block.
  DEV const char* stored_zero(int slab, int unit, int run) const { return zeros + at(slab, unit) + run * (HAS_BLOCKS<F> ? 1 : SLAB_ROWS * 2); }
  DEV int zero(int slab, int unit, int run) const { return *reinterpret_cast<const u16*>(stored_zero(slab, unit, run)); }

 private:
  const char *codes, *scales, *zeros;
  int first_column;

  static DEV int at(int slab, int unit) { return slab * PackedRows<F>::bytes(S::TILE_COLUMNS) + unit * PackedRows<F>::bytes(ROUND_COLUMNS); }
};
