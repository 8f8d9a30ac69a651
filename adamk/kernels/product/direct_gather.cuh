// Brings a projection's input straight into the registers from which the tensor cores take it.
//
// A warp multiplies only its own columns, so they need not pass through shared memory, and that room goes to the ring.
// Only a norm's gains lie there. The input is 16 bits wide: halves with a tag each, or packed values behind a counter.
#pragma once
#include "sync/handover.cuh"
#include "product/norm.cuh"
#include "product/tile_product.cuh"

template <class S, class K> struct DirectGather {
  using Type = typename K::Type;
  static constexpr bool COUNTED = S::CHUNK_BUFFERS > 0;
  static constexpr int ROUND_COLUMNS = K::CONSUMER_WARPS * UNIT_COLUMNS, UNITS = ceil_div(S::CHUNK_COLUMNS, ROUND_COLUMNS);
  // A row of a unit is 8 pieces of 16 bytes, which ROW_LANES lanes share. A set is the rows that a warp so holds at once.
  static constexpr int ROW_LANES = S::Tiles::ROW_LANES, PIECES = 8 / ROW_LANES, SET_ROWS = LANES / ROW_LANES;
  static constexpr int SETS = ceil_div(S::BATCH, SET_ROWS), VECTORS = SETS * PIECES;

  struct Chunk {
    uint4 x[UNITS * VECTORS] = {};  // Left undefined, they would take registers from the kernel's start on.

    DEV HeldInputs<UNITS, VECTORS> from(int column) const { return {x, column / ROUND_COLUMNS}; }
  };

  static DEV void begin(Consumer<K>& c) {
    if constexpr (COUNTED) return S::input(c).await_count(c);
    else {
      c.pause();
      if (!S::Tiles::POLLS_FREELY || c.was_idle) S::input(c).watch_half(c, c.watched(S::COLUMNS));
    }
  }

  static DEV void run(Consumer<K>& c, int chunk, Chunk& held) {
    auto input = S::input(c);
    int first = chunk + c.warp * UNIT_COLUMNS, row = S::Tiles::input_row(c.lane);
    // A warp past the input's end reads the last unit again, and a lane past the batch the last row. Neither counts.
    // All other addresses are one base plus a constant, which costs no register.
    auto where = [&](int i) {
      int left = i / VECTORS * ROUND_COLUMNS, top = i % VECTORS / PIECES * SET_ROWS;
      bool wide = is_whole(i / VECTORS), deep = top + SET_ROWS <= S::BATCH;
      int base_row = deep ? row : least(top + row, S::BATCH - 1);
      int byte = (wide ? first : least(first + left, S::COLUMNS - UNIT_COLUMNS)) * 2 + c.lane % ROW_LANES * 16;
      u32 later = input.place(deep * top, wide * left * 2 + i % PIECES * ROW_LANES * 16);
      if constexpr (COUNTED) return opaque_address(input.packed(base_row, byte)) + later;
      else return opaque_address(input.half(base_row, byte)) + later;
    };
    if constexpr (S::NORMED) request_gains(c, chunk);
    if constexpr (COUNTED) {
#pragma unroll
      for (int i = 0; i < UNITS * VECTORS; i++) held.x[i] = load_relaxed_4(where(i));
    } else {
      input.await_halves(c, held.x, where);
    }
    if constexpr (S::NORMED) {
      float factors[SETS];
#pragma unroll
      for (int set = 0; set < SETS; set++) {
        int mine = set * SET_ROWS + row;
        bool writes = mine < S::BATCH && c.lane % ROW_LANES == 0;
        factors[set] = Norm<S, K>::template note<UNITS * UNIT_COLUMNS, true>(c.warp, mine, squares(c, first, set, held), chunk == 0, writes);
      }
      wait_for_copies<0>();
      sync_warp();
      apply_gains(c, held, factors);
    }
  }

 private:
  // Whether every warp has this unit in every chunk.
  static DEV constexpr bool is_whole(int unit) { return (unit + 1) * ROUND_COLUMNS <= (S::COLUMNS - 1) % S::CHUNK_COLUMNS + 1; }

  static DEV void request_gains(Consumer<K>& c, int chunk) {
    sync_warp();  // other lanes may still be reading the previous chunk's gains and factors
#pragma unroll
    for (int unit = 0; unit < UNITS; unit += 4) {
      int byte = ((unit + c.lane / 8) * ROUND_COLUMNS + c.warp * UNIT_COLUMNS) * 2 + c.lane % 8 * 16;
      if (byte < least(S::CHUNK_COLUMNS, S::COLUMNS - chunk) * 2) async_copy(S::ACTIVATIONS + byte, S::gain(c) + (chunk * 2 + byte));
    }
    commit_copies();
  }

  // Of this lane's row. Their sum is on the diagonal of the product of the values with their own transpose.
  static DEV float squares(Consumer<K>& c, int first, int set, const Chunk& held) {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < UNITS * PIECES; i++) {
      uint4 x = held.x[i / PIECES * VECTORS + set * PIECES + i % PIECES];
      if (!is_whole(i / PIECES) && first + i / PIECES * ROUND_COLUMNS >= S::COLUMNS) continue;
      Type::short_mma(sums[0], x.x, x.y, x.x), Type::short_mma(sums[1], x.x, x.y, x.y);
      Type::short_mma(sums[0], x.z, x.w, x.z), Type::short_mma(sums[1], x.z, x.w, x.w);
    }
    float mine = c.lane / 4 % 2 ? sums[0][1] + sums[1][3] : sums[0][0] + sums[1][2];
    return sum_over_lanes<ROW_LANES>(c.lane % 4 == c.lane / 8 ? mine : 0.f);
  }

  static DEV void apply_gains(Consumer<K>& c, Chunk& held, const float (&factors)[SETS]) {
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      if (!is_whole(unit) && unit * ROUND_COLUMNS + c.warp * UNIT_COLUMNS >= S::CHUNK_COLUMNS) break;
      uint4 gains[2];
      read_gains(S::ACTIVATIONS + opaque(c.warp * UNIT_BYTES + c.lane % 4 * 16) + unit * ROUND_COLUMNS * 2, gains);
#pragma unroll
      for (int vector = 0; vector < VECTORS; vector++) {
        uint4& x = held.x[unit * VECTORS + vector];
        x = Norm<S, K>::gained(x, either(PIECES == 2 ? vector % 2 : c.lane / 4 % 2, gains[1], gains[0]), factors[vector / PIECES]);
      }
    }
  }
};
