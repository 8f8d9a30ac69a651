// Prefill's products with a mixture's experts. It finds each expert's tokens itself, so the host need not wait for
// their counts, and it unpacks in registers, so it reads only the stored bytes of the experts that were chosen. A
// packed matrix goes through it as a stack of one expert, which every token has chosen.
//
// A block takes some rows of one expert through all their columns, for a tile of up to TOKENS of its choices. Each warp
// has SLABS slabs of those rows. The tile's activations pass through shared memory, a record's columns at a time.
#pragma once
#include "prefill/unpack.cuh"

// How a lane reads its part of a slab: as `RecordWeights` has it.
template <class F, class Type> struct PackedSlab : RecordWeights<F, Type> {
  static DEV u32 bytes(int columns) { return ceil_div(columns, RECORD_COLUMNS) * F::RECORD_BYTES; }
  static DEV void fetch(u64 slab, int record, int) {
    if (lane_index() * 128 < F::RECORD_BYTES) prefetch(slab + record * F::RECORD_BYTES + lane_index() * 128);
  }
  DEV void read(u64 slab, int record, int) { this->load(slab + record * F::RECORD_BYTES); }
};

struct PlainSlab {
  uint4 runs[RECORD_RUNS];

  static DEV u32 bytes(int columns) { return SLAB_ROWS * columns * 2; }
  static DEV void fetch(u64 slab, int record, int columns) {
    int column = record * RECORD_COLUMNS + lane_index() % 4 * RUN_COLUMNS;
    if (column < columns) prefetch(slab + (lane_index() / 4 * columns + column) * 2);
  }
  DEV void read(u64 slab, int record, int columns) {
#pragma unroll
    for (int run = 0; run < RECORD_RUNS; run++) {
      int column = record * RECORD_COLUMNS + run * RUN_COLUMNS + lane_index() % 4 * 8;
      runs[run] = column < columns ? read_only<uint4>(slab + (lane_index() / 4 * columns + column) * 2) : uint4{};
    }
  }
  DEV uint4 run(int index) const { return runs[index]; }
};

// From one token to the next in shared memory. The lanes that read together then meet every bank once.
constexpr int TILE_PITCH = RECORD_COLUMNS * 2 + 64;

// The sorted choices from `first` on, `count` of them, with the rows of the expert from `top` on.
struct ExpertTile {
  int expert, first, count, top;
};

// It multiplies OCTETS of tokens, or if the tile has fewer, the fewest that it gets to in steps of STEP.
template <class Slab, class Type, int WARPS, int SLABS, int TOKENS, int STEP, int OCTETS, class Arguments>
DEV void multiply_tile(const Arguments& args, ExpertTile tile) {
  if constexpr (OCTETS > STEP)
    if (tile.count <= (OCTETS - STEP) * 8) return multiply_tile<Slab, Type, WARPS, SLABS, TOKENS, STEP, OCTETS - STEP>(args, tile);
  constexpr int AHEAD = 3;  // records, since a warp has few loads in flight
  constexpr int PIECES = RECORD_COLUMNS / 8, COPIERS = WARPS * LANES / PIECES, COPIES = ceil_div(OCTETS * 8, COPIERS);
  constexpr int STAGE_BYTES = TOKENS * TILE_PITCH;
  int lane = lane_index(), rows = args.rows, columns = args.columns, records = ceil_div(columns, RECORD_COLUMNS);
  auto choice_of = [&](int token) { return read_only<u32>(args.order + (tile.first + least(token, tile.count - 1)) * 8); };
  // Past the expert's last row, a warp takes its last slab again.
  u32 slab_bytes = Slab::bytes(columns);
  auto slab_at = [&](int slab) { return args.stack + (u64)((u32)(tile.expert * rows + least(opaque(tile.top) + slab * SLAB_ROWS, rows - 1)) / SLAB_ROWS) * slab_bytes; };
  auto fetch = [&](int record) {
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++)
      if (record < records) Slab::fetch(slab_at(slab), record, columns);
  };
  for (int record = 0; record < AHEAD; record++) fetch(record);

  int copier = thread_index() / PIECES, piece = thread_index() % PIECES;
  u32 inputs[COPIES];  // in pieces of 8 columns
