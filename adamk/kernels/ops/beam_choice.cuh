// The steps of a beam search before and after its top-k. The PyTorch version is runtime/serving/beam/frontier.py.
#pragma once
#include "core/block_reduce.cuh"
#include "ops/elementwise.cuh"

DEV int whole_number(u64 numbers, int index) { return (int)read_only<u64>(numbers + index * 8); }

template <class Args> DEV bool is_end_token(const Args& args, int token) {
  bool found = false;
#pragma unroll 1
  for (int i = 0; i < (int)args.end_count; i++) found |= whole_number(args.end_tokens, i) == token;
  return found;
}

// A token's log probability is its logit less `top`, less `rest`. `top` is infinite if a logit is not finite.
struct Normaliser {
  float top, rest;
};

// In one pass over the logits, of which a thread keeps BATCH loads in flight.
template <class S> DEV Normaliser normaliser_of(u64 logits) {
  constexpr int RUN = S::VOCABULARY % 4 ? 1 : 4, RUNS = S::VOCABULARY / RUN, BATCH = 4;
  float top = -3.4e38f, sum = 0, largest = 0;
#pragma unroll 1
  for (int first = thread_index(); first < RUNS; first += BATCH * S::THREADS) {
    float x[BATCH * RUN], before = top;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      u64 address = logits + least(first + i * S::THREADS, RUNS - 1) * RUN * 4;
      if constexpr (RUN == 1) {
        x[i] = read_only<float>(address);
      } else {
        uint4 run = read_only<uint4>(address);
        x[4 * i] = as_float(run.x), x[4 * i + 1] = as_float(run.y), x[4 * i + 2] = as_float(run.z), x[4 * i + 3] = as_float(run.w);
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH * RUN; i++) top = fmaxf(top, x[i]), largest = larger_magnitude(largest, x[i]);
    auto weight = [&](int i) { return first + i / RUN * S::THREADS < RUNS ? power_of_two((x[i] - top) * LOG2_E) : 0.f; };
    sum = sum * power_of_two((before - top) * LOG2_E) + sum_of<BATCH * RUN>(weight);
  }
  float highest = block_maximum<S::THREADS>(largest < infinity() ? top : infinity());
  return {highest, logf(block_sum<S::THREADS>(sum * power_of_two((top - highest) * LOG2_E)))};
}

template <class S, class Args> DEV void total_continuations(const Args& args) {
  int beam = sm_index(), columns = args.columns, row = args.rows ? whole_number(args.rows, beam) : beam;
  u64 logits = args.logits + (u64)row * S::VOCABULARY * 4, totals = args.totals + (u64)beam * columns * 4;
  auto logit = [&](int token) { return read_only<float>(logits + token * 4); };
  auto fill = [&](float total) {
    for (int i = thread_index(); i < columns; i += S::THREADS) store(totals + i * 4, total);
  };
  float score = read_only<float>(args.scores + beam * 4);
  if (score == -infinity()) return fill(score);
  Normaliser normaliser = normaliser_of<S>(logits);
  if (normaliser.top == infinity() || (args.chosen && read_only<int>(args.chosen + row * 4) < 0)) return fill(infinity());

  // A beam's several end tokens would all give the same output. A node has all of them as children, or none.
  int likeliest_end = -1;
#pragma unroll 1
  for (int i = 0; i < (int)args.end_count; i++)
    if (int token = whole_number(args.end_tokens, i); i == 0 || logit(token) > logit(likeliest_end)) likeliest_end = token;
  const Node* tree = reinterpret_cast<const Node*>(args.tree);
  Node node = tree ? tree[whole_number(args.nodes, beam)] : Node{0, 0, columns};
#pragma unroll 4
  for (int i = thread_index(); i < columns; i += S::THREADS) {
    int token = !tree ? i : i < node.children ? tree[node.first_child + i].token : 0;
    float total = logit(token) - normaliser.top - normaliser.rest + score;
    store(totals + i * 4, i < node.children && (token == likeliest_end || !is_end_token(args, token)) ? total : -infinity());
  }
}

// A thread has one candidate.
template <class S, class Args> DEV void choose_beams(const Args& args) {
  int own = thread_index(), count = args.size, kept = args.kept, lane = lane_index(), warp = own / LANES;
  int index = least(own, count - 1), place = whole_number(args.places, index);
  int parent = place / (int)args.columns, token = place % (int)args.columns, node = 0;
  bool broken = read_only<float>(args.scores) == infinity(), ends;
  float score = broken ? as_float(0x7fc00000u) : read_only<float>(args.scores + index * 4);
  if (const Node* tree = reinterpret_cast<const Node*>(args.tree)) {
    Node above = tree[whole_number(args.nodes, parent)];
    node = token < above.children ? above.first_child + token : 0;
    token = tree[node].token, ends = !tree[node].children;
  } else {
    ends = is_end_token(args, token);
  }

  // Those that go on come first, and the others fill up as beams that are not alive.
  bool going = own < count && !ends && score > -infinity();
  u32 lanes = lanes_where(going), *warps = shared<u32>(0);
  if (lane == 0) warps[warp] = bit_count(lanes);
  sync_block();
  u32 of_warp = lane < S::THREADS / LANES ? warps[lane] : 0;
  int before = lane_total(lane < warp ? of_warp : 0) + bit_count(lanes & (1u << lane) - 1), all = lane_total(of_warp);
  if (own >= count) return;
  int words[] = {parent, token, ends || !kept, (int)as_bits(score)}, beam = going ? before : all + own - before;
  for (int i = 0; i < 4; i++) store(args.candidates + (i * count + own) * 8, (long long)words[i]);
  if (beam >= kept) return;
  words[2] = node;
  for (int i = 0; i < 3; i++) store(args.beams + (i * kept + beam) * 8, (long long)words[i]);
  store(args.beam_scores + beam * 4, going ? score : -infinity());
}
