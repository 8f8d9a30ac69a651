// Gated DeltaNet or Mamba-2 in the decode step. A unit is one head of one row, and its matrix comes through the ring.
//
// A sequence's first row stores the state after itself, in the copy that no row of the launch reads. A row that continues
// others starts from the same state, and takes them all in again. It stores only an entry of the journal, from which
// ops/delta_replay.cuh applies the rows that are kept. So no unit waits for another, and a rejected row needs no undoing.
#pragma once
#include "ops/delta_rule.cuh"
#include "sync/handover.cuh"

template <class Mask> DEV int first_row(Mask rows) { return row_count(Mask(~rows & rows - 1)); }

// In scratch, a float32 entry for each layer and row: the convolution's inputs, the keys, what each row of a matrix
// has written along its key, and the heads' decays. These give the bytes into an entry.
template <class S, class K> struct DeltaJournal {
  using Rule = DeltaRule<S>;
  static DEV constexpr u32 input(u32 column) { return column * 4; }
  static DEV constexpr u32 keys(u32 head) { return input(Rule::COLUMNS) + head / Rule::GROUP * Rule::ROW_BYTES; }
  static DEV constexpr u32 written(u32 row) { return keys(S::HEADS) + row * 4; }
  static DEV constexpr u32 decay(u32 head) { return written(S::HEADS * S::VALUE_DIM) + head * 4; }

  template <class Role> static DEV u64 entry(Role& role, int row) {
    static_assert(decay(S::HEADS) <= S::ENTRY_BYTES && S::ENTRY_BYTES % 16 == 0, "an entry holds its parts, and starts with a quad");
    return role.args.scratch + S::JOURNAL + (u64)(S::layer_number(role.layer()) * K::BATCH + row) * S::ENTRY_BYTES;
  }
};

template <class S, class K> struct DeltaUnit {
  using Rule = DeltaRule<S>;
  static constexpr int GROUPS = S::VALUE_DIM / Rule::WARP_ROWS, GROUP_BYTES = Rule::WARP_ROWS * Rule::ROW_BYTES;
  static constexpr int FRAME_BYTES = S::FRAME_GROUPS * GROUP_BYTES, HEAD_BYTES = GROUPS * GROUP_BYTES;
  static_assert(FRAME_BYTES <= K::FRAME_BYTES, "a frame holds its rows");
  static constexpr bool CHAINS = S::CHAIN_ROWS > 1;
  int row, head, length, tokens = 1;

  // A late row of a chain takes longer, so there an SM has early and late ones in turn.
  static DEV int in_turn(u32 nth) { return nth % 2 ? K::BATCH - 1 - nth / 2 : nth / 2; }

  DEV explicit DeltaUnit(u32 index)
      : row(CHAINS ? in_turn(index % K::BATCH) : index / S::HEADS), head(CHAINS ? index / K::BATCH : index % S::HEADS), length(Launch<K>::length(row)) {
    if constexpr (TAKES_TREES<K>) tokens = least(row_count(Launch<K>::ancestors(row)) + 1, S::CHAIN_ROWS);
  }

  // At a sequence's start the state is zero, whatever the seat holds. The same goes for an idle row.
  DEV bool resumes() const { return length > tokens; }

  DEV bool continues() const { return CHAINS && tokens > 1; }

  // The copy before or after the row. With another engine's matrices, it is only good for its tail.
  template <class Role> DEV u64 state(Role& role, bool after) const {
    if (role.args.matrices) return S::states(role) + (2 * row + after) * (Rule::COPY_BYTES - Rule::TAIL) - Rule::TAIL;
    return Rule::copy(S::states(role), S::seat(role, row), after ? length : greatest(length - tokens, 0));
  }

  // Another engine's is changed in place. This unit alone reads it, and each part has arrived before it is written.
  template <class Role> DEV u64 matrix(Role& role, u64 state) const {
    return (role.args.matrices ? read_only<u64>(role.args.matrices + (role.layer() * S::MOST_ROWS + row) * 8) : state) + head * HEAD_BYTES;
  }
};

