// What a thread carries through a step, by role, and how a launch begins.
//
// K is the generated struct of a schedule's constants. Ops take a second one, S, for their own phase.
#pragma once
#include "sync/ring.cuh"

// Whether a row may continue earlier rows of its step.
template <class K> constexpr bool TAKES_TREES = requires { K::TREE; };
// Whether it may see later rows too, as those of a block draft do.
template <class K> constexpr bool SEES_LATER = requires { K::BIDIRECTIONAL; };

// A bit for each row of a step.
template <bool WIDE> struct RowBits { using Type = u32; };
template <> struct RowBits<true> { using Type = u64; };
template <class K> using RowMask = typename RowBits<(K::BATCH > LANES)>::Type;
DEV int row_count(u32 mask) { return bit_count(mask); }
DEV int row_count(u64 mask) { return bit_count((u32)mask) + bit_count(mask >> 32); }

// Where a warp has a lane for each row, it takes this many turns.
template <class K> constexpr int ROW_TURNS = ceil_div(K::BATCH, LANES);

// Copied into shared memory once, so that no op waits on global memory for an address or a length.
template <class K> struct Launch {
  static DEV u64 pointer(int index) { return shared<u64>(K::POINTERS)[index]; }
  static DEV int& length(int row) { return shared<int>(K::INPUTS)[row]; }  // 0 in an idle row
  static DEV int& token(int row) { return shared<int>(K::INPUTS)[K::BATCH + row]; }
  static DEV u32& number() { return shared<u32>(K::INPUTS)[2 * K::BATCH]; }  // counted on the device, so graphs replay
  static DEV u32& refused() { return shared<u32>(K::INPUTS)[2 * K::BATCH + 1]; }

  // A bit for each other row that this one sees.
  static DEV RowMask<K> ancestors(int row) { return shared<RowMask<K>>(K::TREE)[row]; }

  // The place in its table that the row's key and value go to.
  static DEV int slot(int row, int position) {
    if constexpr (TAKES_TREES<K>) return shared<int>(K::TREE)[ROW_TURNS<K> * K::BATCH + row];
    else return position;
  }
};

// False if the row sees one that it may not, has more ancestors than positions, or would overwrite a cached token.
// Only some kernels' Args have these fields, so its type is a parameter.
template <class K, class TreeArgs> DEV bool read_tree(const TreeArgs& args, int row, int length) {
  bool given = length && args.ancestors;
  u64 ancestors = given ? reinterpret_cast<const u64*>(args.ancestors)[row] : 0;
  int slot = given ? reinterpret_cast<const int*>(args.slots)[row] : length - 1;
  if (row < K::BATCH) shared<RowMask<K>>(K::TREE)[row] = ancestors, shared<int>(K::TREE)[ROW_TURNS<K> * K::BATCH + row] = slot;
  if constexpr (SEES_LATER<K>) ancestors &= ~(~0ull >> 64 - greatest(least(args.rows, K::BATCH), 1) & ~1ull << row);
  int cached = length - 1 - row_count((RowMask<K>)ancestors);
  return !given || (ancestors >> row == 0 && 0 <= cached && cached <= slot && slot < (int)args.longest);
}

template <class K> DEV void fail_rows(const Args& args) {
  if (thread_index() < K::BATCH) reinterpret_cast<int*>(args.next_tokens)[thread_index()] = -1;
}

// Picks the range of contexts. Every thread of every SM finds the same.
template <int BATCH> DEV u32 longest_row(const Args& args) {
  auto length = [&](int row) { return row < (int)args.rows ? reinterpret_cast<const u32*>(args.lengths)[row] : 0; };
  u32 first = length(lane_index()), second = BATCH > LANES ? length(lane_index() + LANES) : 0;
  return lane_maximum(first < second ? second : first);
}

// A whole warp calls this, with a row in each lane.
template <class K, bool AGAIN = false> DEV void read_rows(const Args& args, int row) {
  using L = Launch<K>;
  bool given = row < K::BATCH && row < (int)args.rows;
  int length = given ? reinterpret_cast<const int*>(args.lengths)[row] : 0;
  int token = given ? reinterpret_cast<const int*>(args.tokens)[row] : 0;
  u32 number = load_relaxed(args.scratch + K::LAUNCHES);
  bool earlier = has_fault(args);
  if (length == 0) token = 0;
  bool bad_length = (u32)length > (u32)args.longest, bad_token = (u32)token >= K::VOCABULARY;
  if constexpr (TAKES_TREES<K>) bad_length |= !read_tree<K>(args, row, length);
  if (bad_length || bad_token) report_fault(args, bad_length ? BAD_LENGTH : BAD_TOKEN, 0);
  bool refused = any_lane(earlier || bad_length || bad_token);
  if (row < K::BATCH) L::length(row) = length, L::token(row) = token;
  if (row == AGAIN * LANES) L::number() = number, L::refused() = refused || (AGAIN && L::refused());
}

