// Prefill's ops on one token's whole value, which BLOCKS blocks hold in registers. Each rounds where PyTorch does.
#pragma once
#include "core/block_reduce.cuh"
#include "ops/elementwise.cuh"
#include "core/words.cuh"

template <class Type, int WIDTH, int THREADS, int BLOCKS> struct TokenRow {
  static constexpr int RUN = WIDTH % 8 ? 1 : 8, RUNS = ceil_div(WIDTH / RUN, THREADS * BLOCKS);
  float x[RUNS * RUN];  // 0 past the row's end

  static DEV int token() { return sm_index() / BLOCKS; }
  static DEV int column(int run) { return ((run * BLOCKS + sm_index() % BLOCKS) * THREADS + thread_index()) * RUN; }

  static DEV TokenRow load(u64 rows, int row = token(), u64 pitch = WIDTH) {
    return gather([&](int column) { return rows + (row * pitch + column) * 2; });
  }

  // In every column, from rows that have only one.
  static DEV TokenRow spread(u64 rows) {
    float only = widen<Type>(read_only<u16>(rows + token() * 2));
    return of([&](int) { return only; });
  }

  // Runs of LENGTH columns, STRIDE apart, in rows of WHOLE.
  template <int WHOLE, int START, int LENGTH, int STRIDE> static DEV TokenRow slice(u64 rows) {
    auto address = [&](u32 column) { return rows + ((u64)token() * WHOLE + START + column / LENGTH * STRIDE + column % LENGTH) * 2; };
    if constexpr ((WHOLE | START | LENGTH | STRIDE) % RUN == 0) return gather(address);
    else return of([&](int i) { return column(i / RUN) < WIDTH ? widen<Type>(read_only<u16>(address(column(i / RUN) + i % RUN))) : 0.f; });
  }

  // `where` gives the address of the run that starts at a column.
  template <class Where> static DEV TokenRow gather(Where where) {
    TokenRow value{};
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      if (column(run) >= WIDTH) continue;
      u64 address = where(column(run));
      if constexpr (RUN == 1) {
        value.x[run] = widen<Type>(read_only<u16>(address));
      } else {
        u32 words[4];
        load_words<4>(words, address);
#pragma unroll
        for (int i = 0; i < 4; i++) value.x[run * 8 + 2 * i] = Type::low(words[i]), value.x[run * 8 + 2 * i + 1] = Type::high(words[i]);
      }
    }
    return value;
  }

  DEV void save(u64 rows) const {
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      if (column(run) >= WIDTH) continue;
      u64 address = rows + ((u64)token() * WIDTH + column(run)) * 2;
      if constexpr (RUN == 1) {
        store(address, narrow<Type>(x[run]));
      } else {
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) words[i] = Type::pack(x[run * 8 + 2 * i], x[run * 8 + 2 * i + 1]);
        store_words<4>(address, words);
      }
    }
  }

  template <class Element> static DEV TokenRow of(Element element) {
    TokenRow value;
#pragma unroll
    for (int i = 0; i < RUNS * RUN; i++) value.x[i] = rounded<Type>(element(i));
    return value;
  }

  static DEV TokenRow embedding(u64 table, u64 tokens) { return load(table, read_only<int>(tokens + token() * 4)); }

  static DEV float element(const TokenRow& value, int i) { return value.x[i]; }
  static DEV float element(float number, int) { return number; }

  // An elementwise op, which need not give 0 for 0.
  template <auto OP, class... Operands> static DEV TokenRow map(const Operands&... operands) {
    return of([&](int i) { return column(i / RUN) < WIDTH ? OP(element(operands, i)...) : 0.f; });
  }

  static DEV TokenRow reorder(u64 rows, u64 order) {
    return of([&](int i) {
      if (column(i / RUN) >= WIDTH) return 0.f;
      int from = read_only<int>(order + (column(i / RUN) + i % RUN) * 4);
      return widen<Type>(read_only<u16>(rows + ((u64)token() * WIDTH + from) * 2));
    });
  }

  template <class Term> static DEV float mean_of(Term term) {
    static_assert(BLOCKS == 1, "a norm needs the whole row in one block");
    return block_sum<THREADS>(sum_of<RUNS * RUN>(term)) * (1.f / WIDTH);
  }

  static DEV TokenRow rms_norm(const TokenRow& a, u64 gains, float epsilon, float offset = 0) {
    TokenRow gain = load(gains, 0);
    float factor = inverse_root(mean_of([&](int i) { return a.x[i] * a.x[i]; }) + epsilon);
    return of([&](int i) { return offset ? (offset + gain.x[i]) * (a.x[i] * factor) : gain.x[i] * rounded<Type>(a.x[i] * factor); });
  }

  static DEV TokenRow group_rms_norm(const TokenRow& a, u64 gains, float epsilon, int groups) {
    TokenRow gain = load(gains, 0), factors{};
#pragma unroll 1
    for (int group = 0; group < groups; group++) {
      auto inside = [&](int i) { return (u32)(column(i / RUN) + i % RUN - group * (WIDTH / groups)) < (u32)(WIDTH / groups); };
      float factor = inverse_root(groups * mean_of([&](int i) { return inside(i) ? a.x[i] * a.x[i] : 0.f; }) + epsilon);
#pragma unroll
      for (int i = 0; i < RUNS * RUN; i++) factors.x[i] = inside(i) ? factor : factors.x[i];
    }
    return of([&](int i) { return gain.x[i] * rounded<Type>(a.x[i] * factors.x[i]); });
  }

  static DEV TokenRow layer_norm(const TokenRow& a, u64 gains, float epsilon, float offset = 0) { return layer_norm(a, gains, u64{}, epsilon, offset); }

  static DEV TokenRow layer_norm(const TokenRow& a, u64 gains, u64 biases, float epsilon, float offset = 0) {
    TokenRow gain = load(gains, 0), bias = biases ? load(biases, 0) : TokenRow{};
    float mean = mean_of([&](int i) { return a.x[i]; });
    float factor = inverse_root(mean_of([&](int i) { return column(i / RUN) < WIDTH ? (a.x[i] - mean) * (a.x[i] - mean) : 0.f; }) + epsilon);
    return of([&](int i) { return (a.x[i] - mean) * factor * (offset ? rounded<Type>(offset + gain.x[i]) : gain.x[i]) + bias.x[i]; });
  }
};
