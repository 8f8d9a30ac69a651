// Picks each row's experts from the router's scores. Every SM that has work in the experts picks for itself, which
// takes less time than one more hand-over, and leaves the result in its shared memory.
#pragma once
#include "ops/elementwise.cuh"
#include "sync/handover.cuh"

// For each row and each of its K::TOP choices, the expert and its weight. Loaders wait for the expert's word, which is
// its own flag: above the expert's number it counts the layers that have been routed.
template <class K> struct Routes {
  static constexpr int EXPERT_BITS = 8;
  static constexpr u32 EXPERT_MASK = (1 << EXPERT_BITS) - 1;

  static DEV volatile u32& word(int row, int choice) { return shared<volatile u32>(K::ROUTES)[row * K::TOP + choice]; }
  static DEV float& weight(int row, int choice) { return shared<float>(K::ROUTES)[(K::BATCH + row) * K::TOP + choice]; }

  // Call before the launch's first barrier.
  static DEV void clear() {
    for (int i = thread_index(); i < K::BATCH * K::TOP; i += THREADS_IN_BLOCK) word(0, i) = 0;
  }

  // A prefetcher that lags may get a later layer's expert, for a frame that it is about to pass over.
  static DEV u32 expert(Loader<K>& loader, int row, int choice) {
    u32 seen;
    loader.ring.dog.expect(K::ROUTES_SITE, [&] { return (seen = word(row, choice)) >> EXPERT_BITS > loader.layer() || (sleep_ns(20), false); });
    return seen & EXPERT_MASK;
  }

  // An expert's result times its weight in this row. An expert that the row did not choose gives 0, even for a NaN.
  static DEV float weighed(int row, u32 expert, float result) {
    float share = 0;
#pragma unroll
    for (int choice = 0; choice < K::TOP; choice++)
      if ((word(row, choice) & EXPERT_MASK) == expert) share = weight(row, choice) * result;
    return share;
  }
};

// A key is a score's order-preserving bits, with the inverted number of its expert where the tag was.
template <class S, class K> DEV void route_row(Consumer<K>& c, int row, bool reports) {
  using R = Routes<K>;
  constexpr int KEYS = ceil_div(S::EXPERTS, LANES);
  static_assert(S::EXPERTS <= 1 << R::EXPERT_BITS && K::TOP <= LANES, "an expert's number replaces a tag, and a lane holds each choice");
  auto input = S::input(c);
  auto expert_at = [&](int i) { return least(i * LANES + c.lane, S::EXPERTS - 1); };  // spare lanes repeat the last key
  u32 words[KEYS], keys[KEYS], key = 0, mine = 0;
  constexpr bool SIGMOID = requires { S::SCALE; };
  float biases[KEYS], gates[KEYS];
  if constexpr (SIGMOID) {
    // Only their differences count, and a large share that all have in common would leave a key few digits for those.
#pragma unroll
    for (int i = 0; i < KEYS; i++) biases[i] = read_only<float>(S::bias(c) + expert_at(i) * 4) - read_only<float>(S::bias(c));
  }
  float gains[KEYS];
  if constexpr (requires { S::gains(c); }) {
#pragma unroll
    for (int i = 0; i < KEYS; i++) gains[i] = read_only<float>(S::gains(c) + expert_at(i) * 4);
  }
  input.await(c, words, [&](int i) { return input.address(row, expert_at(i)); });
#pragma unroll
  for (int i = 0; i < KEYS; i++) {
    u32 merit = words[i];
    if constexpr (SIGMOID) gates[i] = quotient(1.f, 1.f + power_of_two(-LOG2_E * untagged(merit))), merit = as_bits(gates[i] + biases[i]);
    keys[i] = ((merit >> 31 ? ~merit : merit | 1u << 31) & ~TAG_BITS) | (R::EXPERT_MASK - expert_at(i));
  }
#pragma unroll
  for (int choice = 0; choice < K::TOP; choice++) {
    u32 ahead = 0;  // differences wrap, so the largest is that of the next key down
#pragma unroll
    for (int i = 0; i < KEYS; i++) ahead = ahead < keys[i] - key ? keys[i] - key : ahead;
    key += lane_maximum(ahead);
    if (c.lane == choice) mine = key, R::word(row, choice) = (c.layer() + 1) << R::EXPERT_BITS | (~key & R::EXPERT_MASK);
  }
  float score = untagged(mine >> 31 ? mine & ~(1u << 31) : ~mine), best = from_lane(score, 0);
  float share = c.lane < K::TOP ? power_of_two((score - best) * LOG2_E) : 0.f;
  if constexpr (SIGMOID) {
    u32 expert = ~mine & R::EXPERT_MASK;
#pragma unroll
    for (int i = 0; i < KEYS; i++) {
      float gate = from_lane(gates[i], expert % LANES);
      if (c.lane < K::TOP && expert / LANES == i) share = gate;
    }
  }
  // A score that is not finite must spoil the weights, whether or not its expert was chosen.
  float total = sum_over_lanes(S::NORMALISE * share + sum_of<KEYS>([&](int i) {
    float x = untagged(words[i]);
    return (x - x) + (SIGMOID || S::NORMALISE || i * LANES + c.lane >= S::EXPERTS ? 0.f : power_of_two((x - best) * LOG2_E));
  }));
  if constexpr (SIGMOID) share *= S::SCALE, total += S::NORMALISE ? 1e-20f : 1.f;
  if constexpr (requires { S::gains(c); }) {
    u32 expert = ~mine & R::EXPERT_MASK;
#pragma unroll
    for (int i = 0; i < KEYS; i++) {
      float gain = from_lane(gains[i], expert % LANES);
      if (expert / LANES == i) share *= gain;
    }
  }
  if (c.lane >= K::TOP) return;
  R::weight(row, c.lane) = quotient(share, total);
  if (reports) store(c.args.scratch + K::CHOICES + ((c.layer() * K::BATCH + row) * K::TOP + c.lane) * 4, ~mine & R::EXPERT_MASK);
}

// The SMs that route have one item each. The first of them reports its choices to the host.
template <class S, class K> DEV void route(Consumer<K>& c, Span items) {
  if (!c.enter(items)) return;
  c.pause();
#pragma unroll 1
  for (int row = c.warp; row < K::BATCH; row += c.WARPS) route_row<S>(c, row, items.begin == 0);
  c.sync();
  c.mark(), c.mark();
}
