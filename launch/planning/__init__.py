"""From the options to a job spec: the hosts, and the workers on each."""