template <class S, class K> DEV void load_matrices(Loader<K>& loader, Span units) {
  using Unit = DeltaUnit<S, K>;
  constexpr int PIECE_BYTES = ceil_div(Unit::FRAME_BYTES, K::LOADER_WARPS * 128) * 128;
  S::warm(loader);
  loader.enter(units, S::LOAD_SITE);
#pragma unroll 1
  for (int index = units.begin; index < units.end; index++) {
    Unit unit(index);
    if (!unit.resumes()) continue;
    u64 state = unit.state(loader, false), matrix = unit.matrix(loader, state);
    if (loader.ring.warp == 0 && lane_index() % 8 == 0)
      for (int i = 0; i < 3 * (S::TAPS - 1); i++) prefetch(state + Unit::Rule::in_tail(i / 3, Unit::Rule::joined(i % 3, unit.head, lane_index())));
#pragma unroll 1
    for (int first = 0; first < Unit::HEAD_BYTES; first += Unit::FRAME_BYTES) {
      int offset = lane_index() * PIECE_BYTES, left = least(Unit::HEAD_BYTES - first, Unit::FRAME_BYTES) - offset;
      loader.ring.template fill<K::LOADER_WARPS, PIECE_BYTES>(S::LOAD_SITE, {matrix + first + offset, offset, greatest(least(left, PIECE_BYTES), 0)});
    }
  }
}

