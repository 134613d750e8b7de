"""Where stored arrays' bytes are: on devices, in memory or on disk. The front end holds them all, as descriptors."""
