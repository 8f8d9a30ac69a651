// Prefill's products with a mixture's experts. It finds each expert's tokens itself, so the host need not wait for
// their counts, and it unpacks in registers, so it reads only the stored bytes of the experts that were chosen.
//
// A warp takes SLABS slabs of one expert through all their columns, for up to MANY of its tokens at a time. The warps
// of a block take neighbouring rows, and so share the activations in L1.
#pragma once
#include "prefill/few_tokens.cuh"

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

// The sorted choices from `first` on, `count` of them, with `slabs` slabs that start at row `top` of the expert.
template <class Slab, class Type, int SLABS, int OCTETS, class Arguments>
DEV void multiply_choices(const Arguments& args, int expert, int top, int slabs, int first, int count) {
  constexpr int AHEAD = 3;  // records, since a warp has few loads in flight
  int lane = lane_index(), rows = args.rows, columns = args.columns, records = ceil_div(columns, RECORD_COLUMNS);
  u32 slab_bytes = Slab::bytes(columns), inputs[OCTETS];
  u64 stack = args.stack + (u64)((expert * rows + top) / SLAB_ROWS) * slab_bytes;
  auto slab_at = [&](int slab) { return stack + least(slab, slabs - 1) * slab_bytes; };
  auto choice_of = [&](int token) { return read_only<u32>(args.order + (first + least(token, count - 1)) * 8); };
  auto fetch = [&](int record) {
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++)
      if (record < records) Slab::fetch(slab_at(slab), record, columns);
  };
  for (int record = 0; record < AHEAD; record++) fetch(record);
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) inputs[octet] = choice_of(octet * 8 + lane / 4) / (u32)args.uses;

  float c[SLABS / 2][OCTETS][4] = {};
#pragma unroll 1
  for (int record = 0; record < records; record++) {
    fetch(record + AHEAD);
    Slab weights[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) weights[slab].read(slab_at(slab), record, columns);
    add_record<Type>(c, weights, record, [&](int octet, int column) {
      return column < columns ? read_only<uint4>(args.x + ((u64)inputs[octet] * columns + column) * 2) : uint4{};
    });
  }

  float biases[SLABS];
#pragma unroll
  for (int slab = 0; slab < SLABS; slab++)
    biases[slab] = args.bias && slab < slabs ? widen<Type>(read_only<u16>(args.bias + (expert * rows + top + slab * SLAB_ROWS + lane / 4) * 2)) : 0.f;
#pragma unroll
  for (int i = 0; i < 2 * OCTETS; i++) {
    int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
    u64 result = args.result + ((u64)choice_of(token) * rows + top + lane / 4) * 2;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++)
      if (token < count && slab < slabs) store(result + slab * SLAB_ROWS * 2, narrow<Type>(c[slab / 2][i / 2][slab % 2 * 2 + i % 2] + biases[slab]));
  }
}

template <class Slab, class Type, int WARPS, int SLABS, int FEW, int MANY, class Arguments> DEV void multiply_experts(const Arguments& args) {
  constexpr int ROWS = SLABS * SLAB_ROWS;
  int blocks = ceil_div(args.rows, WARPS * ROWS), expert = sm_index() / blocks;
  int top = (sm_index() % blocks * WARPS + thread_index() / LANES) * ROWS, slabs = least(ROWS, (int)args.rows - top) / SLAB_ROWS;
  if (slabs <= 0) return;
  int end = read_only<int>(args.ends + expert * 4), first = expert ? read_only<int>(args.ends + expert * 4 - 4) : 0;
#pragma unroll 1
  for (; end - first > FEW; first += MANY) multiply_choices<Slab, Type, SLABS, MANY / 8>(args, expert, top, slabs, first, least(end - first, MANY));
  if (first < end) multiply_choices<Slab, Type, SLABS, FEW / 8>(args, expert, top, slabs, first, end - first);
}
