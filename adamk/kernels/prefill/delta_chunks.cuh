// The chunked scan: tensor cores take a recurrent matrix S through 16 tokens at a time.
//
// In a chunk, let g[i] be the decay from its start to token i, and d[i][j] that from token j to token i. With u[i] for
// what token i writes along its key,
//
//   u[i] = strength[i] * (v[i] - g[i] S k[i] - sum over j < i of d[i][j] (k[i] . k[j]) u[j])
//   result[i] = g[i] S q[i] + sum over j <= i of d[i][j] (q[i] . k[j]) u[j]
//   S becomes g[last] S + sum over j of d[last][j] outer(u[j], k[j])
//
// The first is a triangular system whose matrix does not depend on S. In Mamba-2 it is only u[i] = strength[i] * v[i].
// q and k are kept in 16 bits as they leave the convolution, and their lengths are folded into the other factors.
// S stays in float32, and only the copy of it that goes into a product is rounded.
#pragma once
#include "prefill/delta_run.cuh"

constexpr u32 TF32_BITS = 0xffffe000;  // A product ignores the others.

// 16 x 16 floats as a tensor core leaves them. For `at` up to 8, a lane has row(at) and column(at).
struct Square {
  float halves[2][4] = {};

  static DEV int row(int at) { return lane_index() / 4 + at / 2 % 2 * 8; }
  static DEV int column(int at) { return lane_index() % 4 * 2 + at % 2 + at / 4 * 8; }
  DEV float& operator[](int at) { return halves[at / 4][at % 4]; }

  // Eight columns as the left operand of a TF32 product. A lane's two are neighbours, so the right one's must be too.
  DEV uint4 tf32(int half) const { return {to_tf32(halves[half][0]), to_tf32(halves[half][2]), to_tf32(halves[half][1]), to_tf32(halves[half][3])}; }

  // Gives lane i the number in row and column i % 16.
  DEV float diagonal() const {
    int lane = lane_index(), holder = lane % 8 * 4 + lane % 8 / 2;
    float early = from_lane(lane & 4 ? halves[0][1] : halves[0][0], holder), late = from_lane(lane & 4 ? halves[1][3] : halves[1][2], holder);
    return lane & 8 ? late : early;
  }
};

// A square as the left operand of products with 16-bit numbers. It may lie outside fp16's range, so there it takes TF32.
template <class Type> struct LeftSquare {
  uint4 words[1 + Type::NARROW_RANGE];

  DEV LeftSquare(Square x) {
    if constexpr (Type::NARROW_RANGE) words[0] = x.tf32(0), words[1] = x.tf32(1);
    else words[0] = {Type::pack(x[0], x[1]), Type::pack(x[2], x[3]), Type::pack(x[4], x[5]), Type::pack(x[6], x[7])};
  }

  DEV void multiply(float (&sums)[4], u32 b0, u32 b1) const {
    if constexpr (Type::NARROW_RANGE) {
      tf32_mma(sums, words[0], as_bits(Type::low(b0)), as_bits(Type::high(b0)));
      tf32_mma(sums, words[1], as_bits(Type::low(b1)), as_bits(Type::high(b1)));
    } else {
      Type::mma(sums, words[0], b0, b1);
    }
  }
};

