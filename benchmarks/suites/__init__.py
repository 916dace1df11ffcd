"""The timed jobs. The runner finds every function here that is marked with `harness.suite`."""
