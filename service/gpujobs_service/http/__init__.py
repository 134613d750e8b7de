"""The HTTP front end: connections, authentication, bodies, responses and routes."""
