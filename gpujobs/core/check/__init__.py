"""The checker turns a submission into a plan. It resolves names, infers shapes and dtypes, and refuses bad jobs."""
