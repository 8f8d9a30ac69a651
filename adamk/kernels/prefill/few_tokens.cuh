// Prefill's product of a quantised matrix with a few tokens. It unpacks in registers, so it reads only the packed bytes.
//
// A block takes SLABS slabs, and deals their records to its warps. Codes lie in the order in which the tensor cores take
// them, and so does a row of activations, so neither passes through shared memory. Only the warps' sums meet there.
// Every block reads all the activations, which is why more tokens go to the tiles of expert_rows.cuh.
#pragma once
#include "prefill/unpack.cuh"

// Adds a record of each slab times the tokens. `input(octet, column)` gives 8 columns of this lane's token of an octet.
template <class Type, class Weights, int SLABS, int OCTETS, class Input>
DEV void add_record(float (&c)[SLABS / 2][OCTETS][4], const Weights (&weights)[SLABS], int record, Input input) {
#pragma unroll
  for (int run = 0; run < RECORD_RUNS; run++) {
    uint4 x[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) x[octet] = input(octet, record * RECORD_COLUMNS + run * RUN_COLUMNS + lane_index() % 4 * 8);
#pragma unroll
    for (int pair = 0; pair < SLABS / 2; pair++) {
      uint4 upper = weights[2 * pair].run(run), lower = weights[2 * pair + 1].run(run);
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) Type::mma(c[pair][octet], {upper.x, lower.x, upper.y, lower.y}, x[octet].x, x[octet].y);
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) Type::mma(c[pair][octet], {upper.z, lower.z, upper.w, lower.w}, x[octet].z, x[octet].w);
    }
  }
}

// A token's sums lie STRIDE apart.
template <class F, class Type, int WARPS, int SLABS, int TOKENS, int STRIDE, class Arguments>
DEV void multiply_records(const Arguments& args) {
  constexpr int OCTETS = TOKENS / 8, ROWS = SLABS * SLAB_ROWS, THREADS = WARPS * LANES;
  int lane = lane_index(), warp = thread_index() / LANES, tokens = args.tokens, rows = args.rows, columns = args.columns;
  int records = ceil_div(columns, RECORD_COLUMNS), top = sm_index() * ROWS, slabs = ceil_div(least(ROWS, rows - top), SLAB_ROWS);
  u32 slab_bytes = records * F::RECORD_BYTES;
  u64 packed = args.packed + (u64)sm_index() * SLABS * slab_bytes;
  // A warp has few loads in flight, so all of the block's bytes are asked for at once.
  for (u32 byte = thread_index() * 64; byte < slabs * slab_bytes; byte += THREADS * 64) prefetch(packed + byte);

  float c[SLABS / 2][OCTETS][4] = {};
#pragma unroll 1
  for (int record = warp; record < records; record += WARPS) {
    RecordWeights<F, Type> weights[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) weights[slab].load(packed + least(slab, slabs - 1) * slab_bytes + record * F::RECORD_BYTES);
    add_record<Type>(c, weights, record, [&](int octet, int column) {
      int token = octet * 8 + lane / 4;
      return token < tokens && column < columns ? read_only<uint4>(args.x + (token * columns + column) * 2) : uint4{};
    });
  }

  auto sum = [](int warp, int token, int row) -> float& { return *shared<float>(((warp * TOKENS + token) * STRIDE + row) * 4); };
#pragma unroll
  for (int i = 0; i < SLABS * OCTETS * 2; i++) {
    int slab = i / (2 * OCTETS), octet = i / 2 % OCTETS;
    sum(warp, octet * 8 + lane % 4 * 2 + i % 2, slab * SLAB_ROWS + lane / 4) = c[slab / 2][octet][slab % 2 * 2 + i % 2];
  }
  sync_block();
  for (int i = thread_index(); i < tokens * ROWS; i += THREADS) {
    int token = i / ROWS, row = top + i % ROWS;
    if (row >= rows) continue;
    float total = sum_of<WARPS>([&](int each) { return sum(each, token, i % ROWS); });
    if (args.bias) total += widen<Type>(read_only<u16>(args.bias + row * 2));
    store(args.result + ((u64)token * rows + row) * 2, narrow<Type>(total));
  }
}
