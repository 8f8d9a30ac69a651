// Brings a projection's input into shared memory from a packed buffer, once its counter says that it is whole.
//
// The wait is longer than for tagged words, but there are half the bytes, and later chunks arrive while earlier ones
// are multiplied. A warp copies, and norms in place, just the rows and columns that it will multiply.
#pragma once
#include "sync/handover.cuh"
#include "product/norm.cuh"
#include "product/tile_product.cuh"

template <class S, class K> struct CountedGather {
  using Type = typename K::Type;
  using Grid = WarpGrid<S, K>;
  static constexpr int ROUND_COLUMNS = Grid::COLUMN_WARPS * UNIT_COLUMNS, UNITS = ceil_div(S::CHUNK_COLUMNS, ROUND_COLUMNS);
  static constexpr int QUADS = ceil_div(Grid::ROWS, QUAD_ROWS), ROW_BYTES = S::ACTIVATION_ROW_BYTES;
  static constexpr int BUFFERS = S::CHUNK_BUFFERS, SPLIT_BYTES = (Grid::ROWS + S::NORMED) * ROW_BYTES;  // gains come last

  using Chunk = StagedChunk<S>;

  static DEV void begin(Consumer<K>& c) { S::input(c).await_count(c); }

  static DEV void run(Consumer<K>& c, int chunk, Chunk& staged) {
    if constexpr (S::NORMED || S::Tiles::LANES_SHARE_INPUTS) sync_warp();  // lanes share the gains too
#pragma unroll 1
    for (int ahead = chunk ? BUFFERS - 1 : 0; ahead < BUFFERS; ahead++) request(c, chunk + ahead * S::CHUNK_COLUMNS);
    wait_for_copies<BUFFERS - 1>();
    if constexpr (S::NORMED) apply_gain(c, chunk);
    else if constexpr (S::Tiles::LANES_SHARE_INPUTS) sync_warp();
    staged.offset = buffer(c, chunk);
  }

 private:
  static DEV int warp(Consumer<K>& c) { return Grid::column_warp(c.warp); }
  static DEV int buffer(Consumer<K>& c, u32 chunk) {
    return S::ACTIVATIONS + chunk / S::CHUNK_COLUMNS % BUFFERS * (Grid::SPLITS * SPLIT_BYTES) + Grid::split(c.warp) * SPLIT_BYTES;
  }
  static DEV bool has_row(Consumer<K>& c, int quad) {
    return Grid::SPLITS > 1 && Grid::SPLITS * Grid::ROWS == S::BATCH || Grid::first_row(c.warp) + quad * QUAD_ROWS + c.lane / 8 < S::BATCH;
  }

  static DEV bool has_unit(Consumer<K>& c, int chunk, int unit) {
    return S::COLUMNS % S::CHUNK_COLUMNS == 0 && (unit + 1) * ROUND_COLUMNS <= S::CHUNK_COLUMNS ||
           chunk + unit * ROUND_COLUMNS + warp(c) * UNIT_COLUMNS < S::COLUMNS;
  }

  static DEV void request(Consumer<K>& c, int chunk) {
    if (chunk < S::COLUMNS) {
      auto input = S::input(c);
      int byte = warp(c) * UNIT_BYTES + c.lane % 8 * 16, to = opaque(buffer(c, chunk) + c.lane / 8 * ROW_BYTES + byte);
      u64 from = input.packed(Grid::first_row(c.warp) + c.lane / 8, chunk * 2 + byte);
#pragma unroll
      for (int unit = 0; unit < UNITS; unit++) {
        int left = unit * ROUND_COLUMNS * 2;
        if (!has_unit(c, chunk, unit)) break;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++)
          if (has_row(c, quad)) async_copy(to + quad * QUAD_ROWS * ROW_BYTES + left, from + input.place(quad * QUAD_ROWS, left));
        if constexpr (S::NORMED)
          if (c.lane < 8 && chunk * 2 + left + byte < S::COLUMNS * 2)
            async_copy(to + Grid::ROWS * ROW_BYTES + left, S::gain(c) + (chunk * 2 + byte) + left);
      }
    }
    commit_copies();
  }

  static DEV void apply_gain(Consumer<K>& c, int chunk) {
    sync_warp();
    int start = buffer(c, chunk) + warp(c) * UNIT_BYTES;
    // The gains are in their natural order, so a lane picks the four words that match its fragment.
    u32 gains[UNITS][4];
#pragma unroll
    for (int i = 0; i < UNITS * 4; i++) {
      int unit = i / 4, byte = i % 4 / 2 * 64 + c.lane % 4 * 16 + i % 2 * 8 + c.lane % 8 / 4 * 4;
      bool valid = chunk + unit * ROUND_COLUMNS + warp(c) * UNIT_COLUMNS + byte / 2 < S::COLUMNS;
      if (S::COLUMNS % S::CHUNK_COLUMNS == 0 && S::CHUNK_COLUMNS % ROUND_COLUMNS == 0) valid = true;
      gains[unit][i % 4] = valid ? *shared<u32>(start + Grid::ROWS * ROW_BYTES + unit * ROUND_COLUMNS * 2 + byte) : 0;
    }
#pragma unroll(UNITS > 2 ? 1 : QUADS)
    for (int quad = 0; quad < QUADS; quad++) {
      int row = quad * QUAD_ROWS + c.lane / 8, first = start + row * ROW_BYTES + c.lane % 8 * 16;
      auto holds = [&](int unit) { return has_row(c, quad) && has_unit(c, chunk, unit); };
      uint4 x[UNITS];
#pragma unroll
      for (int unit = 0; unit < UNITS; unit++) x[unit] = holds(unit) ? *shared<uint4>(first + unit * ROUND_COLUMNS * 2) : uint4{0, 0, 0, 0};
      auto squared = [](u32 pair) { return Type::low(pair) * Type::low(pair) + Type::high(pair) * Type::high(pair); };
      float total = sum_over_lanes<8>(sum_of<UNITS>([&](int i) {
        return (squared(x[i].x) + squared(x[i].y)) + (squared(x[i].z) + squared(x[i].w));
      }));
      float factor = Norm<S, K>::template note<UNITS * UNIT_COLUMNS>(warp(c), Grid::first_row(c.warp) + row, total, chunk == 0, has_row(c, quad) && c.lane % 8 == 0);
      auto gained = [&](u32 pair, u32 gain) {
        return Type::pack(Type::low(pair) * factor * Norm<S, K>::gain(Type::low(gain)), Type::high(pair) * factor * Norm<S, K>::gain(Type::high(gain)));
      };
#pragma unroll
      for (int i = 0; i < UNITS; i++)
        if (holds(i))
          *shared<uint4>(first + i * ROUND_COLUMNS * 2) = {gained(x[i].x, gains[i][0]), gained(x[i].y, gains[i][1]),
                                                           gained(x[i].z, gains[i][2]), gained(x[i].w, gains[i][3])};
    }
    sync_warp();
  }
};
