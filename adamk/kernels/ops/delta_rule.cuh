// The arithmetic of Gated DeltaNet, which the megakernel and prefill share. With S::MAMBA it is that of Mamba-2, which
// writes its values without the correction, and norms nothing.
//
// One copy of a sequence's state is float32: a matrix [VALUE_DIM][KEY_DIM] for each head, and then the convolution's
// last inputs, the oldest first. A seat has two of them, and the state before position p is copy p % 2.
#pragma once
#include "ops/elementwise.cuh"

// Four neighbouring columns of a head.
struct Quad {
  float x[4] = {};

  static DEV Quad of(uint4 bits) { return {{as_float(bits.x), as_float(bits.y), as_float(bits.z), as_float(bits.w)}}; }
  template <class Type> static DEV Quad of_narrow(uint2 bits) { return {{Type::low(bits.x), Type::high(bits.x), Type::low(bits.y), Type::high(bits.y)}}; }
  DEV uint4 bits() const { return {as_bits(x[0]), as_bits(x[1]), as_bits(x[2]), as_bits(x[3])}; }
  DEV float squares() const { return x[0] * x[0] + x[1] * x[1] + (x[2] * x[2] + x[3] * x[3]); }

  template <class Element> static DEV Quad each(Element element) { return {{element(0), element(1), element(2), element(3)}}; }
};

enum DeltaVector { QUERY, KEY, VALUE };

