"""Rebuild the measured tables: `python bench.py --help`. The code is in nanorudder/bench/."""

from nanorudder.bench.main import main

if __name__ == "__main__":
    main()
