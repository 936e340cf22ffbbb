// The kernel for a group's sends and receives.
//
// Each channel of each route is an item of work, which one thread of one team minds. No thread
// waits for its own item: the team polls all its items, and copies for those that are ready. So any
// number of peers advance independently on any number of blocks. A receive from oneself copies
// straight from its send, whose route has no items.

// When an item's point-to-point call began, or 0 while it is not timed, and when it was last seen to wait.
struct Stopwatch {
  u64 start, waiting;
};

// Where a launch's routes and point-to-point calls are. Each place has a kernel: choosing within one costs every call 0.6 us.
struct InArguments {
  static INLINE Route route(const PointToPointGroup& args, u32 index) { return args.routes[index]; }
  static INLINE PointToPoint operation(const PointToPointGroup& args, u32 index) { return args.operations[index]; }
};

struct InTable {
  static INLINE Route route(const PointToPointGroup& args, u32 index) {
    const Vector v = load128(args.table + index * sizeof(Route));
    return Route{v.x, v.y, v.z, v.w};
  }

  static INLINE PointToPoint operation(const PointToPointGroup& args, u32 index) {
    const u64 at = args.table + args.route_count * sizeof(Route) + index * sizeof(PointToPoint), cut = load64(at + 16);
    return PointToPoint{load64(at), load64(at + 8), u32(cut), u32(cut >> 32)};
  }
};

template <class List> struct Item {
  const PointToPointGroup& args;
  Stopwatch& stopwatch;  // In shared memory, which leaves the registers to the data.
  Queue queue;
  Overflow overflow;
  SpinWait spin_wait;
  u32 peer, channel;
  bool sends;
  u32 twin;        // From oneself: how far back the matching send is. Otherwise 0.
  u32 index, end;  // Of the launch's point-to-point calls.
  PointToPoint operation;
  u32 number;      // Point-to-point calls that this channel has finished. Only on channel 0 is that the call's number.
  u64 at;          // Where the next message starts in the point-to-point call.

  INLINE Item(const PointToPointGroup& args, Stopwatch& stopwatch)
      : args(args), stopwatch(stopwatch), queue(), overflow(), peer(0), channel(0), sends(false), twin(0), index(0), end(0), operation(), number(0), at(0) {}

  INLINE u32 sequence() const { return sends ? SEQUENCE_SEND : SEQUENCE_RECEIVE; }
  INLINE Counters* counters() const { return Queue::counters(args.context, peer, args.first_queue + channel, sends); }
  INLINE bool is_done() const { return index == end; }
  INLINE bool awaits_data() const { return !is_done() && !sends; }
  INLINE u32 bytes() const { return u32(least(u64(operation.chunk), operation.bytes - at)); }

  INLINE Fingerprint call() const {
    const Fingerprint call = {u32(operation.bytes), u32(operation.bytes >> 32) | args.kind, number, 0};
    return call;
  }

  INLINE void open(u32 item) {
    u32 found = 0;
#pragma unroll 1
    for (u32 step = 1 << highest_bit(args.route_count); step; step /= 2)
      if (found + step < args.route_count && List::route(args, found + step).first_item <= item) found += step;
    const Route route = List::route(args, found);
    peer = route.peer, channel = item - route.first_item, sends = route.shape % 2;
    index = route.first_operation, end = index + route.shape / 2;
    twin = peer == args.context.rank ? end - index : 0;
  }

  // The rest, which needs what earlier kernels have left.
  INLINE void resume() {
    queue.open(args.context, peer, args.first_queue + channel, channel, sends);
    number = counters()->calls, overflow.ring = counters()->overflow_ring, overflow.first = counters()->overflow_first;
    start_operation();
  }

  INLINE void close() const {
    const Counters now = {queue.messages, number, overflow.ring, overflow.first, 0};
    *counters() = now;
  }

  // Moves on to the first point-to-point call, from this one, that has a message for this channel.
  INLINE void start_operation() {
#pragma unroll 1
    while (!is_done() && (operation = List::operation(args, index)).channels <= channel) index++;
    at = u64(channel) * operation.chunk;
    stopwatch.start = operation.bytes >= TIMED_BYTES || (args.context.flags & TIMES_EVERY_CALL) ? now() : 0;
  }

  INLINE void step() {
    at += u64(operation.channels) * operation.chunk;
    if (at < operation.bytes) return;
    index++, number++;
    start_operation();
  }

  // Whether the next message can be copied now. One from another call never can.
  INLINE bool is_ready() {
    if (twin) return true;
    if (sends) return overflow.has_room(args, queue, peer, channel, spin_wait.polls);
    Fingerprint theirs;
    if (!overflow.peek(args, queue, theirs)) return false;
    if (!differ(call(), theirs)) return true;
    if (channel == 0 && spin_wait.polls % SpinWait::POLLS == 0) report_mismatch(args.context, peer, call(), theirs);
    return false;
  }

  INLINE bool is_stopped() {
    if (spin_wait.is_due()) {
      store32(FIELD(PeerStatus, peer_status(args.context, peer), launches[sequence()]), args.serial);
      stopwatch.waiting = now();
      if (!stopwatch.start) stopwatch.start = stopwatch.waiting;
    }
    return spin_wait.is_stopped(args.context, peer, sequence(), call());
  }

  INLINE u64 slot() const {
    if (twin) return List::operation(args, index - twin).buffer + at;
    if (overflow.ring) return overflow.cell(args, queue) + CELL_HEADER_BYTES;
    return queue.slot(sends, args.slots + channel * 2 * args.slot_bytes, args.slot_bytes);
  }

  // Writes the two entries of a copy, which is empty unless `ready`.
  INLINE void describe(Entry* entries, bool ready) const {
    Entry buffer = Entry(), other = Entry();
    if (ready) {
      buffer.address = operation.buffer + at, buffer.streaming = (args.context.flags & STREAMING) != 0;
      other.address = slot();
      buffer.bytes = other.bytes = bytes();
    }
    buffer.sources = other.sources = buffer.destinations = other.destinations = 1;
    entries[!sends] = buffer, entries[sends] = other;
  }

  // Call after Team::publish, with the entries that `describe` wrote.
  INLINE void finish_message(const Entry* entries) {
    if (sends && overflow.ring) overflow.post(args, queue, call());
    else if (sends) queue.post(call(), queue.is_proxied() ? entries[1].address : 0, bytes());
    else if (!twin) queue.release();
    queue.ring_doorbell(args.context, peer);
    spin_wait.end();
    if (channel == 0 && at + u64(operation.channels) * operation.chunk >= operation.bytes) record();
    step();
  }

  // The first channel speaks for the call.
  INLINE void record() const {
    if (sends) count_sent(args.context, peer, operation.bytes);
    const u64 start = stopwatch.start, end = start ? now() : 0;
    if (!start || !is_for_the_journal(args.context, start, end)) return;
    journal(args.context, call(), start, end, (peer + 1) | (sends ? IS_SEND : 0), stopwatch.waiting > start ? stopwatch.waiting - start : 0);
  }

  // False if told to stop.
  INLINE bool await_delivery() const {
    Fingerprint last = call();
    last.z--;
    return !sends || queue.await_delivery(args.context, peer, SEQUENCE_SEND, last);
  }
};

