//! Proves plans without threads or sockets.
