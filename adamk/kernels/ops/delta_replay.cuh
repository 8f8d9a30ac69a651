// The launch after a step with chains. It takes each chain's state from its first row to the last row that is kept, by
// that step's journal. Every number has one thread, which reads it before it writes, so the two copies may be the same.
#pragma once
#include "ops/gated_delta.cuh"

template <class S, class K> struct DeltaReplay : Launch<K> {
  using Rule = DeltaRule<S>;
  using Journal = DeltaJournal<S, K>;
  // A warp takes so many groups of rows together, so that enough loads are in flight.
  static constexpr int GROUPS = 2, PART_ROWS = GROUPS * Rule::WARP_ROWS, PARTS = S::HEADS * S::VALUE_DIM / PART_ROWS;
  static_assert(S::VALUE_DIM % PART_ROWS == 0, "a part lies in one head");

  const Args& args;
  int last, own_layer = 0;
  RowMask<K> path = this->ancestors(last) | RowMask<K>(1) << last;

  DEV DeltaReplay(const Args& args, int last) : args(args), last(last) {}
  DEV int layer() const { return own_layer; }

  DEV void run() {
    int thread = sm_index() * THREADS_IN_BLOCK + thread_index();
#pragma unroll 1
    for (int item = thread / LANES; item < S::OWN_LAYERS * PARTS; item += K::SMS * THREADS_IN_BLOCK / LANES)
      own_layer = S::own_layer(item / PARTS), matrix_rows(item % PARTS * PART_ROWS + lane_index() / Rule::ROW_LANES);
    // From the other end, whose warps have had a part less.
#pragma unroll 1
    for (int item = K::SMS * THREADS_IN_BLOCK - 1 - thread; item < S::OWN_LAYERS * (Rule::COLUMNS / 4); item += K::SMS * THREADS_IN_BLOCK)
      own_layer = S::own_layer(item / (Rule::COLUMNS / 4)), tail(item % (Rule::COLUMNS / 4) * 4);
  }

 private:
  DEV u64 state(int rows_back) { return Rule::copy(S::states(*this), S::seat(*this, last), this->length(last) - rows_back); }
  DEV u64 before() { return state(row_count(path) - 1); }

  // The first row has stored its state itself.
  template <class Visit> DEV void after_first(Visit visit) {
#pragma unroll 1
    for (RowMask<K> rest = path & path - 1; rest; rest &= rest - 1) visit(Journal::entry(*this, first_row(rest)));
  }

  // `row` counts through all heads.
  DEV void matrix_rows(u32 row) {
    typename Rule::Row own[GROUPS];
    u32 head = row / S::VALUE_DIM;
    u64 from = before() + row * Rule::ROW_BYTES, to = state(0) + row * Rule::ROW_BYTES;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      own[group].lane = lane_index();
#pragma unroll
      for (int quad = 0; quad < Rule::Row::QUADS; quad++)
        own[group].quads[quad] = Quad::of(load_relaxed_4(from + group * Rule::WARP_ROWS * Rule::ROW_BYTES + own[group].byte(quad)));
    }
    after_first([&](u64 entry) {
      Quad keys[Rule::Row::QUADS];
#pragma unroll
      for (int quad = 0; quad < Rule::Row::QUADS; quad++) keys[quad] = Quad::of(read_only<uint4>(entry + Journal::keys(head) + own[0].byte(quad)));
      float decay = read_only<float>(entry + Journal::decay(head));
#pragma unroll
      for (int group = 0; group < GROUPS; group++) own[group].write(decay, read_only<float>(entry + Journal::written(row + group * Rule::WARP_ROWS)), keys);
    });
#pragma unroll
    for (int group = 0; group < GROUPS; group++) own[group].save(to + group * Rule::WARP_ROWS * Rule::ROW_BYTES);
  }

  DEV void tail(int column) {
    uint4 inputs[S::TAPS - 1];
#pragma unroll
    for (int age = 0; age < S::TAPS - 1; age++) inputs[age] = load_relaxed_4(before() + Rule::in_tail(age, column));
    after_first([&](u64 entry) {
#pragma unroll
      for (int age = 0; age < S::TAPS - 2; age++) inputs[age] = inputs[age + 1];
      inputs[S::TAPS - 2] = read_only<uint4>(entry + Journal::input(column));
    });
#pragma unroll
    for (int age = 0; age < S::TAPS - 1; age++) store(state(0) + Rule::in_tail(age, column), inputs[age]);
  }
};

template <class S, class K> DEV void replay_chains(const Args& args) {
  using L = Launch<K>;
  RowMask<K> ends = 0, continued = 0;
  for (int row = 0; row < K::BATCH; row++) continued |= L::ancestors(row);
  for (int i = 0; i < (int)args.replayed; i++) {
    u64 row = args.lasts ? read_only<u64>(args.lasts + i * 8) : i;
    if (row < K::BATCH && L::ancestors(row)) ends |= RowMask<K>(1) << row;
  }
#pragma unroll 1
  for (ends &= args.lasts ? ends : ~continued; ends; ends &= ends - 1) DeltaReplay<S, K>(args, first_row(ends)).run();
}
