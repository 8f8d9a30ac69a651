// A projection whose columns are cut into S::COLUMN_SPLITS parts, each with its own SMs. An SM then reads only that part of the
// input, for so many times more outputs. Items number the S::OUTPUTS of each split in turn.
//
// The last split's SMs finish the outputs. The others hand their sums over to them as tagged words.
#pragma once
#include "ops/projection.cuh"

// A hand-over's columns from `first` on, which is a multiple of two units.
template <class Whole> struct LaterColumns : Whole {
  int first;

  DEV u64 address(int row, int column) const { return Whole::address(row, first + column); }
  DEV u64 half(int row, u32 byte) const { return Whole::half(row, byte) + Whole::place(0, first * 2); }
  DEV u64 packed(int row, u32 byte) const { return Whole::packed(row, byte) + Whole::place(0, first * 2); }
  DEV u64 fragment(u32 row, u32 column) const { return Whole::fragment(row, first + column); }
  template <class Role> DEV void watch(Role& c, int column) const { Whole::watch(c, first + column); }
  template <class Role> DEV void watch_half(Role& c, int column) const { Whole::watch_half(c, first + column); }
};

template <class Whole> DEV LaterColumns<Whole> later_columns(Whole whole, int first) { return {whole, first}; }

// Makes it the turn of the items' split, and gives their outputs.
template <class S, class Role> DEV Span enter_split(Role& role, Span items) {
  role.turn = (u32)items.begin / S::OUTPUTS;
  return {items.begin - role.turn * S::OUTPUTS, items.end - role.turn * S::OUTPUTS};
}

template <class S, class K> DEV void load_split(Loader<K>& loader, Span items) { load_weights<S>(loader, enter_split<S>(loader, items)); }
template <class S, class K> DEV void project_split(Consumer<K>& c, Span items) { project<S>(c, enter_split<S>(c, items)); }
