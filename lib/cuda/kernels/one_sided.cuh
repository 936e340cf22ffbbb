// The kernels that put, signal and wait for signals. Each block is one team.
//
// Where the target's window is mapped here, a put copies into it and raises a count in the target's
// mailbox. Otherwise it goes through a ring in host memory to the relay, whose counterpart at the target
// fills another ring. The target's waits empty that one, so no call of the driver is needed there.

INLINE u64 signals_of(u64 signals, u32 peer) { return signals + sizeof(Signals) * peer; }
INLINE u64 cell_of(u64 ring, u32 number) { return FIELD(RelayRing, ring, cells[number % RELAY_CELLS]); }
INLINE u64 data_of(u64 ring, u32 number) { return ring + RELAY_DATA + number % RELAY_CELLS * RELAY_CELL_BYTES; }

// The whole team calls it, and all its stores have been gathered on return.
INLINE void copy_together(const Team& team, u64 to, u64 from, u32 bytes, bool streaming) {
  if (team.member < 2) {
    Entry entry = Entry();
    entry.address = team.member ? to : from, entry.bytes = bytes, entry.sources = entry.destinations = 1, entry.streaming = streaming;
    team.entries[team.member] = entry;
  }
  team.any(false);
  Warp warp(team);
  copy(warp, Head(team.entries));
  team.any(false);
}

// Waits until at most `most` of the `posted` cells are left with the relay. False if told to stop.
INLINE bool await_relay(const Put& args, const Team& team, u64 ring, u32 posted, u32 most) {
  bool stopped = false;
  SpinWait spin_wait;
  while (team.member == 0 && !stopped && posted - load32(FIELD(RelayRing, ring, consumed)) > most)
    stopped = spin_wait.is_stopped(args.context, args.peer, SEQUENCE_PUT, numbered(args.fingerprint, 0));
  spin_wait.end();
  return !team.any(stopped);
}

// Sends `bytes` of the put, and its signal with the last part. Once the kernel ends, the caller may end
// its process, so it waits for the relay. False if told to stop.
INLINE bool relay_put(const Put& args, const Team& team, u64 bytes) {
  const u64 ring = load64(FIELD(Status, args.context.status, relay));
  u32 posted = load32(FIELD(RelayRing, ring, posted));
  u64 at = 0;
#pragma unroll 1
  do {
    if (!await_relay(args, team, ring, posted, RELAY_CELLS - 1)) return false;
    const u32 part = u32(least(u64(RELAY_CELL_BYTES), bytes - at));
    copy_together(team, data_of(ring, posted), args.source + at, part, false);
    if (team.member == 0) {
      const u64 cell = cell_of(ring, posted);
      store64(FIELD(RelayCell, cell, place), args.target + at), store32(FIELD(RelayCell, cell, bytes), part);
      store32(FIELD(RelayCell, cell, peer), args.peer), store32(FIELD(RelayCell, cell, window), args.window);
      store32(FIELD(RelayCell, cell, signal), at + part == bytes ? args.signal : NO_SIGNAL);
      fence_release();
      store32(FIELD(RelayRing, ring, posted), posted + 1);
    }
    posted++, at += part;
  } while (at < bytes);
  return await_relay(args, team, ring, posted, 0);
}

extern "C" __global__ void __launch_bounds__(TEAM_THREADS, 2) allfold_put(const Put args) {
  __shared__ Board board;
  const Team team(&board);
  const Context& context = args.context;
  const u64 signals = signals_of(args.signals, args.peer), sent = FIELD(Signals, signals, sent[args.signal]);
  await_previous_kernel();
  const u32 count = load32(sent) + 1;
  const bool is_relayed = args.is_relayed || load32(FIELD(Signals, signals, is_relayed));
  const u64 outbox = ((const Endpoint*)context.endpoints)[args.peer].outbox;
  // What a failed kernel has left in the source must not pass for data.
  bool failed = team.any(has_failed(context));
  if (grid_blocks() == 1 && !is_relayed) admit_next_kernel();
#pragma unroll 1
  for (u64 at = u64(block_index()) * args.piece_bytes; at < args.bytes && !args.is_relayed && !failed; at += u64(grid_blocks()) * args.piece_bytes)
    copy_together(team, args.target + at, args.source + at, u32(least(u64(args.piece_bytes), args.bytes - at)), context.flags & STREAMING);
  if (team.member == 0) fence_release();
  if (grid_blocks() > 1) {
    const u64 blocks_done = FIELD(State, context.state, put_blocks_done);
    if (!team.any(team.member == 0 && atomic_add(blocks_done, 1) == grid_blocks() - 1)) return;
    // Orders the other blocks' stores, which their fences have made visible, before the signal.
    if (team.member == 0) store32(blocks_done, 0), fence_release();
    failed = team.any(has_failed(context));
  }
  if (is_relayed && !failed) failed = !relay_put(args, team, args.is_relayed ? args.bytes : 0);
  if (team.member != 0) return;
  if (failed) await_release(context);
  else if (is_relayed) store32(FIELD(Signals, signals, is_relayed), 1);
  else if (args.peer == context.rank) atomic_add(FIELD(Signals, signals, landed[args.signal]), 1);
  else store32(outbox + MAILBOX_SIGNALS + 4 * args.signal, count), store32(sent, count);
  count_sent(context, args.peer, args.bytes);
  note_active(context);
  count_finished(context, SEQUENCE_PUT);
}

