// Brings the input of many rows into registers by way of bulk copies, once its counter says that it is whole.
//
// Such an input has more bytes than the weights that it meets, so it must arrive while the warps multiply. Each warp has a
// ring of buffers for its own units. It moves a chunk into registers, and at once asks for later units in its place.
#pragma once
#include "sync/handover.cuh"
#include "product/norm.cuh"
#include "product/tile_product.cuh"

template <class S, class K> struct BulkGather {
  using Type = typename K::Type;
  using Grid = WarpGrid<S, K>;
  static constexpr int ROUND_COLUMNS = Grid::COLUMN_WARPS * UNIT_COLUMNS, ROUNDS = ceil_div(S::COLUMNS, ROUND_COLUMNS);
  static constexpr int UNITS = ceil_div(S::CHUNK_COLUMNS, ROUND_COLUMNS), OCTETS = ceil_div(Grid::ROWS, OCTET_ROWS), VECTORS = 2 * OCTETS;
  // Gains wait in shared memory until their chunk is whole, so they have more buffers.
  static constexpr int BUFFERS = S::CHUNK_BUFFERS, BUFFER_BYTES = OCTETS * OCTET_BYTES, GAIN_BUFFERS = S::NORMED * (BUFFERS + UNITS);
  static constexpr int WARP_BYTES = BUFFERS * BUFFER_BYTES + GAIN_BUFFERS * UNIT_BYTES;
  static_assert(K::BULK && S::Tiles::ROW_LANES == 4 && S::COLUMNS % UNIT_COLUMNS == 0, "a copy is whole units, as the product takes them");
  static_assert(BUFFERS <= MOST_INPUT_BUFFERS, "each buffer has a barrier");

  struct Chunk {
    uint4 x[UNITS * VECTORS] = {};  // Left undefined, they would take registers from the kernel's start on.
    bool squared = false;           // whether an earlier block has summed the input's squares

    DEV HeldInputs<UNITS, VECTORS> from(int column) const { return {x, column / ROUND_COLUMNS}; }
  };

  static DEV void begin(Consumer<K>& c) {
    S::input(c).await_count(c);
    fence_before_bulk_reads();
  }

  static DEV void run(Consumer<K>& c, int chunk, Chunk& held) {
    if (chunk == 0) {
      end_reads(c);
#pragma unroll 1
      for (int round = 0; round < least(BUFFERS, ROUNDS); round++) request(c, round);
    }
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      u32 round = (u32)chunk / ROUND_COLUMNS + unit;
      bool exists = ROUNDS % UNITS == 0 || round < ROUNDS, mine = exists && has_unit(c, round);
      // These copies wait for no other SM, so they need no watchdog.
      while (exists && !barrier_passed<true>(barrier(c, round), round / BUFFERS % 2)) {}
#pragma unroll
      for (int i = 0; i < VECTORS; i++) held.x[unit * VECTORS + i] = mine ? shared<uint4>(buffer(c, round))[i * LANES + c.lane] : uint4{};
      // A fence is slow, so buffers are refilled together.
      if (unit % BUFFERS < BUFFERS - 1 && unit < UNITS - 1) continue;
      end_reads(c);
#pragma unroll
      for (int back = unit % BUFFERS; back >= 0; back--) refill(c, round - back);
    }
    if constexpr (S::NORMED) normalise(c, chunk, held);
  }

 private:
  static DEV int buffer(Consumer<K>& c, u32 round) { return S::ACTIVATIONS + c.warp * WARP_BYTES + round % BUFFERS * BUFFER_BYTES; }
  static DEV int gain_buffer(Consumer<K>& c, u32 round) { return buffer(c, 0) + BUFFERS * BUFFER_BYTES + round % GAIN_BUFFERS * UNIT_BYTES; }
  static DEV int barrier(Consumer<K>& c, u32 round) { return K::INPUT_BARRIERS + (c.warp * MOST_INPUT_BUFFERS + round % BUFFERS) * 8; }
  static DEV int column(Consumer<K>& c, u32 round) { return round * ROUND_COLUMNS + Grid::column_warp(c.warp) * UNIT_COLUMNS; }
  static DEV bool has_unit(Consumer<K>& c, u32 round) { return S::COLUMNS % ROUND_COLUMNS == 0 || column(c, round) < S::COLUMNS; }

  static DEV void end_reads(Consumer<K>& c) {
    sync_warp();
    if (c.lane == 0) fence_before_async_access();
  }

  static DEV void request(Consumer<K>& c, u32 round) {
    constexpr int ALL_OCTETS = ceil_div(S::BATCH, OCTET_ROWS);
    int first_row = Grid::first_row(c.warp), octets = Grid::SPLITS * OCTETS == ALL_OCTETS ? OCTETS : least(OCTETS, ALL_OCTETS - first_row / OCTET_ROWS);
    bool copies = octets > 0 && has_unit(c, round);
    if (c.lane != 0) return;
    barrier_arrive_expecting(barrier(c, round), copies ? octets * OCTET_BYTES + S::NORMED * UNIT_BYTES : 0);
    if (!copies) return;
    bulk_copy(buffer(c, round), S::input(c).packed(first_row, column(c, round) * 2), octets * OCTET_BYTES, barrier(c, round));
    if constexpr (S::NORMED) bulk_copy(gain_buffer(c, round), S::gain(c) + column(c, round) * 2, UNIT_BYTES, barrier(c, round));
  }

  // A barrier ends each pass over the input after an even number of phases, so the next starts as the first did.
  static DEV void refill(Consumer<K>& c, u32 round) {
    if (round + BUFFERS < ROUNDS) request(c, round + BUFFERS);
    else if (round < ROUNDS && round / BUFFERS % 2 == 0 && c.lane == 0) barrier_arrive(barrier(c, round));
  }

  static DEV void normalise(Consumer<K>& c, int chunk, Chunk& held) {
    float factors[OCTETS] = {};
    if (Norm<S, K>::RESCALED || !held.squared) {
      float totals[OCTETS] = {};  // The tensor cores would sum these in fewer instructions, but in too many registers.
#pragma unroll
      for (int i = 0; i < UNITS * VECTORS; i++) {
        float& total = totals[i % VECTORS / 2];
        auto add = [&](u32 pair) { total = fmaf(Type::low(pair), Type::low(pair), fmaf(Type::high(pair), Type::high(pair), total)); };
        add(held.x[i].x), add(held.x[i].y), add(held.x[i].z), add(held.x[i].w);
      }
#pragma unroll
      for (float& total : totals) total = sum_over_lanes<4>(total);
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        int row = Grid::first_row(c.warp) + octet * OCTET_ROWS + S::Tiles::input_row(c.lane);
        bool writes = row < S::BATCH && c.lane % 4 == 0;
        factors[octet] = Norm<S, K>::template note<UNITS * UNIT_COLUMNS, true>(Grid::column_warp(c.warp), row, totals[octet], chunk == 0, writes);
      }
      if constexpr (Norm<S, K>::RESCALED) sync_warp();
    }
    held.squared |= chunk + S::CHUNK_COLUMNS >= S::COLUMNS;
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      uint4 gains[2], *x = held.x + unit * VECTORS;
      read_gains(gain_buffer(c, (u32)chunk / ROUND_COLUMNS + unit) + c.lane % 4 * 16, gains);
#pragma unroll
      for (int i = 0; i < VECTORS; i++) x[i] = Norm<S, K>::gained(x[i], gains[i % 2], factors[i / 2]);
    }
  }
};
