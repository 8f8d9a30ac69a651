// One warp's running softmax of up to 8 query heads over tiles of 16 tokens, on tensor cores.
//
// Tokens, and then a value's columns, are the mma's 16 rows; heads are its 8 columns. Lane i holds heads
// 2 * (i % 4) and the next. Scores are in units of log 2.
#pragma once
#include "core/fp8.cuh"

constexpr int TILE_TOKENS = 16;
constexpr u32 BOTH_HEADS = 3;
constexpr float NO_SCORE = -1e30f;  // finite, so that differences of it are too

// Where one token's key and value lie in shared memory.
struct TokenRows {
  int key, value;
  bool counts;
};

// With FP8, tokens have a byte for each number, and Type is Fp16.
//
// The sums of a head of over 256 columns take half of a thread's registers. Its queries then stay in shared memory, and they and
// the tokens pass through the registers in parts. A barrier between the values' parts keeps the compiler from loading them all at once.
template <int D, class Type, bool FP8> struct RunningSoftmax {
  enum : int { PARTS = D > 256 ? D / (FP8 ? 128 : 64) : 1, PART = D / PARTS, PART_BYTES = FP8 ? PART : PART * 2 };
  static constexpr int RUNS = ceil_div(PART, 32), ROW_BYTES = D * 2;
  // Whether a lane has its columns of two runs side by side, which are then one load of a token.
  static constexpr bool TWINNED = FP8 && D % 128 == 0;
  int lane, query;
  uint4 queries[RUNS];
  float top[2] = {NO_SCORE, NO_SCORE}, total[2] = {}, mixed[PARTS * RUNS][2][4] = {};

  // A lane's 8 columns in each run of 32.
  DEV void read_row(int row, uint4 (&runs)[RUNS]) const {
    int first = lane % 4 * 8;
    if constexpr (D % 64 == 0) {
      // Neighbouring rows share banks, so odd ones fetch each pair of runs in the other order.
      bool odd = lane / 4 % 2;
      const uint4 *early = shared<uint4>(row + opaque(first * 2 + odd * 64)), *late = shared<uint4>(row + opaque(first * 2 + !odd * 64));
#pragma unroll
      for (int run = 0; run < RUNS; run += 2) {
        uint4 a = early[run * 4], b = late[run * 4];
        runs[run] = either(odd, b, a), runs[run + 1] = either(odd, a, b);
      }
    } else {
#pragma unroll
      for (int run = 0; run < RUNS; run++) runs[run] = run * 32 + first < D ? shared<uint4>(row + first * 2)[run * 4] : uint4{0, 0, 0, 0};
    }
  }

  // The first of the 8 columns that the nth of four lanes has of a run.
  static DEV constexpr int column_of(int run, int nth) { return TWINNED ? run / 2 * 64 + nth * 16 + run % 2 * 8 : run * 32 + nth * 8; }

  DEV void read_token(int row, uint4 (&runs)[RUNS]) const {
    if constexpr (TWINNED) {
      bool odd = lane / 4 % 2;
      const uint4 *early = shared<uint4>(row + opaque(lane % 4 * 16 + odd * 64)), *late = shared<uint4>(row + opaque(lane % 4 * 16 + !odd * 64));
#pragma unroll
      for (int run = 0; run < RUNS; run += 4) {
        uint4 a = early[run * 2], b = late[run * 2], low = either(odd, b, a), high = either(odd, a, b);
        runs[run] = fp8_to_fp16(low.x, low.y), runs[run + 1] = fp8_to_fp16(low.z, low.w);
        runs[run + 2] = fp8_to_fp16(high.x, high.y), runs[run + 3] = fp8_to_fp16(high.z, high.w);
      }
    } else if constexpr (FP8) {
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        uint2 bytes = column_of(run, lane % 4) < D ? *shared<uint2>(row + column_of(run, lane % 4)) : uint2{0, 0};
        runs[run] = fp8_to_fp16(bytes.x, bytes.y);
      }
    } else {
      read_row(row, runs);
    }
  }

  DEV RunningSoftmax(int lane, int first_query, int heads) : lane(lane) {
    int row = first_query + least(lane / 4, heads - 1) * ROW_BYTES;
    if constexpr (PARTS > 1) query = row;
    else read_queries(row);
  }

  DEV void read_queries(int row) {
    if constexpr (TWINNED) {
#pragma unroll
      for (int run = 0; run < RUNS; run++) queries[run] = *shared<uint4>(row + column_of(run, lane % 4) * 2);
    } else {
      read_row(row, queries);
    }
  }

  DEV void score(float (&products)[2][4], const uint4 (&a)[RUNS], const uint4 (&b)[RUNS]) const {
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      Type::mma(products[0], {a[run].x, b[run].x, a[run].y, b[run].y}, queries[run].x, queries[run].y);
      Type::mma(products[1], {a[run].z, b[run].z, a[run].w, b[run].w}, queries[run].z, queries[run].w);
    }
  }

  // Lane i brings the tile's tokens i / 4 and i / 4 + 8. At least one of the 16 must count.
  // A score is its product times `scale`, or if CAPPED, `cap` times the tanh of that.
  // Only those of the lane's two heads that `takes` has a bit for take the tile. The others stay as they are, whatever it holds.
  template <bool CAPPED> DEV void add(TokenRows upper, TokenRows lower, u32 takes, float scale, float cap = 0) {
    float products[2][4] = {};
    uint4 a[RUNS], b[RUNS];
    if constexpr (PARTS == 1) {
      read_token(upper.key, a), read_token(lower.key, b);
      score(products, a, b);
    } else {
#pragma unroll 1
      for (int part = 0; part < PARTS; part++) {
        read_queries(query + part * PART * 2), read_token(upper.key + part * PART_BYTES, a), read_token(lower.key + part * PART_BYTES, b);
        score(products, a, b);
      }
    }
    read_token(upper.value, a), read_token(lower.value, b);

    float weights[2][2], decay[2];
#pragma unroll
    for (int head = 0; head < 2; head++) {
      float first = upper.counts ? (products[0][head] + products[1][head]) * scale : NO_SCORE;
      float second = lower.counts ? (products[0][2 + head] + products[1][2 + head]) * scale : NO_SCORE;
      if constexpr (CAPPED) first = upper.counts ? cap * tanhf(first) : NO_SCORE, second = lower.counts ? cap * tanhf(second) : NO_SCORE;
      float best = fmaxf(top[head], fmaxf(first, second));
#pragma unroll
      for (int distance = 4; distance < LANES; distance *= 2) best = fmaxf(best, from_partner(best, distance));
      bool taken = takes >> head & 1;
      decay[head] = taken ? power_of_two(top[head] - best) : 1.f, top[head] = taken ? best : top[head];
      weights[0][head] = power_of_two(first - best), weights[1][head] = power_of_two(second - best);
      if (taken) total[head] = total[head] * decay[head] + weights[0][head] + weights[1][head];
    }
    u32 b0 = transposed(Type::pack(weights[0][0], weights[0][1])), b1 = transposed(Type::pack(weights[1][0], weights[1][1]));
    auto mix = [&](float (&sums)[4], uint4 values) {
      float added[4] = {sums[0], sums[1], sums[2], sums[3]};
      Type::mma(added, values, b0, b1);
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] = takes >> i % 2 & 1 ? added[i] : sums[i];
    };
