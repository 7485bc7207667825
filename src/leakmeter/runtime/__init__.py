"""The resources of a run: progress, caches, executors, HTTP clients and the output directory."""
