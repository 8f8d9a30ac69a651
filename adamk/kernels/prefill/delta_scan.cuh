// Gated DeltaNet or Mamba-2 over the tokens of a prefill pass, in three kernels that run in this order.
#pragma once
#include "prefill/delta_chunks.cuh"

// The result is not normed yet.
template <class S, class Args> DEV void scan_delta(const Args& args) { ChunkedScan<S, Args>{args}.scan(); }

// Keeps the convolution's last inputs at each stop. The last stop may have the place that the run started from, so this
// comes after the scan, and a thread reads all of its quad's inputs before it writes any.
template <class S, class Args> DEV void keep_delta_tail(const Args& args) {
  using Rule = DeltaRule<S>;
  constexpr int THREADS = S::WARPS * LANES, BLOCKS = ceil_div(Rule::COLUMNS, 4 * THREADS);
  DeltaRun<S, Args> run{args, sm_index() / BLOCKS};
  int joined = (sm_index() % BLOCKS * THREADS + thread_index()) * 4, vector = Rule::vector_at(joined);
#pragma unroll 1
  for (int stop = 0; stop < RUN_STOPS && run.tokens_to(stop) && joined < Rule::COLUMNS; stop++) {
    Quad last[S::TAPS - 1];
#pragma unroll
    for (int age = 0; age < S::TAPS - 1; age++) last[age] = run.input(vector, joined - Rule::start(vector), run.tokens_to(stop) - (S::TAPS - 1) + age);
#pragma unroll
    for (int age = 0; age < S::TAPS - 1; age++) store(run.state_at(stop) + Rule::in_tail(age, joined), last[age].bits());
  }
}

// A warp norms and gates one head of one token. The inputs are the scan's result and z.
template <class S, class Args> DEV void gate_delta(const Args& args) {
  using Rule = DeltaRule<S>;
  using Type = typename S::Type;
  constexpr int BLOCKS = ceil_div(S::HEADS, S::WARPS);
  int lane = lane_index(), head = sm_index() % BLOCKS * S::WARPS + thread_index() / LANES, column = Rule::column(VALUE, head, lane);
  if (head >= S::HEADS) return;
  bool mine = lane * 4 < S::VALUE_DIM;
  u64 offset = ((u64)(sm_index() / BLOCKS) * S::HEADS * S::VALUE_DIM + column) * 2;
  Quad x = Quad::of_narrow<Type>(read_only<uint2>(args.input0 + offset)), z = Quad::of_narrow<Type>(read_only<uint2>(args.input1 + offset));
  Quad gain{{1, 1, 1, 1}};
  if constexpr (!S::MAMBA) gain = Quad::of(read_only<uint4>(args.weight0 + column % S::VALUE_DIM * 4));
  float factor = Rule::norm_factor(mine ? x.squares() : 0.f);
  Quad y = Quad::each([&](int i) { return x.x[i] * factor * gain.x[i] * op_silu(z.x[i]); });
  if (mine) store(args.output0 + offset, uint2{Type::pack(y.x[0], y.x[1]), Type::pack(y.x[2], y.x[3])});
}
