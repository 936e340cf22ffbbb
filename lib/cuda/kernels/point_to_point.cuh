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
  PointToPoint operation;
  u64 at;  // Where the next message starts in the point-to-point call.
  u32 peer, channel;
  u32 twin;        // From oneself: how far back the matching send is. Otherwise 0.
  u32 index, end;  // Of the launch's point-to-point calls.
  u32 number;      // Point-to-point calls that this channel has finished. Only on channel 0 is that the call's number.
  u32 shorts;      // Short messages that it has finished.
  bool sends;

  INLINE Item(const PointToPointGroup& args, Stopwatch& stopwatch)
      : args(args), stopwatch(stopwatch), queue(), overflow(), operation(), at(0), peer(0), channel(0), twin(0), index(0), end(0), number(0), shorts(0), sends(false) {}

  INLINE u32 sequence() const { return sends ? SEQUENCE_SEND : SEQUENCE_RECEIVE; }
  INLINE Counters* counters() const { return Queue::counters(args.context, peer, args.first_queue + channel, sends); }
  INLINE bool is_done() const { return index == end; }
  INLINE bool is_at_last_message() const { return at + u64(operation.channels) * operation.chunk >= operation.bytes; }
  INLINE bool is_at_its_end() const { return index + 1 == end && is_at_last_message(); }
  INLINE bool awaits_data() const { return !is_done() && !sends; }
  INLINE u32 bytes() const { return u32(least(u64(operation.chunk), operation.bytes - at)); }

  // Both ends know these once the message is ready.
  INLINE bool is_in_its_slot() const { return !overflow.ring && !queue.is_proxied(); }
  INLINE bool is_short() const { return args.packets && bytes() <= SHORT_MESSAGE_BYTES && !twin && is_in_its_slot(); }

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
    stopwatch.waiting = 0;
    twin = peer == args.context.rank ? end - index : 0;
    queue.find(args.context, peer, args.first_queue + channel);
    find_operation();
  }

  // The rest, which needs what earlier kernels have left.
  INLINE void resume() {
    queue.resume(args.context, peer, args.first_queue + channel, channel, sends);
    number = counters()->calls, shorts = counters()->short_messages, overflow.ring = counters()->overflow_ring, overflow.first = counters()->overflow_first;
    start_stopwatch();
  }

  INLINE void close() const {
    const Counters now = {queue.messages, number, overflow.ring, overflow.first, shorts};
    *counters() = now;
  }

  // Moves on to the first point-to-point call, from this one, that has a message for this channel.
  INLINE void find_operation() {
#pragma unroll 1
    while (!is_done() && (operation = List::operation(args, index)).channels <= channel) index++;
    at = u64(channel) * operation.chunk;
  }

  INLINE void start_stopwatch() {
    stopwatch.start = channel == 0 && (operation.bytes >= TIMED_BYTES || (args.context.flags & TIMES_EVERY_CALL)) ? now() : 0;
  }

  INLINE void step() {
    at += u64(operation.channels) * operation.chunk;
    if (at < operation.bytes) return;
    index++, number++;
    if (is_done()) return;
    find_operation();
    start_stopwatch();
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
  INLINE void describe(const Team& team, bool ready) const {
    Entry* const entries = team.entries + 2 * team.member;
    Entry buffer = Entry(), other = Entry();
    if (ready) {
      buffer.address = operation.buffer + at, buffer.streaming = (args.context.flags & STREAMING) != 0;
      other.address = slot();
      buffer.bytes = other.bytes = bytes();
      if ((other.holds_packets = is_short())) {
        const u64 mailbox = sends ? queue.endpoint.outbox : queue.endpoint.inbox;
        other.address = ShortMessage::buffer(mailbox + args.packets + channel * SHORT_MESSAGE_ROOM, other.bytes = shorts);
      }
    }
    buffer.sources = other.sources = buffer.destinations = other.destinations = 1;
    entries[!sends] = buffer, entries[sends] = other;
  }

  // Call after the team's barrier, and the fence if the message needs one, with the entries that `describe` wrote.
  INLINE void finish_message(const Entry* entries) {
    shorts += entries[sends].holds_packets;
    if (sends && overflow.ring) overflow.post(args, queue, call());
    else if (sends) queue.post(call(), queue.is_proxied() ? entries[1].address : 0, bytes());
    else if (!twin) queue.release();
    queue.ring_doorbell(args.context, peer);
    spin_wait.end();
    if (channel == 0 && is_at_last_message()) record();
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

// Moves the bytes of what `Item::describe` wrote. False if told to stop.
INLINE bool move_message(const Context& context, const Team& team, Warp& warp, u32 item) {
  const Head head(team.entries + 2 * item);
  const Entry &from = head.first, &to = head.second;
  if (from.holds_packets) return ShortMessage{to.address, from.address, to.bytes, from.bytes}.receive(context, team.member);
  if (to.holds_packets) ShortMessage{from.address, to.address, from.bytes, to.bytes}.send(team.member);
  else copy(warp, head);
  return true;
}

template <class List> INLINE void run_point_to_point(const PointToPointGroup& args) {
  __shared__ Board boards[BLOCK_TEAMS];
  const Team team(boards);
  const u32 teams = grid_blocks() * (block_threads() / TEAM_THREADS);
  const u32 items = (args.items + teams - 1 - team.index) / teams;
  const bool minds = team.member < items;
  __shared__ Stopwatch stopwatches[BLOCK_TEAMS * TEAM_THREADS];
  __shared__ u32 ending_teams;
  if (thread_index() == 0) ending_teams = 0;
  any_in_block(false);
  Item<List> item(args, stopwatches[thread_index()]);
  if (minds) item.open(team.index + team.member * teams);
  await_previous_kernel();
  // Nothing looks at what these load before the first poll has made its own loads.
  const bool had_failed = has_failed(args.context);
  if (minds) item.resume();
  if (block_index() == 0 && thread_index() == block_threads() - 1) note_active(args.context);

  bool failed, is_ending;
#pragma unroll 1
  do {
    bool ready = false, stopped = false, is_last = item.is_done();
    if (!is_last) {
      // A team with one item has nothing else to do, and waits without its barriers. The copy is described meanwhile.
      bool is_described = false;
#pragma unroll 1
      do {
        ready = item.is_ready();
        if (is_described && item.is_in_its_slot()) continue;
        item.describe(team, true);
        is_last = item.is_at_its_end(), is_described = item.is_in_its_slot();
      } while (!ready && !(stopped = had_failed || item.is_stopped()) && items == 1);
      is_last &= ready;
    }
    if (minds && !ready) item.describe(team, false);
    stopped |= had_failed;
    is_ending = !team.any(stopped || !is_last);
    if ((failed = !is_ending && team.any(stopped))) break;
    // The next kernel takes room, which is there only once no team of the block will wait again.
    const bool tells = is_ending && team.member == TEAM_THREADS - 1 && !(args.context.flags & PROXIED);
    if (tells && count_in_block(ending_teams) + 1 == block_threads() / TEAM_THREADS) admit_next_kernel();
    Warp warp(team);
#pragma unroll 1
    for (u32 i = 0; i < items; i++) stopped |= !move_message(args.context, team, warp, i);
    if ((failed = team.any(stopped))) break;
    // A fence orders the team's stores only before its own thread's later ones.
    if (ready && item.sends && !item.overflow.ring && !item.is_short()) fence_release();
    if (ready) item.finish_message(team.entries + 2 * team.member);
  } while (!is_ending);

  // The loop ends with its barrier. One at the head may be copied onto both sides of the branch before it,
  // and the threads of a warp would then meet at different ones.
#pragma unroll 1
  for (bool pending = failed && team.any(item.awaits_data()); pending; pending = team.any(item.awaits_data())) {
    const bool spoils = item.awaits_data();
    if (minds) item.describe(team, spoils);
    team.any(false);
#pragma unroll 1
    for (u32 i = 0; i < items; i++) spoil(team.entries[2 * i + 1].address, team.entries[2 * i + 1].bytes, team.member, TEAM_THREADS);
    if (spoils) item.step();
  }
  if (!minds) return;
  item.close();
  // Once the kernel ends, the caller may end its process.
  if (!failed && (args.context.flags & PROXIED)) failed = !item.await_delivery();
  if (failed) await_release(args.context);
  count_finished(args.context, 2 * item.peer + SEQUENCE_SIGNAL_WAIT + item.sequence());
}

extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS * TEAM_THREADS, 1) allfold_point_to_point(const PointToPointGroup args) { run_point_to_point<InArguments>(args); }
extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS * TEAM_THREADS, 1) allfold_long_point_to_point(const LongPointToPointGroup args) { run_point_to_point<InTable>(args.group); }

// Says for each rank whether a send of its has begun that no receive has taken. While a receive from that rank runs, the answer means nothing.
extern "C" __global__ void allfold_peek(const Peek args) {
  const u32 peer = block_index() * block_threads() + thread_index();
  if (peer >= args.context.ranks || !load32(args.asked + 4 * peer)) return;
  Queue queue;
  queue.open(args.context, peer, args.queue, 0, false);
  store32(args.asked + 4 * peer, Overflow::has_message(queue));
}
