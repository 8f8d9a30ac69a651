// Attention's output, where each column is multiplied by a gate that an earlier phase has published.
#pragma once
#include "sync/handover.cuh"

template <class Output, class Gate, class K> struct GatedOutput {
  Consumer<K>& c;
  Output output;
  Gate gate;

  DEV void publish(int row, int column, float value) const { output.publish(row, column, value * gate.settle(c, gate.peek(row, column), row, column)); }
};

template <class Output, class Gate, class K> DEV GatedOutput<Output, Gate, K> gated(Consumer<K>& c, Output output, Gate gate) { return {c, output, gate}; }
