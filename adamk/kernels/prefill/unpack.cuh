// Prefill's unpacking of a matrix into 16 bits: worked out in float32 and rounded once, as in PyTorch.
//
// A warp takes a record, which it reads as contiguous runs and writes as whole sectors. The result has the padded rows
// and columns too, so no access needs a bound.
#pragma once
#include "product/packed_codes.cuh"
#include "core/words.cuh"

// `row_records` records make a slab.
template <class F, class Type, int WARPS> DEV void unpack_records(u64 packed, u64 matrix, u32 records, u32 row_records) {
  using Exact = Codes<F, Fp16>;
  constexpr int RUNS = RECORD_COLUMNS / RUN_COLUMNS, UNIT_WORDS = 2 * Exact::RUN_WORDS;
  u32 index = sm_index() * WARPS + thread_index() / LANES;
  if (index >= records) return;
  int row = lane_index() / 4;
  u64 record = packed + (u64)index * F::RECORD_BYTES;
  u32 words[2 * UNIT_WORDS], offsets[RUNS];
  float scales[RUNS];
#pragma unroll
  for (int unit = 0; unit < 2; unit++)
    load_words<UNIT_WORDS>(words + unit * UNIT_WORDS, record + (unit * LANES + lane_index()) * UNIT_WORDS * 4);
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    int group = run * RUN_COLUMNS / F::SCALE_COLUMNS * SLAB_ROWS + row;
    const char* bytes = reinterpret_cast<const char*>(record);
    scales[run] = Exact::scale(bytes + F::SCALES + group * F::SCALE_BYTES) * Exact::GAIN;
    offsets[run] = Exact::offset(bytes + F::ZEROS + group * 2);
  }
  u64 first = (((u64)(index / row_records) * SLAB_ROWS + row) * row_records + index % row_records) * RECORD_COLUMNS;
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    auto scaled = [&](u32 pair) { return Type::pack(Fp16::low(pair) * scales[run], Fp16::high(pair) * scales[run]); };
    uint4 pairs = Exact::pairs(words + run * Exact::RUN_WORDS, offsets[run]);
    u64 address = matrix + (first + run * RUN_COLUMNS + lane_index() % 4 * 8) * 2;
    store(address, uint4{scaled(pairs.x), scaled(pairs.y), scaled(pairs.z), scaled(pairs.w)});
  }
}
