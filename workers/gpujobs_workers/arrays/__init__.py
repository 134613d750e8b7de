"""This package keeps stored arrays' bytes on devices, in memory or on disk. The front end holds their descriptors."""