template <class List> INLINE void run_point_to_point(const PointToPointGroup& args) {
  __shared__ Entry entries[BLOCK_TEAMS][TEAM_THREADS];
  const Team team(entries);
  const u32 teams = grid_blocks() * (block_threads() / TEAM_THREADS);
  const u32 items = (args.items + teams - 1 - team.index) / teams;
  const bool minds = team.member < items;
  __shared__ Stopwatch stopwatches[BLOCK_TEAMS * TEAM_THREADS];
  Item<List> item(args, stopwatches[thread_index()]);
  item.stopwatch.waiting = 0;
  if (minds) item.open(team.index + team.member * teams);
  await_previous_kernel();
  const bool had_failed = has_failed(args.context);
  if (block_index() == 0 && thread_index() == block_threads() - 1) note_active(args.context);
  if (minds) item.resume();

  bool failed = team.any(had_failed);
  // The loops end with their barrier. One at the head may be copied onto both sides of the branch before it,
  // and the threads of a warp would then meet at different ones.
#pragma unroll 1
  for (bool pending = !failed && team.any(!item.is_done()); pending; pending = team.any(!item.is_done())) {
    bool ready = false, stopped = false;
    // A team with one item has nothing else to do, and waits without its barriers.
    while (!item.is_done() && !(ready = item.is_ready()) && !(stopped = item.is_stopped()) && items == 1) {}
    if (minds) item.describe(team.entries + 2 * team.member, ready);
    if ((failed = team.any(stopped))) break;
    Warp warp(team);
#pragma unroll 1
    for (u32 i = 0; i < items; i++)
      if (team.entries[2 * i].bytes) copy(warp, team.entries + 2 * i, is_aligned(team.entries + 2 * i));
    team.publish(ready && item.sends && !item.overflow.ring);
    if (ready) item.finish_message(team.entries + 2 * team.member);
  }

#pragma unroll 1
  for (bool pending = failed && team.any(item.awaits_data()); pending; pending = team.any(item.awaits_data())) {
    const bool spoils = item.awaits_data();
    if (minds) item.describe(team.entries + 2 * team.member, spoils);
    team.any(false);
#pragma unroll 1
    for (u32 i = 0; i < items; i++) spoil(team.entries[2 * i + 1].address, team.entries[2 * i + 1].bytes, team.member, TEAM_THREADS);
    if (spoils) item.step();
  }
  // The next kernel takes room, which is there only once no team of the block waits.
  if (block_threads() == TEAM_THREADS && !failed && !(args.context.flags & PROXIED)) admit_next_kernel();
  if (!minds) return;
  item.close();
  // Once the kernel ends, the caller may end its process.
  if (!failed && (args.context.flags & PROXIED)) failed = !item.await_delivery();
  if (failed) await_release(args.context);
  count_finished(args.context, 2 * item.peer + SEQUENCE_SIGNAL_WAIT + item.sequence());
}

extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS * TEAM_THREADS, 1) allfold_point_to_point(const PointToPointGroup args) { run_point_to_point<InArguments>(args); }
extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS * TEAM_THREADS, 1) allfold_long_point_to_point(const LongPointToPointGroup args) { run_point_to_point<InTable>(args.group); }
