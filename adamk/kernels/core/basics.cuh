// Integer ranges and warp sums.
#pragma once
#include "core/ptx.cuh"

constexpr int LANES = 32;

DEV constexpr int least(int a, int b) { return a < b ? a : b; }
DEV constexpr int greatest(int a, int b) { return a < b ? b : a; }
DEV constexpr int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
DEV int lowest_bit(u32 bits) { return bit_count(~bits & bits - 1); }
DEV int lane_index() { return thread_index() % LANES; }

DEV uint4 either(bool first, uint4 a, uint4 b) { return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w}; }

struct Span {
  int begin, end;
  DEV int size() const { return end - begin; }
  DEV bool holds(int item) const { return begin <= item && item < end; }
};

// The sum over each run of WIDTH lanes, in a fixed order, given to all of them.
template <int WIDTH = LANES> DEV float sum_over_lanes(float x) {
#pragma unroll
  for (int distance = WIDTH / 2; distance; distance /= 2) x += from_partner(x, distance);
  return x;
}

// term(FIRST) and the next N - 1, added as a tree: a shorter chain than a loop's.
template <int N, int FIRST = 0, class Term> DEV float sum_of(Term term) {
  if constexpr (N == 1) return term(FIRST);
  else return sum_of<N / 2, FIRST>(term) + sum_of<N - N / 2, FIRST + N / 2>(term);
}

template <class Type> DEV float widen(u16 bits) { return Type::low(bits); }
template <class Type> DEV u16 narrow(float x) { return (u16)Type::pack(x, 0.f); }