// Moves the oldest cell that the relay has filled into its window, if there is one.
INLINE void land_cell(const SignalWait& args, const Team& team) {
  __shared__ RelayCell cell;
  __shared__ u64 data;
  u64 ring = 0;
  u32 consumed = 0;
  bool has_cell = false;
  if (team.member == 0 && (ring = load64(FIELD(Status, args.context.status, relay)))) {
    ring += RELAY_RING_BYTES, consumed = load32(FIELD(RelayRing, ring, consumed));
    if ((has_cell = load32(FIELD(RelayRing, ring, posted)) != consumed)) {
      fence_release();  // Pairs with the host's release of `posted`.
      const u64 at = cell_of(ring, consumed);
      cell.place = load64(FIELD(RelayCell, at, place)), cell.bytes = load32(FIELD(RelayCell, at, bytes));
      cell.peer = load32(FIELD(RelayCell, at, peer)), cell.signal = load32(FIELD(RelayCell, at, signal));
      data = data_of(ring, consumed);
    }
  }
  if (!team.any(has_cell)) return;
  copy_together(team, cell.place, data, cell.bytes, false);
  if (team.member != 0) return;
  if (cell.signal != NO_SIGNAL) atomic_add(FIELD(Signals, signals_of(args.signals, cell.peer), landed[cell.signal]), 1);
  store32(FIELD(RelayRing, ring, consumed), consumed + 1);
}

extern "C" __global__ void __launch_bounds__(TEAM_THREADS, 2) allfold_signal_wait(const SignalWait args) {
  // Between two looks at the relay's ring, which is a bus transaction away.
  const u32 LOOKS = 16;
  __shared__ Board board;
  const Team team(&board);
  const Context& context = args.context;
  const AwaitedSignals awaited = args.awaited[team.member < args.count ? team.member : 0];
  const u64 signals = signals_of(args.signals, awaited.peer), taken = FIELD(Signals, signals, taken[awaited.signal]);
  const Fingerprint call = {awaited.signal, args.kind, 0, 0};
  await_previous_kernel();
  const u64 inbox = awaited.peer == context.rank ? 0 : ((const Endpoint*)context.endpoints)[awaited.peer].inbox;
  const u32 due = load32(taken) + awaited.count;
  bool is_missing = team.member < args.count, failed = has_failed(context);
  SpinWait spin_wait;
#pragma unroll 1
  for (bool pending = true; pending;) {
#pragma unroll 1
    for (u32 look = 0; look < LOOKS && is_missing && !failed; look++) {
      const u32 direct = inbox ? load32(inbox + MAILBOX_SIGNALS + 4 * awaited.signal) : 0;
      is_missing = i32(direct + load32(FIELD(Signals, signals, landed[awaited.signal])) - due) < 0;
      failed = is_missing && spin_wait.is_stopped(context, awaited.peer, SEQUENCE_SIGNAL_WAIT, call);
    }
    if (!is_missing) spin_wait.end();
    failed = team.any(failed);
    if ((pending = !failed && team.any(is_missing))) land_cell(args, team);
  }
  if (team.member < args.count) store32(taken, due);
  team.any(false);
  if (team.member != 0) return;
  if (failed) await_release(context);
  note_active(context);
  count_finished(context, SEQUENCE_SIGNAL_WAIT);
}
