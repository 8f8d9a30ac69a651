// Brings the input of a warpgroup's product into registers by way of bulk copies, once its counter says that it is whole.
//
// Each warp has a ring of buffers for its own fragments, a chunk to a buffer. It moves a chunk into registers, and at once
// asks for a later one in its place. The product leaves the warps little else to do, so these few instructions set its pace.
#pragma once
#include "sync/handover.cuh"
#include "product/norm.cuh"

template <class S, class K> struct FragmentGather {
  using Type = typename K::Type;
  using Grid = WarpGrid<S, K>;
  static constexpr int ROUND_COLUMNS = WARPGROUPS * UNIT_COLUMNS, UNITS = ceil_div(S::CHUNK_COLUMNS, ROUND_COLUMNS);
  static constexpr int CHUNKS = ceil_div(S::COLUMNS, S::CHUNK_COLUMNS), BUFFERS = S::CHUNK_BUFFERS, BUFFER_BYTES = UNITS * FRAGMENT_UNIT_BYTES;
  static constexpr bool RAGGED = S::COLUMNS % (UNITS * ROUND_COLUMNS);
  static_assert(K::BULK && Grid::COLUMN_WARPS == WARPGROUPS && S::COLUMNS % UNIT_COLUMNS == 0, "a copy is whole units of one warpgroup");
  static_assert(BUFFERS <= MOST_INPUT_BUFFERS, "each buffer has a barrier");

  struct Chunk {
    uint4 x[UNITS * UNIT_FRAGMENTS] = {};
    bool squared = false;  // whether an earlier block has summed the input's squares

    DEV HeldInputs<UNITS, UNIT_FRAGMENTS> from(int column) const { return {x, column / ROUND_COLUMNS}; }
  };

  static DEV void begin(Consumer<K>& c) {
    if constexpr (S::NORMED)
      for (int byte = c.tid * 16; byte < S::COLUMNS * 2; byte += c.THREADS * 16) *shared<uint4>(S::GAINS + byte) = read_only<uint4>(S::gain(c) + byte);
    S::input(c).await_count(c);
    fence_before_bulk_reads();
  }

  static DEV void run(Consumer<K>& c, int column, Chunk& held) {
    int warp = uniform(c.warp);
    u32 chunk = uniform((u32)column / S::CHUNK_COLUMNS);
    if (chunk == 0) {
      end_reads();
#pragma unroll 1
      for (int early = 0; early < least(BUFFERS, CHUNKS); early++) request(c, warp, early);
    }
    // These copies wait for no other SM, so they need no watchdog.
    while (!barrier_passed<true>(barrier(warp, chunk), chunk / BUFFERS % 2)) {}
    const uint4* fragments = shared<uint4>(buffer(warp, chunk)) + c.lane;
#pragma unroll
    for (int i = 0; i < UNITS * UNIT_FRAGMENTS; i++) held.x[i] = i / UNIT_FRAGMENTS < units(warp, chunk) ? fragments[i * LANES] : uint4{};
    end_reads();
    // A barrier ends each pass over the input after an even number of phases, so the next starts as the first did.
    if (chunk + BUFFERS < CHUNKS) request(c, warp, chunk + BUFFERS);
    else if (chunk / BUFFERS % 2 == 0 && is_elected()) barrier_arrive_expecting(barrier(warp, chunk), 0);
    if constexpr (S::NORMED) normalise(c, column, held);
  }

 private:
  static DEV int buffer(int warp, u32 chunk) { return S::ACTIVATIONS + (warp * BUFFERS + chunk % BUFFERS) * BUFFER_BYTES; }
  static DEV int barrier(int warp, u32 chunk) { return K::INPUT_BARRIERS + (warp * MOST_INPUT_BUFFERS + chunk % BUFFERS) * 8; }
  static DEV int first_column(int warp, u32 chunk) { return chunk * S::CHUNK_COLUMNS + Grid::column_warp(warp) * UNIT_COLUMNS; }
  static DEV int units(int warp, u32 chunk) { return RAGGED ? least(ceil_div(S::COLUMNS - first_column(warp, chunk), ROUND_COLUMNS), UNITS) : UNITS; }
  static DEV void end_reads() { fence_before_bulk_copies(), sync_warp(); }

  static DEV void request(Consumer<K>& c, int warp, u32 chunk) {
    bool has_rows = S::BATCH > (WARPGROUP_WARPS - 1) * FRAGMENT_ROWS || Grid::first_row(warp) < S::BATCH;
    int bytes = has_rows * units(warp, chunk) * FRAGMENT_UNIT_BYTES;
    if (!is_elected()) return;
    barrier_arrive_expecting(barrier(warp, chunk), bytes);
    if (bytes) bulk_copy(buffer(warp, chunk), S::input(c).fragment(Grid::first_row(warp), first_column(warp, chunk)), bytes, barrier(warp, chunk));
  }

  // A fragment's words x and z are of the lane's upper row, and y and w of its lower.
  static DEV void normalise(Consumer<K>& c, int column, Chunk& held) {
    float factors[2] = {};
    if (Norm<S, K>::RESCALED || !held.squared) {
      auto add = [](float total, u32 pair) { return fmaf(Type::low(pair), Type::low(pair), fmaf(Type::high(pair), Type::high(pair), total)); };
      float totals[4] = {};
#pragma unroll
      for (uint4 x : held.x) totals[0] = add(totals[0], x.x), totals[1] = add(totals[1], x.y), totals[2] = add(totals[2], x.z), totals[3] = add(totals[3], x.w);
#pragma unroll
      for (int lower = 0; lower < 2; lower++) {
        int row = Grid::first_row(c.warp) + lower * OCTET_ROWS + c.lane / 4;
        float total = sum_over_lanes<4>(totals[lower] + totals[lower + 2]);
        bool writes = row < S::BATCH && c.lane % 4 == 0;
        factors[lower] = Norm<S, K>::template note<UNITS * UNIT_COLUMNS, true>(Grid::column_warp(c.warp), row, total, column == 0, writes);
      }
      if constexpr (Norm<S, K>::RESCALED) sync_warp();
    }
    held.squared |= column + S::CHUNK_COLUMNS >= S::COLUMNS;
#pragma unroll
    for (int i = 0; i < UNITS * UNIT_FRAGMENTS; i++) {
      int unit = column + Grid::column_warp(c.warp) * UNIT_COLUMNS + i / UNIT_FRAGMENTS * ROUND_COLUMNS;
      const u32* gains = shared<u32>(S::GAINS + (RAGGED && unit >= S::COLUMNS ? 0 : unit * 2) + c.lane % 4 * 4) + i % UNIT_FRAGMENTS * 8;
      auto gained = [&](u32 pair, int word) { return Norm<S, K>::gained(pair, gains[word / 2 * 4], factors[word % 2]); };
      uint4& x = held.x[i];
      x = {gained(x.x, 0), gained(x.y, 1), gained(x.z, 2), gained(x.w, 3)};
    }
  }
};
