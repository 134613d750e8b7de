"""Devices as the front end sees them: their inventory, health and telemetry."""
