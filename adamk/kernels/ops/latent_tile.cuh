// A running softmax of up to 8 heads over tiles of 16 latents, which WARPS warps work out together on tensor cores.
//
// A token is its latent of S::RANK columns and then its turned key of S::TURNED. The cache keeps its first half in the place
// of a key, and the second half in that of a value. Each warp has some runs of 32 columns. It reads them once, for its part of
// the scores and for its sums. Lane i holds head i / 4, and piece i % 4 of each run. Scores are in units of log 2.
#pragma once
#include "ops/attention_tile.cuh"
#include "ops/elementwise.cuh"

constexpr int PIECE_COLUMNS = 8, RUN_PIECES = 4;

template <class S, class Type, int WARPS> struct LatentSoftmax {
  static constexpr int RUNS = ceil_div(S::RANK, WARPS * RUN_PIECES * PIECE_COLUMNS);
  static_assert(S::RANK % 16 == 0 && S::TURNED % 16 == 0, "a piece lies within one half");
  static_assert(S::TURNED <= WARPS * RUN_PIECES * PIECE_COLUMNS, "a warp has at most one run of the turned key");

  int warp, lane, tiles = 0;
  uint4 queries[RUNS + 1];  // Run number RUNS is the turned one. A piece that is not held is 0.
  float top = NO_SCORE, total = 0, mixed[RUNS][4][4] = {};

  // The first of this lane's columns in a run, within the latent or the turned key.
  DEV int column(int run) const { return ((run < RUNS ? warp * RUNS + run : warp) * RUN_PIECES + lane % 4) * PIECE_COLUMNS; }
  DEV bool holds(int run) const { return run < RUNS ? S::RANK % (WARPS * RUN_PIECES * PIECE_COLUMNS) == 0 || column(run) < S::RANK : column(run) < S::TURNED; }

  // `read(is_value, byte)` gives 16 bytes of one token.
  template <class Read> DEV void fetch(uint4 (&pieces)[RUNS + 1], Read read) const {
#pragma unroll
    for (int run = 0; run <= RUNS; run++) {
      int half = (S::RANK + S::TURNED) / 2, own = (run < RUNS ? 0 : S::RANK) + column(run);
      pieces[run] = holds(run) ? read(own >= half, (own >= half ? own - half : own) * 2) : uint4{0, 0, 0, 0};
    }
  }

  // All warps call it. Lane i brings the tile's tokens i / 4 and i / 4 + 8, and the first `count` tokens are in view. The others
  // must be copies of those. The warps exchange their scores through 2 * WARPS * 512 bytes of shared memory at `exchange`.
  DEV void add(const uint4 (&upper)[RUNS + 1], const uint4 (&lower)[RUNS + 1], int count, int exchange) {
    float products[2][2][4] = {};
#pragma unroll
    for (int run = 0; run <= RUNS; run++) {
      uint4 early{queries[run].x, 0, queries[run].y, 0}, late{queries[run].z, 0, queries[run].w, 0};
      Type::mma(products[0][0], early, upper[run].x, upper[run].y), Type::mma(products[0][1], late, upper[run].z, upper[run].w);
      Type::mma(products[1][0], early, lower[run].x, lower[run].y), Type::mma(products[1][1], late, lower[run].z, lower[run].w);
    }
    auto own = [&](int i) { return as_bits(products[i / 2][0][i % 2] + products[i / 2][1][i % 2]); };
    uint4* parts = shared<uint4>(exchange) + tiles++ % 2 * WARPS * LANES + lane;
    parts[warp * LANES] = {own(0), own(1), own(2), own(3)};
    sync_first<WARPS * LANES>();

    float weights[4] = {};
#pragma unroll
    for (int other = 0; other < WARPS; other++) {
      uint4 part = parts[other * LANES];
      weights[0] += as_float(part.x), weights[1] += as_float(part.y), weights[2] += as_float(part.z), weights[3] += as_float(part.w);
    }
    float best = top;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      weights[i] = i / 2 * 8 + lane % 4 * 2 + i % 2 < count ? weights[i] * (S::SCALE * LOG2_E) : NO_SCORE;
      best = fmaxf(best, weights[i]);
    }
    best = fmaxf(best, from_partner(best, 1)), best = fmaxf(best, from_partner(best, 2));
    best = as_float(as_bits(best) & ~0xffu);  // so that a tag costs it no precision
    float decay = power_of_two(top - best);
    top = best, total *= decay;
#pragma unroll
    for (float& weight : weights) total += weight = power_of_two(weight - best);

    uint4 shares{Type::pack(weights[0], weights[1]), 0, Type::pack(weights[2], weights[3]), 0};
    auto mix = [&](float (&sums)[4], u32 first, u32 second) {
      sums[0] *= decay, sums[1] *= decay;
      Type::mma(sums, shares, transposed(first), transposed(second));
    };
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      mix(mixed[run][0], upper[run].x, lower[run].x), mix(mixed[run][1], upper[run].y, lower[run].y);
      mix(mixed[run][2], upper[run].z, lower[run].z), mix(mixed[run][3], upper[run].w, lower[run].w);
    }
  }

  // Of the ith of this lane's columns in a run, not yet divided by the total weight.
  DEV float sum(int run, int i) const { return mixed[run][i / 2][i % 2]; }
  DEV float total_weight() const { return sum_over_lanes<4>(total); }
};
