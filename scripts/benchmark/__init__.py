"""Times jaxgen and its peers on the same workloads. `docs/performance.md` has the method."""
