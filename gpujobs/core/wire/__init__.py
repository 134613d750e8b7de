"""The formats of requests and answers."""
