"""A team's GPUs behind plain HTTP.

The names in `__all__` are the public API. This module must not import NumPy: a worker confines itself first.
"""

from gpujobs._errors import Error

__version__ = "0.1.0"
__all__ = ["Error", "__version__"]