#pragma unroll
    for (int run = 0; run < PARTS * RUNS; run++) {
      if constexpr (PARTS > 1)
        if (run && run % RUNS == 0) sync_warp(), read_token(upper.value + run / RUNS * PART_BYTES, a), read_token(lower.value + run / RUNS * PART_BYTES, b);
#pragma unroll
      for (int i = 0; i < 8; i++) mixed[run][i / 4][i % 4] *= decay[i % 2];
      uint4 u = a[run % RUNS], v = b[run % RUNS];
      mix(mixed[run][0], {transposed(u.x), transposed(u.y), transposed(v.x), transposed(v.y)});
      mix(mixed[run][1], {transposed(u.z), transposed(u.w), transposed(v.z), transposed(v.w)});
    }
  }

  // Writes a record for each head, `stride` floats apart: D unnormalised sums, the top score, the total weight.
  DEV void store(float* records, int stride, int heads) {
    int row = lane / 4;
#pragma unroll
    for (int i = 0; i < 2; i++) {
#pragma unroll
      for (int distance = 4; distance < LANES; distance *= 2) total[i] += from_partner(total[i], distance);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
      int head = lane % 4 * 2 + i;
      if (head >= heads) continue;
      float* record = records + head * stride;
      if (row == 0) record[D] = top[i], record[D + 1] = total[i];
      int first = column_of(0, row / 2) + row % 2;
      float* mine = record + opaque(first);
#pragma unroll
      for (int j = 0; j < PARTS * RUNS * 4; j++) {
        int column = column_of(j / 4, 0) + j % 4 * 2;
        if (D % 32 == 0 || first + column < D) mine[column] = mixed[j / 4][j % 4 / 2][j % 2 * 2 + i];
      }
    }
  }
};
