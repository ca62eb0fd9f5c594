"""The host system: console output, atomic writes, the C allocator and hardware detection."""