// A block takes some rows of one head's matrix through all the tokens of one run, in rounds of two chunks. Its warps
// form a pipeline: while some convolve a round, others work out the terms of the round before, and the rest advance the
// matrix by the one before that. No round crosses a stop.
template <class S, class Args> struct ChunkedScan {
  using Rule = DeltaRule<S>;
  using Type = typename S::Type;
  static constexpr int DK = S::KEY_DIM, ROWS = S::BLOCK_ROWS, PARTS = S::VALUE_DIM / ROWS, TAIL = S::TAPS - 1;
  static constexpr int CHUNK = 16, CHUNKS = 2, ROUND = CHUNKS * CHUNK, SLOTS = 3;
  static constexpr int QUADS = (2 * DK + ROWS) / 4, THREAD_TOKENS = 8, RESULT_BYTES = S::HEADS * S::VALUE_DIM * 2;
  static constexpr int FIRST_SOLVER = QUADS * ROUND / THREAD_TOKENS / LANES, FIRST_SCANNER = FIRST_SOLVER + CHUNKS;

  // A chunk in shared memory has a record for each token: q and k, then v in float32. Its terms follow: two triangular
  // matrices, and each token's `Factors`. The pitches spread every access over the banks.
  static constexpr int KEYS = DK * 2, VALUES = DK * 4, RECORD = VALUES + ROWS * 4 + 16, PITCH = 24 * 4;
  static constexpr int WRITES = CHUNK * RECORD, READS = WRITES + CHUNK * PITCH, FACTORS = READS + CHUNK * PITCH;
  static constexpr int CHUNK_BYTES = FACTORS + CHUNK * 16;
  static_assert(S::VALUE_DIM % ROWS == 0 && ROWS % LANES == 0, "blocks share a head evenly");
  static_assert(S::SCAN_THREADS == (FIRST_SCANNER + ROWS / 16) * LANES && S::SCAN_BYTES == SLOTS * CHUNKS * CHUNK_BYTES, "the launch fits");

  // Of S k, of S q, and of u on its way into S. The last is the whole chunk's decay.
  enum Factors { OF_RECALLED, OF_READ, OF_WRITTEN, OF_STATE };

  struct Round {
    int slot, first, tokens, stop;
    bool ends_at_stop;
    DEV int chunk(int nth) const { return (slot * CHUNKS + nth) * CHUNK_BYTES; }
  };

  const Args& args;
  DeltaRun<S, Args> run{args, sm_index() / (S::HEADS * PARTS)};
  int lane = lane_index(), head = sm_index() / PARTS % S::HEADS, first_row = head * S::VALUE_DIM + sm_index() % PARTS * ROWS;
  int last_token = run.tokens() - 1;

  DEV void scan() const {
    if (last_token < 0) return;
    int warp = uniform(thread_index() / LANES);
    if (warp < FIRST_SOLVER) convolve();
    else if (warp < FIRST_SCANNER) solve(warp - FIRST_SOLVER);
    else advance((warp - FIRST_SCANNER) * 16);
  }

 private:
  // All of the block's warps meet after each round. These are `LAG` rounds behind the first.
  template <int LAG, class Work> DEV void each_round(Work work) const {
    for (int idle = 0; idle < LAG; idle++) sync_first<S::SCAN_THREADS>();
    int slot = 0, done = 0;
#pragma unroll 1
    for (int stop = 0; done <= last_token; stop++) {
#pragma unroll 1
      for (int end = run.tokens_to(stop); done < end; done = least(done + ROUND, end)) {
        work(Round{slot, done, least(ROUND, end - done), stop, done + ROUND >= end});
        slot = slot + 1 < SLOTS ? slot + 1 : 0;
        sync_first<S::SCAN_THREADS>();
      }
    }
    for (int idle = LAG; idle < SLOTS - 1; idle++) sync_first<S::SCAN_THREADS>();
  }

  // A thread takes one quad through a few tokens. Those past a round's end get zeros.
  DEV void convolve() const {
    int quad = thread_index() % QUADS, own = thread_index() / QUADS * THREAD_TOKENS;
    int vector = least(quad * 4 / DK, VALUE), within = quad * 4 - vector * DK;
    int column = (vector < VALUE ? head / Rule::GROUP * DK : first_row) + within;
    int place = own % CHUNK * RECORD + (vector < VALUE ? quad * 8 : VALUES + within * 4);
    u64 source = opaque_address(run.address(vector, column));
    u32 pitch = opaque(run.pitch(vector));
    uint2 next[TAIL + THREAD_TOKENS];
    auto load = [&](int first) {
#pragma unroll
      for (int nth = 0; nth < TAIL + THREAD_TOKENS; nth++) next[nth] = read_only<uint2>(source + (u64)pitch * (u32)greatest(least(first + own + nth - TAIL, last_token), 0));
    };
    load(0);
    typename Rule::Convolution convolution(args.weight0, Rule::start(vector) + column);
    if constexpr (S::MAMBA) convolution.bias = Quad::of(read_only<uint4>(args.weight4 + (Rule::start(vector) + column) * 4));
    each_round<0>([&](Round round) {
      uint2 inputs[THREAD_TOKENS];
#pragma unroll
      for (int age = 0; age < TAIL; age++) {
        int at = round.first + own + age - TAIL;
        convolution.last[age] = at < 0 ? run.input(vector, column, at) : Quad::of_narrow<Type>(next[age]);
      }
#pragma unroll
      for (int nth = 0; nth < THREAD_TOKENS; nth++) inputs[nth] = next[TAIL + nth];
      load(round.first + round.tokens);
#pragma unroll
      for (int nth = 0; nth < THREAD_TOKENS; nth++) {
        Quad mixed = convolution(Quad::of_narrow<Type>(inputs[nth]));
        if (own + nth >= round.tokens) mixed = {};
        int to = round.chunk(own / CHUNK) + place + nth * RECORD;
        if (vector == VALUE) *shared<uint4>(to) = mixed.bits();
        else *shared<uint2>(to) = {Type::pack(mixed.x[0], mixed.x[1]), Type::pack(mixed.x[2], mixed.x[3])};
      }
    });
  }

  // 16 columns of a chunk's queries or keys: the early tokens and the late ones, for each half of the columns.
  template <bool TRANSPOSED = false> DEV uint4 columns(int vectors, int step) const {
    return shared_matrices<TRANSPOSED>(vectors + lane % CHUNK * RECORD + lane / CHUNK * 16 + step * 32);
  }

  static DEV void add_dots(Square& sums, uint4 left, uint4 right) {
    Type::mma(sums.halves[0], left, right.x, right.z);
    Type::mma(sums.halves[1], left, right.y, right.w);
  }

  // A warp works out the terms of one chunk. Lane i has the numbers of token i % 16.
  DEV void solve(int nth) const {
    int token = lane % CHUNK, own = nth * CHUNK + token;
    u16 a, b = 0;
    auto load = [&](int first) {
      u64 gates = ((u64)(run.first + least(first + own, last_token)) * S::HEADS + head) * 2;
      a = read_only<u16>(args.input3 + gates);
      if constexpr (!S::MAMBA) b = read_only<u16>(args.input4 + gates);
    };
    load(0);
    float rate = expf(read_only<float>(args.weight1 + head * 4)), step_bias = read_only<float>(args.weight2 + head * 4);
    each_round<1>([&](Round round) {
      float x = widen<Type>(a) + step_bias, step = x > 20.f ? x : log1pf(expf(x));
      float strength = own < round.tokens ? (S::MAMBA ? step : op_sigmoid(widen<Type>(b))) : 0.f;
      float log_decay = own < round.tokens ? (x - x) - rate * step : 0.f;
      load(round.first + round.tokens);
      if (nth * CHUNK < round.tokens) work_out_terms(round.chunk(nth), log_decay, strength);
    });
  }

  DEV void work_out_terms(int chunk, float log_decay, float strength) const {
    int token = lane % CHUNK;
    Square reads, recalls, queries;
#pragma unroll
    for (int step = 0; step < DK / 16; step++) {
      uint4 q = columns(chunk, step), k = columns(chunk + KEYS, step);
      add_dots(reads, q, k);
      if constexpr (!S::MAMBA) add_dots(recalls, k, k), add_dots(queries, q, q);
    }
#pragma unroll
    for (int distance = 1; distance < CHUNK; distance *= 2) {
      float earlier = from_lane(log_decay, greatest(token - distance, 0));
      if (token >= distance) log_decay += earlier;
    }
    float query_scale = 1, key_scale = strength;
    if constexpr (!S::MAMBA) {
      query_scale = inverse_root(queries.diagonal() + S::LENGTH_EPSILON) * S::QUERY_SCALE;
      key_scale = inverse_root(recalls.diagonal() + S::LENGTH_EPSILON);
    }
    // A decay near 1 is applied to the state hundreds of times, so these take the exact function.
    float whole = from_lane(log_decay, CHUNK - 1), decay = expf(log_decay);
    Quad factors{{decay * key_scale, decay * query_scale, expf(whole - log_decay) * key_scale, from_lane(decay, CHUNK - 1)}};
    if (lane < CHUNK) *shared<uint4>(chunk + FACTORS + token * 16) = factors.bits();
#pragma unroll
    for (int at = 0; at < 8; at++) {
      int i = Square::row(at), j = Square::column(at), place = i * PITCH + j * 4;
      if (at / 2 == 2) continue;  // an early token and a late one, which nothing reads
      float between = power_of_two((from_lane(log_decay, i) - from_lane(log_decay, j)) * LOG2_E) * from_lane(key_scale, j);
      float read = reads[at] * between * from_lane(query_scale, i);
      *shared<u32>(chunk + READS + place) = j <= i ? to_tf32(read) : 0;
      if constexpr (!S::MAMBA) *shared<float>(chunk + WRITES + place) = recalls[at] * between * from_lane(key_scale * strength, i);
    }
    if constexpr (!S::MAMBA) invert(chunk + WRITES, strength);
  }

  // Replaces the triangular system with the matrix that solves it, in float32. A lane substitutes for one column.
  DEV void invert(int matrix, float strength) const {
    int token = lane % CHUNK;
    float column[CHUNK];
    sync_warp();
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      column[i] = i == token ? strength : 0.f;
#pragma unroll
      for (int first = 0; first < i; first += 4) {
        Quad terms = Quad::of(*shared<uint4>(matrix + i * PITCH + first * 4));
#pragma unroll
        for (int j = first; j < least(first + 4, i); j++) column[i] -= terms.x[j - first] * column[j];
      }
    }
    sync_warp();
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) *shared<float>(matrix + (i + lane / CHUNK) * PITCH + token * 4) = lane < CHUNK ? column[i] : column[i + 1];
  }

  // Adds to each token's column its share of that token's and the earlier ones'. Unless the shares are `ROUNDED` to
  // TF32, each goes in as two parts: the writes of a repeated key all but cancel, and their errors would not.
  template <bool ROUNDED> DEV void add_mixed(Square& sums, const Square& x, int matrix) const {
    auto add = [&](int to, int from) {
      uint2 shares = *shared<uint2>(matrix + (to * 8 + lane / 4) * PITCH + (from * 8 + lane % 4 * 2) * 4);
      uint2 coarse = ROUNDED ? shares : uint2{shares.x & TF32_BITS, shares.y & TF32_BITS};
      tf32_mma(sums.halves[to], x.tf32(from), coarse.x, coarse.y);
      auto rest = [](u32 whole, u32 part) { return as_bits(as_float(whole) - as_float(part)); };
      if constexpr (!ROUNDED) tf32_mma(sums.halves[to], x.tf32(from), rest(shares.x, coarse.x), rest(shares.y, coarse.y));
    };
    add(1, 0), add(0, 0), add(1, 1);
  }

  template <class Use> DEV void each_pair(Square (&state)[DK / 16], int own, u64 place, Use use) const {
    u64 first = opaque_address(place + (first_row + own + Square::row(0)) * Rule::ROW_BYTES + Square::column(0) * 4);
#pragma unroll
    for (int step = 0; step < DK / 16; step++)
#pragma unroll
      for (int at = 0; at < 8; at += 2) use(state[step][at], state[step][at + 1], first + (at / 2 % 2 * 8 * Rule::ROW_BYTES + step * 64 + at / 4 * 32));
  }

  // A warp holds 16 rows of the matrix in registers.
  DEV void advance(int own) const {
    Square state[DK / 16];
    if (run.start >= 0)
      each_pair(state, own, run.state_at_start(), [&](float& even, float& odd, u64 address) {
        uint2 pair = load_relaxed_2(address);
        even = as_float(pair.x), odd = as_float(pair.y);
      });
    float skip = 0;
    if constexpr (S::MAMBA) skip = read_only<float>(args.weight3 + head * 4);
    each_round<2>([&](Round round) {
#pragma unroll 1
      for (int done = 0; done < round.tokens; done += CHUNK) {
        Square results = take(state, round.chunk(done / CHUNK), own, skip);
        u64 first = args.output0 + (u64)(run.first + round.first + done + lane / 4) * RESULT_BYTES + (first_row + own + lane % 4 * 2) * 2;
#pragma unroll
        for (int at = 0; at < 8; at += 2) {
          u32 pair = transposed(Type::pack(results[at], results[at + 1]));
          if (done + lane / 4 + at / 4 * 8 < round.tokens) store(first + (at / 4 * 8 * RESULT_BYTES + at / 2 % 2 * 16), pair);
        }
      }
      if (round.ends_at_stop)
        each_pair(state, own, run.state_at(round.stop), [&](float even, float odd, u64 address) { store(address, uint2{as_bits(even), as_bits(odd)}); });
    });
  }

  // Takes in a chunk, and gives its results. These and the other squares here have a column for each token.
  DEV Square take(Square (&state)[DK / 16], int chunk, int own, float skip) const {
    Square results, recalled, written;
#pragma unroll
    for (int step = 0; step < DK / 16; step++) {
      LeftSquare<Type> left(state[step]);
      auto add = [&](Square& sums, uint4 right) { left.multiply(sums.halves[0], right.x, right.z), left.multiply(sums.halves[1], right.y, right.w); };
      if constexpr (!S::MAMBA) add(recalled, columns(chunk + KEYS, step));
      add(results, columns(chunk, step));
    }
    Quad factors[8];
#pragma unroll
    for (int at = 0; at < 8; at++) {
      factors[at] = Quad::of(*shared<uint4>(chunk + FACTORS + Square::column(at) * 16));
      float value = *shared<float>(chunk + Square::column(at) * RECORD + VALUES + (own + Square::row(at)) * 4);
      results[at] *= factors[at].x[OF_READ];
      if constexpr (S::MAMBA) written[at] = value, results[at] += skip * value;
      else recalled[at] = value - recalled[at] * factors[at].x[OF_RECALLED];
    }
    if constexpr (!S::MAMBA) add_mixed<false>(written, recalled, chunk + WRITES);
    add_mixed<true>(results, written, chunk + READS);
#pragma unroll
    for (int at = 0; at < 8; at++) written[at] *= factors[at].x[OF_WRITTEN];
    LeftSquare<Type> left(written);
#pragma unroll
    for (int step = 0; step < DK / 16; step++) {
      uint4 keys = columns<true>(chunk + KEYS, step);
#pragma unroll
      for (int at = 0; at < 8; at++) state[step][at] *= factors[0].x[OF_STATE];
      left.multiply(state[step].halves[0], keys.x, keys.y), left.multiply(state[step].halves[1], keys.z, keys.w);
    }
    return results;
  }
};
