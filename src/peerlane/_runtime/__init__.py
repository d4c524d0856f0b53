"""What every layer needs of its process: life cycles, waiting, Ctrl-C, forks and exit."""
