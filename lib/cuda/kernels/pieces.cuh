// Reading and writing the rank's own buffers where whole vectors may not fit.
//
// The address and `bytes`, which are what is left of the buffer there, are multiples of the size of a Piece. Each piece has a
// predicate and no branch, so all loads are in flight at once. A call, even one that is never made, slows a short kernel by a tenth.

template <class Piece> INLINE u32 read32(u64 address, i32 bytes) {
  u32 bits = 0;
#pragma unroll
  for (i32 at = 0; at < 4; at += sizeof(Piece)) bits |= u32(at < bytes ? *(const Piece*)(address + at) : 0) << 8 * at;
  return bits;
}

template <class Piece> INLINE void write32(u64 address, i32 bytes, u32 bits) {
#pragma unroll
  for (i32 at = 0; at < 4; at += sizeof(Piece))
    if (at < bytes) *(Piece*)(address + at) = Piece(bits >> 8 * at);
}

// For a word that has at least one piece.
template <class Piece> INLINE u64 read_word(u64 address, i32 bytes) {
  return join(read32<Piece>(address, sizeof(Piece) == 4 ? 4 : bytes), read32<Piece>(address + 4, bytes - 4));
}

template <class Piece> INLINE void write_word(u64 address, i32 bytes, u64 word) {
  write32<Piece>(address, sizeof(Piece) == 4 ? 4 : bytes, u32(word)), write32<Piece>(address + 4, bytes - 4, u32(word >> 32));
}

// The word at `offset` in a block of `bytes` at any address.
INLINE u64 read_word(u64 block, u32 bytes, u32 offset) {
  return (u32(block) | bytes) % 4 ? read_word<u8>(block + offset, bytes - offset) : read_word<u32>(block + offset, bytes - offset);
}

INLINE void write_word(u64 block, u32 bytes, u32 offset, u64 word) {
  if ((u32(block) | bytes) % 4) write_word<u8>(block + offset, bytes - offset, word);
  else write_word<u32>(block + offset, bytes - offset, word);
}

template <class Piece> INLINE Vector read_vector(u64 address, i32 bytes) {
  return Vector{read32<Piece>(address, bytes), read32<Piece>(address + 4, bytes - 4), read32<Piece>(address + 8, bytes - 8), read32<Piece>(address + 12, bytes - 12)};
}

template <class Piece> INLINE void write_vector(u64 address, i32 bytes, Vector v) {
  write32<Piece>(address, bytes, v.x), write32<Piece>(address + 4, bytes - 4, v.y);
  write32<Piece>(address + 8, bytes - 8, v.z), write32<Piece>(address + 12, bytes - 12, v.w);
}