// False if an input is out of range or an earlier launch has failed: the block must then leave at once.
template <class K> DEV bool begin_launch(const Args& args) {
  static_assert(K::BATCH <= 64 && BEST_OFFSET + K::BATCH * 8 <= HEADER_BYTES, "a bit of a mask and a word of the header serve each row");
  static_assert(K::SMS <= 1 << FAULT_LAYER_SHIFT && K::LAYERS < 1 << FAULT_SITE_SHIFT - FAULT_LAYER_SHIFT, "a fault word holds the SM and the layer");
  static_assert(K::FRAMES <= THREADS_IN_BLOCK && K::IN_FLIGHT <= K::FRAMES, "a thread sets up each frame's barriers");
  static_assert((u64)K::BATCH * K::VOCABULARY * 4 < 1ull << 32, "a logit's offset has 32 bits");
  using L = Launch<K>;
  int tid = thread_index();
  if (tid < LANES) {
    read_rows<K>(args, tid);
    if constexpr (K::BATCH > LANES) read_rows<K, true>(args, tid + LANES);
  } else {
    for (int i = tid - LANES; i < K::POINTER_COUNT; i += THREADS_IN_BLOCK - LANES)
      shared<u64>(K::POINTERS)[i] = read_only<u64>(args.pointers + i * 8);
  }
  init_ring<K>();
  sync_block();
  if (L::refused()) fail_rows<K>(args);
  return !L::refused();
}

template <class K> struct Loader : Launch<K> {
  const Args& args;
  RingWriter<K> ring;
  int phases = 0;
  int turn = 0;  // the row or the expert whose turn it is

  DEV explicit Loader(const Args& args) : args(args), ring{{args}} {}
  DEV int& layer() { return ring.dog.layer; }

  // Call before a phase's frames. Only an ablation makes the loaders wait here for the consumers.
  DEV void enter(Span items, int site) {
    if (K::RUN_AHEAD || items.size() == 0) return;
    phases++;
    ring.dog.wait(site, [&] { return Progress<K>::phases_entered() >= phases || (sleep_ns(20), false); });
  }

  // Brings a small tensor that every SM is about to read into L2; each SM asks for a part.
  DEV void warm(u64 tensor, int bytes) {
    int byte = (lane_index() * K::SMS + sm_index()) * 128;
    if (ring.warp == 0 && byte < bytes) prefetch(tensor + byte);
  }

  // A block must outlive its copies. Consumers see to that, unless they have given up.
  DEV void finish() {
    if (ring.dog.gave_up) sleep_ns(1000000);
  }
};

template <class K> struct Consumer : Launch<K> {
  using Type = typename K::Type;
  static constexpr int WARPS = K::CONSUMER_WARPS, THREADS = WARPS * LANES;

  const Args& args;
  Watchdog<1> dog;
  RingReader<K> ring;
  int tid = thread_index(), lane = lane_index(), warp = thread_index() / LANES;
  bool idle = false, was_idle = false;  // in this phase, and in the one before
  u32 held_tag = launch_tag();
  int marks = 0;
  int turn = 0;  // the row or the expert whose turn it is

  DEV explicit Consumer(const Args& args) : args(args), dog{args} {}
  DEV int& layer() { return dog.layer; }
  static DEV u32 launch_tag() { return Launch<K>::number() * K::TAGS_PER_LAUNCH + 1; }
  // Given the tag in a register, the compiler keeps several values made from it for the whole launch.
  DEV u32 first_tag() const { return LEAN ? launch_tag() : held_tag; }
  DEV int take_frame(int site) { return ring.take(dog, site); }
  static DEV void sync() { sync_first<THREADS>(); }

  // For a warp that needs only some of a phase's frames: releases the others, until it has `released` so many.
  DEV void pass_frames(int site, int& released, int until) {
#pragma unroll 1
    for (; released < until; released++) take_frame(site), ring.release();
  }

  // In a traced build, notes the time. Every phase makes the same number of marks on every SM.
  DEV void mark() {
    if (TRACE_MARKS > 0 && tid == 0) reinterpret_cast<u32*>(args.scratch + TRACE_OFFSET)[sm_index() * TRACE_MARKS + marks++] = nanoseconds();
  }

  // Changes nothing, but seems to make the thread's number depend on a loop's counter. The compiler would otherwise
  // work out all addresses before that loop, and run out of registers keeping them.
  DEV void renumber(int counter) {
    tid = (thread_index() + ((u32)opaque(counter) >> 24)) % THREADS, lane = tid % LANES, warp = tid / LANES;
  }

  // The word of an input that this SM waits for. In a lean build its address is not kept from layer to layer.
  DEV u32 watched(u32 columns) { return (sm_index() + (LEAN ? (u32)opaque(layer()) >> 24 : 0)) * 67u % columns; }

  // Call at the start of every phase. Returns whether this SM has work in it.
  DEV bool enter(Span items) {
    note_phase();
    renumber(layer());
    was_idle = idle, idle = items.size() == 0;
    mark();
    if (idle) mark(), mark();
    return !idle;
  }

  // Call before the first look at tagged words. They cannot be there yet, and polls delay the stores that bring them.
  DEV void pause() {
    for (u32 start = cycles(); cycles() - start < K::PAUSE_CYCLES;) {}
  }

  // Call once in each phase that takes frames, before the first.
  DEV void has_input() {
    mark();
    if (!K::RUN_AHEAD && tid == 0) Progress<K>::phases_entered() = Progress<K>::phases_entered() + 1;
  }
};
