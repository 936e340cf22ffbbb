// What kernels record of their calls, so that replays of a graph are seen too.
//
// Totals and the latest collectives stay in device memory, which the host copies when it is asked.
// A write to host memory would slow a short call, so only calls that took long go into the journal there.

INLINE u64 traffic(const Context& context, u32 peer) { return context.endpoints + sizeof(Endpoint) * context.ranks + sizeof(Traffic) * peer; }
INLINE void count_sent(const Context& context, u32 peer, u64 bytes) { add64(FIELD(Traffic, traffic(context, peer), sent), bytes); }
INLINE void note_active(const Context& context) { store64(FIELD(State, context.state, active), now()); }

// `peer` is one more than the rank, or 0, and may have IS_SEND. `waited` is in nanoseconds.
INLINE void journal(const Context& context, Fingerprint call, u64 start, u64 end, u32 peer, u64 waited) {
  if (waited) add64(FIELD(Traffic, traffic(context, (peer & ~IS_SEND) - 1), waited), waited);
  const u32 index = atomic_add(FIELD(State, context.state, journaled), 1);
  const Vector times = vector_of(start, end);
  // 1049 / 2^20 is a thousandth, without a division.
  Vector rest = {peer, u32(least(waited * 1049 >> 20, u64(~0u))), index, 0};
  rest.w = 1 + call.x + 3 * call.y + 5 * call.z + 7 * call.w + 9 * times.x + 11 * times.y + 13 * times.z + 15 * times.w + 17 * rest.x + 19 * rest.y + 21 * rest.z;
  const u64 entry = peer_status(context, context.ranks) + sizeof(JournalEntry) * (index % JOURNAL_ENTRIES);
  store128(entry, call), store128(entry + 16, times), store128(entry + 32, rest);
}

INLINE bool is_for_the_journal(const Context& context, u64 start, u64 end) { return end - start >= TIMED_FROM || (context.flags & TIMES_EVERY_CALL); }

// One thread calls this as a collective ends well. Of those that end together, only the last RECENT are recent.
INLINE void record_collective(const Context& context, Fingerprint call, u64 start, u64 end, bool is_recent = true) {
  const u64 timed = FIELD(State, context.state, recent[call.z % RECENT]);
  if (is_recent) store128(timed, call), store128(timed + 16, vector_of(start, end));
  if (!is_for_the_journal(context, start, end)) return;
  const Vector awaited = load128(FIELD(State, context.state, awaited_at));
  const u64 seen = join(awaited.x, awaited.y);
  const bool has_waited = seen > start && seen <= end;
  journal(context, call, start, end, has_waited ? awaited.z : 0, has_waited ? (awaited.w ? end : seen) - start : 0);
}
