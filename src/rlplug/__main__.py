import sys
from pathlib import Path

if __name__ == "__main__":
    if Path(sys.path[0]) == Path.cwd() and not sys.flags.safe_path:
        del sys.path[0]  # as under the `rlplug` command, since the folder may be someone else's run
    from rlplug.cli.main import main

    main()
