"""The mpi backend, for workers that mpiexec or srun started."""
