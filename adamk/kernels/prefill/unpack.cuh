// Prefill's unpacking of a matrix into 16 bits: worked out in float32 and rounded once, as in PyTorch.
//
// A warp takes a record, which it reads as contiguous runs and writes as whole sectors. The result has the padded rows
// and columns too, so no access needs a bound.
#pragma once
#include "product/packed_codes.cuh"
#include "core/words.cuh"

constexpr int RECORD_RUNS = RECORD_COLUMNS / RUN_COLUMNS;

// A lane's part of a record: 8 columns of each run, in row lane / 4.
template <class F, class Type> class RecordWeights {
 public:
  DEV void load(u64 record) {
#pragma unroll
    for (int unit = 0; unit < 2; unit++)
      load_words<UNIT_WORDS>(words + unit * UNIT_WORDS, record + (unit * LANES + lane_index()) * UNIT_WORDS * 4);
#pragma unroll
    for (int run = 0; run < RECORD_RUNS; run++) {
      int group = run * RUN_COLUMNS / F::SCALE_COLUMNS * SLAB_ROWS + lane_index() / 4;
      const char* bytes = reinterpret_cast<const char*>(record);
      scales[run] = Exact::scale(bytes + F::SCALES + group * F::SCALE_BYTES) * Exact::GAIN;
      if constexpr (HAS_BLOCKS<F>) offsets[run] = Exact::offset(bytes + Exact::block_at(run / 2, lane_index()) + run % 2);
      else offsets[run] = Exact::offset(bytes + F::ZEROS + group * 2);
    }
  }

  DEV uint4 run(int index) const {
    auto scaled = [&](u32 pair) {
      if constexpr (IN_PAIRS) return Type::fma(pair, chosen_bytes(as_bits(scales[index]), 0, 0x3232), 0x80008000);
      else return Type::pack(Fp16::low(pair) * scales[index], Fp16::high(pair) * scales[index]);
    };
    uint4 pairs = Exact::pairs(words + index * Exact::RUN_WORDS, offsets[index]);
    return {scaled(pairs.x), scaled(pairs.y), scaled(pairs.z), scaled(pairs.w)};
  }

 private:
  // A scale that is a power of two is exact in bf16, where one instruction then scales a pair and rounds it.
  static constexpr bool IN_PAIRS = F::SCALE_BYTES == 1 && !Type::NARROW_RANGE;
  template <bool, class Own> struct Widened { using To = Fp16; };
  template <class Own> struct Widened<true, Own> { using To = Own; };
  using Exact = Codes<F, typename Widened<IN_PAIRS, Type>::To>;
  static constexpr int UNIT_WORDS = 2 * Exact::RUN_WORDS;
  u32 words[2 * UNIT_WORDS], offsets[RECORD_RUNS];
  float scales[RECORD_RUNS];
};

// `row_records` records make a slab.
template <class F, class Type, int WARPS> DEV void unpack_records(u64 packed, u64 matrix, u32 records, u32 row_records) {
  u32 index = sm_index() * WARPS + thread_index() / LANES;
  if (index >= records) return;
  RecordWeights<F, Type> weights;
  weights.load(packed + (u64)index * F::RECORD_BYTES);
  u64 first = (((u64)(index / row_records) * SLAB_ROWS + lane_index() / 4) * row_records + index % row_records) * RECORD_COLUMNS;
#pragma unroll
  for (int run = 0; run < RECORD_RUNS; run++) store(matrix + (first + run * RUN_COLUMNS + lane_index() % 4 * 8) * 2, weights.run(run));
}