template <class S> struct DeltaRule {
  static constexpr int DK = S::KEY_DIM, DV = S::VALUE_DIM, GROUP = S::HEADS / S::KEY_HEADS, TAPS = S::TAPS;
  static constexpr int KEY_COLUMNS = S::KEY_HEADS * DK, COLUMNS = 2 * KEY_COLUMNS + S::HEADS * DV;
  static constexpr int ROW_BYTES = DK * 4, TAIL = S::HEADS * DV * ROW_BYTES, COPY_BYTES = TAIL + (TAPS - 1) * COLUMNS * 4;
  // A token's record in shared memory: its q, k and v for one head, and then its decay, its strength and Mamba's skip.
  static constexpr int GATES = (2 * DK + DV) * 4, RECORD_BYTES = GATES + 16;
  // A warp takes this many rows of a matrix at a time.
  static constexpr int WARP_ROWS = 4, ROW_LANES = LANES / WARP_ROWS;
  static_assert(DK % LANES == 0 && DV % LANES == 0 && greatest(DK, DV) <= 4 * LANES, "a lane has a quad of a head, or whole quads of a row");

  static DEV u64 copy(u64 states, int seat, u32 position) { return states + (u64)(seat * 2 + position % 2) * COPY_BYTES; }
  static DEV int size(int vector) { return vector < VALUE ? DK : DV; }
  // Of a lane's quad, in the vector's own input. Lanes past a head's end repeat its last quad.
  static DEV int column(int vector, u32 head, int lane) { return (vector < VALUE ? head / GROUP : head) * size(vector) + least(lane * 4, size(vector) - 4); }
  // The same among the convolution's columns.
  static DEV int joined(int vector, u32 head, int lane) { return start(vector) + column(vector, head, lane); }
  static DEV int start(int vector) { return !S::MAMBA ? vector * KEY_COLUMNS : vector == VALUE ? 0 : COLUMNS - (vector + 1) * KEY_COLUMNS; }
  static DEV int vector_at(int joined) { return least((S::MAMBA ? COLUMNS - 1 - joined : joined) / KEY_COLUMNS, VALUE); }
  static DEV u32 in_tail(int age, int column) { return TAIL + (age * COLUMNS + column) * 4; }

  // Of one quad, token after token.
  struct Convolution {
    Quad taps[TAPS];  // as they lie in memory: all of a column's together
    Quad last[TAPS - 1], bias;

    DEV Convolution(u64 weights, int column) {
#pragma unroll
      for (int i = 0; i < TAPS; i++) taps[i] = Quad::of(read_only<uint4>(weights + (column * TAPS + i * 4) * 4));
    }

    DEV Quad operator()(Quad input) {
      Quad mixed = Quad::each([&](int i) {
        float sum = S::MAMBA ? bias.x[i] : 0.f;
#pragma unroll
        for (int age = 0; age < TAPS; age++) sum += taps[(i * TAPS + age) / 4].x[(i * TAPS + age) % 4] * (age < TAPS - 1 ? last[age % (TAPS - 1)] : input).x[i];
        return op_silu(sum);
      });
#pragma unroll
      for (int age = 0; age < TAPS - 2; age++) last[age] = last[age + 1];
      last[TAPS - 2] = input;
      return mixed;
    }
  };

  // A whole warp calls this.
  static DEV void stage(int record, int vector, int lane, Quad mixed) {
    bool mine = lane * 4 < size(vector);
    float factor = 1;
    if constexpr (!S::MAMBA)
      if (vector < VALUE) factor = inverse_root(sum_over_lanes(mine ? mixed.squares() : 0.f) + S::LENGTH_EPSILON) * (vector == QUERY ? S::QUERY_SCALE : 1.f);
    if (mine) *shared<uint4>(record + (vector * DK + lane * 4) * 4) = Quad::each([&](int i) { return mixed.x[i] * factor; }).bits();
  }

  // A decay near 1 is applied thousands of times, so it takes the exact functions. For Mamba, `b` is the skip.
  static DEV void stage_gates(int record, float a, float b, float log_rate, float step_bias) {
    float x = a + step_bias, step = x > 20.f ? x : log1pf(expf(x));
    shared<float>(record + GATES)[0] = expf(-expf(log_rate) * step) + (x - x);
    shared<float>(record + GATES)[1] = S::MAMBA ? step : op_sigmoid(b);
    if (S::MAMBA) shared<float>(record + GATES)[2] = b;
  }

  // A lane's part of one row of a head's matrix. The lanes of a row take its quads in turn.
  struct Row {
    static constexpr int QUADS = DK / (4 * ROW_LANES);
    int lane;
    Quad quads[QUADS];

    DEV int byte(int quad) const { return (quad * ROW_LANES + lane % ROW_LANES) * 16; }

    // Its rounding is spelt out, since a replay must give the bits of a plain step.
    DEV void write(float decay, float written, const Quad (&keys)[QUADS]) {
#pragma unroll
      for (int quad = 0; quad < QUADS; quad++) quads[quad] = Quad::each([&](int i) { return fmaf(decay, quads[quad].x[i], written * keys[quad].x[i]); });
    }

    // Takes in a token, and gives what that has written along its key. A whole warp calls this and the next.
    DEV float take(int record, int row) {
      Quad keys[QUADS];
#pragma unroll
      for (int quad = 0; quad < QUADS; quad++) keys[quad] = Quad::of(*shared<uint4>(record + KEY * ROW_BYTES + byte(quad)));
      float decay = shared<float>(record + GATES)[0], strength = shared<float>(record + GATES)[1];
      float value = shared<float>(record)[VALUE * DK + row], written = strength * (S::MAMBA ? value : value - decay * times(keys));
      write(decay, written, keys);
      return written;
    }

    // Gives all the row's lanes the result for the token that it has just taken.
    DEV float answer(int record, int row) const {
      Quad queries[QUADS];
#pragma unroll
      for (int quad = 0; quad < QUADS; quad++) queries[quad] = Quad::of(*shared<uint4>(record + QUERY * ROW_BYTES + byte(quad)));
      return S::MAMBA ? times(queries) + shared<float>(record + GATES)[2] * shared<float>(record)[VALUE * DK + row] : times(queries);
    }

    DEV void save(u64 row) const {
#pragma unroll
      for (int quad = 0; quad < QUADS; quad++) store(row + byte(quad), quads[quad].bits());
    }

   private:
    DEV float times(const Quad (&others)[QUADS]) const {
      return sum_over_lanes<ROW_LANES>(sum_of<4>([&](int i) {
        float sum = 0;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) sum += quads[quad].x[i] * others[quad].x[i];
        return sum;
      }));
    }
  };

  // What norms a head's results, from a lane's sum of squares. An overflow must not come out as 0. A whole warp calls this.
  static DEV float norm_factor(float own) {
    if constexpr (S::MAMBA) {
      return 1;
    } else {
      float squares = sum_over_lanes(own);
      return inverse_root(squares * (1.f / DV) + S::EPSILON) + (squares - squares);
    }
  }
};
