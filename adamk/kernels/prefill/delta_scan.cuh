// Gated DeltaNet or Mamba-2 over the tokens of a prefill pass, in three kernels that run in this order.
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
  DEV Quad at_start(u32 byte) const { return start < 0 ? Quad{} : Quad::of(load_relaxed_4(args.states + (u64)start * Rule::COPY_BYTES + byte)); }

  // The convolution's input for the run's token `at`. Those before its first come from the state.
  DEV Quad input(int vector, int column, int at) const {
    if (at < 0) return at_start(Rule::in_tail(at + S::TAPS - 1, Rule::start(vector) + column));
    return Quad::of_narrow<typename S::Type>(narrow_input(vector, column, at));
  }

  DEV uint2 narrow_input(int vector, int column, int at) const {
    u64 base = vector == QUERY ? args.input0 : vector == KEY ? args.input1 : args.input2;
    return read_only<uint2>(base + ((u64)(first + at) * (vector < VALUE ? Rule::KEY_COLUMNS : S::HEADS * S::VALUE_DIM) + column) * 2);
  }
};

// A block holds some rows of one head's matrix in registers, through all the tokens of one run. The tokens pass through
// shared memory in chunks, of which each warp prepares a few. The result is not normed yet.
template <class S, class Args> struct DeltaScan {
  using Rule = DeltaRule<S>;
  using Type = typename S::Type;
  static constexpr int BLOCK_ROWS = S::WARPS * Rule::WARP_ROWS, PARTS = S::VALUE_DIM / BLOCK_ROWS, WARP_TOKENS = S::CHUNK_TOKENS / S::WARPS;
  static_assert(S::VALUE_DIM % BLOCK_ROWS == 0 && S::CHUNK_TOKENS % S::WARPS == 0, "blocks share a head, and warps a chunk, evenly");

  const Args& args;
  DeltaRun<S, Args> run{args, sm_index() / (S::HEADS * PARTS)};
  int lane = lane_index(), head = sm_index() / PARTS % S::HEADS, row = sm_index() % PARTS * BLOCK_ROWS + thread_index() / Rule::ROW_LANES;

  DEV void scan() const {
    if (!run.tokens_to(0)) return;
    int offset = (head * S::VALUE_DIM + row) * Rule::ROW_BYTES, done = 0;
    typename Rule::Row own{lane};
#pragma unroll
    for (int quad = 0; quad < own.QUADS; quad++) own.quads[quad] = run.at_start(offset + own.byte(quad));
#pragma unroll 1
    for (int stop = 0; stop < RUN_STOPS && run.tokens_to(stop); stop++) {
#pragma unroll 1
      for (int end = run.tokens_to(stop); done < end; done = least(done + S::CHUNK_TOKENS, end)) {
        stage(done, end);
        u64 results = args.output0 + (((u64)(run.first + done) * S::HEADS + head) * S::VALUE_DIM + row) * 2;
        int count = least(S::CHUNK_TOKENS, end - done);
#pragma unroll 4
        for (int at = 0; at < count; at++) {
          float result = own.advance(at * Rule::RECORD_BYTES, row);
          if (lane % Rule::ROW_LANES == 0) store(results + at * (S::HEADS * S::VALUE_DIM * 2), narrow<Type>(result));
        }
      }
      own.save(run.state_at(stop) + offset);
    }
  }

 private:
  // All of a warp's loads are in flight together. Past the end, it repeats the last token into records that nothing reads.
  DEV void stage(int start, int end) const {
    int own = thread_index() / LANES * WARP_TOKENS;
    auto token = [&](int nth) { return least(start + own + nth, end - 1); };
    u64 gates = ((u64)(run.first + token(lane % WARP_TOKENS)) * S::HEADS + head) * 2;
    u16 a = read_only<u16>(args.input3 + gates), b = 0;
    if constexpr (!S::MAMBA) b = read_only<u16>(args.input4 + gates);
    uint2 inputs[3][S::TAPS - 1 + WARP_TOKENS];
#pragma unroll
    for (int vector = QUERY; vector <= VALUE; vector++)
#pragma unroll
      for (int nth = 1 - S::TAPS; nth < WARP_TOKENS; nth++)
        inputs[vector][nth + S::TAPS - 1] = run.narrow_input(vector, Rule::column(vector, head, lane), greatest(token(nth), 0));
    sync_block();  // the last chunk's readers are done
#pragma unroll
    for (int vector = QUERY; vector <= VALUE; vector++) {
      typename Rule::Convolution convolution(args.weight0, Rule::joined(vector, head, lane));
      if constexpr (S::MAMBA) convolution.bias = Quad::of(read_only<uint4>(args.weight4 + Rule::joined(vector, head, lane) * 4));
#pragma unroll
      for (int age = 0; age < S::TAPS - 1; age++) {
        int at = token(age - (S::TAPS - 1));
        convolution.last[age] = at < 0 ? run.input(vector, Rule::column(vector, head, lane), at) : Quad::of_narrow<Type>(inputs[vector][age]);
      }
#pragma unroll
      for (int nth = 0; nth < WARP_TOKENS; nth++)
        Rule::stage((own + nth) * Rule::RECORD_BYTES, vector, lane, convolution(Quad::of_narrow<Type>(inputs[vector][nth + S::TAPS - 1])));
    }
    float log_rate = read_only<float>(args.weight1 + head * 4), step_bias = read_only<float>(args.weight2 + head * 4);
    float second = widen<Type>(b);
    if constexpr (S::MAMBA) second = read_only<float>(args.weight3 + head * 4);
    if (lane < WARP_TOKENS) Rule::stage_gates((own + lane) * Rule::RECORD_BYTES, widen<Type>(a), second, log_rate, step_bias);
    sync_block();
  }
};

template <class S, class Args> DEV void scan_delta(const Args& args) { DeltaScan<S, Args>{args}.scan(); }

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
