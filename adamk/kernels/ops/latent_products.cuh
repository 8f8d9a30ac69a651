// The products on both sides of latent attention. For each head, S::expansion has S::PLAIN rows that make a key's plain columns
// from the latent, and then S::VALUE rows that make its value.
//
// An SM's share of the matrix is small, so it goes straight into registers while the input is on its way, and takes no frames.
#pragma once
#include "ops/elementwise.cuh"
#include "sync/handover.cuh"

template <class S, class K> DEV u64 expansion_row(Consumer<K>& c, int head, int row) {
  return S::expansion(c) + (u32)(head * (S::PLAIN + S::VALUE) + row) * (S::RANK * 2);
}

// Multiplies each query's plain columns by the transpose of its head's key rows. A warp takes an item: 16 columns of one head.
template <class S, class K> DEV void absorb(Consumer<K>& c, Span items) {
  using Type = typename K::Type;
  constexpr int STEPS = S::PLAIN / 16, HEAD_ITEMS = S::RANK / 16;
  if (!c.enter(items)) return;
  auto input = S::input(c);
  auto output = S::output(c);
  c.mark();
#pragma unroll 1
  for (u32 item = items.begin + c.warp; item < items.end; item += c.WARPS) {
    // A lane has four neighbours both of the input and of a row. These are the two places in a fragment that they stand for.
    int head = item / HEAD_ITEMS, place = c.lane / 8 * 4 + c.lane / 4 % 2;
    u64 first = expansion_row<S>(c, head, place) + (item % HEAD_ITEMS * 16 + c.lane % 4 * 4) * 2;
    uint2 rows[2 * STEPS];
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) rows[i] = read_only<uint2>(first + (i / 2 * 16 + i % 2 * 2) * S::RANK * 2);
#pragma unroll 1
    for (int top = 0; top < K::BATCH; top += OCTET_ROWS) {
      uint4 words[STEPS];
      input.await(c, words, [&](int step) { return input.address(least(top + c.lane / 4, K::BATCH - 1), head * S::PLAIN + step * 16 + c.lane % 4 * 4); });
      float sums[4][4] = {};
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        uint2 u = rows[2 * step], v = rows[2 * step + 1];
        uint4 x = words[step], weights{transposed(u.x), transposed(u.y), transposed(v.x), transposed(v.y)};
        Type::mma(sums[step % 4], weights, Type::pack(untagged(x.x), untagged(x.y)), Type::pack(untagged(x.z), untagged(x.w)));
      }
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (int row = top + c.lane % 4 * 2 + i % 2; row < K::BATCH)
          output.publish(row, item * 16 + place + i / 2 * 2, sum_of<4>([&](int chain) { return sums[chain][i]; }));
    }
  }
  c.mark();
}

// Combines one head's splits into its mean latent, in shared memory, for the octet of rows from `top` on.
//
// A warp takes 64 columns of some rows at a time. Half of its lanes have the even splits, and lane i has split i's weight.
template <class S, class K> DEV void join_latents(Consumer<K>& c, int head, int top) {
  constexpr int LANE_SPLITS = ceil_div(S::SPLITS, 2), UNITS = ceil_div(S::RANK, UNIT_COLUMNS), ROWS = least(K::BATCH, OCTET_ROWS);
  constexpr int TURNS = least(greatest(8 / (LANE_SPLITS + 1), 1), ceil_div(ROWS * UNITS, K::CONSUMER_WARPS)), WORDS = LANE_SPLITS + 1;
  auto input = S::input(c);
  int count = least(ROWS, K::BATCH - top) * UNITS;
#pragma unroll 1
  for (int first = c.warp; first < count; first += TURNS * c.WARPS) {
    c.renumber(first);
    int odd = c.lane / 16;
    auto item = [&](int turn) -> u32 { return first + turn * c.WARPS < count ? first + turn * c.WARPS : first; };
    auto column = [&](int turn) -> int { return item(turn) % UNITS * UNIT_COLUMNS + c.lane % 16 * 4; };
    uint4 words[TURNS * WORDS];
    input.await(c, words, [&](int i) {
      bool is_weight = i % WORDS == LANE_SPLITS;
      int split = least(is_weight ? c.lane : i % WORDS * 2 + odd, S::SPLITS - 1), at = is_weight ? S::RANK : least(column(i / WORDS), S::RANK - 4);
      return input.address(top + item(i / WORDS) / UNITS, (head * S::SPLITS + split) * (S::RANK + 4) + at);
    });
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      uint4 own = words[turn * WORDS + LANE_SPLITS];
      float best = untagged(own.x), sums[4] = {};
#pragma unroll
      for (int distance = 1; distance < LANES; distance *= 2) best = fmaxf(best, from_partner(best, distance));
      float weight = c.lane < S::SPLITS ? power_of_two(untagged(own.x) - best) : 0.f;
      float inverse = quotient(1.f, sum_over_lanes(weight * untagged(own.y)));
#pragma unroll
      for (int nth = 0; nth < LANE_SPLITS; nth++) {
        float share = from_lane(weight, nth * 2 + odd);
        uint4 x = words[turn * WORDS + nth];
        sums[0] += share * untagged(x.x), sums[1] += share * untagged(x.y), sums[2] += share * untagged(x.z), sums[3] += share * untagged(x.w);
      }
#pragma unroll
      for (float& sum : sums) sum = (sum + from_partner(sum, 16)) * inverse;
      uint2 means{K::Type::pack(sums[0], sums[1]), K::Type::pack(sums[2], sums[3])};
      if (!odd && column(turn) < S::RANK) *shared<uint2>(S::MEANS + item(turn) / UNITS * S::MEAN_BYTES + column(turn) * 2) = means;
    }
  }
}

