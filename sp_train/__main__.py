import sys

from sp_train.cli import main

sys.exit(main())
