"""This machine and this process: cores, memory, files, launchers, errors and the terminal."""
