// What prefill's kernels for a recurrent op know of a sequence.
#pragma once
#include "core/words.cuh"
#include "ops/delta_rule.cuh"

// One row of the pass, as artifact/helpers.py describes it. `args` has q, k, v and the gates as its inputs.
template <class S, class Args> struct DeltaRun {
  using Rule = DeltaRule<S>;
  const Args& args;
  int row, first = word(0), start = word(1);

  DEV int word(int index) const { return read_only<int>(args.runs + (row * (2 + 2 * RUN_STOPS) + index) * 4); }
  DEV int tokens_to(int stop) const { return word(2 + 2 * stop); }
  DEV u64 state_at(int stop) const { return args.states + (u64)word(3 + 2 * stop) * Rule::COPY_BYTES; }
  DEV u64 state_at_start() const { return args.states + (u64)start * Rule::COPY_BYTES; }

  DEV int tokens() const {
    int most = 0;
#pragma unroll
    for (int stop = 0; stop < RUN_STOPS; stop++) most = greatest(most, tokens_to(stop));
    return most;
  }

  // The convolution's input for the run's token `at`. Those before its first come from the state.
  DEV Quad input(int vector, int column, int at) const {
    if (at >= 0) return Quad::of_narrow<typename S::Type>(read_only<uint2>(address(vector, column) + (u64)at * pitch(vector)));
    return start < 0 ? Quad{} : Quad::of(load_relaxed_4(state_at_start() + Rule::in_tail(at + S::TAPS - 1, Rule::start(vector) + column)));
  }

  // Of an input's column at the run's first token, and from there to the next token.
  DEV u64 address(int vector, int column) const {
    return (vector == QUERY ? args.input0 : vector == KEY ? args.input1 : args.input2) + (u64)first * pitch(vector) + column * 2;
  }

  static DEV int pitch(int vector) { return (vector < VALUE ? Rule::KEY_COLUMNS : S::HEADS * S::VALUE_DIM) * 2; }
};
