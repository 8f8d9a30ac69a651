// Combines the splits of attention. An SM owns a span of the outputs of all rows; ITEM_LANES lanes share the splits of one.
#pragma once
#include "ops/attention_tile.cuh"
#include "sync/handover.cuh"

template <class S, class K> DEV void join_splits(Consumer<K>& c, Span outputs) {
  constexpr int D = S::HEAD_DIM, WIDTH = S::HEADS * D, ITEM_LANES = S::ITEM_LANES, LANE_SPLITS = ceil_div(S::SPLITS, ITEM_LANES);
  static_assert(ITEM_LANES <= LANES, "an output's lanes are in one warp");
  if (!c.enter(outputs)) return;
  auto input = S::input(c);
  auto output = S::output(c);
  int split = c.lane % ITEM_LANES;
  c.mark();
  c.pause();
#pragma unroll 1
  for (int first = outputs.begin + c.warp * (LANES / ITEM_LANES); first < outputs.end; first += c.THREADS / ITEM_LANES) {
    u32 wanted = first + c.lane / ITEM_LANES, item = least(wanted, outputs.end - 1), row = item / WIDTH, column = item % WIDTH;
    auto record = [&](int nth) -> int { return (column / D * S::SPLITS + least(split + nth * ITEM_LANES, S::SPLITS - 1)) * (D + 2); };
    u32 words[3 * LANE_SPLITS];  // for each split the sum, the top score and the total weight
    input.await(c, words, [&](int i) { return input.address(row, record(i / 3) + (i % 3 ? D + i % 3 - 1 : column % D)); });
    float best = untagged(words[1]);
#pragma unroll
    for (int nth = 1; nth < LANE_SPLITS; nth++) best = fmaxf(best, untagged(words[3 * nth + 1]));
#pragma unroll
    for (int distance = ITEM_LANES / 2; distance; distance /= 2) best = fmaxf(best, from_partner(best, distance));
    auto weight = [&](int nth) { return split + nth * ITEM_LANES < S::SPLITS ? power_of_two(untagged(words[3 * nth + 1]) - best) : 0.f; };
    auto weighted = [&](int word) {
      return sum_over_lanes<ITEM_LANES>(sum_of<LANE_SPLITS>([&](int nth) { return weight(nth) * untagged(words[3 * nth + word]); }));
    };
    float mixed = weighted(0), total = weighted(2);
    if (split == 0 && wanted == item) output.publish(row, column, quotient(mixed, total));
  }
  c.mark();
}
