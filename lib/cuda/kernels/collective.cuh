// The kernel that runs plans.
//
// Each team is a channel with queues of its own, and takes every `channels`-th round, so teams never
// wait for each other and one's waits overlap another's work. For each batch of the plan, one thread
// per operand finds its bytes and waits for its message or for room; the team moves the bytes; and
// the same threads post and release.

struct Channel {
  const Collective& args;
  const Team& team;
  Fingerprint call;
  u32 rounds;  // Of this channel.

  INLINE const Operand& operand(u32 index) const { return ((const Operand*)args.program)[index]; }
  INLINE u32 queue_of(const Operand& op) const { return 2 * team.index + op.track; }

  INLINE u32 cut(u32 window, u32 bound) const {
    return bound == 1 << 24 ? window : u32(u64(window) * bound >> 24) & ~(args.align - 1);
  }

  // As the Rust side's Schedule::extent. Returns where the operand starts in a block, in units.
  INLINE u64 locate(const Operand& op, u32 round, Entry& entry) const {
    const u64 base = u64(round * args.channels + team.index) * args.window;
    const u32 window = u32(least(u64(args.window), args.count - base)), from = cut(window, op.from);
    entry.bytes = (cut(window, op.to) - from) * (op.partial ? args.partial_bytes : args.unit_bytes);
    if (op.place == PLACE_SCRATCH) {
      const u32 start = round % (args.lag + 1) * args.window + from;
      entry.address = args.scratch + team.index * args.scratch_bytes + start * args.partial_bytes;
    } else if (op.place != PLACE_PEER) {
      entry.address = args.buffers[op.place] + (op.index * args.count + base + from) * args.unit_bytes;
      entry.streaming = (args.context.flags & STREAMING) != 0;
    }
    return base + from;
  }

  // Waits until at most `unread` messages are; false if told to stop.
  INLINE bool await_credit(const Queue& queue, u32 peer, u32 unread) const {
    Patience patience;
    while (queue.unread() > unread)
      if (patience.is_stopped(args.context, peer, LANE_COLLECTIVE, call)) return false;
    patience.end();
    return true;
  }

  INLINE bool await_message(const Queue& queue, u32 peer, u64& lent) const {
    Patience patience;
    Fingerprint theirs;
    while (!queue.peek(theirs, lent))
      if (patience.is_stopped(args.context, peer, LANE_COLLECTIVE, call)) return false;
    patience.end();
    if (!differ(call, theirs)) return true;
    report_mismatch(args.context, peer, call, theirs);
    await_stop(args.context);
    return false;
  }

  // Peers may be reading what we lent, and must not take spoilt bytes for data.
  INLINE void revoke_loans() const {
    if (team.member < least(args.context.ranks, u32(WAYS)) && team.member != args.context.rank) {
      store32(((const Link*)args.context.links)[team.member].outbox + MAILBOX_REVOKED, 1);
      fence_system();
    }
    team.any(false);
  }

  // Spoils the output of this batch and of all that follow, within this launch's iterations.
  INLINE void give_up(u32 iteration, u32 index) const {
    revoke_loans();
#pragma unroll 1
    for (; iteration < least(args.end_iteration, rounds + args.lag); iteration++, index = 0)
#pragma unroll 1
      for (; index < args.operands; index++) {
        const Operand& op = operand(index);
        if (op.place != PLACE_OUTPUT || !op.writes || iteration - op.lag >= rounds) continue;
        Entry entry = Entry();
        locate(op, iteration - op.lag, entry);
        spoil(entry.address, entry.bytes, team.member, TEAM_THREADS);
      }
  }

  INLINE void work(u32 operands, const Reduction& reduction) const {
    Warp warp(team);
#pragma unroll 1
    for (const Entry* task = team.entries; task < team.entries + operands; task += task->sources + task->destinations) {
      if (task->bytes == 0) continue;
      if (task->action == ACTION_COPY) copy(warp, task);
      else fold(warp, task, reduction, args.context.ranks);
    }
  }