#pragma unroll
  for (int i = 0; i < COPIES; i++) inputs[i] = choice_of(i * COPIERS + copier) / (u32)args.uses * (columns / 8);
  auto copy = [&](int record) {
    int place = opaque((record & 1) * STAGE_BYTES + copier * TILE_PITCH + piece * 16), along = opaque(record * PIECES + piece);
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
      if (OCTETS * 8 % COPIERS && i * COPIERS + copier >= OCTETS * 8) continue;
      if (along * 8 < columns) async_copy(place + i * COPIERS * TILE_PITCH, args.x + (u64)(inputs[i] + along) * 16);
      else *shared<uint4>(place + i * COPIERS * TILE_PITCH) = {};
    }
    commit_copies();
  };
  copy(0);

  float c[SLABS / 2][OCTETS][4] = {};
  Slab weights[SLABS];
#pragma unroll
  for (int slab = 0; slab < SLABS; slab++) weights[slab].read(slab_at(slab), 0, columns);
#pragma unroll 1
  for (int record = 0; record < records; record++) {
    wait_for_copies<0>();
    sync_block();
    if (record + 1 < records) copy(record + 1);
    fetch(record + AHEAD);
    int own = opaque((record & 1) * STAGE_BYTES + lane / 4 * TILE_PITCH + lane % 4 * 16);
#pragma unroll
    for (int run = 0; run < RECORD_RUNS; run++) {
      uint4 w[SLABS];
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) {
        w[slab] = weights[slab].run(run);
        // The last run's products hide the wait for the next record.
        if (run == RECORD_RUNS - 1) weights[slab].read(slab_at(slab), least(record + 1, records - 1), columns);
      }
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        uint4 x = *shared<uint4>(own + octet * 8 * TILE_PITCH + run * RUN_COLUMNS * 2);
#pragma unroll
        for (int i = 0; i < SLABS; i += 2) Type::mma(c[i / 2][octet], {w[i].x, w[i + 1].x, w[i].y, w[i + 1].y}, x.x, x.y);
#pragma unroll
        for (int i = 0; i < SLABS; i += 2) Type::mma(c[i / 2][octet], {w[i].z, w[i + 1].z, w[i].w, w[i + 1].w}, x.z, x.w);
      }
    }
  }

  // A lane has one row of each slab for two tokens. Turned through shared memory, it has a slab's rows for one token.
  static_assert(SLABS == 4, "the lanes of a quad store a slab each");
  float biases[SLABS];
#pragma unroll
  for (int slab = 0; slab < SLABS; slab++) {
    int row = tile.top + slab * SLAB_ROWS + lane / 4;
    biases[slab] = args.bias && row < rows ? widen<Type>(read_only<u16>(args.bias + (tile.expert * rows + row) * 2)) : 0.f;
  }
  int turning = 2 * STAGE_BYTES + thread_index() / LANES * LANES * 16, row = tile.top + lane % 4 * SLAB_ROWS;
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    int token = octet * 8 + lane / 4;
    u64 result = args.result + ((u64)choice_of(token) * rows + row) * 2;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
      const float* sums = c[slab / 2][octet] + slab % 2 * 2;
      *shared<u32>(turning + (lane / 4 * SLABS + slab) * 16 + lane % 4 * 4) = transposed(Type::pack(sums[0] + biases[slab], sums[1] + biases[slab]));
    }
    sync_warp();
    if (token < tile.count && row < rows) store(result, *shared<uint4>(turning + lane * 16));
    sync_warp();
  }
}

// Expert e has the tiles from first / TOKENS + e up to end / TOKENS + e, which are enough for its choices.
template <class Slab, class Type, int WARPS, int SLABS, int TOKENS, int STEP, class Arguments>
DEV void multiply_experts(const Arguments& args) {
  constexpr int ROWS = SLABS * SLAB_ROWS;
  int blocks = ceil_div(args.rows, WARPS * ROWS), number = sm_index() / blocks, earlier = 0;
  auto end_of = [&](int expert) { return expert < 0 ? 0 : read_only<int>(args.ends + expert * 4); };
  for (int expert = lane_index(); expert < (int)args.experts; expert += LANES) earlier += end_of(expert) / TOKENS + expert < number;
  int expert = lane_total(earlier), first = end_of(expert - 1);
  first += (number - first / TOKENS - expert) * TOKENS;
  int count = least(end_of(expert) - first, TOKENS), top = (sm_index() % blocks * WARPS + thread_index() / LANES) * ROWS;
  if (count > 0) multiply_tile<Slab, Type, WARPS, SLABS, TOKENS, STEP, TOKENS / 8>(args, {expert, first, count, top});
}
