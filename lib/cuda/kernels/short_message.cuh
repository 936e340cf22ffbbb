// Short messages between ranks of one machine travel as packets, so their sender needs no fence.
//
// They take their queue's numbers and credits, and have headers like any other. But they lie in two buffers beside
// the slots, where no plain data can pass for a flag. Both ends count them, for the buffer and the flag.

struct ShortMessage {
  static const u32 WORDS = SHORT_MESSAGE_BYTES / 8, DEPTH = WORDS / TEAM_THREADS;
  u64 data, packets;
  u32 bytes;
  u32 number;  // Among its queue's short messages.

  static INLINE u64 buffer(u64 first, u32 number) { return first + number % 2 * 16 * WORDS; }
  INLINE u32 flag() const { return number | 1u << 31; }

  INLINE void send(u32 member) const {
    u64 words[DEPTH] = {};
#pragma unroll
    for (u32 j = 0, word = member; j < DEPTH; j++, word += TEAM_THREADS)
      if (8 * word < bytes) words[j] = read_word(data, bytes, 8 * word);
    // Flags repeat after 2^31 messages. Long before, a message fills each buffer.
    const u32 end = number % (1u << 30) < 2 ? 8 * WORDS : bytes;
#pragma unroll
    for (u32 j = 0, word = member; j < DEPTH; j++, word += TEAM_THREADS)
      if (8 * word < end) store128(packets + 16 * word, packet(u32(words[j]), u32(words[j] >> 32), flag()));
  }

  // The header was written after the packets, so they are on their way. False if told to stop all the same.
  INLINE bool receive(const Context& context, u32 member) const {
    Vector v[DEPTH] = {};
    for (SpinWait spin_wait;;) {
      bool is_late = false;
#pragma unroll
      for (u32 j = 0, word = member; j < DEPTH; j++, word += TEAM_THREADS)
        if (8 * word < bytes) v[j] = load128(packets + 16 * word);
#pragma unroll
      for (u32 j = 0, word = member; j < DEPTH; j++, word += TEAM_THREADS) is_late |= 8 * word < bytes && !has_arrived(v[j], flag());
      if (!is_late) break;
      if (spin_wait.is_stopped(context)) return false;
    }
#pragma unroll
    for (u32 j = 0, word = member; j < DEPTH; j++, word += TEAM_THREADS)
      if (8 * word < bytes) write_word(data, bytes, 8 * word, join(v[j].x, v[j].z));
    return true;
  }
};
