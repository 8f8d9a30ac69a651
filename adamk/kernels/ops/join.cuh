// Combines the splits of attention. An SM owns a span of the outputs of all rows; a lane reads one split of one.
#pragma once
#include "ops/attention_tile.cuh"
#include "sync/handover.cuh"

template <class S, class K> DEV void join_splits(Consumer<K>& c, Span outputs) {
  constexpr int D = S::HEAD_DIM, WIDTH = S::HEADS * D, ITEM_LANES = S::ITEM_LANES;
  static_assert(S::SPLITS <= ITEM_LANES && ITEM_LANES <= LANES, "a lane reads each split");
  if (!c.enter(outputs)) return;
  auto input = S::input(c);
  auto output = S::output(c);
  int split = c.lane % ITEM_LANES;
  c.mark();
  c.pause();
#pragma unroll 1
  for (int first = outputs.begin + c.warp * (LANES / ITEM_LANES); first < outputs.end; first += c.THREADS / ITEM_LANES) {
    u32 wanted = first + c.lane / ITEM_LANES, item = least(wanted, outputs.end - 1), row = item / WIDTH, column = item % WIDTH;
    int record = (column / D * S::SPLITS + least(split, S::SPLITS - 1)) * (D + 2);
    u32 words[3];  // the sum, the top score and the total weight
    input.await(c, words, [&](int i) { return input.address(row, record + (i ? D + i - 1 : column % D)); });
    float top = untagged(words[1]), best = top;
#pragma unroll
    for (int distance = ITEM_LANES / 2; distance; distance /= 2) best = fmaxf(best, from_partner(best, distance));
    float weight = split < S::SPLITS ? power_of_two(top - best) : 0.f;
    float mixed = sum_over_lanes<ITEM_LANES>(weight * untagged(words[0])), total = sum_over_lanes<ITEM_LANES>(weight * untagged(words[2]));
    if (split == 0 && wanted == item) output.publish(row, column, quotient(mixed, total));
  }
  c.mark();
}
