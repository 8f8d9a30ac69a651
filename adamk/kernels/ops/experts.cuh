// A projection whose matrices are the experts that a row chose. Rows differ in those, so they take turns, each as a
// projection of one row.
#pragma once
#include "ops/projection.cuh"
#include "ops/route.cuh"

// One row of a hand-over, as its row 0.
template <class Whole> struct OneRow : Whole {
  int first;

  DEV u64 address(int row, int column) const { return Whole::address(first + row, column); }
  DEV u64 half(int row, u32 byte) const { return Whole::half(first + row, byte); }
  DEV u64 packed(int row, u32 byte) const { return Whole::packed(first + row, byte); }
};

template <class Whole> DEV OneRow<Whole> one_row(Whole whole, int row) { return {whole, row}; }

template <class K> DEV Round round_of(int row) { return {row == 0, row == K::BATCH - 1, K::BATCH > 1 && Launch<K>::length(row) == 0}; }

template <class S, class K> DEV void load_experts(Loader<K>& loader, Span outputs) {
#pragma unroll 1
  for (loader.turn = 0; loader.turn < K::BATCH; loader.turn++) load_weights<S>(loader, outputs, round_of<K>(loader.turn));
}

template <class S, class K> DEV void project_experts(Consumer<K>& c, Span outputs) {
  Projection<S, K> projection{c};
#pragma unroll 1
  for (c.turn = 0; c.turn < K::BATCH; c.turn++) {
    if constexpr (K::BATCH > 1) c.renumber(c.turn);
    projection.run(outputs, round_of<K>(c.turn));
  }
}
