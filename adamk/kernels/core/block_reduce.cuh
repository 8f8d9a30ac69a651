// A value from every thread of a block, combined in a fixed order and given to all. It uses the start of shared memory.
#pragma once
#include "core/basics.cuh"

DEV float infinity() { return as_float(0x7f800000u); }

template <int THREADS, class T, class Combine> DEV T over_block(T mine, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) mine = combine(mine, from_partner(mine, distance));
  T* warps = shared<T>(0);
  sync_block();  // an earlier call's readers are done
  if (lane_index() == 0) warps[thread_index() / LANES] = mine;
  sync_block();
  T all = warps[0];
#pragma unroll 4
  for (int warp = 1; warp < THREADS / LANES; warp++) all = combine(all, warps[warp]);
  return all;
}

template <int THREADS, class T> DEV T block_sum(T mine) {
  return over_block<THREADS>(mine, [](T a, T b) { return a + b; });
}

template <int THREADS, class T> DEV T block_maximum(T mine) {
  return over_block<THREADS>(mine, [](T a, T b) { return a < b ? b : a; });
}
