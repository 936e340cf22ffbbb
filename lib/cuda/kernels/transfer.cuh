// The kernel for a group's sends and receives.
//
// Each channel of each route is an item of work, which one thread of one team minds. No thread
// waits for its own item: the team polls all its items, and copies for those that are ready. So any
// number of peers advance independently on any number of blocks. A receive from oneself copies
// straight from its send, whose route has no items.

struct Item {
  const Transfers& args;
  Queue queue;
  Patience patience;
  u32 peer, channel;
  bool sends;
  u32 twin;           // From oneself: how far back the matching send is. Otherwise 0.
  u32 transfer, end;  // Into args.transfers.
  u32 number;         // Transfers that this channel has finished. Only on channel 0 is that the call's number.
  u64 at;             // Where the next message starts in the transfer.

  INLINE explicit Item(const Transfers& args) : args(args), queue(), peer(0), channel(0), sends(false), twin(0), transfer(0), end(0), number(0), at(0) {}

  INLINE u32 lane() const { return sends ? LANE_SEND : LANE_RECEIVE; }
  INLINE Counters* counters() const { return Queue::counters(args.context, peer, args.first_queue + channel, sends); }
  INLINE bool is_done() const { return transfer == end; }
  INLINE bool awaits_data() const { return !is_done() && !sends; }
  INLINE u32 bytes() const { return u32(least(u64(args.transfers[transfer].window), args.transfers[transfer].bytes - at)); }

  INLINE Fingerprint call() const {
    const u64 bytes = args.transfers[transfer].bytes;
    const Fingerprint call = {u32(bytes), u32(bytes >> 32) | args.kind, number, 0};
    return call;
  }

  INLINE void open(u32 item) {
    u32 index = 0;
#pragma unroll 1
    while (index + 1 < args.route_count && args.routes[index + 1].first_item <= item) index++;
    peer = args.routes[index].peer, channel = item - args.routes[index].first_item;
    sends = args.routes[index].shape % 2;
    transfer = args.routes[index].first_transfer, end = transfer + args.routes[index].shape / 2;
    twin = peer == args.context.rank ? end - transfer : 0;
    queue.open(args.context, peer, args.first_queue + channel, sends);
    number = counters()->calls;
    start_transfer();
  }

  // Moves on to the first transfer, from this one, that has a message for this channel.
  INLINE void start_transfer() {
#pragma unroll 1
    while (!is_done() && args.transfers[transfer].channels <= channel) transfer++;
    if (!is_done()) at = u64(channel) * args.transfers[transfer].window;
  }

  INLINE void step() {
    at += u64(args.transfers[transfer].channels) * args.transfers[transfer].window;
    if (at < args.transfers[transfer].bytes) return;
    transfer++, number++;
    start_transfer();
  }

  // Whether the next message can be copied now. One from another call never can.
  INLINE bool is_ready() const {
    if (twin) return true;
    if (sends) return queue.unread() < 2;
    Fingerprint theirs;
    u64 lent;
    if (!queue.peek(theirs, lent)) return false;
    if (!differ(call(), theirs)) return true;
    if (channel == 0 && patience.polls % Patience::POLLS == 0) report_mismatch(args.context, peer, call(), theirs);
    return false;
  }

  INLINE bool is_stopped() {
    return patience.is_stopped(args.context, peer, lane(), call());
  }

  // Writes the two entries of a copy, which is empty unless `ready`.
  INLINE void describe(Entry* entries, bool ready) const {
    Entry buffer = Entry(), slot = Entry();
    if (ready) {
      buffer.address = args.transfers[transfer].buffer + at, buffer.streaming = (args.context.flags & STREAMING) != 0;
      slot.address = twin ? args.transfers[transfer - twin].buffer + at : queue.slot(sends, args.slots + channel * 2 * args.slot_bytes, args.slot_bytes);
      buffer.bytes = slot.bytes = bytes();
    }
    buffer.sources = slot.sources = buffer.destinations = slot.destinations = 1;
    entries[!sends] = buffer, entries[sends] = slot;
  }

  INLINE void finish_message() {
    if (sends) queue.post(call(), 0, bytes());
    else if (!twin) queue.release();
    patience.end();
    step();
  }
};

extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS * TEAM_THREADS, 1) allfold_transfer(const Transfers args) {
  __shared__ Entry entries[BLOCK_TEAMS][TEAM_THREADS];
  const Team team(entries);
  const u32 teams = grid_blocks() * (block_threads() / TEAM_THREADS);
  const u32 items = (args.items + teams - 1 - team.index) / teams;
  const bool minds = team.member < items;
  Item item(args);
  await_previous_kernel();
  if (minds) item.open(team.index + team.member * teams);

  bool failed = team.any(has_failed(args.context));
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
    team.publish(ready && item.sends);
    team.any(false);
    if (ready) item.finish_message();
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
  if (!minds) return;
  item.counters()->messages = item.queue.messages, item.counters()->calls = item.number;
  if (failed) await_release(args.context);
  count_finished(args.context, 2 * item.peer + item.lane());
}
