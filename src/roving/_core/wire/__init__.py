"""How bytes and objects travel: frames, pickling, memory files and TLS. Knows no backend."""
