"""`python -m onward` is the `onward` command."""

import os
import sys

if __name__ == "__main__":
    # Python has put the working directory first on the path, where its folders would stand in for libraries.
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if not sys.flags.safe_path and sys.path[0] == os.getcwd() != home:
        del sys.path[0]

    from onward.cli.main import main

    raise SystemExit(main())
