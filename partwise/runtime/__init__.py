"""Threads, numeric precision, progress bars and CPU-specific optimizations."""
