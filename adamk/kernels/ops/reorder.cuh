// Puts a value's columns in the order of an activation-ordered weight: each SM fetches and publishes its share.
#pragma once
#include "sync/handover.cuh"

template <class S, class K> DEV void reorder(Consumer<K>& c, Span columns) {
  if (!c.enter(columns)) return;
  auto input = S::input(c);
#pragma unroll 1
  for (int first = columns.begin + c.warp * LANES; first < columns.end; first += c.THREADS) {
    int column = least(first + c.lane, columns.end - 1);
    int from = read_only<u32>(S::order(c) + column * 4) % S::WIDTH;  // inside the buffer, whatever the tensor holds
    u32 words[K::BATCH];
    input.await(c, words, [&](int row) { return input.address(row, from); });
#pragma unroll
    for (int row = 0; row < K::BATCH; row++)
      if (first + c.lane < columns.end) S::output(c).publish(row, column, untagged(words[row]));
  }
  c.mark(), c.mark();
}
