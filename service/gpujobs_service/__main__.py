import sys

from gpujobs_service.cli import main

sys.exit(main())