  // Runs the batch that starts at operand `first`; false if told to stop.
  INLINE bool run_batch(u32 iteration, u32 first, u32 operands, const Reduction& reduction) const {
    bool linked = false, stopped = false;
    u64 lent = 0;
    if (team.member < operands) {
      const Operand op = operand(first + team.member);
      Entry entry = Entry();
      entry.sources = op.sources, entry.destinations = op.destinations, entry.level = op.level;
      entry.action = op.action, entry.finishes = op.finishes, entry.partial = op.partial;
      if (iteration - op.lag < rounds) {
        const u64 start = locate(op, iteration - op.lag, entry);
        linked = op.place == PLACE_PEER;
        if (linked) {
          Queue queue;
          queue.open(args.context, op.index, queue_of(op), op.writes);
          entry.address = queue.slot(op.writes, args.slots + queue_of(op) * 2 * args.slot_bytes, args.slot_bytes);
          if (op.writes) {
            lent = op.lends && op.index < WAYS ? args.lent[(op.lends - 1) * WAYS + op.index] : 0;
            if (lent) lent += (op.lent_block * args.count + start) * args.unit_bytes, entry.address = 0;
            stopped = !await_credit(queue, op.index, 1);
          } else {
            stopped = !await_message(queue, op.index, lent);
            if (lent) entry.address = lent;
          }
        }
      }
      team.entries[team.member] = entry;
    }
    if (team.any(stopped)) return false;
    work(operands, reduction);

    // The operand and its queue are read again, since the work needs every register.
    const Operand& op = operand(first + least(team.member, operands - 1));
    Queue queue = Queue();
    if (linked) queue.open(args.context, op.index, queue_of(op), op.writes);
    const bool borrowed = lent && !op.writes;
    if (team.any(borrowed)) {
      stopped = borrowed && load32(queue.link.inbox + MAILBOX_REVOKED) != 0;
      if (stopped) await_stop(args.context);
      if (team.any(stopped)) return false;
    }
    if (linked) {
      if (op.writes) queue.post(call, lent, team.entries[team.member].bytes);
      else queue.release();
      Queue::counters(args.context, op.index, queue_of(op), op.writes)->messages = queue.messages;
    }
    // The next batch may give this queue to another thread.
    if (operands != args.operands) team.any(false);
    return true;
  }

  // The caller may change its buffers once the kernel ends, so the peers must have read them.
  INLINE bool await_loans() const {
    bool stopped = false;
    team.any(false);
#pragma unroll 1
    for (u32 index = team.member; index < args.operands; index += TEAM_THREADS) {
      const Operand& op = operand(index);
      if (!op.lends || !args.lent[(op.lends - 1) * WAYS + op.index]) continue;
      Queue queue;
      queue.open(args.context, op.index, queue_of(op), true);
      stopped |= !await_credit(queue, op.index, 0);
    }
    return !team.any(stopped);
  }

  INLINE bool run(bool failed) const {
    Reduction reduction = args.reduction;
    if (reduction.scalar_at) reduction.scalar = load_bytes(reduction.scalar_at, args.unit_bytes);
    u32 iteration = args.first_iteration, first = 0;
#pragma unroll 1
    while (!failed && first < args.operands && iteration < least(args.end_iteration, rounds + args.lag)) {
      const u32 operands = operand(first).batch;
      failed = !run_batch(iteration, first, operands, reduction);
      if (!failed && (first += operands) == args.operands) iteration++, first = 0;
    }
    if (!failed && (args.context.flags & LENDS)) failed = !await_loans();
    if (failed) give_up(iteration, first);
    return !failed;
  }
};

// Between the launches of one call, ranks that take turns on a GPU sleep at a barrier: each stream
// waits for its bell, and the last rank to arrive rings them all. A bell that rings early costs only
// time, since the next launch still waits for its messages.
INLINE void arrive(const Context& context, u64 board, Fingerprint call) {
  const u64 bell = FIELD(Board, board, bells[context.rank]);
  const u32 arrivals = ++((State*)context.state)->arrivals;
  publish(FIELD(Status, context.status, paused), call);
  store32(bell, 0);
  fence_system();
  store32(FIELD(Board, board, arrivals[context.rank]), arrivals);
  // Pairs with the same fence in the other ranks, and with the host's between its stop word and bell.
  fence_system();
  if (load32(FIELD(Status, context.status, stop))) return store32(bell, 1);
#pragma unroll 1
  for (u32 rank = 0; rank < context.ranks; rank++)
    if (i32(load32(FIELD(Board, board, arrivals[rank])) - arrivals) < 0) return;
#pragma unroll 1
  for (u32 rank = 0; rank < context.ranks; rank++) store32(FIELD(Board, board, bells[rank]), 1);
}

extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS* TEAM_THREADS, 1) allfold_collective(const Collective args) {
  __shared__ Entry entries[BLOCK_TEAMS][TEAM_THREADS];
  const Context& context = args.context;
  const Team team(entries);
  const u64 calls = FIELD(State, context.state, calls), blocks_done = FIELD(State, context.state, blocks_done);
  const Fingerprint call = numbered(args.fingerprint, load32(calls));
  const bool failed = has_failed(context);
  if (block_index() == 0 && thread_index() == block_threads() - 1 && args.first_iteration == 0)
    publish(FIELD(Status, context.status, history[call.z % HISTORY * 4]), call);
  if (team.index < args.channels) {
    const Channel channel = {args, team, call, (args.rounds - team.index + args.channels - 1) / args.channels};
    channel.run(team.any(failed));
  }

  any_in_block(false);
  if (thread_index() != 0) return;
  fence_device();
  if (atomic_add(blocks_done, 1) != grid_blocks() - 1) return;
  store32(blocks_done, 0);
  if (args.board) return arrive(context, args.board, call);
  store32(calls, call.z + 1);
  if (has_failed(context)) await_release(context);
  count_finished(context, LANE_COLLECTIVE);
}
