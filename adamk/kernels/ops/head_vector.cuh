// One head of q, k or v, held by one warp, for the ops between a projection and attention.
#pragma once
#include "sync/handover.cuh"

// A lane holds columns i and i + D / 2 together, as rope pairs them. Columns past the end hold 0.
template <int D> struct HeadVector {
  static constexpr int HALF = D / 2, PAIRS = ceil_div(HALF, LANES);
  int lane;
  float x[PAIRS][2];

  DEV bool owns(int pair) const { return HALF % LANES == 0 || pair * LANES + lane < HALF; }
  DEV int column(int pair, int side) const { return (owns(pair) ? pair * LANES + lane : 0) + side * HALF; }

  template <class K, class B> DEV void receive(Consumer<K>& c, Channel<B, K> from, int row, int head) {
    u32 words[2 * PAIRS];
    from.await(c, words, [&](int i) { return from.address(row, head * D + column(i / 2, i % 2)); });
    take(words);
  }

  DEV void take(const u32 (&words)[2 * PAIRS]) {
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++) x[i / 2][i % 2] = owns(i / 2) ? untagged(words[i]) : 0.f;
  }

  // Calls `visit` with each of this lane's columns and its value.
  template <class Visit> DEV void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++)
      if (owns(i / 2)) visit(column(i / 2, i % 2), x[i / 2][i % 2]);
  }
};

// For a warp that receives one head of several rows in turn. Each row's words are on their way while it works on the one before.
template <int D> struct HeadQueue : HeadVector<D> {
  using Head = HeadVector<D>;
  u32 words[2 * Head::PAIRS];
  int next_row;

  template <class K, class B> DEV void request(Channel<B, K> from, int row, int head) {
#pragma unroll
    for (int i = 0; i < 2 * Head::PAIRS; i++) words[i] = from.peek(row, head * D + this->column(i / 2, i % 2));
  }

  template <class K, class B> DEV void receive(Consumer<K>& c, Channel<B, K> from, int row, int head) {
    from.await_rest(c, words, [&](int i) { return from.address(row, head * D + this->column(i / 2, i % 2)); });
    this->take(words);
    request(from, next_row, head);
  }
};