// Multiplies each head's mean latent by its value rows. A warp takes an item: 8 outputs of one head.
template <class S, class K> DEV void expand(Consumer<K>& c, Span items) {
  constexpr int RUNS = ceil_div(S::RANK, 32), HEAD_ITEMS = S::VALUE / GROUP_ROWS, WARPS = K::CONSUMER_WARPS;
  constexpr int TURNS = WARPS > 4 ? 1 : 2;
  if (!c.enter(items)) return;
  auto output = S::output(c);
  auto holds = [&](int run) { return S::RANK % 32 == 0 || run * 32 + c.lane % 4 * 8 < S::RANK; };
  c.mark();
#pragma unroll 1
  for (int first = items.begin, end; first < items.end; first = end) {
    int head = (u32)first / HEAD_ITEMS;
    end = least(least(first + TURNS * WARPS, items.end), (head + 1) * HEAD_ITEMS);
    auto item = [&](int turn) { return first + turn * WARPS + c.warp; };
    uint4 weights[TURNS][RUNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      u64 row = expansion_row<S>(c, head, S::PLAIN + (item(turn) - head * HEAD_ITEMS) * GROUP_ROWS + c.lane / 4) + c.lane % 4 * 16;
#pragma unroll
      for (int run = 0; run < RUNS; run++) weights[turn][run] = item(turn) < end && holds(run) ? read_only<uint4>(row + run * 64) : uint4{0, 0, 0, 0};
    }
    // An SM that did not attend would poll all through attention, and slow the rest.
    if (first == items.begin && c.was_idle) S::input(c).watch(c, head * S::SPLITS * (S::RANK + 4) + S::RANK);
#pragma unroll 1
    for (int top = 0; top < K::BATCH; top += OCTET_ROWS) {
      c.renumber(top);
      join_latents<S>(c, head, top);
      c.sync();
      c.renumber(top + 1);
      int row = top + c.lane / 4;
      const uint4* means = shared<uint4>(S::MEANS + (least(row, K::BATCH - 1) - top) * S::MEAN_BYTES) + c.lane % 4;
      float sums[TURNS][4][4] = {};
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        uint4 x = holds(run) ? means[run * 4] : uint4{0, 0, 0, 0};
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
          K::Type::mma(sums[turn][run % 2], {x.x, 0, x.y, 0}, weights[turn][run].x, weights[turn][run].y);
          K::Type::mma(sums[turn][run % 2 + 2], {x.z, 0, x.w, 0}, weights[turn][run].z, weights[turn][run].w);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * TURNS; i++)
        if (item(i / 2) < end && row < K::BATCH)
          output.publish(row, item(i / 2) * GROUP_ROWS + c.lane % 4 * 2 + i % 2, sum_of<4>([&](int chain) { return sums[i / 2][chain][i % 2]; }));
      c.sync();
    }
  }
  c.mark();
}
