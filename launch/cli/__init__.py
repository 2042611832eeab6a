"""The options of dpt-launch, and its modes other than running a job."""
