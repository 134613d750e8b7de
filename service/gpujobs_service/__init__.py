"""The front end: HTTP, scheduling and storage. It loads no driver and runs none of its users' code."""
