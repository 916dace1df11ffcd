"""`python -m clflow`."""

from clflow.cli import main

if __name__ == "__main__":
    main()
