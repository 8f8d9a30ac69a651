// Norms of a whole row as a phase of their own, with the elementwise ops after them.
//
// An SM owns a span of the outputs of all rows. It reads the whole of each row that it has a part of, and adds it up in
// the same order as every other SM, so all parts of a row get the same moments.
#pragma once
#include "sync/handover.cuh"

struct Moments {
  float mean, mean_square;

  // An overflowed sum would make the scale 0, and hide the overflow behind finite logits.
  DEV float scale(float spread, float epsilon) const { return inverse_root(spread + epsilon) + (mean_square - mean_square); }
  DEV float rms_norm(float x, float epsilon) const { return x * scale(mean_square, epsilon); }
  DEV float group_rms_norm(float x, float epsilon) const { return rms_norm(x, epsilon); }
  // Where the mean dwarfs the deviation, the difference loses digits, but far fewer than 16-bit inputs would.
  DEV float layer_norm(float x, float epsilon) const { return (x - mean) * scale(fmaxf(mean_square - mean * mean, 0.f), epsilon); }
};

// All consumer warps call this.
template <class S, class K> DEV Moments moments_of(Consumer<K>& c, int row) {
  constexpr int WARPS = K::CONSUMER_WARPS, LOAD_COLUMNS = 4 * WARPS * LANES;
  constexpr int TRIPS = ceil_div(S::WIDTH, 8 * LOAD_COLUMNS), LOADS = ceil_div(S::WIDTH, TRIPS * LOAD_COLUMNS);
  auto input = S::input(c);
  float sum = 0, squares = 0;
#pragma unroll 1
  for (int first = 0; first < S::WIDTH; first += LOADS * LOAD_COLUMNS) {
    auto column = [&](int load) { return first + load * LOAD_COLUMNS + c.tid * 4; };
    uint4 words[LOADS];  // a lane past the end reads the last words, and drops them
    input.await(c, words, [&](int load) { return input.address(row, least(column(load), S::WIDTH - 4)); });
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      uint4 v = either(column(load) < S::WIDTH, words[load], uint4{0, 0, 0, 0});
      float x[4] = {untagged(v.x), untagged(v.y), untagged(v.z), untagged(v.w)};
      sum += sum_of<4>([&](int i) { return x[i]; }), squares += sum_of<4>([&](int i) { return x[i] * x[i]; });
    }
  }
  sum = sum_over_lanes(sum), squares = sum_over_lanes(squares);
  float* sums = shared<float>(S::SUMS);
  if (c.lane == 0) sums[c.warp] = sum, sums[WARPS + c.warp] = squares;
  c.sync();
  auto mean_of = [&](int first) { return sum_of<WARPS>([&](int warp) { return sums[first + warp]; }) * (1.f / S::WIDTH); };
  return {mean_of(0), mean_of(WARPS)};
}

template <class S> constexpr bool IN_GROUPS = requires { S::GROUPS; };

// Leaves the mean square of each group of columns in shared memory. All consumer warps call this, and take them in turn.
template <class S, class K> DEV void measure_groups(Consumer<K>& c, int row) {
  constexpr int WIDTH = S::WIDTH / S::GROUPS, LOADS = least(ceil_div(WIDTH, 4 * LANES), 4);
  static_assert(S::GROUPS <= 2 * K::CONSUMER_WARPS && WIDTH % 4 == 0, "the sums have room, and a load lies in one group");
  auto input = S::input(c);
#pragma unroll 1
  for (int group = c.warp; group < S::GROUPS; group += K::CONSUMER_WARPS) {
    float squares = 0;
#pragma unroll 1
    for (int first = 0; first < WIDTH; first += LOADS * 4 * LANES) {
      auto column = [&](int load) { return first + (load * LANES + c.lane) * 4; };
      uint4 words[LOADS];
      input.await(c, words, [&](int load) { return input.address(row, group * WIDTH + least(column(load), WIDTH - 4)); });
#pragma unroll
      for (int load = 0; load < LOADS; load++) {
        uint4 v = either(column(load) < WIDTH, words[load], uint4{0, 0, 0, 0});
        float x[4] = {untagged(v.x), untagged(v.y), untagged(v.z), untagged(v.w)};
        squares += sum_of<4>([&](int i) { return x[i] * x[i]; });
      }
    }
    squares = sum_over_lanes(squares);
    if (c.lane == 0) shared<float>(S::SUMS)[group] = squares * (1.f / WIDTH);
  }
  c.sync();
}

template <class S, class K> DEV void normalise(Consumer<K>& c, Span outputs) {
  if (!c.enter(outputs)) return;
  c.pause();
#pragma unroll 1
  for (int row = (u32)outputs.begin / S::WIDTH; row * S::WIDTH < outputs.end; row++) {
    auto input = S::input(c);
    int begin = greatest(outputs.begin - row * S::WIDTH, 0), end = least(outputs.end - row * S::WIDTH, S::WIDTH);
    int column = least(begin + c.tid, end - 1);
    typename S::Fetched operands;
    S::fetch(c, row, column, operands);
    if (c.warp == 0) input.settle(c, input.peek(row, begin), row, begin);  // a long wait is watched through one word
    c.sync();
    u32 word = input.peek(row, column);
    Moments moments{};
    if constexpr (IN_GROUPS<S>) measure_groups<S>(c, row);
    else moments = moments_of<S>(c, row);
    if (row * S::WIDTH <= outputs.begin) c.mark(), c.mark();
    // Whole warps take part. Their spare lanes repeat the last output, as one that is not theirs.
#pragma unroll 1
    for (int wanted = begin + c.tid; wanted - c.lane < end; wanted += c.THREADS) {
      if (wanted >= begin + c.THREADS) {
        column = least(wanted, end - 1), word = input.peek(row, column);
        S::fetch(c, row, column, operands);
      }
      if constexpr (IN_GROUPS<S>) moments.mean_square = shared<float>(S::SUMS)[(u32)column / (S::WIDTH / S::GROUPS)];
      S::finish(c, row, column, wanted < end, input.settle(c, word, row, column), moments, operands);
    }
    c.sync();
  }
}