template <class S, class K> struct GatedDelta {
  using Rule = DeltaRule<S>;
  using Unit = DeltaUnit<S, K>;
  using Journal = DeltaJournal<S, K>;
  static_assert(K::CONSUMER_WARPS >= 4, "a warp receives each of q, k and v, and one the gates");
  static constexpr int PUBLISHER = K::CONSUMER_WARPS - 1;

  Consumer<K>& c;
  Unit unit;
  u64 before = unit.state(c, false), after = unit.state(c, true), matrix = unit.matrix(c, after);
  Quad gate;  // in the warp that publishes: the gain times silu(z)

  // Calls `visit` with each row of the chain and its record, the oldest first.
  template <class Visit> DEV void along_chain(Visit visit) {
    if constexpr (TAKES_TREES<K>) {
      RowMask<K> rest = c.ancestors(unit.row);
#pragma unroll 1
      for (int token = 0; token < unit.tokens - 1; token++, rest &= rest - 1) visit(first_row(rest), S::RECORDS + token * Rule::RECORD_BYTES);
    }
    visit(unit.row, own_record());
  }

  DEV int own_record() const { return S::RECORDS + (unit.tokens - 1) * Rule::RECORD_BYTES; }

  template <class T> DEV void note(u32 byte, T value) {
    if constexpr (Unit::CHAINS) store(Journal::entry(c, unit.row) + byte, value);
  }

  template <class From> DEV Quad await_quad(From from, int row, int column) {
    uint4 words[1];
    from.await(c, words, [&](int) { return from.address(row, column); });
    return {{untagged(words[0].x), untagged(words[0].y), untagged(words[0].z), untagged(words[0].w)}};
  }

  template <class From> DEV void receive_vector(int vector, From from) {
    int joined = Rule::joined(vector, unit.head, c.lane);
    typename Rule::Convolution convolution(S::convolution(c), joined);
    if constexpr (S::MAMBA) convolution.bias = Quad::of(read_only<uint4>(S::bias(c) + joined * 4));
#pragma unroll
    for (int age = 0; age < S::TAPS - 1; age++)
      if (unit.resumes()) convolution.last[age] = Quad::of(read_only<uint4>(before + Rule::in_tail(age, joined)));
    along_chain([&](int row, int record) { Rule::stage(record, vector, c.lane, convolution(await_quad(from, row, Rule::column(vector, unit.head, c.lane)))); });
    bool keeps = unit.length && c.lane * 4 < Rule::size(vector) && (vector == VALUE || unit.head % Rule::GROUP == 0);
#pragma unroll
    for (int age = 0; age < S::TAPS - 1; age++)
      if (keeps && !unit.continues()) store(after + Rule::in_tail(age, joined), convolution.last[age].bits());
    if (!keeps || !unit.continues()) return;
    note(Journal::input(joined), convolution.last[S::TAPS - 2].bits());
    if (vector == KEY) note(Journal::keys(unit.head) + c.lane * 16, *shared<uint4>(own_record() + KEY * Rule::ROW_BYTES + c.lane * 16));
  }

  DEV void receive_gates() {
    float log_rate = read_only<float>(S::log_rate(c) + unit.head * 4), step_bias = read_only<float>(S::step_bias(c) + unit.head * 4);
    auto a = S::a(c);
    if constexpr (S::MAMBA) {
      float skip = read_only<float>(S::skip(c) + unit.head * 4);
      along_chain([&](int row, int record) {
        float step = a.settle(c, a.peek(row, unit.head), row, unit.head);
        if (c.lane == 0) Rule::stage_gates(record, step, skip, log_rate, step_bias);
      });
    } else {
      auto b = S::b(c);
      along_chain([&](int row, int record) {
        u32 words[2] = {a.peek(row, unit.head), b.peek(row, unit.head)};
        float step = a.settle(c, words[0], row, unit.head), strength = b.settle(c, words[1], row, unit.head);
        if (c.lane == 0) Rule::stage_gates(record, step, strength, log_rate, step_bias);
      });
    }
    if (c.lane == 0 && unit.continues()) note(Journal::decay(unit.head), *shared<u32>(own_record() + Rule::GATES));
  }

  DEV void receive_z() {
    int column = Rule::column(VALUE, unit.head, c.lane);
    Quad gain{{1, 1, 1, 1}};
    if constexpr (!S::MAMBA) gain = Quad::of(read_only<uint4>(S::gain(c) + (u32)column % S::VALUE_DIM * 4));
    Quad z = await_quad(S::z(c), unit.row, column);
    gate = Quad::each([&](int i) { return gain.x[i] * op_silu(z.x[i]); });
  }

  DEV void receive() {
    if constexpr (TAKES_TREES<K>) {
      bool chained = row_count(c.ancestors(unit.row)) < S::CHAIN_ROWS && c.slot(unit.row, 0) == unit.length - 1;
      if (!chained && c.tid == 0) report_fault(c.args, BAD_LENGTH, 0);
    }
    if (c.warp == QUERY) receive_vector(QUERY, S::q(c));
    else if (c.warp == KEY) receive_vector(KEY, S::k(c));
    else if (c.warp == VALUE) receive_vector(VALUE, S::v(c));
    else if (c.warp == 3) receive_gates();
    if (c.warp == PUBLISHER) receive_z();
  }

  // Groups of rows are dealt to the warps.
  DEV void update() {
    int released = 0;
#pragma unroll 1
    for (u32 group = c.warp; group < Unit::GROUPS; group += c.WARPS) {
      typename Rule::Row own{c.lane};
      int row = group * Rule::WARP_ROWS + c.lane / Rule::ROW_LANES;
      if (unit.resumes()) {
        c.pass_frames(S::FRAME_SITE, released, group / S::FRAME_GROUPS);
        int start = c.take_frame(S::FRAME_SITE) + (u32)row % (S::FRAME_GROUPS * Rule::WARP_ROWS) * Rule::ROW_BYTES;
#pragma unroll
        for (int quad = 0; quad < own.QUADS; quad++) own.quads[quad] = Quad::of(*shared<uint4>(start + own.byte(quad)));
      }
      float written = 0;
#pragma unroll 1
      for (int token = 0; token < unit.tokens; token++) written = own.take(S::RECORDS + token * Rule::RECORD_BYTES, row);
      float result = own.answer(own_record(), row);
      if (c.lane % Rule::ROW_LANES == 0) shared<float>(S::RESULTS)[row] = result;
      if (unit.length && !unit.continues()) own.save(matrix + row * Rule::ROW_BYTES);
      if (unit.continues() && c.lane % Rule::ROW_LANES == 0) note(Journal::written(unit.head * S::VALUE_DIM + row), as_bits(written));
    }
    if (unit.resumes()) c.pass_frames(S::FRAME_SITE, released, ceil_div(Unit::GROUPS, S::FRAME_GROUPS));
  }

  DEV void publish() {
    if (c.warp != PUBLISHER) return;
    bool mine = c.lane * 4 < S::VALUE_DIM;
    int column = Rule::column(VALUE, unit.head, c.lane);
    Quad results = Quad::of(*shared<uint4>(S::RESULTS + (u32)column % S::VALUE_DIM * 4));
    float factor = Rule::norm_factor(mine ? results.squares() : 0.f);
    auto output = S::output(c);
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (mine) output.publish(unit.row, column + i, results.x[i] * factor * gate.x[i]);
  }
};

template <class S, class K> DEV void gated_delta(Consumer<K>& c, Span units) {
  if (!c.enter(units)) return;
#pragma unroll 1
  for (int index = units.begin; index < units.end; index++) {
    c.renumber(index + c.layer());
    GatedDelta<S, K> delta{c, DeltaUnit<S, K>(index)};
    if (index == units.begin) c.pause();
    delta.receive();
    c.sync();
    if (index == units.begin) c.has_input();
    delta.update();
    c.sync();
    if (index == units.end - 1) c.mark();
    delta.publish();
  }
  c.sync();
}
