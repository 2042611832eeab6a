"""The shm backend: shared memory between the workers of one host."""
