"""The workers that run a step together: launched ones, or the local pool of CPU_NUM."""
