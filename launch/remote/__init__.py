"""The node agent on each host of a cluster, and the launcher's link to it."""
