"""What each key has stored, by id: arrays, programs and models."""
