// The bias of a sum over experts: that of each of the row's choices, times its weight.
#pragma once
#include "ops/projection.cuh"
#include "ops/route.cuh"

// A projection's Operands. Where a thread has ONE_OUTPUT, the biases wait in registers as they come, which hides their
// latency behind the product. There is no room for that with several, so they are added up at once.
template <class K, int BIASES, int INPUTS, bool ONE_OUTPUT> struct MixedOperands : Operands<BIASES, INPUTS> {
  u32 held[BIASES][ONE_OUTPUT ? K::TOP : 1];

  // `first` is the output's bias in expert 0.
  DEV void fetch_biases(int part, int row, u64 first, u32 expert_bytes) {
    u32 biases[K::TOP];
#pragma unroll
    for (int choice = 0; choice < K::TOP; choice++) {
      biases[choice] = read_only<u16>(first + (Routes<K>::word(row, choice) & Routes<K>::EXPERT_MASK) * expert_bytes);
      if constexpr (ONE_OUTPUT) held[part][choice] = biases[choice];
    }
    if constexpr (!ONE_OUTPUT) held[part][0] = as_bits(mixed(row, biases));
  }

  DEV float bias(int part, int row) const {
    if constexpr (ONE_OUTPUT) return mixed(row, held[part]);
    else return as_float(held[part][0]);
  }

 private:
  static DEV float mixed(int row, const u32 (&biases)[K::TOP]) {
    float sum = 0;
#pragma unroll
    for (int choice = 0; choice < K::TOP; choice++) sum = fmaf(Routes<K>::weight(row, choice), K::Type::low(biases[choice]), sum);
    return sum;
  }
};
