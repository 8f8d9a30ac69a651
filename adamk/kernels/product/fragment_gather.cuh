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
  static constexpr int CHUNK_FRAMES = ceil_div(S::PARTS * S::BLOCK_OUTPUTS, S::TILE_ROWS) * ceil_div(S::CHUNK_COLUMNS, S::TILE_COLUMNS);
  static constexpr bool RAGGED = S::COLUMNS % (UNITS * ROUND_COLUMNS);
  static_assert(K::BULK && Grid::COLUMN_WARPS == WARPGROUPS && S::COLUMNS % UNIT_COLUMNS == 0, "a copy is whole units of one warpgroup");
  static_assert(BUFFERS <= MOST_INPUT_BUFFERS, "each buffer has a barrier");

  struct Chunk {
    uint4 x[UNITS * UNIT_FRAGMENTS] = {};
    float squares[2][2][4] = {};  // of even and odd fragments, for shorter chains; and of upper and lower rows
    bool squared = false;  // whether an earlier block has summed the input's squares
    int fenced_frames = 0;  // A fence is slow, so the gather's also serves the chunk's frames that were full by then.

    DEV HeldInputs<UNITS, UNIT_FRAGMENTS> from(int column) const { return {x, column / ROUND_COLUMNS}; }
  };

  static DEV void begin(Consumer<K>& c) {
    if constexpr (S::NORMED) {
      // Of each unit's gains, the eight pairs that a lane needs lie together.
      for (u32 run = c.tid; run < S::COLUMNS / 8; run += c.THREADS) {
        uint4 pairs = read_only<uint4>(S::gain(c) + run * 16);
        u32* to = shared<u32>(S::GAINS + run / 8 * UNIT_BYTES) + run % 8;
        to[0] = pairs.x, to[8] = pairs.y, to[16] = pairs.z, to[24] = pairs.w;
      }
    }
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
    uint4 gains[UNITS * UNIT_FRAGMENTS / 2] = {};
    if constexpr (S::NORMED) {
#pragma unroll
      for (int i = 0; i < UNITS * 2; i++)
        if (i / 2 < units(warp, chunk)) gains[i] = shared<uint4>(S::GAINS + (first_column(warp, chunk) + i / 2 * ROUND_COLUMNS) * 2)[c.lane % 4 * 2 + i % 2];
    }
    // These copies wait for no other SM, so they need no watchdog.
    while (!barrier_passed<true>(barrier(warp, chunk), chunk / BUFFERS % 2)) {}
    const uint4* fragments = shared<uint4>(buffer(warp, chunk)) + c.lane;
#pragma unroll
    for (int i = 0; i < UNITS * UNIT_FRAGMENTS; i++) held.x[i] = i / UNIT_FRAGMENTS < units(warp, chunk) ? fragments[i * LANES] : uint4{};
    if constexpr (CHUNKS > 1) held.fenced_frames = c.ring.template full_frames<CHUNK_FRAMES>();
    end_reads();
    // A barrier ends each pass over the input after an even number of phases, so the next starts as the first did.
    if (chunk + BUFFERS < CHUNKS) request(c, warp, chunk + BUFFERS);
    else if (chunk / BUFFERS % 2 == 0 && is_elected()) barrier_arrive_expecting(barrier(warp, chunk), 0);
    if constexpr (S::NORMED) {
      float factors[2] = {};
      if (!held.squared) add_squares(c, chunk, held, factors);
#pragma unroll
      for (int i = 0; i < UNITS * 2; i++) {
        held.x[2 * i] = gained(held.x[2 * i], gains[i].x, gains[i].y, factors);
        held.x[2 * i + 1] = gained(held.x[2 * i + 1], gains[i].z, gains[i].w, factors);
      }
    }
  }

 private:
  static DEV int buffer(int warp, u32 chunk) { return S::ACTIVATIONS + (warp * BUFFERS + chunk % BUFFERS) * BUFFER_BYTES; }
  static DEV int barrier(int warp, u32 chunk) { return K::INPUT_BARRIERS + (warp * MOST_INPUT_BUFFERS + chunk % BUFFERS) * 8; }
  static DEV int first_column(int warp, u32 chunk) { return chunk * S::CHUNK_COLUMNS + Grid::column_warp(warp) * UNIT_COLUMNS; }
  static DEV int units(int warp, u32 chunk) { return RAGGED ? least(ceil_div(S::COLUMNS - first_column(warp, chunk), ROUND_COLUMNS), UNITS) : UNITS; }
  static DEV void end_reads() { fence_before_async_access(), sync_warp(); }

  static DEV void request(Consumer<K>& c, int warp, u32 chunk) {
    bool has_rows = S::BATCH > (WARPGROUP_WARPS - 1) * FRAGMENT_ROWS || Grid::first_row(warp) < S::BATCH;
    int bytes = has_rows * units(warp, chunk) * FRAGMENT_UNIT_BYTES;
    if (!is_elected()) return;
    barrier_arrive_expecting(barrier(warp, chunk), bytes);
    if (bytes) bulk_copy(buffer(warp, chunk), S::input(c).fragment(Grid::first_row(warp), first_column(warp, chunk)), bytes, barrier(warp, chunk));
  }

  // A row's sum of squares is on the diagonal of the product of the fragments with their own transpose.
  static DEV void add_squares(Consumer<K>& c, u32 chunk, Chunk& held, float (&factors)[2]) {
    constexpr bool EACH_CHUNK = Norm<S, K>::RESCALED;
#pragma unroll
    for (int i = 0; i < UNITS * UNIT_FRAGMENTS; i++) {
      uint4 x = held.x[i];
      Type::mma(held.squares[i % 2][0], x, x.x, x.z), Type::mma(held.squares[i % 2][1], x, x.y, x.w);
    }
    if (!EACH_CHUNK && chunk < CHUNKS - 1) return;
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      float sums[4];
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] = held.squares[0][lower][i] + held.squares[1][lower][i], held.squares[0][lower][i] = held.squares[1][lower][i] = 0;
      float total = from_lane(c.lane / 4 % 2 ? sums[2 * lower + 1] : sums[2 * lower], c.lane / 4 * 4 + c.lane / 8);
      int row = Grid::first_row(c.warp) + lower * OCTET_ROWS + c.lane / 4;
      bool writes = row < S::BATCH && c.lane % 4 == 0;
      factors[lower] = Norm<S, K>::template note<UNITS * UNIT_COLUMNS, true>(Grid::column_warp(c.warp), row, total, !EACH_CHUNK || chunk == 0, writes);
    }
    if constexpr (EACH_CHUNK) sync_warp();
    else held.squared = true;
  }

  // A fragment's words x and z are of the lane's upper row, and y and w of its lower.
  static DEV uint4 gained(uint4 x, u32 left, u32 right, const float (&factors)[2]) {
    using N = Norm<S, K>;
    return {N::gained(x.x, left, factors[0]), N::gained(x.y, left, factors[1]), N::gained(x.z, right, factors[0]), N::gained(x.w, right, factors[1])};
  }
};
